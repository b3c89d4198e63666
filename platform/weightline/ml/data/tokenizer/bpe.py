"""Trains a byte-level BPE on a bounded sample of the training text."""

import heapq
import itertools
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from weightline.base.errors import InputError
from weightline.base.progress import count_towards_open_work
from weightline.base.units import format_bytes
from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.data.node_group import NodeGroup
from weightline.ml.data.order import shuffled
from weightline.ml.data.readers.text import in_blocks
from weightline.ml.data.split import Part, Selection, name_files, split_corpus
from weightline.ml.data.tokenizer.encoder import cut_at_gaps

END_OF_TEXT = "<|endoftext|>"
TURN_MARKERS = ["<|im_start|>", "<|im_end|>"]
SAMPLE_CHARACTERS = 200_000_000
_FEWEST_FILES_SAMPLED = 16
# A larger vocabulary needs more text to learn from.
_UNSPACED_BYTES, _UNSPACED_BYTES_PER_TOKEN = 2_000_000, 48
_BLOCK_CHARACTERS = 1 << 16
_SLICE_CHARACTERS = 1 << 10
_LONG_RUN = re.compile(rb"(?<![^ \t])[^ \t]{64,}")
_LONGEST_WORD = 64  # Training is quadratic in a word's length.

# No token reaches across these. It is the pattern of OpenAI's o200k, which gigatoken
# knows only in this very spelling.
_BEFORE, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = "|".join(
    [
        f"{_BEFORE}{_UPPER}*{_LOWER}+{_CONTRACTION}",  # A word, with the space or mark before it.
        f"{_BEFORE}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",  # Punctuation, with the line ends after it.
        r"\s*[\r\n]+",
        r"\s+(?!\S)",  # Indentation, whose last space goes to the next word.
        r"\s+",
    ]
)
# For a key from before `pattern`, whose tokenizer is built again when its files are damaged.
_FIRST_WORDS = "|".join(
    [
        r"['\x{2019}](?i:s|t|d|m|ll|re|ve)(?!\p{L})",
        r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]{1,64}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]{1,64}\n{0,8}",
        r"\s{0,64}\n",
        r"\s{1,64}(?!\S)",
        r"\s",
    ]
)
_PATTERNS = {None: _FIRST_WORDS, "o200k": WORDS}


def train_tokenizer(
    vocab_size: int, pattern: str | None, texts: Iterator[str], work: BuildContext
) -> None:
    words = pre_tokenizers.Split(Regex(_PATTERNS[pattern]), behavior="isolated")
    bound = [pre_tokenizers.FixedLength(_LONGEST_WORD)] if pattern else []
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, *bound, as_bytes])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT, *TURN_MARKERS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    budget = max(_UNSPACED_BYTES, _UNSPACED_BYTES_PER_TOKEN * vocab_size)
    tokenizer.train_from_iterator(
        with_unspaced_text_sampled(texts, budget, work.report.note), trainer
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])

    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    tokenizer.save(str(work.out.folder / "tokenizer.json"), pretty=False)
    (work.out.folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def sample_text(selection: Selection, work: BuildContext) -> Iterator[str]:
    corpus, read = work.inputs["corpus"], 0
    expected = min(SAMPLE_CHARACTERS, sum(file.size for file in corpus.files.values()))
    sources = zip(
        split_corpus(selection, work, NodeGroup(work)).train, selection.shares, strict=True
    )
    for parts, share in sources:
        for block in _spread_over(parts, int(SAMPLE_CHARACTERS * share), corpus):
            read += len(block)
            work.report.progress(read, expected if read < expected else None, "characters")
            yield block
    if not read:
        raise InputError(f"{name_files(corpus, 'train/')}: no text to train on. Add some.")
    count_towards_open_work(0, None, "")  # The library does not say how far its merges are.


def _spread_over(parts: list[Part], budget: int, corpus: Artifact) -> Iterator[str]:
    """The beginnings of files from all over a source, until the budget is spent."""
    for number in range(len(parts)):
        if budget <= 0:
            return
        allowed = budget // min(len(parts) - number, _FEWEST_FILES_SAMPLED)
        documents = parts[shuffled(number, len(parts), key=0)].documents(corpus)
        blocks = (in_blocks(document, _BLOCK_CHARACTERS) for document in documents)
        for block in itertools.chain.from_iterable(blocks):
            yield block
            budget, allowed = budget - len(block), allowed - len(block)
            if allowed <= 0:
                break


def with_unspaced_text_sampled(
    texts: Iterable[str], budget: int, note: Callable[[str], None]
) -> Iterator[str]:
    """The same words, unless more than `budget` bytes lack spaces. Then an even sample of those.

    The trainer holds each distinct word, at about 100 bytes for each of its own. In prose the words
    repeat, but in Chinese, base64 or minified code nearly every one is new.

    The sample is repeated up to their size, so that a language keeps its share of the vocabulary.
    """
    whole: list[str] = []
    sample: list[tuple[float, str]] = []
    total = sampled = 0
    lots = random.Random(0)
    for block in _blocks(texts):
        if not _lacks_spaces(data := block.encode()):
            yield block
            continue
        total += len(data)
        if total <= budget:
            whole.append(block)
        for part in in_blocks([block], _SLICE_CHARACTERS):
            heapq.heappush(sample, (lots.random(), part))
            sampled += len(part.encode())
        while sampled > budget:
            sampled -= len(heapq.heappop(sample)[1].encode())
    if total <= budget:
        yield from whole
        return
    note(
        f"{format_bytes(total)} of the text has few or no spaces. To bound its memory, the "
        f"tokenizer learns from an even sample of {format_bytes(sampled)} of that."
    )
    parts = itertools.cycle(part for _, part in sample)
    yield from itertools.islice(parts, len(sample) * total // sampled)


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    """A row may be vast. It is cut between two words, where it has any."""
    for text in texts:
        for stretch in cut_at_gaps(text, _BLOCK_CHARACTERS):
            yield from in_blocks([stretch], 16 * _BLOCK_CHARACTERS)


def _lacks_spaces(data: bytes) -> bool:
    return b" " not in data or 3 * sum(map(len, _LONG_RUN.findall(data))) > len(data)
