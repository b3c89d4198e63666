"""Keeps libraries from fetching kernels, which are code, from the hub unless a recipe asks.

tests/trust/test_hub_kernels.py fails when a library changes a name that this relies on.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from weightline.base.errors import InputError

_OF_BITSANDBYTES = (
    "kernels-community/quantization-bitsandbytes",
    "kernels-community/bitsandbytes-mps",
)


def keep_bitsandbytes_off_the_hub() -> None:
    """It has no switch, and fetches on import. Sent to an empty place, it uses its own kernels."""
    given = os.environ.get("LOCAL_KERNELS", "")
    added = [f"{name}={os.devnull}" for name in _OF_BITSANDBYTES if f"{name}=" not in given]
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [given, *added]))
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_is_no_advice_to_fetch)


def _is_no_advice_to_fetch(record: logging.LogRecord) -> bool:
    return "kernels-community" not in str(record.msg)


@contextlib.contextmanager
def only_requested_kernels(attention: str | None, trust_remote_code: bool) -> Iterator[None]:
    """Around the loading of a model. `attention` is the recipe's `model.attn_implementation`."""
    if trust_remote_code:
        yield
        return
    from unittest import mock

    from transformers.integrations import hub_kernels

    # It stays set, since some layers fetch theirs only when they first run.
    os.environ["USE_HUB_KERNELS"] = "NO"
    fetch, asked = hub_kernels.get_kernel_hub, attention or ""

    def fetch_if_requested(name: str, **options: Any) -> Any:
        if name in asked or ("flash_attention" in asked and "flash" in name):
            return fetch(name, **options)
        raise InputError(
            f"The model needs {name}, which is code on the hub. "
            "Read it, then set model.trust_remote_code."
        )

    # Attention and some quantized formats ignore the variable.
    with mock.patch.object(hub_kernels, "get_kernel_hub", fetch_if_requested):
        yield
