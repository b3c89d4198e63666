"""A store on a disk that other machines write to, and whose server can be away."""

import errno
import hashlib
import re
import sys
from pathlib import Path

import pytest

import support
from support.nfs import Nfs
from support.rigs import Rig
from weightline.base.errors import StoreUnavailable
from weightline.store.cache import FileCache
from weightline.store.manifest import StoredFile
from weightline.store.shared import SharedFiles
from weightline.store.storage import Storage
from weightline.store.store import Store

PATH = "tasks/key/events/0/00000000.jsonl"
FILE = StoredFile(path="f", size=1, sha256=hashlib.sha256(b"x").hexdigest(), stored_at=PATH)
LOOKS = {
    "read": lambda storage, _: storage.read(PATH),
    "read_start": lambda storage, _: storage.read_start(PATH, 1),
    "size": lambda storage, _: storage.size(PATH),
    "children": lambda storage, _: storage.children("tasks/key/events/0"),
    "walk": lambda storage, _: storage.walk("tasks/key"),
    "download": lambda storage, at: storage.download(PATH, at / "f") or (at / "f").read_bytes(),
    "fetch": lambda storage, at: FileCache(storage, at / "cache").fetch(FILE),
    "create": lambda storage, _: not storage.create(PATH, b"mine"),
}


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    nfs = Nfs(tmp_path, monkeypatch)
    nfs.here, nfs.there = Storage(str(nfs.mount)), Storage(str(nfs.server))
    return nfs


@pytest.mark.parametrize("existing", ["other", "tasks/key/other", "tasks/key/events/0/other"])
@pytest.mark.parametrize("look", LOOKS)
def test_what_another_machine_writes_is_seen_at_once(nfs, tmp_path, look, existing):
    nfs.there.write(existing, b"")
    assert nfs.here.read(PATH) is None
    nfs.there.write(PATH, b"x")
    assert not (nfs.mount / PATH).exists()

    assert LOOKS[look](nfs.here, tmp_path)
    assert (nfs.mount / PATH).exists()


def test_polling_lists_no_folder(nfs):
    nfs.there.write("events/0", b"x")

    assert [nfs.here.read("events/1"), nfs.here.size("events/1")] == [None, None]
    assert nfs.listings == 0


def test_a_new_pack_is_no_damaged_one(nfs, tmp_path):
    assert not (nfs.mount / "shared").exists()
    (file,) = SharedFiles(Store(str(nfs.server))).add_together([("f", b"x")])

    assert FileCache(nfs.here, tmp_path / "cache").read_packed(file) == b"x"


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("look", [look for look in LOOKS if look != "children"])
def test_a_hiccup_passes_unseen_and_an_outage_is_waited_for(nfs, tmp_path, look, code):
    nfs.there.write(PATH, b"x")
    nfs.faults = [code]
    assert LOOKS[look](nfs.here, tmp_path)

    nfs.faults = [code] * 50
    with pytest.raises(StoreUnavailable, match="the disk or its server is not working"):
        LOOKS[look](nfs.here, tmp_path)

    nfs.here.patience = 60
    assert LOOKS[look](nfs.here, tmp_path)
    assert not nfs.faults


def test_a_deleted_file_that_is_still_open_is_no_object(nfs):
    nfs.there.write("leases/000001.json", b"x")
    (nfs.server / "leases/.nfs00000000004a1b2c00000007").touch()

    assert nfs.here.children("leases") == ["000001.json"]
    assert [entry.path for entry in nfs.here.walk("leases")] == ["leases/000001.json"]


@pytest.mark.servers
def test_on_linuxs_own_nfs(tmp_path):
    rig = Rig("nfs", str(tmp_path))
    rig("install")

    said = rig("run", sys.executable, "-B", Path(support.__file__).with_name("nfs_guest.py"))

    assert re.findall(r"(.*): missed", said) == ["a plain look"] and said.count(": seen") == 7
    assert "taken by: True, False" in said
