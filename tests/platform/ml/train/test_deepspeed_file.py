import codecs
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.lab import merged
from weightline.base.errors import InputError
from weightline.engine.graph import build_order
from weightline.engine.plan import decide, decide_by_key, make_plan
from weightline.engine.resolver import Resolver, training_fingerprint
from weightline.job.stage import StageRef
from weightline.ml.train.strategies.choice import Strategy

WEIGHTS = StageRef("tiny", "weights")
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale_window": 1000},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 5e8},
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "steps_per_print": 10,
}
OFFLOADING = {
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
        "offload_param": {"device": "cpu", "pin_memory": False},
    },
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
}


def use_file(lab, content, **changes):
    lab.write("ds.json", json.dumps(content, indent=1) if isinstance(content, dict) else content)
    lab.recipe(**merged({"compute": {"strategy": "ds.json", "gpus_per_node": 0}}, changes))


def task(lab):
    resolver = Resolver(lab.project)
    return decide_by_key(resolver, resolver.resolve(WEIGHTS)).task()


def test_neither_a_strategy_nor_a_file_of_auto_values_enters_the_key(lab):
    def identity():
        return task(lab).key, training_fingerprint(lab.project.recipe("tiny"))

    plain = identity()

    for strategy in ("fsdp", "zero1", "zero3-offload"):
        lab.recipe(compute={"strategy": strategy})
        assert identity() == plain
    use_file(lab, ALL_AUTO)
    assert identity() == plain


@pytest.mark.parametrize("gpus", [0, 2])
def test_on_gpus_zero_overlaps_its_reductions_and_pins_what_it_offloads(lab, gpus):
    def zero(strategy):
        lab.recipe(compute={"strategy": strategy, "gpus_per_node": gpus})
        return task(lab).options["deepspeed"]["zero_optimization"]

    use_file(lab, OFFLOADING)
    offloading, own = zero("zero3-offload"), zero("ds.json")

    assert zero("zero2").get("overlap_comm", False) == bool(gpus)
    for part in ("offload_optimizer", "offload_param"):
        assert (offloading[part]["pin_memory"], own[part]["pin_memory"]) == (bool(gpus), False)


def test_a_files_optimizer_schedule_clipping_and_precision_enter_the_key(lab):
    keys, fingerprints = set(), set()
    literals = [
        {},
        {"gradient_clipping": 0.3},
        {"bf16": {"enabled": True}},
        {"optimizer": {"type": "AdamW"}},
        {"optimizer": {"type": "Adam"}},
        {"optimizer": {"type": "Adam", "params": {"betas": [0.8, 0.9]}}},
        {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}},
        {"scheduler": {"type": "WarmupLR"}},
        {"data_types": {"grad_accum_dtype": "bf16"}},
    ]
    for literal in literals:
        use_file(lab, merged(ALL_AUTO, literal))
        keys.add(task(lab).key)
        fingerprints.add(training_fingerprint(lab.project.recipe("tiny")))

    assert len(keys) == len(fingerprints) == len(literals)


def test_a_setting_has_the_same_key_in_the_file_as_in_the_recipe(lab):
    use_file(lab, {"gradient_clipping": 2})
    from_file = task(lab).key

    lab.recipe(train={"max_grad_norm": 2.0})

    assert task(lab).key == from_file


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t"),
    ],
)
def test_a_file_travels_in_the_task_however_it_was_saved(lab, saved):
    use_file(lab, saved(json.dumps(OFFLOADING, indent=2)))

    made = task(lab)

    assert made.options["strategy"] == "zero3-offload"
    assert made.options["deepspeed"]["zero_optimization"] == OFFLOADING["zero_optimization"]
    assert made.params["arguments"].items() >= {"bf16": True, "max_grad_norm": 1.0}.items()


@pytest.mark.parametrize(
    "literal", [{"train_micro_batch_size_per_gpu": 2}, {"gradient_accumulation_steps": 4}]
)
def test_a_files_micro_batch_is_used_and_can_still_be_halved(lab, literal):
    use_file(lab, literal)

    options = task(lab).options

    assert options["micro_batch_size"] == 2
    assert {options["deepspeed"][key] for key in literal} == {"auto"}


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        ({}, {"compute": {"strategy": "zero4"}}, r"tiny.yaml:\d+: .*zero3-offload or a DeepSpeed"),
        ({}, {"compute": {"strategy": "no.json"}}, r"tiny.yaml:\d+: .*no.json, but there is no"),
        ('{\n"a": 1\n"b": 2\n}', {}, "ds.json:3: is not valid JSON"),
        ("", {}, "ds.json:1: is not valid JSON"),
        ("[]", {}, "ds.json:1: should hold one JSON object"),
        (b'{"a": "\xff"}', {}, "ds.json:1: is not UTF-8"),
        ({"bf16": True}, {}, "ds.json:2: bf16 should hold keys"),
        ({"zero_optimization": {"stage": 4}}, {}, "ds.json:3: .*stage should be 0, 1, 2 or 3"),
        ({"gradient_clipping": "high"}, {}, "ds.json:2: .*no value for train.max_grad_norm"),
        (
            {"gradient_clipping": 1.0},
            {"train": {"max_grad_norm": 0.5}},
            r"ds.json:2: gradient_clipping is 1.0, but train.max_grad_norm is 0.5 \(recipes/tiny",
        ),
        (
            {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}},
            {},
            "ds.json:5: optimizer.params.lr is 0.5, but train.learning_rate is 0.01",
        ),
        (
            {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 7}}},
            {},
            "is 7, but train.max_steps is 20",
        ),
        (
            {"scheduler": {"type": "WarmupLR"}},
            {"train": {"lr_scheduler_type": "linear"}},
            "scheduler would override train.lr_scheduler_type",
        ),
        ({"train_batch_size": 64}, {}, "ds.json:2: train_batch_size is 64, but .* make it 8"),
        (
            {"train_micro_batch_size_per_gpu": 4},
            {"compute": {"micro_batch_size": 2}},
            "is 4, but .* make it 2",
        ),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "autotp_size is not supported"),
        ({"fp16": {"enabled": True}}, {}, "ds.json:3: fp16.enabled under zero0 needs a GPU"),
        ({"optimizer": {"type": "Lamb"}}, {}, "optimizer.type is Lamb, which needs a GPU"),
        (
            {},
            {"compute": {"strategy": "fsdp"}, "train": {"fp16": True}},
            "train.fp16 under fsdp needs a GPU",
        ),
    ],
)
def test_a_bad_strategy_is_refused_before_anything_is_built(empty_lab, content, changes, message):
    use_file(empty_lab, content, **changes)
    resolver = Resolver(empty_lab.project)

    with pytest.raises(InputError, match=message):
        make_plan(resolver, build_order(resolver.recipe, "tiny"))
        decide(resolver, WEIGHTS).preflight()


NAMES = "optimizer scheduler params type lr betas bf16 enabled zero_optimization stage"
KEYS = st.sampled_from([*NAMES.split(), "offload_optimizer", "gradient_accumulation_steps"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, -1, 0.5, "auto", "3", "Adam", [], [0.9, 0.99]]),
    lambda inner: st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_file_gives_a_config_or_a_message(empty_lab, content):
    use_file(empty_lab, content)

    try:
        strategy = Strategy(empty_lab.project.recipe("tiny"))
        strategy.micro_batch_size(8, 32, 2)
    except InputError as error:
        assert str(error).startswith("ds.json:")
    else:
        assert strategy.deepspeed_config()["zero_optimization"]["stage"] in range(4)
