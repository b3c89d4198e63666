"""`clean` drops what repeats, counts it, and gives one corpus however its work is shared."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.lab import Lab
from support.stages import TINY_LLAMA, Workshop
from support.tokenizers import save_tokenizer
from weightline.base.errors import InputError
from weightline.engine.compare import Model
from weightline.engine.descendants import _cleaned_of
from weightline.engine.graph import stages_of
from weightline.job.build_context import Output, RankInfo
from weightline.job.events import Reporter
from weightline.job.node import Rendezvous
from weightline.ml.data.cleaning import duplicates, passages, shards
from weightline.ml.data.cleaning.tally import Tally
from weightline.ml.data.readers import formats
from weightline.ml.data.readers.formats import Struct
from weightline.ml.data.readers.rows import read_rows
from weightline.stages.clean import STAGE
from weightline.store.ancestry import Ancestry
from weightline.store.shared import SharedFiles

NEAR, EXACT = {"dedup": "near"}, {"dedup": "exact"}


def page(seed, words=150):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def edited(text):
    return text.upper()[:50] + text[50:] + " Posted today."


def lines(rows):
    return "".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in rows)


def chat(question, answer, system=None):
    turns = zip(("system", "user", "assistant"), (system, question, answer), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


class Shop(Workshop):
    """Its nodes are threads."""

    def __init__(self, root, files):
        super().__init__(root)
        save_tokenizer(root / "given", bos=True)
        for name, content in files.items():
            self.write(name, content)

    def with_data(self, objective="pretrain", **data):
        train = {"objective": objective, "max_length": 32 if objective == "pretrain" else 4096}
        train |= {"rewards": {"format": 1}} if objective == "grpo" else {}
        return self.recipe(data=data, tokenizer={"from": "given"}, model=TINY_LLAMA, train=train)

    def clean(self, nodes=1, cores=1, **data):
        def on_nodes(params, work, build=STAGE.build):
            board = Rendezvous(self.store, f"boards/{work.scratch.name}")

            def node(rank):
                own = replace(
                    work,
                    options={"cores": cores},
                    out=Output(self._new_folder()) if rank else work.out,
                    report=Reporter(self.events.append, rank, rank),
                    rank_info=RankInfo(rank, nodes),
                    recovery=SimpleNamespace(rendezvous=board),
                )
                return build(params, own)

            with ThreadPoolExecutor(nodes) as pool:
                results = [pool.submit(node, rank) for rank in range(nodes)]
            return results[0].result()

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(STAGE), "build", on_nodes)
            return self.build(self.with_data(**data), "clean")


def rows_of(corpus, folder="train/"):
    paths = sorted(path for path in corpus.files if path.startswith(folder))
    return [row for p in paths for row in read_rows(corpus.fetch(p), corpus.files[p], None)]


def places(corpus, folder="train/"):
    return [row.place for row in rows_of(corpus, folder)]


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(shards, "LARGE_BYTES", 10_000)
    monkeypatch.setattr(shards, "SLICE_CHARACTERS", 5000)


@pytest.mark.parametrize("clean", [None, {}, {"dedup": False}])
def test_a_recipe_that_asks_for_nothing_has_no_such_stage(tmp_path, clean):
    shop = Shop(tmp_path, {})
    assert STAGE not in stages_of(shop.with_data(files="a.txt", clean=clean))
    assert STAGE in stages_of(shop.with_data(files="a.txt", clean=EXACT))


def test_tokens_cannot_be_cleaned(tmp_path):
    with pytest.raises(InputError, match=r"data\.clean needs text, and indexed holds tokens"):
        Shop(tmp_path, {}).with_data(indexed="tokens", clean=EXACT)


def test_the_first_of_duplicates_stays_across_files_and_sources(tmp_path):
    files = {
        "a.jsonl": lines([page(1), page(2), " ", page(1), "short"]),
        "b.csv": f"id,body\n1,{edited(page(2))}\n2,{page(3)}\n",
        "c.jsonl": lines([page(1), "short"]),
    }
    mixture = [{"files": "a.jsonl"}, {"files": "b.csv"}, {"files": "c.jsonl"}]
    mixture[2]["clean"] = {"dedup": False}
    corpus = Shop(tmp_path, files).clean(mixture=mixture, clean=NEAR | {"min_characters": 9})

    assert places(corpus) == ["a.jsonl:1", "a.jsonl:2", "b.csv:3", "c.jsonl:1"]
    tally = Tally.of(corpus.manifest)
    assert sorted(tally.dropped.values()) == [1, 1, 1, 2]
    assert (tally.read, tally.kept, tally.kept_lengths) == (9, 4, {512: 4})
    shown = {why: (rows[0].place, rows[0].duplicate_of) for why, rows in tally.examples.items()}
    assert shown["duplicate"] == ("a.jsonl:4", "a.jsonl:1")
    assert shown["near duplicate"] == ("b.csv:2", "a.jsonl:2")
    assert shown["empty"] == ("a.jsonl:3", None)


@pytest.mark.parametrize("at_once", [1 << 23, 50])
def test_planted_copies_go_and_pages_that_share_a_frame_stay(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(duplicates, "_ROWS_SORTED_AT_ONCE", at_once)
    monkeypatch.setattr(duplicates, "_ROWS_READ_AT_ONCE", at_once)
    draw = random.Random(0)
    chinese = "".join(chr(draw.randrange(0x4E00, 0x9000)) for _ in range(400))
    originals = [f"{page(-1000, 100)} {page(seed, 50)}" for seed in range(150)]
    originals += [chinese, page(999, 9000), "2 + 2", "2 - 2", "2 + 3"]
    copies = [*map(edited, originals[:30]), f"的{chinese}", edited(page(999, 9000))]
    shop = Shop(tmp_path, {"a.jsonl": lines(originals + copies)})

    assert [r.values["text"] for r in rows_of(shop.clean(files="a.jsonl", clean=NEAR))] == originals
    assert shop.clean(files="a.jsonl", clean=EXACT).manifest.metrics["rows_dropped"] == 0


LONG, ANSWER = page(0, 600), page(1, 100)
PAIR = {"prompt": LONG, "chosen": ANSWER, "rejected": page(2, 100)}


@pytest.mark.parametrize(
    ("objective", "first", "other", "is_duplicate"),
    [
        ("sft", chat("Why?", ANSWER, LONG), chat("How?", ANSWER, LONG), False),
        ("sft", chat(LONG, ANSWER), chat(LONG, page(2, 30)), False),
        ("sft", chat(f"{LONG} Good film", "yes"), chat(f"{LONG} Fine book", "yes"), False),
        ("sft", chat("Why?", ANSWER, "Be kind."), chat("Why?", ANSWER, "Be brief."), False),
        ("sft", chat("Why?", ANSWER), chat("why? ", edited(ANSWER)), True),
        ("sft", chat(LONG, ANSWER), chat(edited(LONG), ANSWER), True),
        ("sft", chat("Why?", "So.") | {"id": 1}, chat("Why?", "So.") | {"id": 2}, True),
        ("dpo", PAIR, PAIR | {"rejected": page(3, 100)}, False),
        ("dpo", PAIR, PAIR | {"chosen": PAIR["rejected"], "rejected": ANSWER}, False),
        ("dpo", PAIR | {"rejected": f"{ANSWER} 1"}, PAIR | {"rejected": f"{ANSWER} 2"}, False),
        ("dpo", PAIR, PAIR | {"chosen": edited(ANSWER)}, True),
        ("kto", chat("Hi", ANSWER) | {"label": True}, chat("Hi", ANSWER) | {"label": False}, False),
        ("grpo", {"prompt": f"{LONG} 1+1"}, {"prompt": f"{LONG} 1+2"}, False),
        ("grpo", {"prompt": "1+1", "id": 1}, {"prompt": "1+1", "id": 2}, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_examples_are_duplicates_only_if_all_their_parts_are(
    tmp_path, objective, first, other, is_duplicate
):
    shop = Shop(tmp_path, {"a.jsonl": lines([first, other])})
    corpus = shop.clean(objective=objective, files="a.jsonl", clean=NEAR)
    assert [row.values for row in rows_of(corpus)] == [first] + [other] * (not is_duplicate)


def test_a_copy_of_a_validation_row_is_not_trained_on(tmp_path):
    files = {
        "a.jsonl": lines([page(1), edited(page(2)), page(3)]),
        "held.jsonl": lines([page(1), page(2), page(2), "short"]),
    }
    clean = NEAR | {"min_characters": 9}
    corpus = Shop(tmp_path, files).clean(
        files="a.jsonl", validation_files="held.jsonl", clean=clean
    )

    assert places(corpus) == ["a.jsonl:3"]
    assert len(places(corpus, "validation/")) == 4
    assert Tally.of(corpus.manifest).dropped == {"in validation_files": 2}


@pytest.mark.parametrize(
    "data",
    [
        {"files": "*.txt", "encoding": "cp1252"},
        {"files": "a.csv", "columns": {"text": "b"}, "encoding": "cp1252"},
        {"files": "chat.jsonl", "objective": "sft", "chat_template": "default"},
    ],
)
def test_cleaning_that_drops_nothing_gives_the_same_tokens(tmp_path, small_slices, data):
    files = {
        "a.txt": f"café\r\n{page(1)}".encode("cp1252"),
        "b.txt": f"Zoë {page(2)}",
        "a.csv": "".join(["a,b\n", *(f"x,é {page(n, 9)}\n" for n in range(40))]).encode("cp1252"),
        "chat.jsonl": lines(chat(page(n, 9), page(-n - 99, 30)) for n in range(60)),
    }
    shop = Shop(tmp_path, files)
    plain, cleaned = (
        shop.build(shop.with_data(**data, clean=clean), "dataset").manifest
        for clean in (None, NEAR)
    )
    assert cleaned.inputs["corpus"].stage == "clean"
    assert (cleaned.digest, cleaned.metrics) == (plain.digest, plain.metrics)


def test_scores_on_validation_files_compare_unless_cleaning_has_changed_those(tmp_path):
    shop = Shop(tmp_path, {"a.jsonl": lines([page(1), page(1)]), "held.jsonl": lines([page(2)])})

    def scored_on(clean):
        recipe = shop.with_data(files="a.jsonl", validation_files="held.jsonl", clean=clean)
        dataset = shop.build(recipe, "dataset").manifest
        stages = Ancestry.of(shop.store, dataset).stages | {"evaluation": dataset}
        model = Model(None, None, Ancestry(stages, None))
        return model.scored_on("loss"), model.scored_on("train_loss")

    plain, deduplicated, redacted = map(scored_on, [None, NEAR, {"redact": True}])
    assert plain[0] == deduplicated[0] != redacted[0]
    assert plain[1] != deduplicated[1]


def test_later_messages_name_the_users_own_row(tmp_path):
    good = [chat(f"Why {n}?", "So.") for n in range(3)]
    shop = Shop(tmp_path, {"a.jsonl": lines([*good, *good, chat("Why?", None)])})
    data = {"files": "a.jsonl", "clean": EXACT, "chat_template": "default"}
    with pytest.raises(InputError, match=r"a\.jsonl:7"):
        shop.build(shop.with_data("sft", **data), "dataset")


@pytest.mark.parametrize(
    "data",
    [{"clean": {"redact": True}}, {"transform": "steps.py:chat"}, {"transform": "steps.py:tidy"}],
)
def test_an_error_cell_is_not_trained_on_behind_cleaning(tmp_path, data):
    code = (
        "def tidy(row):\n    return {name: cell.lower() for name, cell in row.items()}\n"
        "def chat(row):\n    turns = ('user', row['question']), ('assistant', row['answer'])\n"
        "    return {'messages': [{'role': r, 'content': f'Well. {c}'} for r, c in turns]}\n"
    )
    shop, book = Shop(tmp_path, {"steps.py": code}), openpyxl.Workbook()
    book.active.append(["question", "answer", "seen"])
    for row in (["Why?", "#N/A", "1"], ["How?", "So.", "#REF!"], ["And #N/A?", "No value.", "2"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    data = data | {"files": "a.xlsx", "chat_template": "default", "validation": 0, "max_dropped": 1}
    dataset = shop.build(shop.with_data("sft", **data), "dataset")
    assert dataset.manifest.metrics["train_examples"] == 2


def test_arrows_padding_is_still_told_from_a_meant_null(tmp_path):
    shop = Shop(tmp_path, {})
    pq.write_table(pa.Table.from_pylist([chat("Why?", "So.")]), tmp_path / "a.parquet")
    (row,) = rows_of(shop.clean(objective="sft", files="a.parquet", clean=EXACT))
    assert row.place == "a.parquet, row 1"
    assert isinstance(row.values, Struct)
    assert isinstance(row.values["messages"][0], Struct)


def test_a_transform_can_cut_a_text_into_rows(tmp_path):
    code = "def cut(row):\n    return [{'text': part} for part in row['text'].split('|')]\n"
    shop = Shop(tmp_path, {"a.txt": "|".join([page(1), page(2), page(1)]), "steps.py": code})
    corpus = shop.clean(files="a.txt", transform="steps.py:cut", clean=EXACT)

    assert [corpus.read(path).decode() for path in sorted(corpus.files)] == [page(1), page(2)]
    tally = Tally.of(corpus.manifest)
    assert (tally.read, tally.added, tally.kept, tally.dropped) == (1, 2, 2, {"duplicate": 1})


def test_a_source_with_no_row_left_is_named(tmp_path):
    shop = Shop(tmp_path, {"a.txt": page(1)})
    with pytest.raises(InputError, match=r"a\.txt: no row is left after cleaning\. Dropped: "):
        shop.clean(files="a.txt", clean={"min_characters": 9999})


@pytest.mark.parametrize("gap", ["\n\n", "\n", " "])
def test_a_long_text_is_cleaned_in_passages(tmp_path, monkeypatch, small_slices, gap):
    monkeypatch.setattr(passages, "LONGEST_DOCUMENT", 9000)
    monkeypatch.setattr(passages, "SHORTEST_PASSAGE", 200)
    text = "".join(page(n, 12) + gap for n in range(300))
    shop = Shop(tmp_path, {"a.txt": text, "twice.txt": f"{text}Again{gap}{text[333:]}"})

    def cleaned(name, nodes):
        corpus = shop.clean(nodes, files=name, clean=EXACT)
        assert len(corpus.files) < 12
        return "".join(corpus.read(path).decode() for path in sorted(corpus.files))

    assert cleaned("a.txt", 2) == text
    once = cleaned("twice.txt", 1)
    assert once.startswith(text[:-1000])
    assert len(once) < 1.2 * len(text)


def test_a_transform_gets_a_text_past_the_limit_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(passages, "SHORTEST_FOR_A_TRANSFORM", 100)
    pages = [page(n, 9) for n in range(40)]
    code = "def cut(row):\n    return [{'text': part} for part in row['text'].splitlines()]\n"
    shop = Shop(tmp_path, {"a.txt": "\n".join(pages), "steps.py": code})
    corpus = shop.clean(files="a.txt", transform="steps.py:cut")
    assert [corpus.read(path).decode() for path in sorted(corpus.files)] == pages


def test_no_passage_ends_within_a_private_key():
    body = "".join(page(n, 10).replace(" ", "") + "\n" for n in range(30))
    key = f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----"
    text = "".join(f"{page(n, 20 * n)}\n{key}\n" for n in range(40))
    rows = list(passages.rows_of_text(iter([text]), "a.txt", 0, 2000))
    assert len(rows) > 10
    assert sum(row.values["text"].count(key) for row in rows) == 40


CRAWL = {
    "data/large.jsonl": lines(page(n % 70) + "!" * (n % 3) for n in range(120)),
    **{f"data/small{n}.txt": page(n + 65) for n in range(10)},
}


@pytest.mark.parametrize(("nodes", "cores"), [(3, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_nodes_and_processes_share_the_work_and_give_one_digest(
    tmp_path, monkeypatch, small_slices, nodes, cores
):
    monkeypatch.setattr(shards, "WORTH_PROCESSES_BYTES", 0)
    alone = Shop(tmp_path / "1", CRAWL).clean(files="data", clean=NEAR).manifest
    shared = Shop(tmp_path / "2", CRAWL).clean(nodes, cores, files="data", clean=NEAR).manifest

    assert alone.metrics == {"rows_read": 130, "rows_kept": 75, "rows_dropped": 55}
    assert (shared.digest, Tally.of(shared)) == (alone.digest, Tally.of(alone))
    assert sum(shared.details["rows_by_node"]) == 130
    assert min(shared.details["rows_by_node"]) > 30


def test_a_restart_keeps_the_finished_shards(tmp_path, monkeypatch, small_slices):
    whole = Shop(tmp_path / "whole", CRAWL).clean(files="data", clean=NEAR).manifest
    shop, finished = Shop(tmp_path / "broken", CRAWL), []

    def remember_five(self, key, memo, remember=SharedFiles.remember):
        if len(finished) == 5:
            raise ConnectionError
        finished.append(memo.details["read"])
        remember(self, key, memo)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(SharedFiles, "remember", remember_five)
        shop.clean(files="data", clean=NEAR)
    resumed = shop.clean(2, files="data", clean=NEAR).manifest

    assert (resumed.digest, Tally.of(resumed)) == (whole.digest, Tally.of(whole))
    assert sum(resumed.details["rows_by_node"]) == 130 - sum(finished) < 110


def test_many_small_files_make_few_objects_and_one_edit_cleans_few_again(tmp_path):
    shop = Shop(tmp_path, {f"data/{n}.txt": page(n, 9) for n in range(700)})

    def objects():
        return sum(path.is_file() for path in (tmp_path / "store").rglob("*"))

    shop.build(shop.with_data(files="data"), "corpus")
    before = objects()
    assert len(shop.clean(files="data", clean=EXACT).files) == 700
    assert objects() - before < 50
    shop.write("data/0.txt", page(1, 9))
    again = shop.clean(files="data", clean=EXACT).manifest
    assert again.metrics["rows_dropped"] == 1
    assert again.details["rows_by_node"][0] < 700


KILLS_ONCE = """
import os, pathlib

def fix(row):
    mark = pathlib.Path({mark!r})
    if row["text"] == "last" and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return {{"text": row["text"].upper()}}
"""


@pytest.mark.slow
def test_two_real_nodes_survive_a_kill_and_forget_leaves_nothing_of_a_file(tmp_path):
    lab = Lab(tmp_path / "project")
    lab.write("steps.py", KILLS_ONCE.format(mark=str(tmp_path / "killed")))
    lab.write("a.jsonl", lines([page(1), page(1), page(2)]))
    lab.write("b.jsonl", lines([page(3), edited(page(2)), "last"]))
    data = {"mixture": [{"files": "a.jsonl"}, {"files": "b.jsonl"}], "transform": "steps.py:fix"}
    compute = {"stages": {"clean": {"nodes": 2}}}
    lab.recipe(base={"model": TINY_LLAMA}, data=data | {"clean": NEAR}, compute=compute)

    def traces():
        files = [path for path in lab.root.glob(".weightline/**/*") if path.is_file()]
        return [f for f in files if page(1, 5).encode() in f.read_bytes().lower()]

    try:
        built = lab.stages("run", "tiny", "--until", "clean")["clean"]
    finally:
        lab.close()
    assert (tmp_path / "killed").exists()
    assert built["metrics"] == {"rows_read": 6, "rows_kept": 4, "rows_dropped": 2}
    assert traces()
    lab.cli("forget", "--file", "a.jsonl", "--yes")
    assert traces() == []


def test_lineage_passes_over_a_cleaning_that_left_no_row_of_a_file(tmp_path):
    files = {"data/a.txt": page(1), "data/b.txt": edited(page(1)), "data/c.jsonl": lines(["x"])}
    shop = Shop(tmp_path, files | {"data/d.jsonl": lines([page(2), "x"])})
    cleaned = shop.clean(files="data", clean=NEAR | {"min_characters": 9}).manifest
    corpus = shop.store.require(cleaned.replaces)
    emptied = [f.source for f in corpus.files if _cleaned_of([(corpus, f)], [corpus, cleaned])]
    assert emptied == ["data/b.txt", "data/c.jsonl"]
