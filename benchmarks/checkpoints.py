"""What a checkpoint of about 1 GB costs a training, and how fast it travels to and from S3.

`weightline run` trains a Llama with its store on MinIO, behind a throttled link. The stall is the
time from the end of a step until its save lets the training go on. The last save also makes the
artifact, and is left out. The baseline writes the same tensors as transformers' Trainer does, and
then has s3fs `put` them. A second figure, without a target, adds the time by which the following
steps were slower: they share the cores with the write, the upload, the link and the server.

That checkpoint is then stored as a node's agent does, and fetched into an empty cache as a resuming
rank does, with SHA-256 both ways. The baseline is s3fs's `put` and `get` with their defaults, file
by file. Over the link the network is the limit, and over bare loopback the cores are.
"""

import itertools
import json
import random
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from s3fs import S3FileSystem
from safetensors.torch import load_file, save_file

from benchmarks import s3
from benchmarks.harness import Bench, Figure, seconds, weightline
from weightline.base.hashing import file_sha256
from weightline.job.events import Event
from weightline.store.cache import FileCache
from weightline.store.checkpoints import Checkpoint, Checkpoints
from weightline.store.store import Store

_STORE = f"s3://{s3.BUCKET}/store"


def measure(bench: Bench) -> Iterator[Figure]:
    with s3.server(bench.folder) as direct, s3.throttled(direct) as slow:
        # Each upload is over before the next save, on a CPU at least.
        saves, every = (1, 3) if bench.quick else (3, 15)
        key = _train(bench, slow, saves, every)
        store = Store(_STORE, {"endpoint_url": direct})
        checkpoint = Checkpoints(store, key, 1).complete()[-1]
        folder = bench.folder / "checkpoint"
        FileCache(store.storage, bench.folder / "cache").gather(checkpoint.files, folder)

        what, baseline = f"{checkpoint.size / 1e9:.2g} GB, {s3.LINK}", "saving, then uploading"
        events = s3.events(store, key)
        foreground = [_save_in_the_foreground(bench, folder, slow) for _ in range(saves)]
        stalls = list(zip(_stalls(events), foreground, strict=True))
        yield Figure(f"stall per checkpoint ({what})", baseline, stalls, at_most=0.03)
        losses = list(zip(_time_lost(events, every), foreground, strict=True))
        yield Figure("the same, with the slower steps during its upload", baseline, losses)

        yield from _transfers(bench, checkpoint, folder, s3.LINK, slow, repeats=1)
        yield from _transfers(bench, checkpoint, folder, "bare loopback", direct, repeats=2)


def _train(bench: Bench, address: str, saves: int, every: int) -> str:
    width, layers = (128, 2) if bench.quick else (1024, 6)
    config = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    recipe = {
        "data": {"files": "text.txt"},
        "tokenizer": {"vocab_size": 512},
        "model": {"architecture": "llama", "config": config | {"num_attention_heads": width // 64}},
        "train": {"max_length": 32, "global_batch_size": 2, "logging_steps": 1}
        | {"max_steps": (saves + 1) * every},
        "checkpoints": {"every_steps": every},
    }
    options = {"endpoint_url": address}
    project = bench.project("lab", {"base": recipe}, store=_STORE, storage_options=options)
    (project / "text.txt").write_text(" ".join(map(str, random.Random(0).sample(range(9999), 999))))
    stages = json.loads(weightline(project, "run", "base", "--until", "weights", "--json"))[
        "stages"
    ]
    return next(stage["key"] for stage in stages if stage["stage"] == "weights")


def _stalls(events: list[Event]) -> list[float]:
    """Heartbeats carry the time that saves have taken so far."""
    totals = {event.data.get("saves", 0.0) for event in events if event.kind == "heartbeat"}
    return [after - before for before, after in itertools.pairwise(sorted(totals | {0.0}))][:-1]


def _time_lost(events: list[Event], every: int) -> list[float]:
    """How much longer the steps from one save to the next took than those before the first."""
    ends = [event.time for event in events if event.kind == "metrics" and _is_of_a_step(event)]
    usual = statistics.median(b - a for a, b in itertools.pairwise(ends[:every]))
    return [b - a - every * usual for a, b in itertools.pairwise(ends[every - 1 :: every])]


def _is_of_a_step(event: Event) -> bool:
    return "loss" in event.data["values"]


def _save_in_the_foreground(bench: Bench, checkpoint: Path, address: str) -> float:
    device = "cuda" if bench.gpu else "cpu"
    weights = load_file(checkpoint / "model.safetensors", device)
    weights = {name: tensor.clone() for name, tensor in weights.items()}  # Not the file's pages.
    optimizer = torch.load(checkpoint / "optimizer.pt", device)
    fs, folder = _s3fs(address), bench.folder / "foreground"
    folder.mkdir()

    def save() -> None:
        save_file(weights, folder / "model.safetensors")
        torch.save(optimizer, folder / "optimizer.pt")
        fs.put(str(folder), f"{s3.BUCKET}/foreground", recursive=True)

    taken = seconds(save)
    shutil.rmtree(folder)
    fs.rm(f"{s3.BUCKET}/foreground", recursive=True)
    return taken


def _transfers(
    bench: Bench, checkpoint: Checkpoint, folder: Path, link: str, address: str, repeats: int
) -> Iterator[Figure]:
    store, fs = Store(_STORE, {"endpoint_url": address}), _s3fs(address)
    store.check_format()
    digests = {file.path: file.sha256 for file in checkpoint.files}
    copy, stored = bench.folder / "copy", store.storage.uri(checkpoint.folder)

    def upload() -> None:
        files = store.upload_folder(folder, "copy")
        assert {file.path: file.sha256 for file in files} == digests

    def put() -> None:
        for path in digests:
            fs.put(str(folder / path), store.storage.uri(f"copy/{path}"))

    def download() -> None:
        FileCache(store.storage, copy / "cache").gather(checkpoint.files, copy)

    def get() -> None:
        for path in digests:
            fs.get(f"{stored}/{path}", str(copy / path))

    def speed(transfer: Callable[[], None]) -> float:
        taken = seconds(transfer)
        if transfer in (download, get):
            assert {path: file_sha256(copy / path) for path in digests} == digests
            shutil.rmtree(copy)
        else:
            assert store.storage.delete_tree("copy") == checkpoint.size
        return checkpoint.size / 1e6 / taken

    for ours, theirs in ((upload, put), (download, get)):
        pairs = bench.pairs(partial(speed, ours), partial(speed, theirs), repeats)
        what, baseline = f"{ours.__name__} with digests ({link})", f"s3fs's `{theirs.__name__}`"
        yield Figure(what, baseline, pairs, "MB/s", at_least=1.0)


def _s3fs(address: str) -> S3FileSystem:
    """One that has already connected."""
    fs = S3FileSystem(endpoint_url=address, use_listings_cache=False)
    fs.ls(s3.BUCKET)
    return fs
