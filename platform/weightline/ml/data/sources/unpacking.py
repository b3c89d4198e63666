"""Unpacks one zip or tar file into a new folder, within limits, and writes nowhere else."""

import contextlib
import errno
import hashlib
import os
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from weightline.base.errors import InputError
from weightline.ml.data.readers.text import CHUNK_BYTES, read_bytes
from weightline.store.manifest import Record

MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 256 * 10**6
MAX_ENTRIES = 1_000_000
MAX_FOLDER_DEPTH = 64

_MOST_HEADER_BYTES = 1 << 20
_MOST_LINK_BYTES, _MOST_HOPS = 4096, 16
_UTF8_NAME, _ENCRYPTED, _UNICODE_PATH = 0x800, 0x1, 0x7075
_UNPACK_IT = "Unpack it yourself, or add it to data.exclude."


@dataclass
class Room:
    """What an archive may still unpack to, with the archives inside it."""

    name: str
    size: int
    entries: int

    @classmethod
    def of(cls, name: str, packed: int) -> "Room":
        return cls(name, max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed), MAX_ENTRIES)

    def take(self, size: int, entries: int) -> None:
        self.size, self.entries = self.size - size, self.entries - entries
        if self.size < 0:
            raise InputError(
                f"{self.name}: unpacks to more than the limit of {MAX_EXPANSION} times its size, "
                f"and to more than {ALWAYS_ALLOWED_BYTES // 10**6} MB. {_UNPACK_IT}"
            )
        if self.entries < 0:
            raise InputError(
                f"{self.name}: holds more than the limit of {MAX_ENTRIES:,} entries. {_UNPACK_IT}"
            )


class Unpacked(Record):
    size: int
    entries: int
    """These two are what it took of its room."""
    files: int
    contents: list[str]
    """The SHA-256s of its files, for `forget`."""
    stray_links: list[str]
    """Those that lead to no file of the archive."""
    doubtful_names: list[str]
    """Those whose code page is not known."""


def unpack(archive: Path, name: str, folder: Path, encoding: str | None, room: Room) -> Unpacked:
    """`encoding` is that of the names which are not UTF-8."""
    writer, size, entries = _Writer(name, folder, encoding, room), room.size, room.entries
    folder.mkdir(parents=True)
    try:
        with archive.open("rb") as file:
            is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6") or name.lower().endswith(".zip")
        (_read_zip if is_zip else _read_tar)(archive, writer)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, struct.error, EOFError, ValueError,
            NotImplementedError, RecursionError, IndexError):  # fmt: skip
        raise InputError(
            f"{name}: is damaged, cut short, or no archive. "
            "Fetch or pack it again, or add it to data.exclude."
        ) from None
    stray_links = writer.make_links()
    return Unpacked(
        size=size - room.size,
        entries=entries - room.entries,
        files=count_files(folder),
        contents=sorted({sha256 for _, sha256 in writer.files.values()}),
        stray_links=stray_links,
        doubtful_names=writer.doubtful_names,
    )


def count_files(folder: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))


class _Writer:
    """Links are made last, and only to its own files, so nothing is written through one."""

    def __init__(self, name: str, folder: Path, encoding: str | None, room: Room) -> None:
        self.name, self.room, self._folder, self._encoding = name, room, folder, encoding
        self.files: dict[str, tuple[int, str]] = {}
        self.doubtful_names: list[str] = []
        self._spellings: dict[str, str] = {}
        self._links: dict[str, str] = {}
        self._made = {""}

    def decode(self, raw: bytes, usual: str) -> str:
        for encoding in filter(None, ["utf-8", self._encoding]):
            with contextlib.suppress(UnicodeDecodeError):
                return raw.decode(encoding)
        self.doubtful_names.append(spelt := raw.decode(usual))
        return spelt

    def add_folder(self, spelt: str) -> None:
        with self._explained(path := self._inside(spelt)):
            self._make_folder(path)

    def add_file(self, spelt: str, source: IO[bytes], replaces: bool) -> None:
        """With `replaces`, a later file of one name is the newer version, as `tar -u` adds it."""
        path, digest, size = self._inside(spelt), hashlib.sha256(), 0
        target, earlier = f"{self._folder}/{path}", self.files.get(path)
        with self._explained(path):
            self._make_folder(posixpath.dirname(path))
            if earlier:
                Path(target).unlink()
            with open(target, "xb") as file:  # noqa: PTH123 - pathlib is several times slower.
                while piece := source.read(CHUNK_BYTES):
                    digest.update(piece)
                    size += file.write(piece)
        self.files[path] = size, digest.hexdigest()
        self._links.pop(path, None)
        is_newer = replaces and self._spellings.get(path) == posixpath.normpath(spelt)
        if earlier and earlier != self.files[path] and not is_newer:
            raise self._ambiguous(path)
        self._spellings[path] = posixpath.normpath(spelt)

    def add_hard_link(self, spelt: str, target: str) -> None:
        if (original := self._inside(target)) not in self.files:
            self._links[self._inside(spelt)] = original
        elif original != self._inside(spelt):
            self.room.take(self.files[original][0], 0)
            with (self._folder / original).open("rb") as source:
                self.add_file(spelt, source, replaces=True)

    def add_link(self, spelt: str, target: str) -> None:
        path = self._inside(spelt)
        self._links[path] = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))

    def make_links(self) -> list[str]:
        """Return those that were not made."""
        stray = []
        for path, target in self._links.items():
            for _ in range(_MOST_HOPS):
                target = self._links.get(target, target)
            if target not in self.files:
                stray.append(path)
                continue
            self.room.take(self.files[target][0], 0)
            with self._explained(path):
                self._make_folder(above := posixpath.dirname(path))
                (self._folder / path).symlink_to(posixpath.relpath(f"/{target}", f"/{above}"))
        return stray

    def _inside(self, spelt: str) -> str:
        """A leading `/` or `..` is dropped, as `unzip` does."""
        path = posixpath.normpath(f"/./{spelt}").lstrip("/")
        if path.count("/") > MAX_FOLDER_DEPTH:
            raise InputError(
                f"{self.name}: has folders more than {MAX_FOLDER_DEPTH} deep. {_UNPACK_IT}"
            )
        return path

    def _make_folder(self, path: str) -> None:
        if path not in self._made:
            self._make_folder(posixpath.dirname(path))
            self.room.take(0, 1)
            (self._folder / path).mkdir(exist_ok=True)
            self._made.add(path)

    @contextlib.contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise self._ambiguous(path) from None
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
                raise
            raise InputError(
                f"{self.name}/{path[:200]}: no file can have this name here. "
                "Rename it, and pack it again."
            ) from None

    def _ambiguous(self, path: str) -> InputError:
        return InputError(
            f"{self.name}/{path}: the archive has two different entries of this name. "
            "Rename or remove one, and pack it again."
        )


def _read_zip(archive: Path, writer: _Writer) -> None:
    with archive.open("rb") as file, zipfile.ZipFile(file) as opened:
        infos = opened.infolist()
        offsets = [info.header_offset for info in infos]
        file.seek(0)
        # Cut short, it may end with an archive that it held, which would pass for the whole.
        if (first := min(offsets, default=0)) < 0 or (first and file.read(4) == b"PK\3\4"):
            raise EOFError
        writer.room.take(sum(i.file_size for i in infos), sum(not i.is_dir() for i in infos))
        for info in infos:
            spelt = _name_in_zip(info, writer).replace("\\", "/")  # As PowerShell writes them.
            if info.flag_bits & _ENCRYPTED:
                raise InputError(f"{writer.name}: is locked with a password. {_UNPACK_IT}")
            # zipfile lacks Deflate64, and sets no bound to the memory that bzip2 and LZMA take.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(
                    f"{writer.name}/{spelt}: is not compressed with Deflate. "
                    "Unpack the archive yourself, or pack it again with that method."
                )
            with opened.open(info) as source:
                if spelt.endswith("/"):
                    writer.add_folder(spelt)
                elif stat.S_ISLNK(info.external_attr >> 16):
                    writer.add_link(spelt, writer.decode(source.read(_MOST_LINK_BYTES), "cp437"))
                else:
                    writer.add_file(spelt, source, replaces=False)


def _name_in_zip(info: zipfile.ZipInfo, writer: _Writer) -> str:
    """macOS writes UTF-8 and does not say so. WinRAR and others add it in a field of its own."""
    if info.flag_bits & _UTF8_NAME or info.orig_filename.isascii():
        return info.filename
    raw, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, size = struct.unpack("<HH", extra[:4])
        if kind == _UNICODE_PATH and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    return writer.decode(raw, "cp437")


def _read_tar(archive: Path, writer: _Writer) -> None:
    def decoded(name: str) -> str:
        return writer.decode(name.encode(errors="surrogateescape"), "latin-1")

    stream = _Forward(read_bytes(archive, writer.name, CHUNK_BYTES), writer.room)
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:", encoding="utf-8") as opened:
        for info in opened:
            if info.isdir():
                writer.add_folder(decoded(info.name))
                continue
            writer.room.take(max(info.size, 0), 1)
            if info.issym():
                writer.add_link(decoded(info.name), decoded(info.linkname))
            elif info.islnk():
                writer.add_hard_link(decoded(info.name), decoded(info.linkname))
            elif info.isreg() and (source := opened.extractfile(info)):
                writer.add_file(decoded(info.name), source, replaces=True)
    stream.require_end()


class _Forward:
    """What `tarfile` needs of a file, for bytes that can be read only once."""

    def __init__(self, pieces: Iterator[bytes], room: Room) -> None:
        self._pieces, self._room, self._buffer = pieces, room, bytearray()
        self._position, self._last = 0, b""
        # Headers and padding are not in the room, and must not be endless either.
        self._limit = room.size + 4 * tarfile.BLOCKSIZE * room.entries

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, CHUNK_BYTES)):
            pass
        if position != self._position:
            raise EOFError

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MOST_HEADER_BYTES:
            raise ValueError("a header that would fill the memory")
        while len(self._buffer) < size and (piece := next(self._pieces, b"")):
            self._buffer += piece
        self._last = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._position += len(self._last)
        if self._position > self._limit:
            self._room.take(self._position, 0)
        return self._last

    def require_end(self) -> None:
        """`tarfile` takes a cut or a damaged header for the end, and checks no compression."""
        if self._last != bytes(tarfile.BLOCKSIZE):
            raise EOFError
        while rest := self.read(CHUNK_BYTES):
            if rest.count(0) != len(rest):
                raise EOFError
