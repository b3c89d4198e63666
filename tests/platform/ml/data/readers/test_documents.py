"""A document gives its text, and none of its markup."""

import gzip
import sys
import zlib

import pytest

from support.office import LOCKED_OFFICE_FILE, docx, pdf
from weightline.base.errors import InputError
from weightline.ml.data.readers import documents, formats
from weightline.ml.data.readers.text import read_text

PAGE = """<!doctype html><title>Tab</title><style>p {}</style><script>if (a<b) "</p>"</script>
<nav><a href="/">Home</a></nav><h1>Tea &amp;
  cake</h1><!-- unseen --><p>It is <b>ve</b>ry <i>good</i>:<br>10<sup>2</sup><p hidden>No
<ol><li>One<li><p>Two</ol><table><tr><th>a<th>b<tr><td><p>1</p><td><p>2</p></table><pre>
if x:
    y</pre>End"""
TRACKED = (
    "<w:p><w:r><w:t>Kept &lt;b&gt; </w:t></w:r><w:del><w:r><w:delText>old</w:delText></w:r></w:del>"
    "<w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p><w:p><w:r><w:t>Next</w:t></w:r></w:p>"
)
CODE = '<w:p><w:r><w:t xml:space="preserve">if x:</w:t><w:br/><w:t>    y</w:t><w:tab/><w:t>z</w:t></w:r></w:p>'  # noqa: E501
LINK = rb'{\rtf1 {\field{\*\fldinst{HYPERLINK "http://a.invalid"}}{\fldrslt{\ul here}}} too}'


@pytest.fixture
def text(saved):
    return lambda name, content, encoding=None: "".join(read_text(*saved(name, content), encoding))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.HTM",
            PAGE,
            "Tea & cake\n\nIt is very good:\n10^2\n\n1. One\n2. Two\n\na\tb\n1\t2\n\n"
            "if x:\n    y\n\nEnd",
        ),
        ("a.html", "<div>" * 5000 + "Deep", "Deep"),
        ("a.html", "<body><p>In</p></body></html><p>After", "In\n\nAfter"),
        ("a.html.gz", gzip.compress(b"<p>Packed"), "Packed"),
        ("a.html", b'<meta charset="ISO-8859-1"><p>\x93caf\xe9\x94', "“café”"),
        ("a.html", '<meta charset="windows-1251"><p>Привет, мир', "Привет, мир"),
        ("a.html", "<p>Wide é".encode("utf-16"), "Wide é"),
        ("a.docx", docx(TRACKED), "Kept <b> new\n\nNext"),
        ("a.docx", docx(CODE), "if x:\n    y\tz"),
        ("a.pdf", pdf("First page.", None, "Last page."), "First page.\n\nLast page."),
        ("a.rtf", b"{\\rtf1\\ansicpg1251 {\\b \\'c4\xe0}\\par \\u-10179?\\u-8704?}", "Да\n😀"),
        ("a.rtf", LINK, "here too"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_a_document_becomes_its_text(text, name, content, expected):
    assert text(name, content) == f"{expected}\n"


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("a.pdf", pdf(None, "12"), formats.NO_TEXT),
        ("a.pdf", pdf("Secret", locked=True), formats.LOCKED),
        ("a.pdf", b"<html>Not found", formats.DAMAGED),
        ("a.docx", LOCKED_OFFICE_FILE, formats.LOCKED),
        ("a.docx", docx("Cut")[:-30], formats.DAMAGED),
        ("a.html", "<script>app()</script>", formats.NO_TEXT),
        ("a.rtf", "No RTF", formats.DAMAGED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_document_without_text_says_why(text, name, content, fault):
    with pytest.raises(formats.Unreadable, match=f"^{name}: {fault}"):
        text(name, content)


def test_a_document_cannot_take_in_another_file(text, tmp_path):
    (other := tmp_path / "other.txt").write_text("PRIVATE")
    prologue = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{other.as_uri()}">]>'

    assert text("a.docx", docx("Own &e;", prologue)) == "Own\n"
    assert "PRIVATE" not in text("a.xhtml", f'{prologue}<p>Own &e;<iframe src="{other}">')


def test_a_small_file_that_unpacks_hugely_is_refused(text):
    huge = "a" * 17_000_000

    for name, content in {"a.docx": docx(huge), "a.rtf.gz": gzip.compress(huge.encode())}.items():
        with pytest.raises(InputError, match="unpacks to more than the limit of 16,000,000"):
            text(name, content)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps the limit on memory.")
def test_a_pdf_whose_page_unpacks_hugely_is_refused(text):
    packer = zlib.compressobj()
    first, more = (packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")

    with pytest.raises(InputError, match=r"a\.pdf: could not be read within the limits"):
        text("a.pdf", pdf(first + more * 2000))


def test_documents_have_a_reader_version_and_name_their_libraries():
    assert formats.reader_version(["a.csv", "a.pdf"]) == formats.DOCUMENT_VERSION
    names = ["a.csv", "a.PDF", "b.docx"]
    assert documents.libraries_that_read(names) == ["lxml", "mammoth", "pypdfium2"]
