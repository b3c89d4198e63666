"""Many small files: few objects, the same digests, and a rerun that touches little."""

import hashlib
import random

import pytest

from support.stages import TINY_LLAMA, Workshop, prose
from weightline.base.errors import DamagedFile, InputError
from weightline.engine.retention.forget_in_packs import take_out
from weightline.engine.retention.verify import Verifier, repair
from weightline.store import packs
from weightline.store.shared import LocalFiles, SharedFiles
from weightline.store.storage import Storage
from weightline.store.store import Store

FILES = 120


@pytest.fixture(autouse=True)
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "_USUAL_FILES", 16)


def filled(root, store=None):
    lab = Workshop(root, store)
    for number in range(FILES):
        lab.write(f"data/{number}.txt", f"Note {number}. {prose(3, seed=number)}")
    lab.write("data/7-blank.jsonl", '{"text": ""}\n')
    lab.write("data/8-rows.jsonl", "".join(f'{{"text": "row {n}"}}\n' for n in range(40)))
    lab.write("data/9-copy.txt", (root / "data/9.txt").read_bytes())
    return lab


def build(lab, stage, **data):
    sections = {"data": {"files": "data", **data}, "tokenizer": {"vocab_size": 300}}
    return lab.build(lab.recipe(**sections, model=TINY_LLAMA), stage)


def shared(lab):
    return {entry.path for entry in lab.store.storage.walk("shared")}


@pytest.mark.parametrize("seed", range(5))
def test_one_edit_makes_at_most_two_new_groups(seed):
    draw = random.Random(seed)
    items = [(draw.randbytes(4).hex(), draw.randrange(2**19)) for _ in range(2000)]

    def groups(items):
        found = list(packs.in_groups(items, lambda item: item[0], lambda item: item[1]))
        assert [item for group in found for item in group] == items
        return set(map(tuple, found))

    before, at, new = groups(items), draw.randrange(2000), (draw.randbytes(4).hex(), 5)
    for edit in ([], [new], [new, items[at]]):
        assert len(groups(items[:at] + edit + items[at + 1 :]) - before) <= 2 < len(before) / 10


@pytest.mark.parametrize("data", [{}, {"max_tokens": 3000}, {"validation_files": "held.txt"}])
def test_packs_change_no_key_digest_or_metric(tmp_path, monkeypatch, data):
    def made(name):
        lab = filled(tmp_path / name)
        lab.write("held.txt", "".join((lab.root / f"data/{n}.txt").read_text() for n in (3, 4)))
        built = [build(lab, stage, **data).manifest for stage in ("corpus", "dataset")]
        return [(each.key, each.digest, each.metrics) for each in built], len(shared(lab))

    packed, few = made("packed")
    monkeypatch.setattr(packs, "FEWEST_FILES", 10**9)
    alone, many = made("alone")
    assert packed == alone and few < many / 4


def test_a_rerun_with_one_changed_file_stores_and_tokenizes_little(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "_USUAL_FILES", 4)
    lab = filled(tmp_path)
    lab.recipe(
        "words", data={"files": "words.txt"}, tokenizer={"vocab_size": 300}, model=TINY_LLAMA
    )
    lab.write("words.txt", prose())
    recipe = lab.recipe(
        data={"files": "data"}, tokenizer={"from": "recipe:words"}, model=TINY_LLAMA
    )
    first, before = lab.build(recipe, "dataset").manifest, shared(lab)
    lab.write("data/40.txt", "Changed.")
    second = lab.build(recipe, "dataset").manifest
    assert second.digest != first.digest and len(shared(lab) - before) <= 14
    assert second.details["tokens_encoded"] < first.details["tokens_encoded"] / 2


def test_a_faulty_file_is_refused_only_if_it_is_reached(tmp_path):
    lab = filled(tmp_path)
    lab.recipe(
        "words", data={"files": "words.txt"}, tokenizer={"vocab_size": 300}, model=TINY_LLAMA
    )
    lab.write("words.txt", prose())
    lab.write("data/4-bad.jsonl", '{"text": "fine"}\n' * 200 + "{oops\n")

    def dataset(**data):
        data = {"files": "data", "validation": 0, **data}
        recipe = lab.recipe(data=data, tokenizer={"from": "recipe:words"}, model=TINY_LLAMA)
        return lab.build(recipe, "dataset").manifest

    assert dataset(max_tokens=60).metrics["train_tokens"] == 60
    with pytest.raises(InputError, match=r"data/4-bad\.jsonl:201"):
        dataset()


def test_a_file_that_changes_before_it_is_packed_is_refused(tmp_path):
    lab, local = filled(tmp_path), LocalFiles(tmp_path / "hashes.json")
    files = [local.pin(path, path.name, path.name) for path in (tmp_path / "data").iterdir()]
    lab.write("data/5.txt", "Other.")
    with pytest.raises(InputError, match=r"5\.txt: changed while it was being read"):
        local.copy_packed(files, SharedFiles(lab.store))


def test_a_damaged_pack_is_refused_found_and_made_anew(tmp_path):
    lab = filled(tmp_path)
    corpus = build(lab, "corpus")
    last = corpus.manifest.files[-1]
    assert Verifier(lab.store).damage() == []
    pack = tmp_path / "store" / last.stored_at
    pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedFile, match="is missing or damaged"):
        corpus.fetch(last.path)
    verifier = Verifier(lab.store)
    assert [each.kind for each in verifier.damage()] == ["artifact", "shared file"]
    repair(lab.store, verifier)
    assert build(lab, "corpus").read(last.path) == (tmp_path / last.source).read_bytes()
    assert Verifier(lab.store).damage() == []


def test_large_files_stay_out_of_packs(tmp_path):
    lab, large = Workshop(tmp_path), b"x" * packs.SMALL_BYTES
    contents = [("a", b"a"), ("empty", b""), ("large", large), ("again", b"a")]
    files = SharedFiles(lab.store).add_together(contents)
    assert list(map(packs.is_packed, files)) == [True, True, False, True]
    assert [
        (each.path, lab.artifact(files).fetch(each.path).read_bytes()) for each in files
    ] == contents


@pytest.mark.servers
def test_a_bucket_is_asked_once_for_each_pack(tmp_path, s3_url, monkeypatch):
    lab, asked, download = filled(tmp_path, Store(s3_url)), [], Storage.download
    monkeypatch.setattr(Storage, "download", lambda s, *a: asked.append(a[0]) or download(s, *a))
    corpus = build(lab, "corpus")
    folder = corpus.folder()
    for file in corpus.manifest.files:
        assert (folder / file.path).read_bytes() == (tmp_path / file.source).read_bytes()
    assert sorted(asked) == sorted(shared(lab)) and len(asked) < FILES / 5

    # A node that has the pack without a forgotten file fetches it again once that is back.
    gone = corpus.manifest.files[0]
    stays = next(file for file in corpus.manifest.files[1:] if file.stored_at == gone.stored_at)
    whole = lab.store.storage.read(gone.stored_at)
    assert lab.store.storage.read_start(gone.stored_at, packs.MOST_INDEX_BYTES) == whole
    take_out(lab.store.storage, gone.stored_at, {gone.sha256})
    node = Workshop(tmp_path / "node", lab.store).artifact(corpus.manifest)
    assert hashlib.sha256(node.read(stays.path)).hexdigest() == stays.sha256
    with pytest.raises(DamagedFile):
        node.read(gone.path)
    lab.store.storage.write(gone.stored_at, whole)
    assert node.read(gone.path) == (tmp_path / gone.source).read_bytes()
