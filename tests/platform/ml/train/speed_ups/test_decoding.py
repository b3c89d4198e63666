import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from support.architectures import VOCABULARY, some_tokens, tiny
from weightline.ml.train.library_internals import packed_linear
from weightline.ml.train.speed_ups import decoding, packed_weights
from weightline.ml.train.speed_ups.architectures import FLATTENED
from weightline.ml.train.speed_ups.decoding import decode_faster, with_faster_loop

# Rows 0, 2 and 4 are one prompt. Row 3 has the tokens of row 1, but none of them is padding.
IDS = some_tokens(3, 6)[[0, 1, 0, 1, 0, 2]]
MASK = (torch.arange(6) >= torch.tensor([0, 2, 0, 0, 0, 4])[:, None]).long()
STOP = 1
ENDS = torch.tensor([2, 7, 9, 1, 5, 9])
SAMPLING = {"do_sample": True, "top_k": 0, "eos_token_id": [STOP], "pad_token_id": 0}


def scores_along_a_script(generate, ends=ENDS, mask=MASK, **options):
    """Makes each row write tokens of its own, up to its end. Returns them and their scores."""
    script, seen = some_tokens(len(IDS), int(ends.max())).clamp(min=STOP + 1), []
    script[range(len(IDS)), ends - 1] = STOP

    def follow(input_ids, scores):
        step = input_ids.shape[1] - IDS.shape[1]
        seen.append(scores[step < ends].log_softmax(-1))
        return torch.full_like(scores, -torch.inf).scatter(1, script[:, step, None], 0)

    config = GenerationConfig(**SAMPLING | {"max_new_tokens": script.shape[1]} | options)
    written = generate(
        input_ids=IDS, attention_mask=mask, generation_config=config, logits_processor=[follow]
    )
    return written, torch.cat(seen)


def assert_scores_alike(model, **options):
    ours = scores_along_a_script(with_faster_loop(model), **options)
    model.config.output_router_logits = False
    theirs = scores_along_a_script(model.generate, **options)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def shapes_read(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: shapes.append(tuple(inputs[0].shape))
    )
    return shapes


@pytest.mark.parametrize("model_type", sorted(FLATTENED))
def test_each_token_has_the_probability_that_transformers_gives_it(model_type):
    assert_scores_alike(tiny(model_type))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"suppress_tokens": [3], "min_new_tokens": 3},
        {"mask": torch.ones_like(MASK)},
        {"max_new_tokens": 4},
        {"ends": ENDS * 9},
    ],
    ids=["penalties", "bans", "no padding", "cut off", "beyond the cache's spare positions"],
)
def test_options_and_lengths_change_no_probability(options):
    assert_scores_alike(tiny("llama"), **options)


def test_a_prompt_is_read_once_and_a_row_that_has_ended_not_at_all():
    shapes = shapes_read(model := tiny("llama"))

    scores_along_a_script(with_faster_loop(model))

    assert shapes == [(4, 6), *((rows, 1) for rows in (5, 4, 4, 4, 3, 3, 2, 2))]


def test_under_dropout_each_row_reads_its_prompt_with_noise_of_its_own():
    shapes = shapes_read(model := tiny("gpt2").train())

    scores_along_a_script(with_faster_loop(model))

    assert shapes[0] == IDS.shape


def test_tokens_are_drawn_as_often_as_the_options_make_them_likely():
    model, rows = tiny("llama"), 20_000
    best = (model(IDS[:1]).logits[0, -1] / 2).topk(5)
    expected = torch.zeros(VOCABULARY).scatter(0, best.indices, best.values.softmax(-1))

    torch.manual_seed(0)
    options = SAMPLING | {"temperature": 2.0, "top_k": 5, "max_new_tokens": 1}
    drawn = with_faster_loop(model)(IDS[:1].expand(rows, -1), **options)[:, -1]

    shares = drawn.bincount(minlength=VOCABULARY) / rows
    torch.testing.assert_close(shares, expected, atol=0.01, rtol=0)
    assert (shares > 0).sum() == 5


def test_a_model_that_has_diverged_writes_nothing():
    model = tiny("llama")
    model.lm_head.weight.data[3] = torch.nan

    with pytest.raises(RuntimeError, match="probability tensor"):
        with_faster_loop(model)(IDS, max_new_tokens=1, **SAMPLING)


BY_LENGTH = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "changes", "of_model", "of_call"),
    [
        ("llama", {}, {"num_beams": 2}, {}),
        ("llama", {}, {}, {"num_beams": 2}),
        ("llama", {}, {}, {"generation_config": GenerationConfig(guidance_scale=2.0)}),
        ("llama", {}, {}, {"cache_implementation": "static"}),
        ("llama", {}, {}, {"use_cache": False}),
        ("llama", {}, {}, {"position_ids": MASK.cumsum(-1)}),
        ("llama", {"rope_parameters": BY_LENGTH}, {}, {}),
        ("gpt_neox", {}, {}, {}),
    ],
)
def test_what_the_loop_does_not_know_is_left_to_transformers(
    monkeypatch, model_type, changes, of_model, of_call
):
    model = tiny(model_type, **changes)
    model.generation_config.update(**of_model)
    monkeypatch.setattr(decoding, "_decode", None)

    written = with_faster_loop(model)(IDS, attention_mask=MASK, max_new_tokens=2, **of_call)

    assert written.shape == (6, 8)


def test_a_rank_whose_rows_have_ended_goes_on_as_long_as_another_does(monkeypatch):
    others_go_on = iter([True] * 11 + [False])
    monkeypatch.setattr(decoding, "_any_rank_goes_on", lambda own, _: next(others_go_on) or own)
    shapes, generate = shapes_read(model := tiny("llama")), with_faster_loop(model)

    written, _ = scores_along_a_script(lambda **given: generate(**given, synced_gpus=True))

    assert len(shapes) == 1 + 11
    assert written.shape == (6, 6 + 9)


@pytest.mark.parametrize(
    ("lora", "dtype", "copies"),
    [
        ({}, torch.float32, 15),
        ({"use_rslora": True, "lora_alpha": 3}, torch.float32, 15),
        ({"lora_bias": True}, torch.float32, 1),
        ({"use_dora": True}, torch.float32, 1),
        ({}, torch.bfloat16, 0),
    ],
)
def test_packed_weights_give_an_adapters_scores_and_leave_nothing_behind(
    monkeypatch, lora, dtype, copies
):
    base, packed, pack = tiny("llama", attention_bias=True, mlp_bias=True), [], packed_linear
    monkeypatch.setattr(packed_weights, "packed_linear", lambda *a: packed.append(1) or pack(*a))
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **lora)
    model = get_peft_model(base.to(dtype), settings)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    options = {"max_new_tokens": 32, "ends": torch.full([6], 3)}
    expected = scores_along_a_script(model.generate, **options)

    decode_faster(base)
    found = scores_along_a_script(model.generate, **options)

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(packed) == copies * packed_weights._has_packed_products()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any("forward" in vars(each) for each in model.modules())
