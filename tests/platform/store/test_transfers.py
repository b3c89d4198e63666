"""Files that travel in parts, and the digests that are taken on the way."""

import hashlib
import random
import time

import pytest

from support.gate import gate_before, s3_error
from support.rigs import BUCKET
from weightline.base.errors import DamagedFile, StoreError
from weightline.store.cache import FileCache
from weightline.store.filesystems import open_filesystem
from weightline.store.store import Store

pytestmark = pytest.mark.servers

PART = 5 * 2**20  # The least that S3 allows.


@pytest.fixture
def gate(s3_rig, s3_url, monkeypatch):
    monkeypatch.setattr("weightline.store.transfers.PART_BYTES", PART)
    with gate_before(s3_rig) as gate:
        options = {"endpoint_url": gate.url, "max_concurrency": 2}
        gate.store = Store(s3_url, options).patient(30)
        yield gate


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "large").write_bytes(random.Random(0).randbytes(3 * PART + 1))
    return folder


def is_second_part(request):
    return "partNumber=2" in request.path or f"={PART}-" in request.headers.get("Range", "")


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, 2 * PART, 3 * PART + 1])
def test_content_and_digest_are_right_though_parts_overtake_each_other(gate, tmp_path, size):
    (tmp_path / "file").write_bytes(data := random.Random(size).randbytes(size))
    gate.answer = lambda request: is_second_part(request) and time.sleep(0.2)

    sent = gate.store.storage.upload(tmp_path / "file", "file")
    received = gate.store.storage.download("file", tmp_path / "copy")

    assert sent == received == hashlib.sha256(data).hexdigest()
    assert bool((tmp_path / "copy").read_bytes() == data)


def test_a_transfer_outlasts_an_outage_in_its_middle(gate, folder, tmp_path):
    refusals, outages = [s3_error(404, "NoBackend")], []
    gate.answer = lambda request: is_second_part(request) and refusals and refusals.pop()
    gate.store.storage.on_outage = outages.append

    (file,) = gate.store.upload_folder(folder, "p")
    refusals.append(s3_error(404, "NoBackend"))
    fetched = FileCache(gate.store.storage, tmp_path / "cache").fetch(file)

    assert len(outages) == 1  # The download had got further, and so went on at once.
    assert bool(fetched.read_bytes() == (folder / "large").read_bytes())


def test_an_object_whose_last_part_is_damaged_is_refused(gate, folder, tmp_path):
    (file,) = gate.store.upload_folder(folder, "p")
    gate.store.storage.write("p/large", (folder / "large").read_bytes()[:-2] + b"!!")

    with pytest.raises(DamagedFile, match="p/large is missing or damaged"):
        FileCache(gate.store.storage, tmp_path / "cache").fetch(file)


def test_a_refused_upload_leaves_no_parts_to_pay_for(gate, s3_url, folder):
    seen = []

    def answer(request):
        if "partNumber=3" in request.path:
            time.sleep(0.5)  # It is still under way when the part before it is refused.
        seen.append(request.command)
        return is_second_part(request) and s3_error(403, "AccessDenied")

    gate.answer = answer

    with pytest.raises(StoreError, match="access is denied"):
        gate.store.upload_folder(folder, "p")

    key = f"{s3_url.rpartition('/')[2]}/p/large"
    open_ones = open_filesystem(s3_url, {}).call_s3(
        "list_multipart_uploads", Bucket=BUCKET, Prefix=key
    )
    assert not open_ones.get("Uploads")
    assert seen[-4:] == ["PUT", "PUT", "PUT", "DELETE"]


@pytest.fixture(params=["s3", "gcs"])
def cut_gate(request, monkeypatch, folder):
    """While `refuses()`, the third part of the object `large` does not come."""
    monkeypatch.setattr("weightline.store.transfers.PART_BYTES", PART)
    url = request.getfixturevalue(f"{request.param}_url")
    with gate_before(request.getfixturevalue(f"{request.param}_rig")) as gate:
        gate.direct, gate.starts = Store(url).storage, []
        gate.direct.upload(folder / "large", "large")
        gate.storage = Store(url, {"endpoint_url": gate.url}).storage

        def answer(request):
            if wanted := request.headers.get("Range"):
                gate.starts.append(start := int(wanted[6:].partition("-")[0]) // PART)
                # Neither client tries this status again by itself.
                return start == 2 and gate.refuses() and s3_error(409, "Cut")

        gate.answer = answer
        yield gate


@pytest.mark.parametrize(("cuts", "patience"), [(1, 0), (3, 30)])
def test_a_cut_download_goes_on_from_the_parts_that_came(cut_gate, folder, cuts, patience):
    cut_gate.refuses = lambda: cut_gate.starts.count(2) <= cuts
    cut_gate.storage.patience, data = patience, (folder / "large").read_bytes()

    digest = cut_gate.storage.download("large", folder / "copy")

    assert [cut_gate.starts.count(part) for part in range(3)] == [1, 1, cuts + 1]
    assert digest == hashlib.sha256(data).hexdigest()
    assert bool((folder / "copy").read_bytes() == data)


@pytest.mark.parametrize("size", [1, 3 * PART])
def test_an_object_that_is_replaced_during_an_outage_is_not_mixed(cut_gate, folder, size):
    outages, data = [], b"n" * size
    cut_gate.refuses, cut_gate.storage.patience = lambda: not outages, 30
    cut_gate.storage.on_outage = lambda _: outages.append(cut_gate.direct.write("large", data))

    cut_gate.storage.download("large", folder / "copy")

    assert bool((folder / "copy").read_bytes() == data)


def is_completion(request):
    return request.command == "POST" and "uploadId" in request.path


def test_a_server_may_be_silent_while_it_joins_or_copies(gate, s3_url, folder, monkeypatch):
    monkeypatch.setattr("weightline.store.filesystems._READ_SECONDS", 1)
    storage, slow = Store(s3_url, {"endpoint_url": gate.url}).storage, []

    def answer(request):
        if is_completion(request) or "x-amz-copy-source" in request.headers:
            slow.append(request.command)
            time.sleep(1.3)

    gate.answer = answer
    storage.upload(folder / "large", "large")
    storage.copy("large", "copy")

    assert slow == ["POST", "PUT"]
    assert storage.size("copy") == 3 * PART + 1


@pytest.mark.parametrize("is_done", [True, False])
def test_a_completion_that_loses_its_answer_sends_no_part_again(gate, folder, monkeypatch, is_done):
    monkeypatch.setattr("weightline.store.transfers._SECONDS_BETWEEN_COMPLETIONS", 0)
    storage, parts = gate.store.storage, []
    storage.upload(folder / "large", "large")  # An earlier object must not pass for this one.
    (folder / "large").write_bytes(data := b"n" * (PART + 1))
    # After the work is done, a repeated request finds no upload.
    failures = [s3_error(404, "NoSuchUpload") if is_done else s3_error(409, "InProgress")]

    def answer(request):
        parts.extend([request.path] * ("partNumber" in request.path))
        if is_completion(request) and failures:
            if is_done:
                request.forward()
            return failures.pop()

    gate.answer = answer
    storage.upload(folder / "large", "large")

    assert len(parts) == 2
    assert bool(storage.read("large") == data)
