"""One behaviour on a disk, in S3 and in GCS."""

import os
import pickle
import random
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from weightline.base.errors import StoreError, StoreMisconfigured, StoreUnavailable
from weightline.store.storage import Storage, in_parallel

NAMES = ["a b", "é ü 日本", "a[1]", "a*", "a?", "a1", "100%25 +#1", "q?x=1&y"]


def test_every_name_is_taken_literally(store, tmp_path):
    storage = store.storage
    for name in NAMES:
        (tmp_path / name).write_text(name)
        storage.upload(tmp_path / name, f"{name}/{name}")

    assert storage.children("") == sorted(NAMES)
    for name in NAMES:
        storage.download(path := f"{name}/{name}", tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == storage.read(path) == name.encode()
        assert storage.children(name) == [name]
        assert storage.delete_tree(name) == len(name.encode())
    assert storage.walk("") == []


def test_a_copy_outlasts_its_source_and_a_missing_source_is_an_error(store):
    storage = store.storage
    storage.write("a[1]/é b", b"weights")

    storage.copy("a[1]/é b", "c/d*")
    storage.delete("a[1]/é b")

    assert storage.read("c/d*") == b"weights"
    with pytest.raises(StoreError):
        storage.copy("a[1]/é b", "c/e")


def test_what_is_not_there_is_reported_as_such(store, tmp_path):
    storage = store.storage
    storage.write("step-10/a", b"")

    assert (storage.read("step-10/a"), storage.size("step-10/a")) == (b"", 0)
    assert storage.read("step-1") is storage.size("step-1") is storage.size("step-10") is None
    for prefix in ("step-1", "step-10/a"):
        assert storage.children(prefix) == storage.walk(prefix) == []
    storage.delete("step-1")
    with pytest.raises(FileNotFoundError):
        storage.download("step-1", tmp_path / "copy")


def test_a_listing_shows_what_another_process_has_just_written(store):
    storage = store.storage
    storage.write("p/a", b"1")
    assert (storage.children("p"), len(storage.walk("p")), storage.size("p/b")) == (["a"], 1, None)

    if not (child := os.fork()):
        try:
            storage.write("p/b", b"22")
        finally:
            os._exit(0)
    os.waitpid(child, 0)

    assert storage.children("p") == ["a", "b"]
    assert (len(storage.walk("p")), storage.size("p/b")) == (2, 2)
    assert pickle.loads(pickle.dumps(storage)).read("p/b") == b"22"


def test_exactly_one_of_racing_writers_creates_an_object(store):
    def create(number):
        return store.storage.create(f"race-{number // 8}", str(number).encode())

    with ThreadPoolExecutor(8) as pool:
        winners = [number for number, won in enumerate(pool.map(create, range(40))) if won]

    assert winners == [int(store.storage.read(f"race-{race}")) for race in range(5)]


@pytest.mark.servers
def test_listings_and_deletions_go_past_the_first_page(bucket_url):
    storage, names = Storage(bucket_url), [f"{number:04}" for number in range(1010)]
    in_parallel(lambda name: storage.write(f"p/{name}", b"x"), names)

    assert storage.children("p") == names
    assert storage.delete_tree("p") == 1010
    assert storage.walk("p") == []


@pytest.mark.servers
def test_a_file_of_several_parts_arrives_whole(bucket_url, tmp_path):
    storage, data = Storage(bucket_url), random.Random(0).randbytes(1_000_003) * 110
    (tmp_path / "large").write_bytes(data)

    storage.upload(tmp_path / "large", "large")
    storage.download("large", tmp_path / "copy")

    assert bool((tmp_path / "copy").read_bytes() == data)
    storage.delete("large")


def test_a_full_disk_is_named_and_is_no_outage(store, tmp_path):
    store.storage.write("a", bytes(100_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(StoreError) as raised:
            store.storage.download("a", tmp_path / "copy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert raised.match("disk is full")
    assert not isinstance(raised.value, StoreUnavailable)


def test_a_folder_that_cannot_be_read_does_not_look_empty(tmp_path):
    (tmp_path / "loop").symlink_to("loop")

    for listing in (Storage(str(tmp_path)).walk, Storage(str(tmp_path)).children):
        with pytest.raises(StoreError, match=r"can't list .*loop"):
            listing("loop")


@pytest.mark.parametrize("url", ["s4://bucket/a", "s3://", "s3://me:hunter2@bucket/a"])
def test_a_url_that_is_no_store_is_refused(url):
    with pytest.raises(StoreMisconfigured) as raised:
        Storage(url)

    assert "hunter2" not in str(raised.value)


def test_a_transfer_is_counted_piece_by_piece(store, tmp_path, monkeypatch):
    """Counted only at its end, a large file would look like a stall until then."""
    counts, size = [], 12 * 2**20
    for module in ("disk", "transfers"):
        monkeypatch.setattr(f"weightline.store.{module}.count_transferred", counts.append)
    monkeypatch.setattr("weightline.store.disk._BYTES_AT_ONCE", 4 * 2**20)
    monkeypatch.setattr("weightline.store.transfers.PART_BYTES", 5 * 2**20)
    (tmp_path / "file").write_bytes(data := bytes(range(251)) * (size // 251))

    store.storage.upload(tmp_path / "file", "file")
    sent = list(counts)
    counts.clear()
    store.storage.download("file", tmp_path / "copy")

    assert bool((tmp_path / "copy").read_bytes() == data)
    assert sum(sent) == sum(counts) == len(data) > max(counts)
    assert max(sent) < len(data) or store.storage.url.startswith("gs")  # Its parts are 50 MB.
