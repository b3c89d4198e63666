"""A hub model's weights over a connection that breaks, with the hub's real client."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from weightline.base.errors import InputError, StoreUnavailable
from weightline.base.transferred import transferred_bytes
from weightline.ml.models import hub_weights
from weightline.ml.models.pretrained import HubFiles, Pretrained, hub_errors
from weightline.store.cache import FileCache
from weightline.store.manifest import StoredFile
from weightline.store.storage import Storage

WEIGHTS = random.Random(0).randbytes(300_000)
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
SHARD, CUT, CUT_AFTER = "model-00001-of-00002.safetensors", "cut", 100_000


class StandIn(BaseHTTPRequestHandler):
    """Each download of the shard takes the next of `faults`: a cut, or a status."""

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(name)
        body = {"config.json": b"{}", SHARD: WEIGHTS}.get(name, b"")
        headers = {"X-Repo-Commit": "c0" * 20, "ETag": hashlib.sha256(body).hexdigest()}
        status, fault = 200 if body else 404, None
        if name == SHARD and self.command == "HEAD":
            headers |= hub.xet
        elif name == SHARD:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * hub.has_ranges
            hub.starts.append(start)
            fault = hub.faults.pop(0) if hub.faults else None
            status, body = 206 if start else 200, body[start:]
            if fault not in (None, CUT):
                status, body = fault, b""
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:CUT_AFTER] if fault == CUT else body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.faults, hub.starts, hub.has_ranges, hub.xet = [], [], True, {}
        hub.asked = []
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        # The client's own instance was made with the real address.
        monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [SHARD])
        monkeypatch.setenv("HF_TOKEN", "for-the-stand-in")
        monkeypatch.setattr(hub_weights, "_PAUSE_SECONDS", 0)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def fetch(file=SHARD):
    with hub_errors(Pretrained(name="lab/big")):
        files = HubFiles("lab/big", None)
        files.fetch(file)
    return (files.folder / file).exists() and (files.folder / file).read_bytes()


def test_a_cut_download_goes_on_through_an_outage_and_its_bytes_are_progress(hub):
    hub.faults, before = [CUT, 503, 429, CUT], transferred_bytes()

    assert bool(fetch() == WEIGHTS)
    assert hub.starts == [0, CUT_AFTER, CUT_AFTER, CUT_AFTER, 2 * CUT_AFTER]
    assert transferred_bytes() - before == 2 * len(WEIGHTS)  # Received, and then hashed.
    assert fetch() and len(hub.starts) == 5
    assert not fetch("model.safetensors")


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_next_attempt_goes_on_where_one_gave_up(hub, monkeypatch, tmp_path, is_damaged):
    monkeypatch.setattr(hub_weights, "PATIENCE_SECONDS", -1)
    hub.faults = [CUT, 503]
    with pytest.raises(StoreUnavailable, match="the hub does not answer"):
        fetch()
    if is_damaged:
        next(tmp_path.rglob("*.incomplete")).write_bytes(bytes(CUT_AFTER))

    assert bool(fetch() == WEIGHTS)
    assert hub.starts[2:] == [CUT_AFTER, *[0] * is_damaged]
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_server_without_ranges_gives_no_doubled_start(hub):
    hub.faults, hub.has_ranges = [CUT], False

    assert bool(fetch() == WEIGHTS) and hub.starts == [0, 0]


def test_a_download_that_never_gets_further_is_given_up(hub, monkeypatch):
    monkeypatch.setattr(hub_weights, "PATIENCE_SECONDS", 0.05)
    hub.faults, hub.has_ranges = [CUT] * 1000, False

    with pytest.raises(StoreUnavailable):
        fetch()


@pytest.mark.parametrize("listing", [["config.json", SHARD], []])
def test_only_without_a_listing_is_the_hub_asked_for_files_that_it_lacks(hub, monkeypatch, listing):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listing)
    files = HubFiles("lab/big", None)

    files.fetch_matching([SHARD, "vocab.txt", "*.model"])

    assert (files.folder / SHARD).exists() and not files.has("merges.txt")
    lacking = {"vocab.txt", "spiece.model", "merges.txt"}
    assert lacking & set(hub.asked) == (set() if listing else lacking)


def test_a_refusal_is_not_waited_for(hub):
    hub.faults = [403]

    with pytest.raises(InputError, match="HF_TOKEN"):
        fetch()


def test_plain_http_takes_over_from_xet_whose_bytes_are_progress(hub, monkeypatch):
    def fail_midway(tqdm_class, **_):
        tqdm_class(disable=True).update(7)
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("huggingface_hub.file_download.xet_get", fail_midway)
    hub.xet = {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": f"{hub.url}/token"}
    before = transferred_bytes()

    assert bool(fetch() == WEIGHTS)
    assert transferred_bytes() - before == 7 + 2 * len(WEIGHTS)


def test_a_source_file_on_the_web_goes_on_too(hub, tmp_path):
    (storage := Storage(str(tmp_path / "store"))).patience = 30
    file = StoredFile(path="f", size=len(WEIGHTS), sha256=SHA256, pinned_at=f"{hub.url}/{SHARD}")
    hub.faults = [CUT, 503]

    assert bool(FileCache(storage, tmp_path / "cache").fetch(file).read_bytes() == WEIGHTS)
    assert hub.starts[0] == 0 < hub.starts[1] == hub.starts[2]
