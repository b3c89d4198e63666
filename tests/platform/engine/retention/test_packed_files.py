"""`forget`, `gc`, `du` and `lineage --file`, where files lie in packs and come from archives."""

import io
import zipfile

import pytest

from support.stages import prose
from support.team import Team
from weightline.engine.descendants import learnt_from
from weightline.engine.retention.collect import collect
from weightline.engine.retention.usage import usage
from weightline.engine.retention.verify import Verifier
from weightline.store import packs
from weightline.store.manifest import content_digest
from weightline.store.shared import SharedFiles

SECRET = "Ada's card is 4111."


@pytest.fixture
def member(built_lab, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLINE_CACHE", str(tmp_path / "node"))
    monkeypatch.setattr(packs, "FEWEST_FILES", 10)
    monkeypatch.setattr(packs, "_USUAL_FILES", 4)
    lab = Team(tmp_path, built_lab, monkeypatch).member("lab")
    for number in range(30):
        lab.write(f"data/{number}.txt", prose(9, seed=number) + SECRET * (number == 7))
    return lab


def holding(folder, text=SECRET):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def test_a_forgotten_file_leaves_every_pack_and_other_corpora_stay_whole(member, tmp_path):
    member.recipe("apart", data={"files": "data/*.txt", "exclude": ["7.txt"]})
    corpus, apart = member.run()["corpus"], member.run("apart")["corpus"]
    assert {f.stored_at for f in corpus.files} & {f.stored_at for f in apart.files}
    store = member.project.store
    assert "shared" not in {share.kind for share in usage(store)}
    # One pack that a dead run left, and a node's copy of another.
    SharedFiles(store).add_together([("a", (member.root / "data/7.txt").read_bytes()), ("b", b"b")])
    (tmp_path / "node/files").mkdir(parents=True)
    (tmp_path / "node/files/pack-1").write_bytes(holding(tmp_path / "store")[0].read_bytes())
    assert len(holding(tmp_path / "store")) == 2

    member.ask("forget", "data/7.txt", "--yes")
    assert holding(tmp_path) == [member.root / "data/7.txt"]
    assert store.manifest("corpus", apart.key) and not store.manifest("corpus", corpus.key)
    assert Verifier(store).damage() == []


def test_a_pack_that_others_need_loses_only_the_forgotten_file(member, tmp_path):
    store, corpus = member.project.store, member.run()["corpus"]
    secret = next(file for file in corpus.files if file.source == "data/7.txt")
    beside = [file for file in corpus.files if file.stored_at == secret.stored_at]
    beside.remove(secret)
    part = corpus.model_copy(update={"key": "1" * 32, "files": beside})
    store.publish(part.model_copy(update={"digest": content_digest(beside)}))
    member.ask("forget", "data/7.txt", "--yes")
    assert beside and holding(tmp_path / "store") == []
    assert store.manifest("corpus", part.key) and Verifier(store).damage() == []

    assert member.run()["corpus"].digest == corpus.digest
    assert holding(tmp_path / "store") and Verifier(store).damage() == []


def test_gc_takes_only_the_packs_that_nothing_needs(member):
    store, corpus = member.project.store, member.run()["corpus"]
    SharedFiles(store).add_together([("a", b"a"), ("b", b"b")])
    collect(store, older_than=0)
    left = {entry.path for entry in store.storage.walk(packs.FOLDER)}
    assert left == {file.stored_at for file in corpus.files} and len(left) < 15


@pytest.mark.parametrize("name", ["in/a.zip", "in/a.zip/b/secret.txt"])
def test_an_archive_or_one_of_its_files_is_traced_and_forgotten(member, tmp_path, name):
    (member.root / "data/7.txt").unlink()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("b/secret.txt", prose() + SECRET)
    (member.root / "in").mkdir()
    (member.root / "in/a.zip").write_bytes(packed.getvalue())
    member.recipe("zipped", data={"files": ["data", "in"]})
    apart, _ = member.run(), member.run("zipped")
    assert len(learnt_from(member.project, str(member.root / name)).learners) == 1

    answer = member.ask("forget", name, "--yes")
    assert holding(tmp_path) == [member.root / "in/a.zip"] and "in/a.zip itself" in str(answer)
    store = member.project.store
    assert store.manifest("corpus", apart["corpus"].key) and Verifier(store).damage() == []
