"""From a file's bytes to its text, however it was compressed, encoded and saved.

Code pages are never guessed, because a Czech or Turkish text is also valid cp1252.
"""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from weightline.base.errors import InputError
from weightline.base.progress import note_position
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.documents import document_text
from weightline.ml.data.readers.formats import DOCUMENTS, format_of, is_multibyte, name_of
from weightline.ml.data.readers.html_text import declared_encoding
from weightline.store.manifest import StoredFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_GZIP = b"\x1f\x8b"
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
    # pzstd begins with a skippable frame.
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOW),
}

CHUNK_BYTES = 1 << 18

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LFS_POINTER = b"version https://git-lfs."
_LAST_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]*\Z")  # It may go on in the next block.
_SAMPLE_BYTES = 4096
_ASCII = bytes(range(0x80))
_CONTROL_BYTES = bytes([*range(9), *range(14, 27), *range(28, 32)])


def read_bytes(local: Path, name: str, size: int) -> Iterator[bytes]:
    """Compression is told by content, since browsers and servers undo it and keep the name."""
    try:
        with local.open("rb") as raw:
            for block in _decompressed(raw, size):
                yield block
                note_position(local, raw.tell())
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(
            f"{name}: its compressed data is damaged or cut short. Fetch or compress it again."
        ) from None
    except PermissionError:
        raise InputError(f"{name}: can't be read. Check its permissions.") from None


def _decompressed(raw: io.BufferedReader, size: int) -> Iterator[bytes]:
    start = raw.peek(10)
    for signature, decompressor in _DECOMPRESSORS.items():
        if re.match(signature, start):
            return _streams(raw, decompressor, size)
    stream = gzip.GzipFile(fileobj=raw) if start.startswith(_GZIP) else raw
    return iter(lambda: stream.read(size), b"")


def _streams(raw: IO[bytes], decompressor: Callable[[], Any], size: int) -> Iterator[bytes]:
    """Not `bz2.open` or `lzma.open`, which take a damaged second stream for the file's end."""
    data = raw.read(size)
    while data:
        stream = decompressor()
        while not stream.eof:
            if stream.needs_input and not (data := data or raw.read(size)):
                raise EOFError
            try:
                block, data = stream.decompress(data, size), b""
            except (OSError, lzma.LZMAError, zstd.ZstdError):
                raise EOFError from None
            if block:
                yield block
        data = stream.unused_data.lstrip(b"\0")  # Streams may be padded.
        while not data and (more := raw.read(size)):
            data = more.lstrip(b"\0")


def between(chunks: Iterable[str], start: int, stop: int | None) -> Iterator[str]:
    """The characters from `start` to `stop`. Nothing after them is read."""
    position = 0
    for chunk in chunks:
        if kept := chunk[max(start - position, 0) : None if stop is None else stop - position]:
            yield kept
        position += len(chunk)
        if stop is not None and position >= stop:
            return


def in_blocks(chunks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in blocks of exactly `size` characters, and then what is left."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        whole = len(text) - len(text) % size
        for start in range(0, whole, size):
            yield text[start : start + size]
        rest = text[whole:]
    if rest:
        yield rest


def read_text(local: Path, file: StoredFile, encoding: str | None) -> Iterator[str]:
    """The text in bounded chunks, with no byte-order mark, and with `\\n` for every line end."""
    if format_of(file.path) in DOCUMENTS:
        yield from in_blocks([read_document(local, file, encoding)], CHUNK_BYTES)
    else:
        yield from _decoded(local, name_of(file), encoding)


def chunk_lengths(local: Path, file: StoredFile, encoding: str | None) -> Iterator[int]:
    """They add up to the characters of `read_text`. Plain UTF-8 is counted without decoding it."""
    counted, name = 0, name_of(file)
    if file.size > CHUNK_BYTES and not encoding and format_of(file.path) not in DOCUMENTS:
        for length in _plain_utf8_lengths(read_bytes(local, name, CHUNK_BYTES)):
            if length is None:
                break
            counted += length
            yield length
        else:
            return
    yield from map(len, between(read_text(local, file, encoding), counted, None))


def _plain_utf8_lengths(blocks: Iterator[bytes]) -> Iterator[int | None]:
    """None where the bytes would be changed or refused."""
    import pyarrow as pa
    import pyarrow.compute as pc

    head, rest = _start_of(blocks), b""
    if head.startswith((_LFS_POINTER, *_MARKS)) or _is_binary(head, None):
        yield None
    for block in itertools.chain([head], blocks, [b""]):
        data = rest + block
        last = _LAST_CHARACTER.search(data, max(len(data) - 4, 0)) if block else None
        data, rest = (data[: last.start()], last[0]) if last else (data, b"")
        try:
            text = pa.array([data], pa.binary()).cast(pa.string())
            yield None if b"\r" in data else pc.utf8_length(text)[0].as_py()
        except pa.ArrowInvalid:
            yield None


def read_document(
    local: Path, file: StoredFile, encoding: str | None, only_start: bool = False
) -> str:
    """Raises `Unreadable` for a scan, a locked file and the like."""
    name, kind = name_of(file), format_of(file.path)
    content = whole_bytes(local, name)
    if kind == "html":
        encoding = declared_encoding(content[:_SAMPLE_BYTES]) or encoding
        content = "".join(_decoded(local, name, encoding)).encode()
    return unix_line_ends(document_text(kind, content, name, only_start))


def whole_bytes(local: Path, name: str) -> bytes:
    whole, size = io.BytesIO(), local.stat().st_size
    for block in read_bytes(local, name, CHUNK_BYTES):
        whole.write(block)
        formats.require_size(name, whole.tell(), size, formats.MAX_WHOLE_BYTES)
    _refuse_a_pointer(content := whole.getvalue(), name)
    return content


def _refuse_a_pointer(start: bytes, name: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{name}: is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _decoded(local: Path, name: str, encoding: str | None) -> Iterator[str]:
    blocks = read_bytes(local, name, CHUNK_BYTES)
    head = _start_of(blocks)
    _refuse_a_pointer(head, name)
    if _is_binary(head, encoding):
        raise InputError(
            f"{name}: is binary, or UTF-16 with no byte-order mark. "
            "Convert it to text, or set data.encoding, such as utf-16-le."
        )
    mark, codec = _byte_order_mark(head)
    if encoding and not mark:
        codec = _utf8_or(encoding, local, name)
    characters = codecs.getincrementaldecoder(codec)()
    decoder, given = io.IncrementalNewlineDecoder(characters, translate=True), 0
    for block in itertools.chain([head[len(mark) :]], blocks, [None]):
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeError as error:
            # Read again, as counting lines on the way would slow every valid file.
            earlier = itertools.islice(_decoded(local, name, encoding), given)
            line = 1 + sum(chunk.count("\n") for chunk in earlier)
            if isinstance(error, UnicodeDecodeError):
                before = error.object[: error.start].decode(codec, "replace")
                line += unix_line_ends(before).count("\n")
            fix = "Save the file as UTF-8, or set data.encoding to what it is, such as cp1252."
            if mark or encoding not in (None, codec):
                fix = "It begins so, and may be damaged or mix two encodings. Correct that line."
            raise InputError(f"{name}:{line}: is not valid {codec}. {fix}") from None
        if text:
            given += 1
            yield text


def _byte_order_mark(start: bytes) -> tuple[bytes, str]:
    """The mark that a file begins with, and its encoding. With none, that is UTF-8."""
    return next((each for each in _MARKS.items() if start.startswith(each[0])), (b"", "utf-8"))


def unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def holds_binary(local: Path, name: str, encoding: str | None) -> bool:
    return _is_binary(_start_of(read_bytes(local, name, _SAMPLE_BYTES)), encoding)


def _utf8_or(encoding: str, local: Path, name: str) -> str:
    """Which of the two a file is in, since one folder often holds both kinds."""
    from charset_normalizer import from_bytes

    blocks = read_bytes(local, name, CHUNK_BYTES)
    if _is_wide(encoding):
        sample = _start_of(blocks)[:_SAMPLE_BYTES]
    elif not (sample := _from_first_beyond_ascii(blocks)):
        return encoding
    if len(sample) == _SAMPLE_BYTES:  # Its last character may be cut.
        sample = re.sub(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z", b"", sample)
    candidates = ["utf_8", codecs.lookup(encoding).name]
    # No threshold: text that looks odd is still the user's text.
    matches = from_bytes(
        sample, steps=1, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
    )
    # The library ranks `20Â°C` above `20°C`, so its order counts only where UTF-8 proves nothing.
    ranked = [match.encoding for match in matches]
    if "utf_8" not in (ranked[:1] if sample.isascii() else ranked):
        return encoding
    text, other = sample.decode(), sample.decode(encoding, "replace")
    if is_multibyte(encoding) and "\ufffd" not in other and _may_be_utf8_by_chance(text):
        raise InputError(
            f"{name}: says {text[:20]!r} in UTF-8 and {other[:20]!r} in {encoding}, and too little "
            "else to tell which is meant. Save it as UTF-8 with a byte-order mark."
        )
    return "utf-8"


def _may_be_utf8_by_chance(text: str) -> bool:
    """As a word or two in GBK may be: a few letters of two bytes each, outside any Latin word."""
    proof = re.search(r"[A-Za-z][^\0-\x7f]|[^\0-\x7f][A-Za-z]|[^\0-\u07ff]", text)
    return not proof and 0 < len(text.encode()) - len(text) < 6


def _from_first_beyond_ascii(blocks: Iterator[bytes]) -> bytes:
    """With the byte before it, and empty if the file is all ASCII."""
    before = b""
    for block in blocks:
        if not block.isascii():
            start = len(block) - len(block.lstrip(_ASCII))
            first = (before + block[:start])[-1:] + block[start:]
            return _start_of(itertools.chain([first], blocks))[:_SAMPLE_BYTES]
        before = block
    return b""


def _start_of(blocks: Iterable[bytes]) -> bytes:
    start = b""
    for block in blocks:
        if len(start := start + block) >= _SAMPLE_BYTES:
            break
    return start


def _is_wide(encoding: str | None) -> bool:
    return encoding is not None and b"\0" in "a".encode(encoding)


def _is_binary(head: bytes, encoding: str | None) -> bool:
    head = head[:_SAMPLE_BYTES]
    if b"\0" not in head or _is_wide(encoding) or head.startswith(tuple(_MARKS)):
        return False
    # A stray NUL, as some exports leave, does not make a file binary.
    return len(head.translate(None, _CONTROL_BYTES)) < 0.95 * len(head)
