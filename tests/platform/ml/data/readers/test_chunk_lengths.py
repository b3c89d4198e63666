import gzip
import random

import pytest

from weightline.base.errors import InputError
from weightline.ml.data.readers import text
from weightline.store.manifest import StoredFile

PLAIN = "".join(random.Random(0).choices("a \né日😀", k=6000)).encode()
ODD = [b"\r\n", b"\r", b"\xef\xbb\xbf", b"\xff", b"\xc3", b"\x80", b"\xed\xa0\x80", b"\xc0\xaf"]
ODD += [b"\xf4\x90\x80\x80", b"\xff\xfe", b"\0" * 999, b"version https://git-lfs."]


def total_or_error(lengths):
    try:
        return sum(lengths)
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("odd", [b"", *ODD], ids=lambda odd: odd[:4].hex())
def test_text_is_counted_or_refused_as_if_it_were_read(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(text, "CHUNK_BYTES", 101)
    contents = [odd + PLAIN, PLAIN + odd, PLAIN + odd + PLAIN, gzip.compress(PLAIN + odd)]
    for content in contents:
        (local := tmp_path / "a.txt").write_bytes(content)
        file = StoredFile(path="a.txt", size=len(content))

        expected = total_or_error(map(len, text.read_text(local, file, None)))

        assert total_or_error(text.chunk_lengths(local, file, None)) == expected
