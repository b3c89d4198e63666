import math
import shutil
import tempfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig

from support.rigs import Rig
from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError, StageFailed
from weightline.engine.graph import code_versions, stages_of
from weightline.job.stage import StageRef
from weightline.ml.export.gguf import checks, llama_cpp
from weightline.ml.export.gguf.llama_cpp import LlamaCpp
from weightline.stages.gguf import STAGE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRATCH = {"data": {"files": "a.txt"}, "model": TINY_LLAMA}
TOOLS = [llama_cpp.CONVERTER, "llama-quantize", "llama-tokenize", "llama-results", "llama-server"]


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.mark.parametrize("written", [["q4_k_m", "q8_0"], ["Q8_0", "Q4_K", "q8_0"], "Q4_K_M, q8_0"])
def test_types_are_the_same_however_they_are_written(shop, written):
    assert shop.recipe(**SCRATCH, export={"gguf": written}).converter.gguf == ["q8_0", "q4_k_m"]


@pytest.mark.parametrize(
    ("written", "message"),
    [(["q4km"], r"q4km is no type .* Choose from .*q4_k_m"), (True, "should list types")],
)
def test_an_unknown_type_is_refused_with_its_line(shop, written, message):
    with pytest.raises(InputError, match=rf"tiny.yaml:\d+: export.gguf .*{message}"):
        shop.recipe(**SCRATCH, export={"gguf": written})


def test_the_key_adds_one_stage_and_changes_no_other_but_the_report(shop):
    def versions(recipe):
        version = code_versions(lambda _: recipe)
        return {each.name: version(StageRef("tiny", each.name)) for each in stages_of(recipe)}

    before = versions(shop.recipe(**SCRATCH))
    after = versions(shop.recipe(**SCRATCH, export={"gguf": ["q8_0"]}))

    assert [name for name in after if after[name] != before.get(name)] == ["gguf", "report"]


def test_a_missing_tool_is_named_with_the_fix(shop, monkeypatch):
    for name in TOOLS[1:]:
        shop.write(f"llama.cpp/build/bin/{name}", "")
    monkeypatch.setenv(llama_cpp.FOLDER_VARIABLE, str(shop.root / "llama.cpp"))

    with pytest.raises(InputError, match=r"has no convert_hf_to_gguf\.py\. Install it with"):
        STAGE.preflight(shop.recipe(**SCRATCH, export={"gguf": "q8_0"}))


def test_a_tokenizer_that_a_parent_trains_is_refused(shop, monkeypatch):
    for name in TOOLS:
        shop.write(f"bin/{name}", "")
    monkeypatch.setenv(llama_cpp.FOLDER_VARIABLE, str(shop.root))
    shop.recipe("base", **SCRATCH)

    with pytest.raises(InputError, match=r"base trains a tokenizer of its own.*tokenizer\.from"):
        STAGE.preflight(shop.recipe(model={"from": "recipe:base"}, export={"gguf": "q8_0"}))


def test_the_figures_are_those_of_their_definitions():
    expected = np.log(np.array([[0.6, 0.4], [0.2, 0.8]], np.float32))
    found = np.log(np.array([[0.3, 0.7], [0.2, 0.8]], np.float32)) + 5

    quality = checks.quality(expected, found, tokens=[1, 0])

    divergence = 0.6 * math.log(0.6 / 0.3) + 0.4 * math.log(0.4 / 0.7)
    assert quality[1:] == pytest.approx((divergence / 2, 0.5, 2), rel=1e-5)
    with pytest.raises(checks.WrongConversion, match="not finite"):
        checks.quality(expected, found * np.nan, tokens=[1, 0])


@pytest.fixture(scope="module")
def real_llama_cpp():
    with tempfile.TemporaryDirectory() as state:
        rig = Rig("llama_cpp", state)
        rig("install")
        with rig.applied():
            yield


def save_model(folder, seed=0, **tokenizer_settings):
    """A published tokenizer, and random weights that are large enough for attention to matter."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL, **tokenizer_settings)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = TINY_LLAMA["config"] | {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
    config = LlamaConfig(**sizes, initializer_range=0.2, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {"model": {"from": folder.name}, "export": {"gguf": ["q8_0", "q4_0"]}}


@pytest.fixture(scope="module")
def made(real_llama_cpp, tmp_path_factory):
    """The report of a recipe with GGUF files, and those files."""
    shop = Workshop(tmp_path_factory.mktemp("gguf"))
    sections = save_model(shop.root / "given")
    sections["export"]["gguf"].append("f32")
    recipe = shop.recipe(**sections, evaluate={"max_new_tokens": 1})
    return shop.build(recipe, "report"), shop.build(recipe, "gguf")


@pytest.mark.servers
@pytest.mark.xdist_group("gguf")
class TestInLlamaCpp:
    def test_each_file_is_made_and_the_coarser_loses_more(self, made):
        report, gguf = made
        figures = gguf.manifest.metrics

        assert set(gguf.files) == {"model-f32.gguf", "model-q8_0.gguf", "model-q4_0.gguf"}
        assert figures["f32.kl_divergence"] < 1e-5 < figures["q8_0.kl_divergence"]
        assert figures["q8_0.kl_divergence"] < figures["q4_0.kl_divergence"] < 0.5
        assert figures["f32.bytes"] > figures["q8_0.bytes"] > figures["q4_0.bytes"]
        assert gguf.manifest.details["warnings"] == []
        assert f"{figures['q4_0.kl_divergence']:.4f}" in report.fetch("report.md").read_text()

    @pytest.mark.parametrize(
        ("other", "message"),
        [
            ({"seed": 1}, "its logits are off by"),
            ({"add_prefix_space": True}, "it has the tokens"),
            ({"chat_template": "{{ messages[0].content }}"}, "it lacks the export's chat template"),
        ],
    )
    def test_the_file_of_another_model_fails(self, made, shop, monkeypatch, other, message):
        converted = made[1].fetch("model-f32.gguf")
        monkeypatch.setattr(LlamaCpp, "convert", lambda _, __, to, ___: shutil.copy(converted, to))
        monkeypatch.setattr(STAGE, "preflight", lambda _: None)
        recipe = shop.recipe(**save_model(shop.root / "given", **other))

        with pytest.raises(StageFailed, match=message):
            shop.build(recipe, "gguf")

    def test_another_prompt_and_a_token_that_does_not_stop_are_named(self, made, monkeypatch):
        monkeypatch.setenv("LLAMA_API_KEY", "of-the-users-own-server")
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        tokenizer.chat_template += "<think>"
        ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<issue_closed>"])

        with LlamaCpp.find("It").serving(made[1].fetch("model-q8_0.gguf"), threads=1) as ask:
            rendering, stopping = checks.serving_differences(ask, tokenizer, ends)

        assert "renders a conversation otherwise" in rendering and "think" in rendering
        assert "does not stop at <issue_closed>" in stopping

    def test_gpt2_converts_with_its_masks_and_odd_vocabulary(
        self, real_llama_cpp, shop, monkeypatch
    ):
        monkeypatch.setattr(STAGE, "preflight", lambda _: None)
        folder, tokenizer = shop.root / "given", AutoTokenizer.from_pretrained(SMOL)
        tokenizer.save_pretrained(folder)
        torch.manual_seed(0)
        sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 62, "n_ctx": 62}
        config = GPT2Config(vocab_size=len(tokenizer) + 1, bos_token_id=1, eos_token_id=2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 62, 62).tril()}
        save_file(load_file(folder / "model.safetensors") | mask, shop.root / "masked")
        (shop.root / "masked").replace(folder / "model.safetensors")

        gguf = shop.build(shop.recipe(model={"from": "given"}, export={"gguf": "f32"}), "gguf")

        assert gguf.manifest.metrics["f32.kl_divergence"] < 1e-5
        assert mask.keys() < load_file(gguf.upstream("hf_export").fetch("model.safetensors")).keys()

    def test_an_unknown_family_is_refused_before_training(self, real_llama_cpp, shop):
        model = {"architecture": "opt", "depth": 1}
        sections = {"model": model, "tokenizer": {"from": SMOL}, "export": {"gguf": "q8_0"}}

        with pytest.raises(InputError, match=r"this opt model.*OPTForCausalLM is not supported"):
            STAGE.preflight(shop.recipe(**SCRATCH | sections))
