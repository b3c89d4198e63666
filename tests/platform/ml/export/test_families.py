"""Each family goes through SFT to an export that whatever serves its base can serve."""

import json
import re
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from support.families import FAMILIES, class_of, save_family, tensors_in, tiny_model
from support.stages import Workshop
from support.tuning import train_here
from weightline.base.errors import InputError, StageFailed
from weightline.ml.models import restore
from weightline.ml.models.dimensions import Dimensions
from weightline.ml.models.loading import load_model
from weightline.ml.train.lora import lora_config
from weightline.ml.train.workload import Workload
from weightline.stages.hf_export import HfExport

TOWER = re.compile("vis(ion|ual)|projector")
ROUTER = re.compile(r"mlp\.(gate|router|shared_expert_gate)\.")


@pytest.fixture
def workshop(tmp_path):
    workshop = Workshop(tmp_path)
    rows = (
        {
            "messages": [
                {"role": "user", "content": f"{n}?"},
                {"role": "assistant", "content": f"{n}!"},
            ]
        }
        for n in range(10)
    )
    lines = [json.dumps(row) for row in rows]
    workshop.write("rows.jsonl", "\n".join(lines[:8]))
    workshop.write("held.jsonl", "\n".join(lines[8:]))
    return workshop


def tune(workshop, name="tuned", model=None, stage="hf_export", **train):
    recipe = workshop.recipe(
        name,
        data={"files": "rows.jsonl", "validation_files": "held.jsonl"},
        model={"from": "./base"} | (model or {}),
        train={
            "objective": "sft",
            "max_steps": 2,
            "global_batch_size": 2,
            "learning_rate": 0.01,
            "warmup_steps": 0,
        }
        | train,
        evaluate={"max_new_tokens": 2},
    )
    return train_here(workshop, recipe, stage)


def changed_tensors(base, export):
    """It also holds the export to the base's names and precision."""
    before, after = tensors_in(base), tensors_in(export)
    assert {n: t.dtype for n, t in after.items()} == {n: t.dtype for n, t in before.items()}
    return {name for name in before if not torch.equal(before[name], after[name])}


def add_tensors(folder, more):
    file = folder / "model.safetensors"
    save_file({n: t.clone() for n, t in (load_file(file) | more).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_is_its_base_with_trained_weights(workshop, family, lora):
    base = save_family(family, workshop.root / "base")

    built = tune(workshop, lora=lora)

    export = built.folder()
    model, found = class_of(family).from_pretrained(export, output_loading_info=True)
    assert not any(found.values())
    assert (model.config.architectures, model.dtype) == ([FAMILIES[family][0]], torch.bfloat16)
    processor = "preprocessor_config.json"
    assert (export / processor).exists() == (base / processor).exists()
    changed = changed_tensors(base, export)
    assert any("o_proj" in name for name in changed)
    assert not any(map(TOWER.search, changed))
    if lora is not None:
        assert not any(map(ROUTER.search, changed))
        for part in ("gate", "down"):
            experts = {
                name for name in tensors_in(base) if re.search(rf"\.experts\..*{part}", name)
            }
            assert bool(experts & changed) == bool(experts)
        adapter = load_file(export / "adapter/adapter_model.safetensors")
        assert not any(map(TOWER.search, adapter))
        shape = Dimensions(**built.upstream("init_checkpoint").manifest.details["shape"])
        lora = built.upstream("weights").manifest.params["lora"]
        planned = Workload(
            dimensions=shape, length=8, global_batch=2, micro_batch=2, lora=lora
        ).trained
        # A plan leaves out what lies outside the layers, as one projection of Gemma 4 does.
        assert planned == pytest.approx(sum(each.numel() for each in adapter.values()), rel=0.04)


def test_a_child_keeps_what_transformers_never_loads_and_is_evaluated(workshop):
    base = save_family("Qwen3.5", workshop.root / "base")
    add_tensors(base, {"mtp.fc.weight": torch.randn(32, 64)})
    tune(workshop, lora={})

    scored = tune(workshop, "child", {"from": "recipe:tuned"}, "evaluation")

    export = scored.upstream("hf_export").folder()
    assert not any(re.search("mtp|visual", name) for name in changed_tensors(base, export))
    assert (export / "preprocessor_config.json").exists()
    assert scored.manifest.metrics["bits_per_byte"] > 0


def test_a_sharded_model_with_no_causal_class_is_evaluated(workshop):
    base = save_family("Mistral 3", workshop.root / "base", shard_size="30KB")

    scored = tune(workshop, stage="evaluation")

    assert changed_tensors(base, scored.upstream("hf_export").folder())
    assert scored.manifest.details["samples"]


def test_a_stored_tied_head_follows_its_embedding(workshop):
    base = save_family("Qwen3", workshop.root / "base")
    add_tensors(base, {"lm_head.weight": tensors_in(base)["model.embed_tokens.weight"]})

    after = tensors_in(export := tune(workshop).folder())

    assert "lm_head.weight" in changed_tensors(base, export)
    assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])


def test_a_named_dtype_is_exported_without_training_again(workshop):
    save_family("Llama 3", workshop.root / "base")

    rounded = tune(workshop, learning_rate=1e-6)
    exact = tune(workshop, model={"dtype": "float32"}, learning_rate=1e-6)

    assert rounded.manifest.inputs["weights"] == exact.manifest.inputs["weights"]
    assert {each.dtype for each in tensors_in(exact.folder()).values()} == {torch.float32}
    assert "Rounding to the base's precision" in str(workshop.events)


def test_an_export_that_lost_a_small_training_is_refused(workshop, monkeypatch):
    save_family("Llama 3", workshop.root / "base")
    write = restore._write

    def untrained(plan, *others):
        return write(
            {n: restore._Planned(e.before, e.dtype, e.shard) for n, e in plan.items()}, *others
        )

    monkeypatch.setattr(restore, "_write", untrained)
    with pytest.raises(StageFailed, match="by more than rounding"):
        tune(workshop, learning_rate=1e-4)


def test_a_rounded_export_that_lost_a_small_adapter_is_refused(workshop):
    save_family("Llama 3", workshop.root / "base")

    with (
        mock.patch("weightline.ml.models.adapters._merged", lambda base, adapter: base),
        pytest.raises(StageFailed, match="its logits differ"),
    ):
        tune(workshop, lora={}, learning_rate=1e-4)


def test_a_rounded_export_with_a_wrong_config_is_refused(workshop, monkeypatch):
    save_family("Llama 3", workshop.root / "base")
    right = restore._restored_config
    monkeypatch.setattr(restore, "_restored_config", lambda *a: right(*a) | {"rms_norm_eps": 1.0})

    with pytest.raises(StageFailed, match="its logits differ"):
        tune(workshop)


@pytest.mark.parametrize(
    ("family", "dtype", "was_right"),
    [
        ("Llama 3", torch.float32, True),
        ("Llama 3", torch.bfloat16, False),
        ("Qwen3.5", torch.float32, False),
    ],
)
def test_only_a_wrong_export_of_an_earlier_release_is_rebuilt(workshop, family, dtype, was_right):
    base = save_family(family, workshop.root / "base", dtype)
    (base / "preprocessor_config.json").unlink(missing_ok=True)
    with mock.patch.object(HfExport, "_like_source", lambda self, request, *_: request):
        before = tune(workshop).manifest

    after = tune(workshop).manifest

    assert (after.key == before.key, after.digest == before.digest) == (was_right, was_right)
    assert after.inputs["weights"] == before.inputs["weights"]


@pytest.mark.parametrize("family", ["DeepSeek V3", "gpt-oss"])
def test_a_deep_mixtures_adapter_loads_again_and_takes_dropout(workshop, family):
    """From twenty targets on, PEFT shortens their names, and reads some as the experts'."""
    base = save_family(family, workshop.root / "base", num_hidden_layers=5)

    export = tune(workshop, lora={"r": 2, "lora_dropout": 0.5})
    without = tune(workshop, lora={"r": 2}, stage="weights")

    adapted = PeftModel.from_pretrained(load_model(base, dtype="auto"), export.folder() / "adapter")
    assert any("experts" in name for name, _ in adapted.named_parameters() if "lora" in name)
    name = "adapter_model.safetensors"
    assert export.upstream("weights").files[name].sha256 != without.files[name].sha256


@pytest.mark.parametrize(("family", "was_right"), [("Gemma 3", True), ("gpt-oss", False)])
def test_only_an_adapter_that_missed_experts_is_trained_again(workshop, family, was_right):
    save_family(family, workshop.root / "base")
    with (
        mock.patch("weightline.stages.weights.needs_other_targets", return_value=False),
        mock.patch("weightline.ml.train.lora._with_experts", lambda settings, model: settings),
    ):
        before = tune(workshop, lora={}, stage="weights").manifest

    assert (tune(workshop, lora={}, stage="weights").manifest.key == before.key) == was_right


def test_a_deep_mixtures_experts_can_stay_frozen(workshop):
    base = save_family("GLM", workshop.root / "base", num_hidden_layers=5)

    changed = changed_tensors(base, tune(workshop, lora={"target_parameters": []}).folder())

    assert changed
    assert not any(".experts." in name for name in changed)


def test_a_layer_for_predicting_ahead_is_kept_and_no_other_stray_one(workshop):
    base = save_family("DeepSeek V3", workshop.root / "base", num_nextn_predict_layers=1)
    add_tensors(base, {"model.layers.2.eh_proj.weight": torch.randn(32, 64)})

    assert "model.layers.2.eh_proj.weight" not in changed_tensors(base, tune(workshop).folder())
    add_tensors(base, {"model.layers.3.eh_proj.weight": torch.randn(32, 64)})
    with pytest.raises(InputError, match=r"unexpected: model\.layers\.3"):
        tune(workshop)


def test_dora_is_refused_for_fused_experts_with_a_way_out():
    settings = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear", "use_dora": True}

    with pytest.raises(InputError, match=r"use_dora can't.*target_parameters: \[\]"):
        lora_config(settings, tiny_model("gpt-oss"))
    assert lora_config(settings | {"target_parameters": []}, tiny_model("gpt-oss")).use_dora
