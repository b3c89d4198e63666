import functools
import json
import random
import sys
import unicodedata

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Punctuation, Sequence, Split

from support.stages import TINY_LLAMA, Workshop, prose
from support.tokenizers import STYLES, save_tokenizer
from weightline.ml.data.pretraining import token_batches
from weightline.ml.data.tokenizer import encoder as encoder_module
from weightline.ml.data.tokenizer import fast_bpe
from weightline.ml.data.tokenizer.bpe import WORDS
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.data.tokenizer.fast_bpe import FastBpe

CHARACTERS = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
BITS = [
    *"aAzZ019!'/=_.-<|> \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\u180e\u2003\u200b\u2028\u3000\ufeff",
    *"éÉßǅʰ日本カ한жЖكि²½٣Ⅷ€…😀\u2019\u017f\u212a\u0130",
    *["'s", "'S", "'ll", "'Re", "'\u017f", " the", "The", "\r\n", "  ", "<s>", "</s>", " </s> "],
]
# Letters and marks that are new or changed in Unicode 15 to 17, and what NFC would change.
RARE_BITS = [*"\u0295\u088f\u1acf\ua7ce\u1c89\U0001e4d0\U000323b0\u0301\u212b", "<tool>", "old k"]
LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
POSSESSIVE = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|"
    r" ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s+"
)


def by_pattern(pattern, behavior="isolated", prefix=False):
    return Sequence([Split(Regex(pattern), behavior), ByteLevel(prefix, use_regex=False)])


SPLITTERS = {
    "gpt2": ByteLevel(add_prefix_space=False),
    "prefix space": ByteLevel(add_prefix_space=True),
    "smollm": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
    "llama": by_pattern(LLAMA),
    "qwen": by_pattern(LLAMA.replace("{1,3}", "")),
    "ours": by_pattern(WORDS),
}


def hard_texts(count, seed):
    lots = random.Random(seed)

    def bit():
        among = lots.choices([BITS, RARE_BITS, CHARACTERS], [200, 1, 2])[0]
        return lots.choice(among) * lots.choices([1, 2, 5, 70], [80, 10, 5, 1])[0]

    return ["".join(bit() for _ in range(lots.choice([0, 1, 3, 20, 90]))) for _ in range(count)]


@functools.cache
def uncut_bpe():
    """Its tokens reach across every kind of cut, so that a missing one changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(hard_texts(1500, seed=0), trainer)
    return tokenizer.to_str()


def tokenizer_with(splitter, change=lambda model: None):
    description = json.loads(uncut_bpe())
    change(description["model"])
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.pre_tokenizer = splitter
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, rstrip=True)])
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(autouse=True)
def batches_of_any_size(monkeypatch):
    monkeypatch.setattr(fast_bpe, "_FEWEST_CHARACTERS", 0)


def share_taken(tokenizer, texts):
    """Fails unless the ids of those that are taken are right."""
    fast = FastBpe.of(tokenizer, pytest.fail)
    rows = fast.encode(texts)
    expected = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    for text, row, encoding in zip(texts, rows, expected, strict=True):
        assert row is None or row.tolist() == encoding.ids, ascii(text)
        assert fast.encode_short(text) == (None if row is None else encoding.ids)
    return np.mean([row is not None for row in rows])


@pytest.mark.parametrize("name", SPLITTERS)
def test_hard_text_gets_the_ids_of_tokenizers(name):
    long_runs = [bit * 5000 + "x" for bit in ("a", "A", "1", " ", "\n", "=", "日", " \n")]

    assert share_taken(tokenizer_with(SPLITTERS[name]), hard_texts(1500, 1) + long_runs) > 0.5


def shuffle_ids(model):
    tokens = random.Random(0).sample(sorted(model["vocab"]), len(model["vocab"]))
    model["vocab"] = {token: number for number, token in enumerate(tokens)}


def drop_a_byte(model):
    del model["vocab"]["z"]
    model["merges"] = [pair for pair in model["merges"] if "z" not in "".join(pair)]


def merge_in_every_way(model):
    known = model["vocab"]
    pairs = ([token[:n], token[n:]] for token in known for n in range(1, len(token)))
    model["merges"] = [pair for pair in pairs if pair[0] in known and pair[1] in known]


@pytest.mark.parametrize(
    "change",
    [
        shuffle_ids,
        drop_a_byte,
        merge_in_every_way,
        lambda model: model["merges"].extend(model["merges"][:50]),
        lambda model: model.update(ignore_merges=True, merges=model["merges"][:300]),
        lambda model: model["vocab"].update({"  ": 4000, "\n": 4001, "日": 4002}),
    ],
)
def test_so_it_does_with_an_unusual_vocabulary(change):
    assert share_taken(tokenizer_with(SPLITTERS["ours"], change), hard_texts(600, 2)) > 0.5


def test_text_that_is_normalized_or_has_an_added_token_is_left_to_tokenizers():
    tokenizer = tokenizer_with(SPLITTERS["qwen"])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([AddedToken("<tool>", lstrip=True), "old k", "ze\u0301"])

    assert share_taken(tokenizer, ["a <tool>", "old king", "zé", "cafe\u0301"]) == 0
    assert share_taken(tokenizer, hard_texts(1000, 3)) > 0.5


def test_characters_from_all_of_unicode_get_the_ids_of_tokenizers():
    """Of those that Python's tables lack, some are letters to one library and not to the other."""
    lots = random.Random(0)
    unknown = [each for each in CHARACTERS[:0x20000] if unicodedata.category(each) == "Cn"]
    some = [*lots.sample(CHARACTERS[:0x20000], 3000), *lots.sample(unknown, 3000), *RARE_BITS]
    texts = [f"{lots.choice(BITS)}{each}{lots.choice(BITS)} {each}The" for each in some]

    def join_all_bytes(model):
        model["merges"] = [[a, b] for a in sorted(ByteLevel.alphabet()) for b in "TaA1!"]
        tokens = [*sorted(ByteLevel.alphabet()), *map("".join, model["merges"])]
        model["vocab"] = {token: number for number, token in enumerate(tokens)}

    assert share_taken(tokenizer_with(SPLITTERS["ours"], join_all_bytes), texts) > 0.9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", None),
        ("pre_tokenizer", ByteLevel(add_prefix_space=False, use_regex=False)),
        ("pre_tokenizer", by_pattern(r"\w+")),
        ("pre_tokenizer", by_pattern(POSSESSIVE)),
        ("pre_tokenizer", by_pattern(LLAMA, "removed")),
        ("pre_tokenizer", by_pattern(LLAMA, prefix=True)),
        ("pre_tokenizer", Sequence([Punctuation(), *SPLITTERS["llama"]])),
        ("pre_tokenizer", Sequence([Digits(), ByteLevel(add_prefix_space=False)])),
        ("model", lambda model: model.update(end_of_word_suffix="</w>")),
    ],
)
def test_a_tokenizer_that_it_would_get_wrong_is_not_taken(name, value):
    tokenizer = tokenizer_with(SPLITTERS["gpt2"], *([value] if name == "model" else []))
    if name != "model":
        setattr(tokenizer, name, value)

    assert FastBpe.of(tokenizer, pytest.fail) is None


def test_none_is_taken_without_gigatoken(monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)

    assert FastBpe.of(tokenizer_with(SPLITTERS["gpt2"]), pytest.fail) is None


def test_a_sample_that_differs_ends_its_use_and_is_reported_once():
    tokenizer, reports = tokenizer_with(SPLITTERS["gpt2"]), []
    fast = FastBpe.of(tokenizer, lambda: reports.append(1))
    tokenizer.normalizer = normalizers.Lowercase()

    assert fast.encode(["alike"])[0] is not None
    assert fast.encode(["NOT ALIKE"]) == fast.encode(["alike"]) == [None]
    assert len(reports) == 1


@pytest.mark.parametrize(("resident_bytes", "expected"), [(10**6, 3), (10**15, 1)])
def test_its_cache_is_dropped_after_so_many_tokens_in_a_large_process(
    monkeypatch, resident_bytes, expected
):
    monkeypatch.setattr(fast_bpe, "_RESIDENT_BYTES", resident_bytes)
    fast, load, loads = (
        FastBpe.of(tokenizer_with(SPLITTERS["gpt2"]), pytest.fail),
        fast_bpe._load,
        [],
    )
    monkeypatch.setattr(fast_bpe, "_load", lambda text: loads.append(1) or load(text))
    (ids,) = fast.encode([prose()])
    monkeypatch.setattr(fast_bpe, "_TOKENS_PER_COPY", 2 * len(ids))

    assert all(fast.encode([prose()])[0].tolist() == ids.tolist() for _ in range(5))
    assert len(loads) == expected


@pytest.mark.parametrize("style", STYLES)
def test_pieces_are_joined_with_the_ids_that_each_has(tmp_path, monkeypatch, style):
    monkeypatch.setattr(encoder_module, "PIECE_CHARACTERS", 211)
    encoder = Encoder(save_tokenizer(tmp_path, style, bos=True, extra_tokens=style == "byte_level"))
    documents = [prose(40), f"{prose(20)}<added></s>{prose(20)}", *hard_texts(30, 4)]
    pieces = [piece for document in documents for piece in encoder.pieces([document])]
    fast = encoder.speed_up(pytest.fail)

    ids, ends = encoder.encode_joined(pieces, np.dtype("<u2"))

    assert [piece for each in documents for piece in encoder.pieces([each])] == pieces
    assert fast == (style in ("byte_level", "prefix_space"))
    assert [each.tolist() for each in np.split(ids, ends[:-1])] == encoder.encode_pieces(pieces)


def test_a_data_set_is_the_same_whichever_library_encodes_it(tmp_path, monkeypatch):
    digests, encode, taken = [], FastBpe.encode, []

    def counting(self, texts):
        rows = encode(self, texts)
        taken.extend(row is not None for row in rows)
        return rows

    monkeypatch.setattr(FastBpe, "encode", counting)
    for least in (10**9, 0):
        assert not taken
        monkeypatch.setattr(token_batches, "_FAST_FROM_CHARACTERS", least)
        shop = Workshop(tmp_path / str(least))
        shop.write("a.txt", prose(4000))
        shop.write("b.jsonl", "".join(json.dumps({"text": t}) + "\n" for t in hard_texts(500, 5)))
        data, tokenizer = {"files": ["a.txt", "b.jsonl"]}, {"vocab_size": 900}
        recipe = shop.recipe(data=data, tokenizer=tokenizer, model=TINY_LLAMA)
        digests.append(shop.build(recipe, "dataset").manifest.digest)

    assert digests[0] == digests[1]
    assert np.mean(taken) > 0.8
