"""A `dataset` is the same however many nodes build it, and however often they are interrupted."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from support.stages import TINY_LLAMA, Workshop, prose
from support.tokenizers import save_tokenizer
from weightline.base.errors import InputError
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.build_context import Output, RankInfo
from weightline.job.events import Reporter
from weightline.job.node import Rendezvous
from weightline.job.observer import Observer
from weightline.job.task import attempts
from weightline.ml.data.pretraining import shards, token_batches
from weightline.ml.data.tokenizer import encoder, fast_bpe
from weightline.runtime.worker.faults import describe_fault
from weightline.stages.dataset import STAGE
from weightline.store import packs
from weightline.store.shared import SharedFiles

SHARD = 2500


def rows(count, seed=0):
    return "".join(json.dumps({"text": prose(3, seed + n)}) + "\n" for n in range(count))


FILES = {
    "huge.txt": prose(1500),
    "huge.jsonl": rows(400),
    "packed.txt.gz": gzip.compress(prose(300, 1).encode()),
    **{f"small{n}.txt": prose(20, n) for n in range(8)},
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", SHARD)
    monkeypatch.setattr(shards, "CORES", 2)  # More would read further past a cap.
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(token_batches, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(token_batches, "_BATCHES_IN_A_SLICE", 3)


class Gangs(Workshop):
    """Its nodes are threads."""

    def __init__(self, root, files=FILES):
        super().__init__(root)
        save_tokenizer(root / "given", bos=True)
        for name, content in files.items():
            self.write(name, content)

    def dataset(self, nodes, **data):
        def on_nodes(params, work, build=STAGE.build):
            recovery = SimpleNamespace(
                rendezvous=Rendezvous(self.store, f"boards/{work.scratch.name}")
            )

            def node(rank):
                own = replace(
                    work,
                    inputs={role: self.artifact(it.manifest) for role, it in work.inputs.items()},
                    out=Output(self._new_folder()) if rank else work.out,
                    report=Reporter(self.events.append, rank, rank),
                    rank_info=RankInfo(rank, nodes),
                    recovery=recovery,
                )
                return build(params, own)

            with ThreadPoolExecutor(nodes) as pool:
                self.nodes = [pool.submit(node, rank) for rank in range(nodes)]
            return self.nodes[0].result()

        recipe = self.recipe(data=data, tokenizer={"from": "given"}, model=TINY_LLAMA)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(STAGE), "build", on_nodes)
            return self.build(recipe, "dataset").manifest


@pytest.mark.parametrize(
    "data",
    [
        {"files": "huge.txt"},
        {"files": "huge.jsonl", "validation": 0.2},
        {"files": "small*"},
        {"files": "huge.txt", "max_tokens": 2 * SHARD, "validation": 0},
        {"files": ["small*", "packed*", "huge*"], "max_tokens": 9000, "validation_max_tokens": 70},
        {"mixture": [{"files": "huge*", "weight": 2}, {"files": "small*", "weight": 1}]},
    ],
    ids=["one text", "one table", "many files", "cap at a shard's end", "caps", "mixture"],
)
def test_nodes_share_the_work_and_give_the_digest_of_one(tmp_path, data):
    alone, together = (Gangs(tmp_path / str(nodes)).dataset(nodes, **data) for nodes in (1, 3))

    assert (together.digest, together.metrics) == (alone.digest, alone.metrics)
    encoded = together.details["tokens_encoded_by_node"]
    assert min(encoded) > sum(encoded) / 6
    if "max_tokens" in data:
        assert sum(encoded) < 2 * together.metrics["tokens"]
    else:
        assert sum(encoded) == together.metrics["tokens"]


@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2), (2, 1)])
def test_a_restart_keeps_what_was_finished_of_one_file(tmp_path, monkeypatch, before, after):
    data = {"files": "huge.txt", "validation": 0}
    expected, shop = Gangs(tmp_path / "whole").dataset(1, **data), Gangs(tmp_path / "broken")
    finished = []

    def remember_three(self, key, memo, remember=SharedFiles.remember):
        if len(finished) >= 3:
            raise ConnectionError
        finished.append(memo.details["tokens"])
        remember(self, key, memo)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(SharedFiles, "remember", remember_three)
        shop.dataset(before, **data)
    resumed = shop.dataset(after, **data)

    assert (resumed.digest, resumed.metrics) == (expected.digest, expected.metrics)
    redone = resumed.details["tokens_encoded"] + sum(finished) - resumed.metrics["tokens"]
    assert 0 <= redone < min(finished) / 2  # The batch in which the last shard ended.


def break_gigatoken(monkeypatch, shows_from):
    """All its batches are wrong, but their samples only from that batch on. Returns the batches."""
    encode, batches, counting = fast_bpe._encode, [], threading.Lock()

    def wrongly(tokenizer, texts):
        ids, edges = encode(tokenizer, texts)
        if not any("ailor" in str(text) for text in texts):  # It is being tried on other text.
            return ids, edges
        with counting:
            batches.append(texts)
            stop = edges[-1 if len(batches) >= shows_from else -2]
        ids = ids.copy()
        ids[:stop] = 7
        return ids, edges

    monkeypatch.setattr(fast_bpe, "_encode", wrongly)
    monkeypatch.setattr(fast_bpe, "_FEWEST_CHARACTERS", 0)
    monkeypatch.setattr(token_batches, "_FAST_FROM_CHARACTERS", 0)
    return batches


@pytest.mark.parametrize(("nodes", "is_cut_off"), [(1, False), (3, False), (1, True)])
def test_no_token_of_gigatoken_is_published_or_reused_once_a_sample_differs(
    tmp_path, monkeypatch, nodes, is_cut_off
):
    monkeypatch.setattr(packs, "FEWEST_FILES", 4)
    monkeypatch.setattr(packs, "SMALL_BYTES", 4000)
    right, shop = Gangs(tmp_path / "right"), Gangs(tmp_path / "faulty")
    data = {"files": ["small*", "packed*", "huge*"], "validation": 0}
    expected = right.dataset(1, **data)
    right.write("small9.txt", prose(200, 9))
    expected_grown = right.dataset(1, **data)
    with monkeypatch.context() as patch:
        all_batches = break_gigatoken(patch, shows_from=10**9)
        assert Gangs(tmp_path / "unnoticed").dataset(1, **data).digest != expected.digest
    batches = break_gigatoken(monkeypatch, shows_from=len(all_batches) * 9 // 10)

    if is_cut_off:
        with monkeypatch.context() as patch, pytest.raises(ConnectionError):
            patch.setattr(Reporter, "warn", Mock(side_effect=ConnectionError))
            shop.dataset(nodes, **data)
    built = shop.dataset(nodes, **data)
    batches.clear()  # The next build's samples would not show the fault.
    shop.write("small9.txt", prose(200, 9))
    grown = shop.dataset(nodes, **data)

    assert (built.digest, built.metrics) == (expected.digest, expected.metrics)
    assert (grown.digest, grown.metrics) == (expected_grown.digest, expected_grown.metrics)
    assert grown.details["tokens_encoded"] == expected_grown.details["tokens_encoded"]
    assert not batches
    assert is_cut_off or "gigatoken and tokenizers gave different" in str(shop.events)


def test_a_bad_row_beyond_the_cap_stops_no_node(tmp_path, monkeypatch):
    monkeypatch.setattr(
        token_batches, "_BATCHES_IN_A_SLICE", 24
    )  # The second slice has both cap and fault.
    monkeypatch.setattr(shards, "_BYTES_PER_TOKEN", 100)
    shop = Gangs(tmp_path, {"good.jsonl": rows(560), "bad.jsonl": rows(560) + "not JSON"})
    cap = shop.dataset(1, files="good.jsonl", validation=0).metrics["tokens"] * 6 // 10

    capped = shop.dataset(2, files="bad.jsonl", validation=0, max_tokens=cap)

    assert capped.metrics["tokens"] == cap
    assert min(capped.details["tokens_encoded_by_node"]) > 0


def test_the_peers_of_a_failed_node_leave_and_only_echo_it(tmp_path, monkeypatch):
    monkeypatch.undo()
    shop = Gangs(tmp_path, {"a.jsonl": rows(300), "b.jsonl": rows(150) + "not JSON"})

    with pytest.raises(ConnectionError):
        shop.dataset(2, files="*.jsonl", validation=0)

    first, second = (describe_fault(node.exception()) for node in shop.nodes)
    assert (first["echo"], second["cause"]) == (True, "bad_input")


@pytest.mark.slow
@pytest.mark.cold
def test_a_real_gang_names_a_bad_row_and_then_builds_what_one_process_does(empty_lab, monkeypatch):
    monkeypatch.undo()
    lab, data = empty_lab, {"files": "rows/*.jsonl", "validation": 0}
    recipe = {"data": data, "tokenizer": {"from": "recipe:tiny"}, "model": TINY_LLAMA}
    lab.recipe("rows", base=recipe, compute={"stages": {"dataset": {"nodes": 2}}})
    lab.write("rows/a.jsonl", rows(300))
    lab.write("rows/b.jsonl", rows(150, 500) + "not JSON")

    def dataset():
        materializer = Materializer(resolver := Resolver(lab.project))
        for ref in build_order(resolver.recipe, "rows"):
            built = materializer.materialize(ref, Observer())
            if ref.stage == "dataset":
                return built.manifest

    with pytest.raises(InputError, match=r"^rows/b\.jsonl:151: is not valid JSON"):
        dataset()
    failed = lab.attempt("rows", "dataset")
    assert len(attempts(failed.store, failed.key)) == 1
    assert [e.node for e in failed.events({}) if e.data.get("cause") == "bad_input"] == [1]

    lab.write("rows/a.jsonl", rows(301))
    lab.write("rows/b.jsonl", rows(150, 500))
    built, shop = dataset(), Workshop(lab.root)

    assert min(built.details["tokens_encoded_by_node"]) > 0
    assert len(built.made.machines) == 2
    assert "torch" not in built.made.versions
    assert built.digest == shop.build(shop.recipe("rows"), "dataset").manifest.digest


def test_nodes_cut_the_same_copies_of_held_out_text(tmp_path):
    files = {"a.txt": prose(600), "b.txt": prose(600)}

    one, three = (Gangs(tmp_path / str(n), files).dataset(n, files="*.txt") for n in (1, 3))

    assert one.digest == three.digest and one.details["held_out_copies"]["tokens"]
