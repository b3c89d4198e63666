"""The ZIP file that a Word document or a workbook is, within the limits on what it unpacks to."""

import contextlib
import io
import zipfile
from collections.abc import Iterator

from weightline.base.errors import InputError
from weightline.ml.data.readers.formats import DAMAGED, LOCKED, Unreadable, require_size

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # Office's older container, which also wraps locked files.
_ODF_MANIFEST = "META-INF/manifest.xml"
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".emf", ".wmf", ".mp4")


@contextlib.contextmanager
def opened(content: bytes, name: str, most: int) -> Iterator[zipfile.ZipFile]:
    """Whatever a library raises while it is open counts as damage to the file."""
    if content.startswith(_COMPOUND_FILE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise Unreadable(name, LOCKED)
        raise Unreadable(name, "is in Office's older format")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as package:
            # zipfile never unpacks more than a member declares.
            sizes = {each.filename: each.file_size for each in package.infolist()}
            require_size(name, sum(sizes.values()), len(content))
            markup = sum(size for part, size in sizes.items() if not part.lower().endswith(_MEDIA))
            require_size(name, markup, len(content), most)
            if _ODF_MANIFEST in sizes and b"encryption-data" in package.read(_ODF_MANIFEST):
                raise Unreadable(name, LOCKED)
            yield package
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:  # These libraries have no error of their own for a bad file.
        raise Unreadable(name, DAMAGED) from error
