import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from weightline.base.errors import DamagedFile, InputError, StoreError
from weightline.base.hashing import file_sha256
from weightline.store.cache import FileCache
from weightline.store.history import Entry, History, Slot
from weightline.store.manifest import Input, Manifest, Provenance
from weightline.store.storage import Storage, in_parallel
from weightline.store.store import Store, manifest_path


def manifest_by(recipe):
    return Manifest(
        stage="s",
        version=1,
        key="k",
        digest=recipe,
        params={},
        inputs={},
        folder=recipe,
        files=[],
        metrics={},
        made=Provenance(recipe=recipe),
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out/sub").mkdir(parents=True)
    (tmp_path / "out/a[1]*.txt").write_text("first")
    (tmp_path / "out/sub/b é.txt").write_text("second")
    return tmp_path / "out"


def test_of_racing_writers_one_wins_and_all_go_on_with_its_manifest(store):
    with ThreadPoolExecutor(8) as pool:
        published = list(pool.map(store.publish, [manifest_by(f"r{n}") for n in range(8)]))

    assert {manifest.digest for manifest in published} == {store.manifest("s", "k").digest}


def test_uploading_twice_gives_the_same_names(store, folder):
    first, second = store.upload_folder(folder, "p"), store.upload_folder(folder, "p")

    assert first == second
    assert [entry.path for entry in store.storage.walk("p")] == ["p/a[1]*.txt", "p/sub/b é.txt"]
    assert store.storage.children("p") == ["a[1]*.txt", "sub"]
    assert store.storage.delete_tree("p") == 11
    assert store.storage.walk("p") == store.storage.children("p") == []


def test_a_write_that_fails_midway_leaves_nothing_visible(tmp_path, folder, monkeypatch):
    def half_a_copy(source, target):
        target.write_text("fir")
        raise OSError("cable pulled")

    monkeypatch.setattr("shutil.copyfile", half_a_copy)
    storage = Storage(str(tmp_path / "store"))

    with pytest.raises(StoreError, match="cable pulled"):
        storage.upload(folder / "a[1]*.txt", "p/a")

    assert storage.walk("p") == []


@pytest.mark.parametrize("source", ["final", "other", "linked out", "named twice", "private"])
def test_only_a_final_file_that_is_like_a_copy_shares_its_bytes_with_the_store(tmp_path, source):
    store, out, elsewhere = Store(str(tmp_path / "store")), tmp_path / "out", tmp_path / "theirs"
    out.mkdir()
    elsewhere.write_text("weights")
    if source == "linked out":
        (out / "f").symlink_to(elsewhere)
    elif source == "named twice":
        (out / "f").hardlink_to(elsewhere)
    else:
        (out / "f").write_text("weights")
    if source == "private":
        (out / "f").chmod(0o400)

    (file,) = store.upload_folder(out, "p", [] if source == "other" else [out])

    assert (tmp_path / "store/p/f").samefile(out / "f") == (source == "final")
    assert FileCache(store.storage, tmp_path / "cache").fetch(file).read_text() == "weights"


def test_a_large_file_is_hashed_as_it_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr("weightline.store.disk._BYTES_AT_ONCE", 2**20)
    (source := tmp_path / "large").write_bytes(bytes(range(256)) * 9000)

    assert Storage(str(tmp_path / "store")).upload(source, "f") == file_sha256(source)


def test_the_ranks_of_a_job_hash_a_large_file_once_and_again_if_it_changes(tmp_path, monkeypatch):
    store = Store(str(tmp_path / "store"))
    (folder := tmp_path / "large").mkdir()
    (folder / "f").write_bytes(bytes(2**22))
    (file,), hashed = store.upload_folder(folder, "p"), []
    monkeypatch.setattr(
        "weightline.store.cache.file_sha256", lambda path: hashed.append(path) or file_sha256(path)
    )

    def fetch(job):
        return FileCache(store.storage, tmp_path / "cache", checks=tmp_path / job).fetch(file)

    fetch("earlier")
    hashed.clear()
    in_parallel(fetch, ["job"] * 4)
    assert len(hashed) == 1

    store.storage.write("p/f", b"x" * 2**22)
    with pytest.raises(DamagedFile):
        fetch("job")


def test_fetched_files_are_checked(store, folder, tmp_path):
    files = store.upload_folder(folder, "p")
    store.storage.write("p/a[1]*.txt", b"frist")
    cache = FileCache(store.storage, tmp_path / "cache")

    assert cache.fetch(files[1]).read_text() == "second"
    with pytest.raises(DamagedFile, match="missing or damaged"):
        cache.fetch(files[0])


def test_a_newer_format_is_refused_by_name(store):
    newer = json.loads(manifest_by("r").model_dump_json()) | {"format": 6}
    store.storage.write(manifest_path("s", "k"), json.dumps(newer).encode())
    store.storage.write("store.json", b'{"format": 7}')

    with pytest.raises(InputError, match=r"manifest.json has format 6.*Upgrade"):
        store.manifest("s", "k")
    with pytest.raises(InputError, match=r"store.json has format 7"):
        store.initialize()


def test_history_grows_only_when_the_artifact_changes(store):
    history, slot = History(store), Slot(recipe="a b", stage="s")

    for key in ("1", "1", "2", "1"):
        history.append(Entry(slot=slot, artifact=Input(stage="s", key=key, digest="d"), folder="f"))

    assert len(store.storage.walk(store.own(slot.prefix))) == 3
    assert history.current(slot).artifact.key == "1"
    assert history.current(slot.model_copy(update={"trial": True})) is None


def test_a_large_manifest_is_parsed_once_and_still_seen_to_change_or_go(store):
    path, large = manifest_path("s", "k"), {"details": {"text": "a" * 200_000}}
    store.write(path, manifest_by("one").model_copy(update=large))
    assert store.manifest("s", "k") is store.manifest("s", "k")

    store.write(path, manifest_by("two").model_copy(update=large))
    assert store.manifest("s", "k").digest == "two"

    store.storage.delete_tree("artifacts")
    assert store.manifest("s", "k") is None
