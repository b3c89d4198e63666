"""Adapters are made by PEFT and nudged, not trained, so that a test can damage them."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import stages
from support.models import CHAT_TEMPLATE, TEXT, TINY_GPT2, llama, save_to_folder, workshop_with_text
from weightline.base.errors import StageFailed
from weightline.job.stage import Params, Request, Stage, roles
from weightline.ml.evaluate.sample_text import prompt_and_completion
from weightline.ml.evaluate.samples import Prompter
from weightline.ml.export.folder import generation_config
from weightline.ml.models.loading import Loading
from weightline.ml.models.probe import PROBE_FILE, record_probe
from weightline.stages import stage_named

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(1, 13)[None]
TIED = llama(tie_word_embeddings=True)


class Settings(Params):
    objective: str = "sft"
    loading: Loading = Loading()
    lora: dict
    rewards: dict = {"format": {"weight": 0.5, "settings": {}}}


class NudgedAdapter(Stage):
    name, version, params_type = "weights", 0, Settings

    def __init__(self):
        self.damage = dict

    def consumes(self, recipe):
        return roles("dataset", "init_checkpoint")

    def request(self, recipe, inputs, context):
        return Request(Settings(lora=recipe.train.lora.model_dump(exclude_none=True)))

    def build(self, params, work):
        torch.manual_seed(0)
        base, out = params.loading.load(work.inputs["init_checkpoint"].folder()), work.out.folder
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **params.lora)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(out, save_embedding_layers=False)
        self.logits = model(IDS).logits
        save_file(record_probe(model, 280), out / PROBE_FILE)
        save_file(self.damage(load_file(out / "adapter_model.safetensors")), out / "changed")
        (out / "changed").replace(out / "adapter_model.safetensors")
        dataset = work.inputs["dataset"]
        for name in dataset.files.keys() & {"chat.json", "chat_template.jinja"}:
            shutil.copyfile(dataset.fetch(name), out / name)
        return {}


@pytest.fixture
def trainer(monkeypatch):
    trainer = NudgedAdapter()
    monkeypatch.setattr(
        stages, "stage_named", lambda n: trainer if n == "weights" else stage_named(n)
    )
    return trainer


@pytest.fixture
def workshop(tmp_path, trainer):
    return workshop_with_text(tmp_path)


def export(workshop, model=TIED, **lora):
    data = {"data": TEXT["data"]} if "from" in model else TEXT
    recipe = workshop.recipe(**data, model=model, train={"lora": {"r": 2, **lora}})
    return workshop.build(recipe, "hf_export")


@pytest.mark.parametrize(
    ("model", "lora", "stays_tied"),
    [
        (TINY_GPT2, {}, True),
        (TIED, {"target_modules": ["lm_head"]}, False),
        (TIED, {"target_modules": ["embed_tokens"]}, False),
        (TIED, {"modules_to_save": ["lm_head"]}, False),
        (TIED, {"modules_to_save": ["embed_tokens"]}, False),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_the_merged_model_and_the_kept_adapter_both_give_the_trained_logits(
    workshop, trainer, model, lora, stays_tied
):
    built = export(workshop, model, **lora)

    merged = AutoModelForCausalLM.from_pretrained(built.folder())
    base = AutoModelForCausalLM.from_pretrained(built.upstream("init_checkpoint").folder())
    assert not torch.allclose(base(IDS).logits, trainer.logits, atol=1e-3)
    assert merged.config.tie_word_embeddings == stays_tied
    assert not any("lora" in name for name in merged.state_dict())
    for loaded in (merged, PeftModel.from_pretrained(base, built.folder() / "adapter")):
        torch.testing.assert_close(loaded(IDS).logits, trainer.logits, atol=1e-4, rtol=0)


def test_a_stop_token_that_only_the_data_knows_of_is_kept():
    tokenizer = SimpleNamespace(eos_token_id=1, bos_token_id=1, pad_token_id=0, chat_template=None)

    assert generation_config({"eos_token_id": 9}, tokenizer, [7, 1])["eos_token_id"] == [1, 7, 9]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: dict(list(tensors.items())[1:]), "the adapter lacks"),
        (lambda tensors: {name: torch.empty(0) for name in tensors}, "does not fit"),
        (lambda tensors: {name: 0.9 * each for name, each in tensors.items()}, "logits differ"),
    ],
)
def test_an_adapter_that_is_not_the_trained_one_is_refused(workshop, trainer, damage, message):
    trainer.damage = damage

    with pytest.raises(StageFailed, match=message):
        export(workshop)


def test_a_child_starts_from_the_merged_weights_alone(workshop):
    parent = export(workshop)

    child = workshop.build(workshop.recipe("kid", model={"from": "recipe:tiny"}), "init_checkpoint")

    assert not any("adapter" in name for name in child.files)
    assert child.files["model.safetensors"].sha256 == parent.files["model.safetensors"].sha256
    for fact in ("Objective | sft", "LoRA | rank 2", "format (weight 0.5)", "`adapter/`"):
        assert fact in parent.fetch("README.md").read_text()


def evaluate(workshop, row, train, data=None, **sections):
    save_to_folder(workshop, "chatty", llama(vocab_size=320), chat=True)
    for name, numbers in {"train": range(4), "held": range(4, 9)}.items():
        lines = (json.dumps({key: f"{text} {n}" for key, text in row.items()}) for n in numbers)
        workshop.write(f"{name}.jsonl", "\n".join(lines))
    recipe = workshop.recipe(
        data={"files": "train.jsonl", "validation_files": "held.jsonl", **(data or {})},
        model={"from": "chatty"},
        train={"lora": {"r": 2}, "max_length": 128, **train},
        evaluate={"max_new_tokens": 2, **sections},
    )
    return workshop.build(recipe, "evaluation")


def test_the_export_is_asked_and_stops_as_it_was_trained_to(workshop):
    data = {"chat_template": CHAT_TEMPLATE.replace(": ", "> "), "system_prompt": "Be brief."}

    built = evaluate(workshop, {"question": "Why", "answer": "So"}, {"objective": "sft"}, data)

    folder = built.upstream("hf_export").folder()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stops = AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
    assert tokenizer.convert_tokens_to_ids("<|end|>") in stops
    asked = "system> Be brief.<|end|>\nuser> Why 4<|end|>\nassistant> "
    assert tokenizer.decode(Prompter(folder).encode("Why 4")) == asked
    assert built.manifest.details["samples"][0]["prompt"].rstrip() == asked.rstrip()
    scores = {name for name in built.manifest.metrics if not name.endswith("_stderr")}
    assert scores == {"validation_loss", "bits_per_byte", "train_bits_per_byte"}


def test_a_reply_is_shown_on_a_line_of_its_own(workshop):
    row = {"question": "Why", "answer": "So"}

    built = evaluate(workshop, row, {"objective": "sft"}, prompts=["Hi"])

    [sample] = built.manifest.details["samples"]
    assert prompt_and_completion(sample) == ("Hi\n", sample["completion"])


def test_after_plain_rows_no_template_is_used(workshop):
    row = {"prompt": "Why", "chosen": " So", "rejected": " No"}

    built = evaluate(workshop, row, {"objective": "dpo"}, prompts=["Hi"])

    prompter = Prompter(built.upstream("hf_export").folder())
    assert prompter.decode(prompter.encode("Hi")) == "Hi"
    [sample] = built.manifest.details["samples"]
    assert prompt_and_completion(sample) == ("Hi", sample["completion"])
    assert 0 <= built.manifest.metrics["preference_accuracy"] <= 1
