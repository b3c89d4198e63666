"""The FLOPs behind `mfu` and `plan`'s hours, against torch's count of real steps."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.stages import Workshop
from support.tuning import train_here
from weightline.engine.estimate.duration import pace_by_flops
from weightline.job.build_context import RankInfo
from weightline.ml.models.architecture import Architecture
from weightline.ml.models.dimensions import dimensions_at_depth, dimensions_of
from weightline.ml.objectives import OBJECTIVES
from weightline.ml.train.callbacks.metrics import TrainingMetrics
from weightline.ml.train.flops import flops_per_token
from weightline.ml.train.rank_agreement import Peers
from weightline.ml.train.workload import Workload
from weightline.recipe.gpus import Gpu

# The head is under 2% of these.
WIDE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE |= {"num_key_value_heads": 2, "intermediate_size": 4096}
# Here it, attention and the layers each take a good part.
THIN = WIDE | {"intermediate_size": 64}
EXPERTS = WIDE | {"num_local_experts": 4, "num_experts_per_tok": 1}
LORA = {"lora": {"r": 4}}
GRPO = {"objective": "grpo", "rewards": {"format": 1}, "num_generations": 2}
GRPO |= {"max_completion_length": 4}
PROMPT, ANSWER, BATCH, STEPS = 40, 12, 2, 2


def product(_, left, right, *__, **___):
    return 2 * torch.Size(left).numel() * right[-1]


UNKNOWN_TO_TORCH = {
    torch.ops.aten.addmm_: product,
    torch.ops.aten._grouped_mm: lambda *shapes, **others: product(None, *shapes),
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A letter is a token, so that rows have one length and need no padding."""
    shop, letters = Workshop(tmp_path_factory.mktemp("flops")), random.Random(0)

    def text(length):
        return "".join(letters.choices([chr(code) for code in range(33, 127)], k=length))

    rows = {
        "pretrain": lambda _: {"text": text(200)},
        "sft": lambda _: {"prompt": text(PROMPT), "completion": text(ANSWER)},
        "dpo": lambda _: {"prompt": text(PROMPT), "chosen": text(ANSWER), "rejected": text(ANSWER)},
        "kto": lambda n: {"prompt": text(PROMPT), "completion": text(ANSWER), "label": n % 2 == 0},
        "grpo": lambda _: {"prompt": text(PROMPT)},
        "uneven": lambda n: {"prompt": text(2), "chosen": text(60), "rejected": text(2 + n)},
    }
    for name, row in rows.items():
        shop.write(f"{name}.jsonl", "".join(json.dumps(row(n)) + "\n" for n in range(8)))
    return shop


def counted_and_reported(shop, train, config=WIDE, file=None, attention="eager"):
    architecture = "mixtral" if "num_local_experts" in config else "llama"
    recipe = shop.recipe(
        data={"files": f"{file or train['objective']}.jsonl", "validation": 0},
        tokenizer={"vocab_size": 260},
        model={"architecture": architecture, "config": config, "attn_implementation": attention},
        train={"max_length": 128, "global_batch_size": BATCH, "max_steps": STEPS} | train,
    )
    counter, counts = FlopCounterMode(display=False, custom_mapping=UNKNOWN_TO_TORCH), []
    charge = TrainingMetrics.charge

    def at_a_steps_end(metrics, account):
        counts.extend([counter.get_total_flops()] * (account == "steps"))
        return charge(metrics, account)

    def from_the_first_step(metrics, *args, begin=TrainingMetrics.on_train_begin, **others):
        counter.__enter__()
        return begin(metrics, *args, **others)

    with (
        mock.patch.object(TrainingMetrics, "on_train_begin", from_the_first_step),
        mock.patch.object(TrainingMetrics, "charge", at_a_steps_end),
    ):
        try:
            weights = train_here(shop, recipe).manifest
        finally:
            counter.__exit__(None, None, None)
    return counts[-1], weights.metrics["model_tflops"] * weights.details["step_seconds"] * 1e12


@pytest.mark.parametrize(
    ("train", "config"),
    [
        ({"objective": "pretrain"}, THIN),
        ({"objective": "pretrain"} | LORA, THIN | {"num_hidden_layers": 6}),
        ({"objective": "pretrain"}, EXPERTS),
        ({"objective": "sft"} | LORA, WIDE),
        ({"objective": "dpo"} | LORA, WIDE),
        ({"objective": "kto"}, WIDE),
        (GRPO, WIDE),
        (GRPO | {"beta": 0.1, "num_iterations": 2}, WIDE),
    ],
    ids=["dense", "LoRA", "experts", "SFT", "DPO", "KTO", "GRPO", "GRPO that reuses"],
)
def test_the_reported_flops_are_those_that_torch_counts(shop, train, config):
    counted, reported = counted_and_reported(shop, train, config)

    assert reported == pytest.approx(counted, rel=0.03)


def test_recomputing_and_padding_are_work_but_not_useful_work(shop):
    dpo = {"objective": "dpo"}
    counted, reported = counted_and_reported(shop, dpo, file="uneven")
    recomputing = dpo | {"activation_checkpointing": True, "learning_rate": 1e-5}  # Another key.
    counted_then, reported_then = counted_and_reported(shop, recomputing, file="uneven")

    assert reported < 0.65 * counted < 0.6 * counted_then
    assert reported_then == pytest.approx(reported)


def test_the_plans_flops_have_a_padded_pairs_prompt_twice_and_the_recomputing(shop):
    train = {"objective": "dpo", "gradient_checkpointing": True, "learning_rate": 2e-5}
    counted, _ = counted_and_reported(shop, train)
    dataset = shop.build(shop.recipe(), "dataset").manifest.metrics
    work = Workload(
        dimensions_of(Architecture(model_type="llama", config=WIDE).skeleton(260)),
        128,
        BATCH,
        cost=OBJECTIVES["dpo"].cost({}),
        arguments=train,
        eager_attention=True,
        repeated_share=dataset["train_repeated_tokens"] / dataset["train_tokens"],
    )

    mean_length = dataset["train_tokens"] / dataset["train_examples"]
    pace = pace_by_flops(work, mean_length, Gpu("one FLOP a second", None, 1e-12, utilization=1))

    # Torch stops recomputing before a layer's last product, whose result nothing needs.
    assert counted < STEPS * pace.step_seconds < 1.1 * counted


def test_a_shared_prompt_and_a_reference_that_is_read_once_count_once(shop):
    train = {"objective": "dpo", "max_steps": 8}
    counted, reported = counted_and_reported(shop, train, attention="sdpa")
    dataset = shop.build(shop.recipe(), "dataset").manifest.metrics
    dimensions = dimensions_of(Architecture(model_type="llama", config=WIDE).skeleton(260))
    work = Workload(dimensions, 128, BATCH, cost=OBJECTIVES["dpo"].cost({}), epochs=2)
    work = replace(work, repeated_share=dataset["train_repeated_tokens"] / dataset["train_tokens"])

    mean_length = dataset["train_tokens"] / dataset["train_examples"]
    pace = pace_by_flops(work, mean_length, Gpu("one FLOP a second", None, 1e-12, utilization=1))

    assert reported == pytest.approx(counted, rel=0.03)
    assert 8 * pace.step_seconds == pytest.approx(counted, rel=0.05)


def test_a_prompt_that_its_completions_share_counts_once(shop):
    counted, reported = counted_and_reported(shop, GRPO | {"beta": 0.1}, attention="sdpa")

    assert reported == pytest.approx(counted, rel=0.03)


def test_a_token_at_depth_20_takes_the_flops_that_nanochat_counts():
    work = Workload(dimensions_at_depth(20, 65_536), 2048, 256)

    assert flops_per_token(work, 2048) == 3_491_758_080


@pytest.mark.parametrize("saved", [{"flops": 60e12}, {}], ids=["now", "0.1.0"])
def test_after_a_resume_only_seconds_whose_flops_were_counted_enter_the_rate(saved):
    setup, peers, state = mock.MagicMock(), Peers(), mock.Mock(global_step=4)
    setup.work.rank_info, setup.params.lora = RankInfo(), None
    setup.work.inputs["init_checkpoint"].manifest.details = {
        "shape": dimensions_at_depth(1, 300).model_dump()
    }
    resumed = mock.Mock(metrics={"tokens": 9, "step_seconds": 30.0} | saved)
    trainer = mock.Mock()
    metrics = TrainingMetrics(trainer, setup, peers, resumed)

    with (
        mock.patch("weightline.ml.train.callbacks.metrics.useful_flops", return_value=20e12),
        mock.patch.object(metrics, "charge", return_value=10.0),
    ):
        setup.objective.tokens_in.return_value = 3
        trainer.compute_loss(None, {})
        for callback in (peers, metrics):
            callback.on_step_end(None, state, mock.Mock())

    assert metrics.overall_utilization() == {"model_tflops": 2}


def test_packed_examples_attend_only_within_themselves():
    labels = torch.tensor([[-100, 1, 1, -100, 1, -100]])
    batch = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 0]]), "labels": labels, "token_count": 5}

    sequences = OBJECTIVES["sft"].sequences_in(batch)

    assert (sequences.tokens, sequences.pairs, sequences.scored) == (5, 3**2 + 2**2, 3)


def test_experts_that_are_modules_count_as_those_that_are_fused():
    model = Architecture(model_type="mixtral", config=EXPERTS).skeleton(260)
    fused = dimensions_of(model)
    for layer in model.model.layers:
        sizes = (16, 4096), (16, 4096), (4096, 16)
        layer.mlp.experts = torch.nn.ModuleList(
            torch.nn.ModuleDict(
                {f"w{n}": torch.nn.Linear(*size, False) for n, size in enumerate(sizes)}
            )
            for _ in range(4)
        )

    assert dimensions_of(model).multiplied == fused.multiplied < 0.3 * fused.parameters
