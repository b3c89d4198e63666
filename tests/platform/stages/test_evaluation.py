import json
import math
import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import (
    TEXT,
    TINY_GPT2,
    llama,
    nudge_instead_of_training,
    save_to_folder,
    workshop_with_text,
)
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate import loss
from weightline.ml.evaluate.chat import Chat
from weightline.ml.evaluate.samples import generate
from weightline.ml.models.architecture import Architecture
from weightline.ml.models.loading import load_model

TOKEN_BYTES = np.arange(50) % 4  # Every fourth token is special.
WINDOWS = [np.random.default_rng(n).integers(50, size=n) for n in (12, 11, 12, 5, 2)]


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    nudge_instead_of_training(monkeypatch)
    return workshop_with_text(tmp_path)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    architecture = Architecture(model_type="nanochat", depth=1, config={"initializer_range": 0.5})
    return AutoModelForCausalLM.from_config(architecture.skeleton(50).config).eval()


def score(model, windows=WINDOWS, token_bytes=TOKEN_BYTES, **options):
    return loss.score_windows(model, windows, token_bytes, RankInfo(), Reporter(id), **options)


@pytest.mark.parametrize("batch_tokens", [1, 36, None])
def test_scores_follow_their_definitions_at_any_batch_size(model, batch_tokens):
    scored = []
    for window in WINDOWS:
        log_probabilities = model(torch.tensor(window)[None]).logits[0].detach().log_softmax(-1)
        scored += [
            (-float(log_probabilities[place, token]), TOKEN_BYTES[token])
            for place, token in enumerate(window[1:])
        ]
    bits = sum(nats for nats, size in scored if size) / math.log(2)

    found = score(model, batch_tokens=batch_tokens)

    assert {name: found[name] for name in found if "stderr" not in name} == pytest.approx(
        {
            "validation_loss": np.mean([nats for nats, _ in scored]),
            "bits_per_byte": bits / sum(size for _, size in scored),
        },
        rel=1e-5,
    )


def test_the_standard_error_of_equal_windows_is_that_of_their_mean(model):
    windows = [np.random.default_rng(seed).integers(50, size=12) for seed in range(6)]
    each = [score(model, [window])["validation_loss"] for window in windows]

    found = score(model, windows)["validation_loss_stderr"]

    assert found == pytest.approx(np.std(each, ddof=1) / math.sqrt(len(each)), rel=1e-4)


def test_no_bytes_give_infinity_and_no_windows_give_no_scores(model):
    assert score(model, token_bytes=TOKEN_BYTES * 0)["bits_per_byte"] == math.inf
    assert score(model, windows=[]) == {}


def test_long_windows_bound_their_logits_and_run_the_layers_once(model, monkeypatch):
    expected, sizes, passes = score(model), [], []
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 200)

    with (
        model.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.numel())),
        model.model.layers[0].register_forward_hook(lambda *_: passes.append(1)),
    ):
        assert score(model) == pytest.approx(expected, rel=1e-5)

    assert max(sizes) <= 200
    assert len(passes) == len(WINDOWS)


RANK = """
import json, sys, types, numpy as np, torch
from weightline.ml.evaluate.core import score_items
from weightline.ml.evaluate.rank_shares import joined
from weightline.ml.evaluate.harness import _shared
from weightline.ml.evaluate.items import Item
from weightline.ml.evaluate.loss import score_windows
from weightline.ml.evaluate.tasks import TaskParams
from weightline.job.build_context import RankInfo
from weightline.job.events import Reporter

class Bigram(torch.nn.Embedding):  # Spares each rank the import of transformers.
    device = torch.device("cpu")
    config = types.SimpleNamespace(get_text_config=lambda: types.SimpleNamespace(vocab_size=50))
    base_model = property(lambda self: self)
    def get_output_embeddings(self):
        return None
    def forward(self, input_ids, use_cache):
        return types.SimpleNamespace(logits=super().forward(input_ids))

torch.manual_seed(0)
model, gang = Bigram(50, 50), RankInfo(int(sys.argv[1]), 3)
windows = [np.random.default_rng(n).integers(50, size=n) for n in (12, 11, 3)]
encode = lambda texts: [(0, *(ord(letter) % 50 for letter in text)) for text in texts]
subject = types.SimpleNamespace(model=model, encode=encode, context=None, batch_tokens=None)
items = [Item([(str(n), "yes"), (str(n), "no")], n % 3 % 2) for n in range(25)]
task = TaskParams(type="multiple_choice", shots=1, delimiter="")

def scores(count, who):
    answer = _shared(lambda requests, disable_tqdm: [-n for n in requests], who)
    return {
        **score_windows(model, windows[:count], np.arange(50) % 4, who, Reporter(id)),
        **score_items(subject, "task", task, items, who, Reporter(id)).metrics(),
        **dict(enumerate(answer(list(range(count))))),
    }

with joined(gang, takes_part=gang.rank != 1) as gang:  # As if its GPU held part of rank 0's model.
    if gang is None:
        sys.exit()
    print(json.dumps([[scores(count, who) for who in (gang, RankInfo())] for count in (3, 1)]))
"""


def test_a_gang_scores_as_one_process_does_even_with_an_idle_rank():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, rank], env=env, stdout=subprocess.PIPE)
        for rank in "012"
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()

    assert outputs.pop(1) == b""
    for output in outputs:
        for together, alone in json.loads(output.splitlines()[-1]):
            assert together == pytest.approx(alone)


def test_the_stage_scores_held_out_text_and_samples_greedily(workshop):
    evaluate = {"prompts": ["The miller"], "max_new_tokens": 5}
    recipe = workshop.recipe(**TEXT, model=llama(), train={"max_length": 32}, evaluate=evaluate)

    built = workshop.build(recipe, "evaluation")

    folder = built.upstream("hf_export").folder()
    model, encoder = load_model(folder, dtype="float32"), Encoder(folder)
    ids = encoder.encode_prompt("The miller")
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    [sample] = built.manifest.details["samples"]
    assert sample["prompt"] + sample["completion"] == encoder.decode(ids)
    guessing = math.log(encoder.vocab_size)
    assert built.manifest.metrics["validation_loss"] == pytest.approx(guessing, rel=0.02)
    assert 0 < built.manifest.metrics["bits_per_byte"] < guessing / math.log(2)
    text = (workshop.root / "text.txt").read_text()
    bits = guessing / math.log(2) * len(encoder.encode_prompt(text))
    assert built.manifest.metrics["train_bits_per_byte"] == pytest.approx(
        bits / len(text.encode()), rel=0.05
    )


def test_without_prompts_held_out_text_is_continued_within_the_context(workshop):
    built = workshop.build(workshop.recipe(**TEXT, model=TINY_GPT2), "evaluation")

    text, samples = (workshop.root / "text.txt").read_text(), built.manifest.details["samples"]
    assert built.manifest.params["max_length"] == 24
    assert len(samples) == 2
    assert all(sample["prompt"] and sample["prompt"] in text for sample in samples)


def test_generation_ends_at_a_stop_token(model, monkeypatch):
    first = generate(model, [3, 4], 4)[0]
    monkeypatch.setattr(model.generation_config, "eos_token_id", [first])

    assert generate(model, [3, 4], 4) == []


def test_chat_continues_text_repeatably_however_long_the_prompt(workshop):
    folder = save_to_folder(workshop, "base", TINY_GPT2)

    def answer(seed):
        chat = Chat(folder, max_new_tokens=8, temperature=1.0, seed=seed)
        return list(chat.reply("The miller mends. " * 40))

    assert len(answer(1)) > 1
    assert answer(1) == answer(1) != answer(2)


def test_chat_keeps_the_conversation_but_not_an_abandoned_answer(workshop):
    folder = save_to_folder(workshop, "chatty", llama(vocab_size=320), chat=True)
    chat = Chat(folder, max_new_tokens=20, temperature=1.0, seed=0)

    answer = "".join(chat.reply("Hello"))
    threads = set(threading.enumerate())
    abandoned = chat.reply("Go on")
    next(abandoned)
    abandoned.close()

    assert [message["content"] for message in chat.messages] == ["Hello", answer]
    assert set(threading.enumerate()) <= threads
