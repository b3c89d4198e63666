"""Text is found again wherever it stands, and a copy of the held-out text is not trained on."""

import gzip
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stages import Workshop, prose
from support.tokenizers import save_tokenizer
from weightline.ml.data.indexed import read_index, write_index
from weightline.ml.data.pretraining import build as token_dataset
from weightline.ml.data.pretraining.layout import LAYOUT_FILE, Layout
from weightline.ml.data.repeats import Passages, Text, WholeTexts, mask_of
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.stages import dataset as dataset_stage

MARCH = prose(300, seed=3)


def letters(seed, count):
    return bytes(random.Random(seed).choices(b"abcdefghijklmnopqrstuvwxyz", k=count))


@given(st.integers(0, 300), st.integers(0, 300), st.integers(168, 600), st.integers(0, 99))
def test_a_common_stretch_is_found_whole_at_any_offset(here, there, length, seed):
    common = letters(seed, length)
    passages = Passages(Text(letters(100, here) + common + letters(101, 90)))

    assert not passages.read(Text(letters(102, 900) + common[:127] + b"."))
    assert passages.read(Text(b"." * there + common + b"."))

    found = mask_of(passages.spans(), here + length + 90)
    assert found[here : here + length].all()
    assert found.sum() <= length + 2 * 39


@given(st.integers(0, 50), st.integers(39, 200), st.data())
def test_a_whole_text_is_found_but_not_one_that_differs_in_a_byte(offset, length, data):
    text, place = letters(0, length), data.draw(st.integers(0, length - 1))
    other = text[:place] + b"!" + text[place + 1 :]
    whole = WholeTexts([text, other, b"ashortline", b"short"])

    whole.read(Text(b"." * offset + text + b"...\nashortline\n"))

    assert whole.found == {text, b"ashortline"}


def test_lines_and_documents_are_found_only_whole():
    line, other = letters(0, 48), letters(1, 48)
    passages = Passages(Text(b"\n%s\n%s\nshort\xffa\nb\xff\xffc" % (line, other)))
    alike_at_both_ends = other[:20] + b"!" + other[21:]

    assert not passages.read(Text(b"%s\n.%s\nshort\xff\n" % (alike_at_both_ends, other)))
    assert passages.read(Text(b".\xff%s\n%s\xff.\nab\n.\xffc" % (line[:9], line[9:])))

    assert sorted(passages.spans()) == [(0, 48), (101, 103), (103, 104)]


@given(st.integers(0, 900), st.integers(0, 900), st.integers(48, 400))
def test_a_search_for_the_first_bytes_finds_no_less_than_one_for_all(first, start, length):
    spelt = b"\n".join(letters(seed, 60) for seed in range(15))
    masks = []
    for passages in (Passages(Text(spelt)), Passages(Text(spelt), first=first)):
        passages.read(Text(spelt[start : start + length]))
        masks.append(mask_of(passages.spans(), 900))
    whole, bound = masks

    assert (bound >= whole).all()
    assert (bound == whole)[: max(first - 167, 0)].all()


def build(tmp_path, files, /, **data):
    workshop = Workshop(tmp_path)
    for name, content in files.items():
        workshop.write(name, content)
    recipe = workshop.recipe(
        data=data or {"files": "data/*"}, tokenizer={"vocab_size": 300}, model={"depth": 1}
    )
    return workshop.build(recipe, "dataset")


def sides(dataset):
    """The training text and the held-out text, with every shard's index checked."""
    layout = Layout.model_validate(dataset.read_json(LAYOUT_FILE))
    encoder, texts = Encoder(dataset.upstream("tokenizer").folder()), []
    for streams in (layout.train, [layout.validation]):
        ids = []
        for name, size in (each for stream in streams for each in stream.shards.items()):
            ids += np.fromfile(dataset.fetch(f"{name}.bin"), layout.dtype).tolist()
            assert read_index(dataset.fetch(f"{name}.idx"), name, 2 * size).lengths.all()
            assert ids[-1] == layout.eos_token_id
        texts.append(" ".join(encoder.decode(ids).split()))
    return texts


COPIES = {
    "name": ("data/march (1).txt", MARCH),
    "line ends and BOM": ("data/march (1).txt", "\ufeff" + MARCH.replace("\n", "\r\n")),
    "compression": ("data/a.txt.gz", gzip.compress(MARCH.encode())),
    "longer export": ("data/all.txt", prose(100, seed=1) + MARCH + prose(100, seed=2)),
    "row": ("data/a.jsonl", "".join(json.dumps({"text": t}) + "\n" for t in (MARCH, *"abcdefg"))),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_of_the_held_out_text_is_cut_out_of_training(tmp_path, kind):
    dataset = build(tmp_path, dict([("data/march.txt", MARCH), COPIES[kind]]))

    trained, held_out = sides(dataset)

    assert len(held_out) > 300 and " ".join(MARCH[:6000].split()) in trained
    assert not any(held_out[at : at + 170] in trained for at in range(len(held_out) - 170))
    assert dataset.manifest.details["held_out_copies"]["tokens"] > 100
    assert (
        dataset.manifest.details["smallest_stream"]["tokens"]
        == (dataset.manifest.metrics["train_tokens"])
    )


def test_a_training_file_that_copies_a_validation_file_is_left_out(tmp_path):
    files = {"a.txt": prose(), "b.txt": MARCH.replace("\n", "\r\n"), "test.txt": MARCH}
    mixture = [{"files": ["a.txt", "b.txt"], "weight": 1}, {"files": "a.txt", "weight": 2}]

    dataset = build(tmp_path, files, mixture=mixture, validation_files="test.txt")

    assert sides(dataset)[0] == " ".join((2 * prose()).split())
    assert dataset.manifest.metrics["documents"] == 3


def test_a_copy_of_a_megatron_pair_is_cut_too(tmp_path):
    workshop = Workshop(tmp_path)
    save_tokenizer(tmp_path / "given")
    encoder = Encoder(tmp_path / "given")
    ids = [*encoder.encode_prompt(MARCH), encoder.eos_token_id]
    for name in "ab":
        workshop.write(f"{name}.bin", np.array(ids, "<u2").tobytes())
        write_index(tmp_path / f"{name}.idx", np.dtype("<u2"), [len(ids), 0])
    recipe = workshop.recipe(
        data={"indexed": ["a", "b"]}, tokenizer={"from": "given"}, model={"depth": 1}
    )

    dataset = workshop.build(recipe, "dataset")

    metrics = dataset.manifest.metrics
    assert metrics["validation_tokens"] <= dataset.manifest.details["held_out_copies"]["tokens"]
    assert metrics["train_tokens"] > 1.7 * len(ids)


@pytest.mark.parametrize("repeated", ["", MARCH[-300:]])
def test_data_that_can_be_judged_keeps_its_digest(tmp_path, monkeypatch, repeated):
    files = {"data/a.txt": prose() + repeated, "data/march.txt": MARCH}
    checked = build(tmp_path, files).manifest
    monkeypatch.setattr(dataset_stage, "_may_hold_copies", lambda *_: False)

    unchecked = build(tmp_path, files).manifest

    assert checked.key != unchecked.key and checked.digest == unchecked.digest


@pytest.mark.parametrize(
    ("copied", "searches", "is_cut"),
    [(MARCH[:300], 1, False), (MARCH[:6000], 2, False), (MARCH, 2, True)],
    ids=["little", "its start", "all"],
)
def test_a_long_held_out_text_is_sought_whole_only_if_its_start_is_found(
    tmp_path, monkeypatch, copied, searches, is_cut
):
    files = {"a.txt": prose() + copied, "test.txt": MARCH}
    data = {"files": "a.txt", "validation_files": "test.txt"}
    plain = build(tmp_path / "plain", files, **data).manifest
    search, calls = token_dataset._Shards._search, []
    monkeypatch.setattr(token_dataset, "_LONG_HELD_OUT_BYTES", 0)
    monkeypatch.setattr(token_dataset._Shards, "_search", lambda *a: calls.append(1) or search(*a))

    built = build(tmp_path / "long", files, **data).manifest

    assert (built.digest, built.metrics) == (plain.digest, plain.metrics)
    assert (len(calls), "held_out_copies" in built.details) == (searches, is_cut)
