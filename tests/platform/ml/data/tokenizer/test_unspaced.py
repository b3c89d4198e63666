import random
import subprocess
import sys

from support.stages import prose
from support.tokenizers import save_tokenizer
from weightline.ml.data.readers.text import in_blocks
from weightline.ml.data.tokenizer import encoder
from weightline.ml.data.tokenizer.bpe import with_unspaced_text_sampled

CAPPED = """
import os, random, resource, sys, types
os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
from pathlib import Path
from weightline.ml.data.tokenizer import bpe
from weightline.ml.data.tokenizer.encoder import Encoder
resource.setrlimit(resource.RLIMIT_DATA, (250 << 20, 250 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
bpe._UNSPACED_BYTES = 200_000
text = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(3000)], k=1_100_000))
folder, plain = Path(sys.argv[1]), types.SimpleNamespace
work = plain(out=plain(folder=folder), report=plain(note=print))
bpe.train_tokenizer(300, "o200k", iter([text]), work)
encoder = Encoder(folder)
print(sum(len(encoder.encode_pieces([piece])[0]) for piece in encoder.pieces([text])))
"""


def chinese(count, first=0x4E00):
    return "".join(random.Random(0).choices([chr(first + n) for n in range(100)], k=count))


def sampled(texts, budget):
    notes = []
    return list(with_unspaced_text_sampled(texts, budget, notes.append)), notes


def test_prose_and_a_little_unspaced_text_are_learnt_from_whole():
    texts = [prose(), chinese(3000), "word", f"{prose(9)} https://{'a/' * 40}", prose(seed=1)]

    given, notes = sampled(texts, 10_000)

    assert (sorted(given), notes) == (sorted(texts), [])


def test_much_of_it_is_sampled_from_end_to_end_and_keeps_its_weight():
    early, late = chinese(200_000), chinese(200_000, 0x6000)

    given, notes = sampled([early, prose(), late], 200_000)

    assert given[0] == prose()
    assert 190_000 < sum(len(part.encode()) for part in set(given[1:])) <= 200_000
    assert 390_000 < sum(map(len, given[1:])) <= 404_000
    assert 0.3 < sum(part in early for part in given[1:]) / len(given[1:]) < 0.7
    assert "1.2 MB of the text" in notes[0]
    assert sampled([early, prose(), late], 200_000)[0] == given


def test_short_lines_and_stray_spaces_do_not_hide_it():
    lines = "\n".join(in_blocks([chinese(20_000)], 5))

    assert sampled([f"a title {lines}"], 10_000)[1]
    assert sampled(lines.split(), 10_000)[1]


def test_text_is_cut_even_where_every_token_is_longer_than_the_context(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoder, "_LONGEST_PIECE", 200)
    monkeypatch.setattr(encoder.Encoder, "_cut", lambda *_: None)
    plain, text = encoder.Encoder(save_tokenizer(tmp_path)), "=" * 5000

    pieces = list(plain.pieces([text]))

    assert max(len(piece.text) for piece in pieces) <= 1000
    assert plain.decode(n for ids in plain.encode_pieces(pieces) for n in ids) == text


def test_it_is_trained_on_and_encoded_under_a_cap_on_memory(tmp_path):
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-2000:]
    assert int(done.stdout.split()[-1]) > 1_100_000
