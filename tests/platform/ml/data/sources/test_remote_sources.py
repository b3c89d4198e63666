"""URLs against a real web server, and the hub's real client against a stand-in for the hub."""

import base64
import hashlib
import io
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError
from weightline.ml.data.sources.unpacked_copies import delete_copies_with

COMMIT = "c0" * 20
FIRST = "train/0/000000.txt"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        status, body, headers = self.server.answer(path, self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent.append(path)
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def lab(tmp_path):
    return Workshop(tmp_path)


def corpus(lab, **data):
    return lab.build(lab.recipe(data=data, model=TINY_LLAMA), "corpus")


def sha1(body):
    return hashlib.sha1(body).hexdigest()


def serve(server, body, **headers):
    server.answer = lambda path, request: (200, body, headers)


def test_a_versioned_url_is_pinned_and_checked_when_read(lab, server):
    serve(server, b"one", ETag=sha1(b"one"))
    built = corpus(lab, files=f"{server.url}/a.txt?download=true")
    assert server.sent == []
    serve(server, b"two", ETag=sha1(b"two"))
    with pytest.raises(InputError, match="has changed"):
        built.fetch(FIRST)
    assert corpus(lab, files=f"{server.url}/a.txt").fetch(FIRST).read_text() == "two"


def test_an_unversioned_url_is_keyed_by_its_content(lab, server):
    serve(server, b"one")
    first = corpus(lab, files=f"{server.url}/a.txt")
    assert corpus(lab, files=f"{server.url}/a.txt").manifest.key == first.manifest.key
    serve(server, b"two")
    assert corpus(lab, files=f"{server.url}/a.txt").fetch(FIRST).read_text() == "two"
    assert first.fetch(FIRST).read_text() == "one"


def test_files_that_share_an_etag_are_told_apart_and_downloaded_once(lab, server):
    server.answer = lambda path, request: (200, path.encode(), {"ETag": '"65a1f-6"'})
    for name in ("a", "b", "a"):
        built = corpus(lab, files=f"{server.url}/{name}.txt")
        assert built.fetch(FIRST).read_text() == f"/{name}.txt"
    assert server.sent == ["/a.txt", "/b.txt"]


@pytest.mark.parametrize("form", ["http://me:s3cret@{}/a.txt", "http://{}/a.txt?sig=s3cret"])
def test_secrets_in_a_url_are_used_but_reach_neither_store_nor_message(lab, server, form):
    def answer(path, request):
        basic = base64.b64encode(b"me:s3cret").decode()
        allowed = "s3cret" in request.path or basic in request.headers.get("Authorization", "")
        return (200 if allowed else 401), b"one", {"ETag": sha1(b"one")}

    server.answer = answer
    url = form.format(server.url.removeprefix("http://"))
    built = corpus(lab, files=url)
    assert built.fetch(FIRST).read_text() == "one"
    assert "s3cret" not in built.manifest.model_dump_json()

    server.answer = lambda path, request: (404, b"", {})
    with pytest.raises(InputError, match=r"(?s)a\.txt: the server answers 404.*b\.txt") as refusal:
        corpus(lab, files=[url, f"{server.url}/b.txt"])
    assert "s3cret" not in str(refusal.value)


@pytest.fixture
def hub(server, monkeypatch):
    """Serves the data set lab/poems: `hub.files` and the card's `hub.configs`."""
    from datasets import config
    from huggingface_hub import HfFileSystem, constants, get_session

    def listing(folder, recursive):
        entries = {}
        for path, body in server.files.items():
            entries[path] = {"type": "file", "path": path, "size": len(body), "oid": sha1(body)}
            if server.masks_hashes:
                entries[path]["lfs"] = {"oid": "*" * 64, "size": len(body), "pointerSize": 130}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": "0"}
        return [
            entry
            for path, entry in entries.items()
            if (path.startswith(folder) if recursive else path.rpartition("/")[0] == folder)
        ]

    def answer(path, request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        repository, found, rest = path.partition("/lab/poems")
        action, revision, inner = [*rest[1:].split("/", 2), "", ""][:3]
        if not found:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if revision not in ("", "main", COMMIT):
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if repository == "/datasets":
            etag = hashlib.sha256(server.files[inner]).hexdigest()
            return server.refusal or (200, server.files[inner], {"X-Linked-Etag": f'"{etag}"'})
        if action in ("tree", "paths-info"):
            recursive = action != "tree" or "recursive=true" in request.path.lower()
            return 200, json.dumps(listing(inner, recursive)).encode(), {}
        info = {"id": "lab/poems", "sha": COMMIT, "cardData": {"configs": server.configs}}
        return 200, json.dumps(info).encode(), {}

    server.answer, server.configs, server.masks_hashes, server.refusal = answer, [], False, None
    names = ["README.md", "en/train-10.txt", "en/train-2.txt", "en/test.txt"]
    server.files = {name: name.encode() for name in names}
    # What HF_ENDPOINT would have set, had it been there when the libraries were imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(config, "HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "for-the-stand-in")
    client = type(get_session())
    send = client.send

    def send_to_the_stand_in_only(self, request, **options):
        if not str(request.url).startswith(server.url):
            pytest.fail(f"{request.url} is not the stand-in")
        return send(self, request, **options)

    monkeypatch.setattr(client, "send", send_to_the_stand_in_only)
    HfFileSystem.clear_instance_cache()
    yield server
    HfFileSystem.clear_instance_cache()


def contents(built):
    return [built.fetch(path).read_text() for path in sorted(built.files)]


def test_a_hub_split_is_found_by_file_names_and_pinned_to_its_commit(lab, hub):
    built = corpus(lab, hub={"name": "lab/poems"})
    assert built.files[FIRST].pinned_at == f"hf://datasets/lab/poems@{COMMIT}/en/train-2.txt"
    assert contents(built) == ["en/train-2.txt", "en/train-10.txt"]


def test_a_hub_card_says_which_files_a_config_has(lab, hub):
    hub.configs = [
        {"config_name": "all", "data_files": "en/*"},
        {"config_name": "en", "data_files": [{"split": "dev", "path": "en/test*"}]},
    ]
    dataset = {"name": "lab/poems", "config": "en", "split": "dev"}
    assert contents(corpus(lab, hub=dataset)) == ["en/test.txt"]
    for change, message in [
        ({"config": None}, "needs a config. Choose from all, en"),
        ({"config": "enn"}, "Did you mean en"),
        ({"split": "train"}, "no split train. Choose from dev"),
        ({"revision": "v9"}, "no revision v9"),
        ({"name": "lab/none"}, "lab/none is not on the hub"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus(lab, hub=dataset | change)


def test_a_gated_set_that_masks_its_hashes_is_read_or_says_how_to_get_in(lab, hub):
    hub.masks_hashes = True
    for hub.refusal, message in [
        ((401, b"", {"X-Error-Code": "GatedRepo"}), "lab/poems is gated. Accept its terms"),
        ((403, b"", {}), "needs a permission for gated repositories"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus(lab, hub={"name": "lab/poems"})

    hub.refusal = None
    built = corpus(lab, hub={"name": "lab/poems"})
    assert built.files[FIRST].sha256 == hashlib.sha256(b"en/train-2.txt").hexdigest()
    assert contents(built) == ["en/train-2.txt", "en/train-10.txt"]


def test_a_parquet_copy_keeps_configs_and_splits_apart_and_a_cut_set_is_refused(lab, hub):
    folders = ["en/train_sft", "en/train_gen", "fr/train-part0", "fr/train-part1", "fr/test"]
    names = [f"{folder}/0000.parquet" for folder in [*folders, "de/partial-train"]]
    hub.files = {name: name.encode() for name in [".gitattributes", *names]}

    def read(**dataset):
        built = corpus(lab, hub={"name": "lab/poems", "revision": COMMIT, **dataset})
        return [name.removesuffix("/0000.parquet") for name in contents(built)]

    assert read(config="en", split="train_sft") == ["en/train_sft"]
    assert read(config="fr") == ["fr/train-part0", "fr/train-part1"]
    assert read(config="de", split="partial-train") == ["de/partial-train"]
    for dataset, message in [
        ({}, "needs a config"),
        ({"config": "en"}, "no split train"),
        ({"config": "de"}, "only the start of its split train.* split: partial-train"),
    ]:
        with pytest.raises(InputError, match=message):
            read(**dataset)


@pytest.mark.parametrize("files", ["en", "en/*.txt", "**/t*.txt"])
def test_remote_folders_and_globs_leave_out_validation_files(lab, hub, files):
    hub.files |= {"en/.hidden.txt": b"x", "en/cover.png": b"x"}
    base = "hf://datasets/lab/poems"
    built = corpus(lab, files=f"{base}/{files}", validation_files=f"{base}/en/test.txt")
    assert contents(built) == ["en/train-2.txt", "en/train-10.txt", "en/test.txt"]


@pytest.mark.parametrize(
    "source", [{"hub": {"name": "lab/poems"}}, {"files": "hf://datasets/lab/poems/**"}]
)
def test_a_saved_data_set_on_the_hub_gives_only_its_train_split(lab, hub, source):
    hub.files = {"dataset_dict.json": b'{"splits": ["train", "test"]}'}
    for split in ("train", "test"):
        shard = f"{split}/data-00000-of-00001.arrow"
        hub.files[shard] = shard.encode()
        hub.files[f"{split}/dataset_info.json"] = b"{}"
        hub.files[f"{split}/state.json"] = (
            b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'
        )

    assert contents(corpus(lab, **source)) == ["train/data-00000-of-00001.arrow"]


@pytest.mark.parametrize("query", ["", "?token=hunter2"])
def test_an_archive_on_the_web_is_downloaded_once(lab, server, query):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("b/c.txt", "one")
    serve(server, packed.getvalue(), ETag=sha1(packed.getvalue()))
    for _ in range(2):
        built = corpus(lab, files=f"{server.url}/a.zip{query}")
    assert built.fetch(FIRST).read_text() == "one" and server.sent == ["/a.zip"]
    assert re.fullmatch(rf"{server.url}/a\.zip(#\w{{8}})?/b/c\.txt", built.files[FIRST].source)
    delete_copies_with(lab.root / ".weightline", {built.files[FIRST].sha256})
    left = (path for path in (lab.root / ".weightline").rglob("*") if path.is_file())
    assert {path.name for path in left} <= {".gitignore", "hashes.json"}
