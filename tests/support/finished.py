"""Finished models as the store would hold them, with any scores and curves, in milliseconds."""

import json
import tempfile
from pathlib import Path

from weightline.base.hashing import fingerprint
from weightline.engine.execute import execute
from weightline.job.build_context import RankInfo
from weightline.job.events import Event, Reporter
from weightline.job.task import Attempt, Layout, Outcome, Task, Timeline, attempts
from weightline.stages import stage_named
from weightline.store.cache import FileCache
from weightline.store.history import Entry, History, Slot
from weightline.store.manifest import Manifest, Provenance, StoredFile

SCORES = {"validation_loss": 3.0, "bits_per_byte": 2.0, "bits_per_byte_stderr": 0.01}


class Finished:
    def __init__(self, store):
        self.store = store
        store.initialize()

    def model(
        self,
        recipe="tiny",
        scores=SCORES,
        *,
        objective="pretrain",
        files=None,
        vocabulary=300,
        tasks=None,
        details=None,
        slot=None,
        answers=None,
        **arguments,
    ):
        """Its manifests, by stage. With no objective it is only evaluated."""
        made, place = {}, Slot(recipe=recipe, stage="", **slot or {})

        def add(stage, params, roles=(), **fields):
            inputs = {role: made[role].as_input() for role in roles}
            if stage == "hf_export":
                inputs["weights"] = (made.get("weights") or made["init_checkpoint"]).as_input()
            key = fingerprint([stage, params, [each.key for each in inputs.values()], str(fields)])
            manifest = Manifest(
                **{"files": [], "metrics": {}} | fields,
                stage=stage,
                version=1,
                key=key,
                digest=key[::-1],
                params=params,
                inputs=inputs,
                folder=f"artifacts/{stage}/{key}/last",
                made=Provenance(recipe=recipe, partition=place.partition),
            )
            made[stage] = self.store.publish(manifest)
            where = place.model_copy(update={"stage": stage})
            History(self.store).append(Entry(slot=where, artifact=manifest.as_input(), folder=""))

        add("tokenizer", {}, metrics={"vocab_size": vocabulary})
        start = {"hub": {"name": "owner/pretrained"}}
        add("init_checkpoint", {}, ["tokenizer"], metrics={"parameters": 10**6}, details=start)
        if objective:
            stored = [
                StoredFile(path=path, size=1000, version=source, source=source)
                for path, source in (files or {"train/0": "a.txt"}).items()
            ]
            add("corpus", {}, files=stored)
            selection = {"held_out_share": 0.1, "validation_files": None}
            data = {"selection": selection, "max_tokens": None, "validation_max_tokens": 100}
            add("dataset", data, ["corpus", "tokenizer"], metrics={"train_tokens": 9000})
            add(
                "weights",
                {"objective": objective, "arguments": {"seed": 1} | arguments},
                ["dataset", "init_checkpoint"],
                metrics={"steps": 4, "tokens": 4000, "train_loss": 3.1},
            )
        add("hf_export", {}, ["tokenizer"])
        if scores is not None:
            roles = ["hf_export", "dataset"] if objective else ["hf_export"]
            fields = {"metrics": scores, "details": details or {}}
            fields |= {"files": self._stored(answers)} if answers else {}
            add("evaluation", {"tasks": tasks}, roles, **fields)
        return made

    def _stored(self, answers):
        """The rows of each task, as an evaluation's files."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "answers").mkdir()
            for task, rows in answers.items():
                lines = "".join(json.dumps(row) + "\n" for row in rows)
                Path(folder, "answers", f"{task}.jsonl").write_text(lines)
            return self.store.upload_folder(Path(folder), f"answers/{fingerprint(str(answers))}")

    def attempt(self, weights, values, *, resumed=0, cause="finished", held=0.0, **task):
        """`values` are what was logged, by step. A `finished` one made the weights."""
        number = len(attempts(self.store, weights.key)) + 1
        attempt = Attempt(self.store, weights.key, number)
        attempt.record(
            Task(
                stage="weights",
                version=1,
                key=weights.key,
                params={},
                name="job-last" if cause == "finished" else f"job-{number}",
                made=Provenance(recipe="tiny", cluster=task.pop("cluster", "local")),
                layout=Layout(**task.pop("layout", {})),
                **task,
            )
        )
        attempt.record(Outcome(cause=cause, timeline=Timeline(held=held)))
        events = [Event(kind="training", data={"resumed_from_step": resumed})]
        events += [Event(kind="metrics", data={"step": n, "values": v}) for n, v in values.items()]
        for index, event in enumerate(events):
            path = attempt.chunk_path("events", 0, index)
            self.store.storage.write(path, event.to_line().encode())

    def report(self, made, prices=None, others=None, **params):
        """Build it, and return its files by path, and its result."""
        inputs = {
            role: made[role] for role in ("weights", "hf_export", "evaluation") if role in made
        }
        inputs |= {role: other["evaluation"] for role, other in (others or {}).items()}
        task = Task(
            stage="report",
            version=stage_named("report").version,
            key="report",
            params={"recipe": "tiny", **params},
            inputs={role: manifest.as_input() for role, manifest in inputs.items()},
            options={"prices": prices or {}},
            made=Provenance(recipe="tiny"),
            name="job-report",
        )
        with tempfile.TemporaryDirectory() as folder:
            cache = FileCache(self.store.storage, Path(folder, "cache"))
            result = execute(task, self.store, cache, Path(folder), Reporter(print), RankInfo())
        return {file.path: self.store.storage.read(file.stored_at) for file in result.files}, result
