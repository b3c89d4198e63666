"""The text of a PDF, a Word document, a web page or RTF.

As with all libraries, these ones' versions enter no key. So an upgrade rebuilds nothing, and only
`constraints.txt` gives the same text on every machine.
"""

import io
import re
import subprocess
import sys
from collections.abc import Iterable

from weightline.base.errors import InputError
from weightline.ml.data.readers import formats, office_files, pdf_process
from weightline.ml.data.readers.formats import DAMAGED, LOCKED, NO_TEXT, Unreadable
from weightline.ml.data.readers.html_text import html_text

_LIBRARIES = {
    "pdf": ("pypdfium2",),
    "docx": ("mammoth", "lxml"),
    "html": ("lxml",),
    "rtf": ("striprtf",),
}

_MOST_WORD_XML_BYTES = 50_000_000
_NOT_SHOWN = re.compile("[\0-\x08\x0e-\x1f\xad\ufeff\ufffe\uffff]")
_LINK_BACK_FROM_A_NOTE = re.compile(r'<a href="#(foot|end)note-ref-[^"]*">↑</a>')


def document_text(kind: str, content: bytes, name: str, only_start: bool = False) -> str:
    """A web page's `content` is in UTF-8."""
    limit = formats.MAX_ROW_CHARACTERS
    if kind == "pdf":
        text = _pdf(content, name, 1 if only_start else limit + 1)
    else:
        text = {"docx": _docx, "html": _html, "rtf": _rtf}[kind](content, name)
    if len(text) > limit:
        raise InputError(f"{name}: has more than the limit of {limit:,} characters. Split it.")
    text = _NOT_SHOWN.sub("", text).strip()
    if not any(map(str.isalnum, text)):
        raise Unreadable(name, NO_TEXT)
    return f"{text}\n"


def libraries_that_read(names: Iterable[str]) -> list[str]:
    """For a manifest, since another version of one may extract another text."""
    kinds = set(map(formats.format_of, names))
    return sorted({library for kind in kinds for library in _LIBRARIES.get(kind, ())})


def _pdf(content: bytes, name: str, enough: int) -> str:
    command = [sys.executable, "-P", pdf_process.__file__, str(enough)]
    done = subprocess.run(command, input=content, capture_output=True)
    if fault := {pdf_process.LOCKED: LOCKED, pdf_process.DAMAGED: DAMAGED}.get(done.returncode):
        raise Unreadable(name, fault)
    if done.returncode:  # It depends on the machine, so the file can't just be left out.
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            f"{name}: could not be read within the limits of {pdf_process.MEMORY_BYTES:,} bytes of "
            f"memory and {pdf_process.SECONDS_PER_PAGE} seconds a page{f' ({said})' * bool(said)}. "
            "Print it to a new PDF, or add it to data.exclude."
        )
    return done.stdout.decode()


def _docx(content: bytes, name: str) -> str:
    import mammoth

    with office_files.opened(content, name, _MOST_WORD_XML_BYTES):
        markup = mammoth.convert_to_html(
            io.BytesIO(content),
            convert_image=lambda image: [],
            include_embedded_style_map=False,
            external_file_access=False,
        ).value
    return html_text(_LINK_BACK_FROM_A_NOTE.sub("", markup), keeps_spaces=True)


def _html(content: bytes, name: str) -> str:
    return html_text(content.decode())


def _rtf(content: bytes, name: str) -> str:
    from striprtf.striprtf import remove_pict_groups, rtf_to_text

    if not re.match(rb"(\xef\xbb\xbf)?\s*\{\\rtf", content):
        raise Unreadable(name, DAMAGED)
    try:
        markup = remove_pict_groups(content[content.index(b"{") :].decode("latin-1"))
        # The library applies the file's code page only to bytes that are escaped.
        markup = re.sub("[\x80-\xff]", lambda byte: f"\\'{ord(byte[0]):x}", markup)
        # With the space it adds no link's address, by a pattern that takes cubic time.
        markup = markup.replace("\\fldinst{", "\\fldinst {")
        text = rtf_to_text(re.sub(r"\\cell(?![a-z])", r"\\tab", markup), errors="replace")
    except (ValueError, LookupError, TypeError, OverflowError):
        raise Unreadable(name, DAMAGED) from None
    # An emoji is written as two halves.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\t\n", "\n")
