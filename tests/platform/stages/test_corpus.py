import shutil

import pytest

from support.stages import TINY_LLAMA, Workshop
from weightline.base.errors import InputError
from weightline.store.store import Store


@pytest.fixture
def lab(tmp_path):
    return Workshop(tmp_path / "my läb [v2]")


def corpus(lab, **data):
    return lab.build(lab.recipe(data=data, model=TINY_LLAMA), "corpus")


def sources(artifact):
    return [artifact.files[path].source for path in sorted(artifact.files)]


def write_all(lab, *paths):
    for path in paths:
        lab.write(path, f"The text of {path}\n")


def test_a_folder_is_read_in_natural_order_without_litter_or_binaries(lab):
    write_all(lab, "d/part-10.txt", "d/part-2.md", "d/Sub/x.py", "d/README")
    write_all(lab, "d/.DS_Store", "d/Thumbs.db", "d/.git/config", "d/a.txt~", "d/book.doc")
    lab.write("d/rows.ndjson", '{"text": "a"}')
    lab.write("d/blob", b"\1\0\2")
    lab.write("d/empty.txt", "")
    (lab.root / "d/Sub/loop").symlink_to(lab.root / "d")

    built = corpus(lab, files="d/")

    assert {path: file.source for path, file in built.files.items()} == {
        "train/0/000000.txt": "d/part-2.md",
        "train/0/000001.txt": "d/part-10.txt",
        "train/0/000002.txt": "d/README",
        "train/0/000003.jsonl": "d/rows.ndjson",
        "train/0/000004.txt": "d/Sub/x.py",
    }
    assert built.manifest.metrics["files"] == 5
    [warning] = lab.events
    assert warning.data["text"] == "Left 2 binary files out of training: d/blob, d/book.doc"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("d/*.txt", ["d/a1.txt", "d/a[1].txt"]),
        ("d/a[1].txt", ["d/a[1].txt"]),
        ("d/a[0-9].txt", ["d/a1.txt"]),
        ("d/[old]/*.txt", ["d/[old]/b.txt"]),
        ("**/b.txt", ["d/[old]/b.txt"]),
        ("~/d/a1.txt", ["d/a1.txt"]),
        (["d/a[1].txt", "./d/*.txt"], ["d/a[1].txt", "d/a1.txt"]),
    ],
)
def test_paths_and_globs_name_each_file_once(lab, monkeypatch, files, expected):
    monkeypatch.setenv("HOME", str(lab.root))
    write_all(lab, "d/a[1].txt", "d/a1.txt", "d/[old]/b.txt", ".weightline/b.txt")
    assert sources(corpus(lab, files=files)) == expected


def test_the_store_is_never_swept_in(lab):
    write_all(lab, "d/a.txt", "d/.weightline/b.txt")
    lab.store = Store(str(lab.root / "d/store"))
    first = corpus(lab, files="d/**")
    assert sources(first) == ["d/a.txt"]
    assert corpus(lab, files="d").manifest.key == first.manifest.key


def test_only_content_changes_the_key(lab, tmp_path):
    write_all(lab, "d/a.txt", "d/b.txt")
    key = corpus(lab, files="d").manifest.key
    moved = Workshop(shutil.move(lab.root, tmp_path / "elsewhere"))
    (moved.root / "d/b.txt").rename(moved.root / "d/c.md")
    assert corpus(moved, files="d/*").manifest.key == key
    moved.write("d/a.txt", "Other text")
    assert corpus(moved, files="d").manifest.key != key


def test_copies_outlive_their_source_and_pins_notice_a_change(lab):
    write_all(lab, "a.txt", "b.txt")
    copied, pinned = corpus(lab, files="a.txt"), corpus(lab, files="b.txt", copy=False)
    lab.write("a.txt", "changed")
    lab.write("b.txt", "changed")
    assert copied.fetch("train/0/000000.txt").read_text() == "The text of a.txt\n"
    with pytest.raises(InputError, match=r"b\.txt has changed"):
        pinned.fetch("train/0/000000.txt")


def test_validation_files_that_a_glob_swept_in_are_left_out_of_training(lab):
    write_all(lab, "d/a.txt", "d/val.txt", "b.txt")
    built = corpus(
        lab, mixture=[{"files": "d/*"}, {"files": "b.txt"}], validation_files="d/val.txt"
    )
    assert {path: file.source for path, file in built.files.items()} == {
        "train/0/000000.txt": "d/a.txt",
        "train/1/000000.txt": "b.txt",
        "validation/000000.txt": "d/val.txt",
    }


def test_all_missing_inputs_are_named_together(lab):
    with pytest.raises(InputError) as refusal:
        corpus(lab, files=["a.txt", "d/*.csv", "ftp://127.0.0.1/x"], validation_files="v.txt")
    for fault in ("a.txt, which does not", "*.csv, which matches no", "v.txt", "unknown protocol"):
        assert fault in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        ("x", {"files": "a.xls"}, "a.xls, which is neither text nor rows"),
        (b"\0\1", {"files": "a.dat"}, "a.dat, which is neither text nor rows"),
        ("", {"files": "a.txt"}, "has nothing to read"),
        ("\ufeff \n", {"files": "a.txt"}, "is empty"),
        ("text\n", {"files": "a.csv"}, "is empty"),
        (b"a\ncaf\xe9\n", {"files": "a.txt"}, "a.txt:2: is not valid utf-8"),
        ("q,r\na,b\n", {"files": "a.csv", "columns": {"text": "s"}}, "no column 's'.*q, r"),
        ("x", {"files": "a.txt", "encoding": "base64"}, "data.encoding is base64"),
        ("x", {"files": "a.txt", "validation_files": "*.txt"}, "which is held out"),
    ],
)
def test_what_can_be_known_is_refused_before_any_job(lab, content, data, message):
    lab.write(data["files"], content)
    with pytest.raises(InputError, match=message):
        corpus(lab, **data)


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("old", ["d/old/a.txt", "d/x/old/b.md"]),
        ("./d/old/", ["d/old/a.txt"]),
        (["**/*.md", "a[1].txt"], ["d/x/old/b.md", "d/a[1].txt"]),
        ("x/*.md", ["d/x/old/b.md"]),
        ("my läb*", []),
    ],
)
def test_excluded_files_are_neither_read_nor_checked(lab, exclude, left_out):
    paths = {"d/old/a.txt", "d/x/old/b.md", "d/a[1].txt", "d/bold/older.txt"}
    write_all(lab, *paths)
    lab.write("d/package.json", '{"name": "x", "version": "one"}')
    with pytest.raises(InputError, match=r"package.json.*data.exclude"):
        corpus(lab, files="d", exclude=exclude)

    patterns = ["package.json", *([exclude] if isinstance(exclude, str) else exclude)]

    assert set(sources(corpus(lab, files="d", exclude=patterns))) == paths - set(left_out)
