"""No library fetches a kernel from the hub unless the recipe asks. The hub is never reached."""

import contextlib
import os
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import kernels
import pytest
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedModel
from transformers.integrations import hub_kernels

from weightline.base.errors import InputError
from weightline.ml.models.kernels_internals import (
    keep_bitsandbytes_off_the_hub,
    only_requested_kernels,
)
from weightline.ml.models.loading import load_model


@pytest.fixture(autouse=True)
def asked_for():
    """What would have been fetched."""
    names = []

    def resolve(*_, kernel, **__):
        names.append(kernel.repo_id)
        raise FileNotFoundError(kernel.repo_id)

    hub = mock.patch(
        "kernels._internals.load._get_hub_resolver", return_value=mock.Mock(resolve=resolve)
    )
    with hub, mock.patch.dict(os.environ):
        os.environ.pop("USE_HUB_KERNELS", None)
        yield names


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("is_trusted", [False, True])
def test_layers_get_the_hubs_kernels_only_under_trust_also_in_a_librarys_own_load(
    folder, is_trusted
):
    with mock.patch.object(PreTrainedModel, "set_use_kernels") as told:
        load_model(folder, dtype="auto", trust_remote_code=is_trusted)
        AutoModelForCausalLM.from_pretrained(folder)

    assert [call.args[0] for call in told.call_args_list] == [is_trusted] * 2


def test_an_attention_kernel_that_the_recipe_names_is_fetched(folder, asked_for):
    with pytest.raises(ValueError, match="kernels-community/attention"):
        load_model(folder, dtype="auto", attn_implementation="kernels-community/attention@main")

    assert asked_for == ["kernels-community/attention"]


@pytest.mark.parametrize(
    ("name", "attention", "is_trusted", "is_fetched"),
    [
        ("gpt-oss-triton-kernels", None, False, False),
        ("gpt-oss-triton-kernels", "flash_attention_2", False, False),
        ("gpt-oss-triton-kernels", None, True, True),
        ("flash-attn2", "sdpa", False, False),
        ("flash-attn2", "flash_attention_2", False, True),
    ],
)
def test_a_kernel_that_ignores_transformers_switch_is_refused_unless_asked_for(
    asked_for, name, attention, is_trusted, is_fetched
):
    error = FileNotFoundError if is_fetched else InputError
    with only_requested_kernels(attention, is_trusted), pytest.raises(error, match=name):
        hub_kernels.get_kernel(f"kernels-community/{name}", version=1)

    assert bool(asked_for) == is_fetched


def test_bitsandbytes_finds_no_kernel_on_the_hub(asked_for):
    sources = Path(find_spec("bitsandbytes").origin).parent.rglob("*.py")
    text = "".join(path.read_text() for path in sources)
    names = re.findall(r'get_kernel\(\s*"([^"]+)"', text)

    for name in [*names, "someone/else"]:
        with contextlib.suppress(OSError):
            kernels.get_kernel(name, version=1, backend="cpu")

    assert names and asked_for == ["someone/else"]


def test_a_users_own_local_kernels_stay():
    own = os.environ["LOCAL_KERNELS"] = "kernels-community/bitsandbytes-mps=/mine"

    keep_bitsandbytes_off_the_hub()
    keep_bitsandbytes_off_the_hub()

    first, _ = os.environ["LOCAL_KERNELS"].split(":")
    assert first == own
