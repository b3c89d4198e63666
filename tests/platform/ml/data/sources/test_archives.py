"""An archive gives the training data of the folder that it holds, or a message that says why."""

import gzip
import io
import os
import random
import struct
import tarfile
import warnings
import zipfile
import zlib

import pytest

from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError
from weightline.engine.left_out import left_out_notes
from weightline.ml.data.readers.text import zstd
from weightline.ml.data.sources import archives, unpacking
from weightline.stages.corpus import STAGE
from weightline.store.store import Store

FOLDER = {
    "b/part-10.txt": "ten",
    "b/part-2.txt": "two",
    "b/rows.jsonl.gz": gzip.compress(b'{"text": "a row"}\n', mtime=0),
    "Zoë [1].md": "Zoë",
    "requirements.txt": "It is no project's.",
    "empty.txt": "",
    "drafts/old.txt": "old",
    "picture.png": b"\x89PNG\0",
    ".hidden/a.txt": "hidden",
    "__MACOSX/b/._part-2.txt": "litter",
    "__MACOSX/._inner.zip": "no archive",
    "id_rsa": "a key",
    "settings.txt": "-----BEGIN RSA PRIVATE KEY-----\nabc",
    "env/pyvenv.cfg": "home = /",
    "env/lib/a.txt": "a package",
}


@pytest.fixture
def lab(tmp_path):
    return Workshop(tmp_path)


def pairs(files):
    items = files.items() if isinstance(files, dict) else files
    return [(name, data.encode() if isinstance(data, str) else data) for name, data in items]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(packed, "w", method) as archive:
        for name, data in pairs(files):
            archive.writestr(name, data)
    return packed.getvalue()


def tarred(files, how="", **options):
    """A pair of a type and a target makes a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=f"w:{how}", **options) as archive:
        for name, data in pairs(files):
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


def corpus(lab, files, **data):
    return lab.build(lab.recipe(data={"files": files, **data}, model=TINY_LLAMA), "corpus")


def read(lab, files, **data):
    built = corpus(lab, files, **data)
    return [(f.source, built.read(path).decode()) for path, f in built.files.items()]


def notes(lab):
    return "\n".join(left_out_notes(lab.recipe(), STAGE, lab.store.storage))


PACKERS = {
    "a.zip": zipped,
    "a.ZIP": lambda files: zipped({n.replace("/", "\\"): data for n, data in files.items()}),
    "a.tar": lambda files: tarred({f"./{name}": data for name, data in files.items()}),
    "a.tgz": lambda files: tarred(files, "gz"),
    "a.tar.bz2": lambda files: tarred(files, "bz2"),
    "a.tar.xz": lambda files: tarred(files, "xz", format=tarfile.GNU_FORMAT),
    "a.tar.zst": lambda files: zstd.compress(tarred(files)),
    "nested.zip": lambda files: zipped({"inner.tar.gz": tarred(files, "gz")}),
}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_has_the_key_of_its_folder(lab, name):
    for path, data in FOLDER.items():
        lab.write(f"folder/{path}", data)
    lab.write(name, PACKERS[name](dict(random.Random(name).sample(list(FOLDER.items()), 15))))
    packed = corpus(lab, name, exclude=["drafts"], copy=False).manifest
    assert "keys (" in notes(lab) and f"{name}/" in notes(lab) and "env/)" in notes(lab)
    assert packed.key == corpus(lab, "folder", exclude=["drafts"]).manifest.key
    assert len(packed.files) == 5 and packed.files[0].source.endswith("/b/part-2.txt")


def test_paths_and_globs_lead_into_archives(lab):
    inner = zipped({"x.txt": "x", "y.txt": "y"})
    lab.write("d/a.zip", zipped({"train/1.txt": "one", "val.txt": "held", "in.zip": inner}))
    lab.write("d/b.zip", zipped({"train/2.txt": "two"}))
    lab.write("plain.zip/3.txt", "three")
    assert read(lab, ["d/*.zip/train", "d/a.zip/in.zip/y*", "plain.zip/3.txt"]) == [
        ("d/a.zip/train/1.txt", "one"),
        ("d/b.zip/train/2.txt", "two"),
        ("d/a.zip/in.zip/y.txt", "y"),
        ("plain.zip/3.txt", "three"),
    ]
    built = corpus(lab, "d/a.zip/", validation_files="d/a.zip/val.txt", exclude=["in.zip"])
    assert {path: file.source for path, file in built.files.items()} == {
        "train/0/000000.txt": "d/a.zip/train/1.txt",
        "validation/000000.txt": "d/a.zip/val.txt",
    }
    with pytest.raises(InputError, match=r"no archive there has a file to read at tarin"):
        corpus(lab, "d/a.zip/tarin")


def test_a_bad_row_is_placed_in_its_archive(lab):
    lab.write("a.zip", zipped({"b/c.jsonl": '{"text": "a"}\n{"text": "b"}\n{oops\n'}))
    with pytest.raises(InputError, match=r"^a\.zip/b/c\.jsonl:3"):
        corpus(lab, "a.zip")


def test_it_is_unpacked_again_only_if_it_or_its_copy_has_changed(lab, monkeypatch):
    calls, unpack = [], archives.unpack
    monkeypatch.setattr(archives, "unpack", lambda *given: calls.append(1) or unpack(*given))
    path = lab.write("a.zip", zipped({"a.txt": "one", "b.txt": "two"}))
    first = read(lab, "a.zip")
    os.utime(path)
    assert read(lab, "a.zip") == first and len(calls) == 1
    next(lab.root.glob(".weightline/**/b.txt")).unlink()
    assert read(lab, "a.zip") == first and len(calls) == 2
    lab.write("a.zip", zipped({"a.txt": "new"}))
    assert read(lab, "a.zip") == [("a.zip/a.txt", "new")]
    assert len(list(lab.root.glob(".weightline/**/*.txt"))) == 1


def test_an_archive_beside_its_unpacked_copy_is_not_trained_twice(lab):
    lab.write("d/a/1.txt", "one, corrected")
    lab.write("d/a.zip", zipped({"a/1.txt": "one", "a/deleted.txt": "withdrawn"}))
    lab.write("d/2.txt", "two")
    lab.write("d/b.tgz", tarred({"2.txt": "two", "3.txt": "three"}, "gz"))
    lab.write("d/c.zip", zipped({"2.txt": "two", "3.txt": "three"}))
    assert [text for _, text in read(lab, "d")] == ["two", "one, corrected", "three"]
    assert "leaves out d/a.zip: what has the same name" in notes(lab)
    assert corpus(lab, "d").manifest.details["warnings"] == [
        "Left 3 already unpacked files out of training: d/b.tgz/2.txt, d/c.zip/2.txt, d/c.zip/3.txt"
    ]
    assert ("d/a.zip/a/deleted.txt", "withdrawn") in read(lab, ["d", "d/a.zip"])


def test_no_name_or_link_leads_out_of_an_archive(lab):
    outside = lab.write("outside/private.txt", "private")
    link, hard = tarfile.SYMTYPE, tarfile.LNKTYPE
    files = [
        ("out", (link, str(outside.parent))),
        ("out/written.txt", "through a link"),
        (f"{'../' * 9}up.txt", "up"),
        ("/root.txt", "root"),
        ("stolen.txt", (link, str(outside))),
        ("climbs.txt", (link, "../../../../../../outside/private.txt")),
        ("hard.txt", (hard, str(outside))),
        ("loop.txt", (link, "loop.txt")),
        ("pipe.txt", (tarfile.FIFOTYPE, "")),
        ("x/soft.txt", (link, "../up.txt")),
        ("y.txt", (hard, "root.txt")),
        ("id_rsa", "a key"),
        ("z.txt", (link, "id_rsa")),
    ]
    lab.write("a.tar", tarred(files))
    assert read(lab, "a.tar") == [
        ("a.tar/out/written.txt", "through a link"),
        ("a.tar/root.txt", "root"),
        ("a.tar/up.txt", "up"),
        ("a.tar/x/soft.txt", "up"),
        ("a.tar/y.txt", "root"),
    ]
    assert list(outside.parent.iterdir()) == [outside]
    assert "no file in their archive: a.tar/out, a.tar/stolen.txt, a.tar/climbs.txt and 2" in notes(
        lab
    )


def with_raw_name(raw, extra=b""):
    info = zipfile.ZipInfo("#" * len(raw))
    info.extra = extra
    return zipped([(info, "text")]).replace(b"#" * len(raw), raw)


def test_names_in_old_code_pages_are_read_or_doubted(lab):
    raw = "Žofie.txt".encode("cp852")
    field = struct.pack("<BI", 1, zlib.crc32(raw)) + "Žofie.txt".encode()
    for number, (archive, data, name) in enumerate([
        (with_raw_name("café.txt".encode()), {}, "café.txt"),
        (with_raw_name(raw, struct.pack("<HH", 0x7075, len(field)) + field), {}, "Žofie.txt"),
        (with_raw_name("表.txt".encode("cp932")), {"encoding": "cp932"}, "表.txt"),
        (with_raw_name("café.txt".encode("cp850")), {}, "café.txt"),
    ]):  # fmt: skip
        other = Workshop(lab.root / str(number))
        other.write("a.zip", archive)
        assert read(other, "a.zip", **data) == [(f"a.zip/{name}", "text")]
        assert ("old code page" in notes(other)) == (number == 3)
    lab.write("a.zip", with_raw_name(raw))
    with pytest.raises(InputError, match=r"no telling whether data\.exclude means it"):
        corpus(lab, "a.zip", exclude=["Žofie.txt"])


def test_of_two_entries_with_one_name_a_tar_means_the_later(lab):
    lab.write("a.tar", tarred([("a.txt", "old"), ("./a.txt", "new")]))
    lab.write("a.zip", zipped([("a.txt", "same"), ("a.txt", "same")]))
    assert read(lab, ["a.tar", "a.zip"]) == [("a.tar/a.txt", "new"), ("a.zip/a.txt", "same")]


def locked():
    data = bytearray(zipped({"a.txt": "text"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


TWO = {"a.txt": "a" * 512, "b.txt": "b"}
STORED = zipped({"in.zip": zipped(TWO), "c.txt": "c" * 999}, zipfile.ZIP_STORED)
CUT = "damaged.* cut short"
REFUSED = [
    ("a.zip", locked(), "is locked with a password"),
    ("a.zip", zipped(TWO)[:-30], CUT),
    ("a.zip", STORED[:-900], CUT),
    ("a.zip", STORED.replace(b"ccc", b"ccd"), CUT),
    ("a.zip", zipped(TWO, zipfile.ZIP_BZIP2), "not compressed with Deflate"),
    ("a.zip", zipped([("a.txt", "one"), ("a.txt", "two")]), "two different entries"),
    ("a.zip", zipped([("a", "file"), ("a/b.txt", "folder")]), "two different entries"),
    ("a.tar", tarred([("a.txt", "one"), ("../a.txt", "two")]), "two different entries"),
    ("a.zip", zipped({"n" * 300: "long"}), "no file can have this name"),
    ("a.zip", zipped({"d/" * 70 + "a.txt": "deep"}), "more than 64 deep"),
    ("a.tar", tarred(TWO)[:1024], CUT),
    ("a.tar", tarred(TWO)[:700], CUT),
    ("a.tar", tarred(TWO).replace(b"b.txt", b"c.txt"), CUT),
    ("a.tar", tarred(TWO) + tarred({"c.txt": "c"}), CUT),
    ("a.tgz", tarred(TWO, "gz")[:-4], CUT),
    ("a.tgz", tarred(TWO, "gz", pax_headers={"comment": "x" * 2**21}), CUT),
    ("a.tar", b"text", CUT),
    ("a.zip", zipped({"b.zip": zipped({"c.zip": zipped({"d.zip": STORED})})}), "more than 3 deep"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "data", "fault"), REFUSED, ids=range(len(REFUSED)))
def test_what_can_not_be_read_whole_is_refused_until_it_is_excluded(lab, name, data, fault):
    lab.write(f"d/{name}", data)
    lab.write("d/z.txt", "text")
    with pytest.raises(InputError, match=f"^d/{name}.*{fault}"):
        corpus(lab, "d")
    assert not list(lab.root.glob(".weightline/**/*.partial"))
    assert read(lab, "d", exclude=[name]) == [("d/z.txt", "text")]


def test_nested_archives_and_links_share_one_limit(lab, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 500_000)
    inner = zipped({"a.txt": "a" * 300_000})
    lab.write("one.zip", zipped({"1.zip": inner}))
    lab.write("two.zip", zipped({"1.zip": inner, "2.zip": inner}))
    lab.write("links.tgz", tarred({"a": "a" * 300_000, "b": (tarfile.SYMTYPE, "a")}, "gz"))
    assert len(read(lab, "one.zip")) == 1
    for name in ("two.zip", "two.zip", "links.tgz"):
        with pytest.raises(InputError, match=f"^{name}: unpacks to more than the limit"):
            corpus(lab, name)
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 1)
    lab.write("many.tar", tarred(TWO))
    with pytest.raises(InputError, match="more than the limit of 1 entries"):
        corpus(lab, "many.tar")


def test_a_damaged_archive_gives_its_files_or_a_message(lab):
    draw = random.Random(0)
    for number in range(120):
        name = f"{number}{draw.choice(['.zip', '.tgz'])}"
        data = bytearray(zipped(TWO) if name.endswith("zip") else tarred(TWO, "gz"))
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        folder, room = lab.root / f"out-{number}", unpacking.Room.of(name, len(data))
        try:
            unpacking.unpack(lab.write(name, bytes(data)), name, folder, None, room)
        except InputError:
            continue
        assert {path.name: path.read_text() for path in folder.iterdir()} == TWO


@pytest.mark.servers
def test_archives_in_a_bucket_are_downloaded_once(tmp_path, s3_url, monkeypatch):
    lab, data = Workshop(tmp_path, Store(f"{s3_url}/store")), Store(f"{s3_url}/d").storage
    data.write("a.zip", zipped({"b/1.txt": "one", "2.txt": "two"}))
    data.write("c.tgz", tarred({"c/3.txt": "three"}, "gz"))
    data.write("c/3.txt", b"three")
    data.write("2.txt", b"two")
    assert read(lab, f"{s3_url}/d") == [
        (f"{s3_url}/d/2.txt", "two"),
        (f"{s3_url}/d/a.zip/b/1.txt", "one"),
        (f"{s3_url}/d/c/3.txt", "three"),
    ]
    monkeypatch.setattr(archives, "FileCache", None)
    assert read(lab, f"{s3_url}/d/a.zip/b") == [(f"{s3_url}/d/a.zip/b/1.txt", "one")]
