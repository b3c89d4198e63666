"""What a release has stored, every later one opens whole. `make_project.py` made these projects."""

import fnmatch
import json
import shutil

import pytest
import yaml
from pydantic import BaseModel
from safetensors.numpy import load_file

from support.frozen import VERSIONS, FrozenLab
from support.team import Member
from weightline.base.errors import InputError
from weightline.base.hashing import file_sha256
from weightline.engine.lineage import current_artifact
from weightline.engine.parallel import Occupant
from weightline.job.curve_summary import CurveSummary
from weightline.job.events import read_events
from weightline.job.task import Job, Outcome, Result, Stop, Task
from weightline.ml.data.pretraining.layout import Layout
from weightline.runtime.lease import Term
from weightline.runtime.pruning import Pin, Policy
from weightline.runtime.worker.agent import Claim
from weightline.stages.releasing.record import Ledger, read_ledger
from weightline.store.checkpoints import Checkpoint
from weightline.store.history import Cancellation, Entry, Order, OtherNames
from weightline.store.manifest import FORMAT, Machine, Manifest, Record
from weightline.store.shared import Memo
from weightline.store.store import Membership, Use
from weightline.tracking.connection import connect
from weightline.tracking.mlflow_runs import Forwarded
from weightline_jobs.cli.commands import app

CORRECTED = {"0.1.0": {"evaluation"}}
"""By a project's version, the stages whose results a later release has corrected."""

# The first match counts. None is for files that are no records.
READERS = {
    "store.json": Record,
    "artifacts/*/manifest.json": Manifest,
    "artifacts/dataset/*/layout.json": Layout,
    "artifacts/*": None,
    "checkpoints/*/step-*/*": None,
    "checkpoints/*.json": Checkpoint,
    "shared/files/*": None,
    "shared/memos/*": Memo,
    "*/leases/*": Term,
    "projects/*/project.json": Membership,
    "projects/*/names/*": OtherNames,
    "*recipes/*/orders/*": Order,
    "*recipes/*/cancellation.json": Cancellation,
    "*recipes/*": Entry,
    "*releases/*/record.json": Ledger,
    "tasks/*/task.json": Task,
    "tasks/*/job.json": Job,
    "tasks/*/stop.json": Stop,
    "tasks/*/result.json": Result,
    "tasks/*/outcome.json": Outcome,
    "tasks/*/claims/*": Claim,
    "tasks/*/machines/*": Machine,
    "tasks/*/curves/*": CurveSummary,
    "tasks/*/events/*": None,
    "tasks/*/logs/*": None,
    "tasks/*/tracking/evaluations/*": Manifest,
    "tasks/*/tracking/mlflow/*": Forwarded,
    "policies/*": Policy,
    "pins/*": Pin,
    "watched/*": Record,
    "uses/*": Use,
    "slots/*/occupant.json": Occupant,
}
FINISHED = {
    "base": ["--until", "report"],
    "tuned": ["--until", "hf_export"],
    "monthly": ["--partition", "2020-01-01", "--until", "evaluation"],
}


@pytest.fixture(params=VERSIONS)
def frozen(request, tmp_path):
    lab = FrozenLab(request.param, tmp_path / "moved lab é")
    lab.corrected = CORRECTED.get(request.param, set())
    yield lab
    lab.close()


@pytest.fixture(params=VERSIONS[1:])
def sharing(request, tmp_path):
    """Two projects on one store. The first release had no such thing."""
    first = FrozenLab(request.param, tmp_path / "lab")
    second = Member(first.root / "neighbour")
    yield first, second
    first.close()


def records(lab):
    for file in sorted(each for each in lab.store.rglob("*") if each.is_file()):
        path = file.relative_to(lab.store).as_posix()
        kinds = [kind for pattern, kind in READERS.items() if fnmatch.fnmatch(path, pattern)]
        assert kinds, f"Add the reader of {path} to READERS."
        if kinds[0]:
            yield path, kinds[0], json.loads(file.read_bytes())


def holds(read, stored):
    """Whether all that was stored has been read. More may have been filled in."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def with_later_fields(record, stored):
    """The stored values, with one more field in each model that they hold."""
    if isinstance(record, BaseModel):
        inner = {key: with_later_fields(getattr(record, key, None), v) for key, v in stored.items()}
        return inner | {"added_later": 1}
    if isinstance(record, dict):
        return {key: with_later_fields(record.get(key), v) for key, v in stored.items()}
    if isinstance(record, list):
        return list(map(with_later_fields, record, stored))
    return stored


def test_every_record_is_read_without_loss(frozen):
    store, kinds = frozen.project.store, set()
    for path, kind, stored in records(frozen):
        read = json.loads(store.read(path, kind).model_dump_json())
        assert path == "store.json" or holds(read, stored), path
        kinds.add(kind)
    assert {Manifest, Checkpoint, Ledger, Entry, Order, Task, Outcome, Policy, Pin} <= kinds

    events = frozen.store.glob("tasks/*/attempts/*/events/*/*")
    lines = [line for file in events for line in file.read_bytes().splitlines()]
    assert lines
    for line, event in zip(lines, read_events(lines), strict=True):
        assert holds(json.loads(event.to_line()), json.loads(line))


def test_every_record_may_gain_fields_and_a_newer_format_is_refused_by_name(frozen):
    store = frozen.project.store
    for path, kind, stored in records(frozen):
        record, file = store.read(path, kind), frozen.store / path
        file.write_text(json.dumps(with_later_fields(record, stored)))
        assert store.read(path, kind).model_dump_json() == record.model_dump_json(), path

        file.write_text(json.dumps({"format": FORMAT + 1}))
        with pytest.raises(InputError, match=f"{file.name} has format {FORMAT + 1}.*Upgrade"):
            store.read(path, kind)


@pytest.mark.parametrize(
    "command",
    [
        "plan base",
        "run base",
        "backfill monthly --to 2020-01-01",
        "status",
        "logs base",
        "cancel base",
        "show base/weights",
        "lineage base",
        "compare base tuned",
        "rollback base",
        "checkpoints base",
        "preview tuned",
        "prune",
        "gc",
        "verify --repair",
    ],
)
def test_a_store_of_a_newer_format_is_refused_and_left_alone(command, tmp_path):
    lab = FrozenLab(VERSIONS[-1], tmp_path / "lab")
    (lab.store / "store.json").write_text(json.dumps({"format": FORMAT + 1}))
    before = {path: path.stat().st_mtime_ns for path in lab.store.rglob("*")}

    with pytest.raises(InputError, match=rf"store\.json has format {FORMAT + 1}"):
        lab.ask(*command.split())

    assert {path: path.stat().st_mtime_ns for path in lab.store.rglob("*")} == before


def test_it_opens_whole(frozen, tmp_path):
    verified = frozen.ask("verify")
    assert verified["files"] > 30 and not verified["damaged"]

    chain = frozen.ask("lineage", "tuned")["artifacts"]
    sources = {file["source"] for each in chain for file in each["files"]}
    assert {"data/a.txt", "questions.csv"} <= sources

    export = frozen.ask("show", "tuned/hf_export")
    frozen.ask("get", "tuned", folder := tmp_path / "model")
    copied = {str(file.relative_to(folder)): file_sha256(file) for file in folder.rglob("*.*")}
    stored = {file["path"]: file["sha256"] for file in export["files"]}
    assert copied.pop("README.md") and stored.pop("README.md")  # The card is written for the copy.
    assert copied == stored
    assert "model.safetensors" in copied

    status = {(each["recipe"], each["stage"]): each for each in frozen.ask("status")["stages"]}
    assert status["base", "corpus"]["status"] == "built"
    assert status["unfinished", "weights"]["status"] == "cancelled"
    assert frozen.ask("logs", "unfinished/weights")["attempts"][0]["outcome"] == "cancelled"

    (pinned,) = frozen.ask("checkpoints", "unfinished")["checkpoints"]
    assert pinned["step"] == 4 and {"newest", "pinned by branch"} <= set(pinned["kept_because"])


def test_its_artifacts_are_reused_even_after_cleaning_up(frozen):
    frozen.ask("prune")
    frozen.ask("gc", "--older-than", "0s")

    for recipe, flags in FINISHED.items():
        stages = frozen.ask("plan", recipe, *flags)["stages"]
        rebuilt = [each for each in stages if each["status"] != "reused"]
        assert len(stages) >= 7
        assert not rebuilt or rebuilt[0]["stage"] in frozen.corrected, rebuilt
    assert [each["step"] for each in frozen.ask("checkpoints", "unfinished")["checkpoints"]] == [4]


def test_its_release_is_restored_to_a_new_mlflow_from_the_store_alone(frozen):
    *upstreams, release = frozen.ask("run", "base")["stages"]

    rebuilt = {each["stage"] for each in upstreams if each["status"] != "reused"}
    assert rebuilt - {"report"} == frozen.corrected
    assert release["metrics"] == {"version": 1}
    client = connect(frozen.project.tracking_uri, frozen.project.home)
    champion = client.get_model_version_by_alias("base", "champion")
    assert champion.tags["weightline.digest"] == frozen.ask("show", "base/hf_export")["digest"]


def test_a_history_without_an_owner_is_seen_by_clones_and_kept_from_new_projects(tmp_path):
    frozen = FrozenLab(VERSIONS[0], tmp_path / "lab")
    before = {path: path.read_bytes() for path in frozen.store.glob("re*/**/*.json")}
    clone, new = Member(tmp_path / "clone"), Member(tmp_path / "new")
    app(["init", str(new.root)], standalone_mode=False)
    for lab in (clone, new):
        lab.settings(store=str(frozen.store))
        lab.recipe("base", checkpoints={"keep_after_finish": 0})
        lab.ask("gc", "--older-than", "0s", "--superseded")

    assert json.loads((frozen.store / "store.json").read_text()) == {"format": FORMAT}
    assert before == {path: path.read_bytes() for path in frozen.store.glob("re*/**/*.json")}
    assert frozen.ask("verify")["files"] > 30
    for lab, count in ((frozen, 1), (clone, 1), (new, 0)):
        assert len(read_ledger(lab.project.store, "base").releases) == count
        assert bool(current_artifact(lab.project.store, "tuned", "hf_export")) == bool(count)
    assert [each["step"] for each in frozen.ask("checkpoints", "unfinished")["checkpoints"]] == [4]


@pytest.mark.parametrize("cleaner", [0, 1])
def test_two_projects_keep_their_own_whichever_of_them_cleans_their_store(sharing, cleaner):
    first, second = sharing
    # With no record of a recent use, only what the projects ask for keeps anything.
    shutil.rmtree(first.store / "uses")

    sharing[cleaner].ask("gc", "--older-than", "0s", "--superseded", "--unowned")

    plans = [lab.ask("plan", "base", "--until", "weights")["stages"] for lab in sharing]
    assert {each["status"] for plan in plans for each in plan} == {"reused"}
    for stage, count in (("dataset", 1), ("weights", 2)):
        assert len({lab.ask("show", f"base/{stage}")["key"] for lab in sharing}) == count
    for lab, recipe, releases in ((first, "unfinished", 1), (second, "sharded", 0)):
        assert [each["step"] for each in lab.ask("checkpoints", recipe)["checkpoints"]] == [4]
        assert len(read_ledger(lab.project.store, "base").releases) == releases
        verified = lab.ask("verify")
        assert verified["files"] > 30 and not verified["damaged"]


@pytest.mark.slow
def test_its_sharded_training_goes_on_to_the_weights_of_one_that_never_stopped(sharing, tmp_path):
    lab = sharing[1]
    assert len(list(sharing[0].store.glob("checkpoints/*/1/*/shards/optimizer/*.distcp"))) == 2
    unbroken = Member(shutil.copytree(sharing[0].root, tmp_path / "unbroken") / "neighbour")
    recipe = yaml.safe_load((lab.root / "recipes/sharded.yaml").read_text())
    unbroken.recipe("sharded", recipe | {"compute": {}})

    *upstreams, weights = lab.ask("run", "sharded", "--until", "weights")["stages"]
    again = unbroken.ask("run", "sharded", "--until", "weights", "--fresh")["stages"][-1]

    assert [each["status"] for each in upstreams] == ["reused"] * 4
    assert [each["metrics"]["resumed_from_step"] for each in (weights, again)] == [4, 0]
    resumed, expected = (load_file(f"{each['uri']}/model.safetensors") for each in (weights, again))
    assert resumed.keys() == expected.keys()
    for name, tensor in expected.items():
        assert resumed[name] == pytest.approx(tensor, abs=1e-4), name


def test_its_unfinished_training_goes_on_from_its_checkpoint(frozen):
    frozen.write("data/late.txt", "The training keeps to the sources that it pinned.\n")

    *upstreams, weights = frozen.ask("run", "unfinished", "--until", "weights")["stages"]

    assert [each["status"] for each in upstreams] == ["reused"] * 4
    counts = {name: weights["metrics"][name] for name in ("resumed_from_step", "steps", "attempts")}
    assert counts == {"resumed_from_step": 4, "steps": 8, "attempts": 2}
