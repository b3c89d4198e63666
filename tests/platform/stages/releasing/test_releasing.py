import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from support.releasing import Shipyard
from weightline.base.errors import GateMissed, InputError, StageFailed
from weightline.engine.materialize import Materializer
from weightline.engine.retention.collect import collect
from weightline.job.observer import Observer
from weightline.stages.releasing.publisher import Publisher
from weightline.stages.releasing.record import last_released_before, releases, rollback_notice
from weightline.stages.releasing.registry import Registry
from weightline.tracking.training import safe_key
from weightline_jobs.cli import rollback, upkeep
from weightline_jobs.cli.commands import app

NO_WORSE = {"no_worse_than": {"tolerance": {"bits_per_byte": 0.1}}}
MONTHS = ["jan", "feb", "mar"]  # Not in alphabetical order.


@pytest.fixture
def yard(lab, monkeypatch):
    lab.recipe(release=NO_WORSE)
    return Shipyard(lab, monkeypatch)


def test_a_model_is_released_once_and_names_what_made_it(yard):
    assert yard.run("a") == ["evaluation", "report", "release"]
    assert yard.run("a") == []

    assert yard.versions() == {1: "a"}
    version = yard.client.get_model_version_by_alias("tiny", "champion")
    run, odd = yard.client.get_run(version.run_id), safe_key("evaluation/café pass@1")
    assert version.tags["weightline.input.weights"] == run.data.tags["weightline.key"]
    assert version.tags["weightline.data.sources"] == "data/a.txt"
    assert (version.tags[odd], run.data.metrics[odd]) == ("0.5", 0.5)


def test_a_worse_model_waits_for_a_looser_gate_or_a_worse_champion(yard):
    yard.scores = {"a": 2.0, "b": 2.15, "c": 2.08}
    yard.run("a")
    with pytest.raises(GateMissed, match=r"(?s)is 2.15, but must be <= 2.1 .*report.html"):
        yard.run("b")
    assert yard.versions() == {1: "a"}

    yard.run("c")
    assert yard.run("b") == ["report", "release"]
    assert (yard.champion(), yard.run("b")) == ("b", [])


def test_the_champion_is_scored_again_on_new_data(yard):
    yard.run("a")
    yard.lab.recipe(release=NO_WORSE, evaluate={"max_new_tokens": 3})
    yard.scores = {"a": 3.0, "b": 2.9}

    yard.run("b")

    assert (yard.evaluated, yard.champion()) == (["a", "b", "a"], "b")


def test_a_warning_about_another_model_says_whose_it_is(yard, monkeypatch):
    yard.run("a")
    yard.lab.recipe(release=NO_WORSE, evaluate={"max_new_tokens": 3})
    build, warnings = Materializer._build, []

    def build_and_warn(materializer, decision, observer):
        observer.warn("Odd.")
        return build(materializer, decision, observer)

    monkeypatch.setattr(Materializer, "_build", build_and_warn)
    monkeypatch.setattr(Observer, "warn", lambda _, text: warnings.append(text))

    yard.begin("b")("evaluation", "report")

    assert warnings == ["Odd.", "In the evaluation of the champion: Odd.", "Odd."]


def test_a_champion_that_arrives_after_the_report_must_be_matched_too(yard):
    yard.scores = {"a": 1.0}
    slower = yard.begin("b")
    slower("evaluation", "report")
    yard.run("a")

    with pytest.raises(GateMissed):
        slower("release")
    assert yard.versions() == {1: "a"}


def test_an_alias_that_people_set_is_compared_with(yard):
    yard.scores = {"a": 1.0}
    yard.lab.recipe(release={"alias": "staging", "no_worse_than": {"alias": "champion"}})
    yard.run("a")
    yard.client.set_registered_model_alias("tiny", "champion", "1")

    with pytest.raises(GateMissed, match="@champion scores 1 "):
        yard.run("b")


def test_a_crash_halfway_and_racing_runs_make_one_version(yard, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Registry, "point", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        yard.run("a")
    yard.run("a")
    runs = [yard.begin("b") for _ in range(2)]
    for run in runs:
        run("evaluation", "report")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda run: run("release"), runs))

    assert yard.versions() == {1: "a", 2: "b"}
    assert len(releases(yard.lab.project.store, yard.lab.project.recipe("tiny"))) == 2


def test_rollbacks_go_further_back_and_only_a_person_undoes_them(yard):
    for model in "abc":
        yard.run(model)
    command = ["rollback", "tiny", "--json", "--project", str(yard.lab.root)]

    moved = json.loads(CliRunner().invoke(app, command).stdout)
    assert (moved["from"]["version"], moved["to"]["version"], yard.champion()) == (3, 2, "b")
    yard.roll_back()
    with pytest.raises(InputError, match="no release before it"):
        yard.roll_back()
    assert yard.run("c") == []
    yard.run("b")
    assert yard.champion() == "a"
    store, recipe = yard.lab.project.store, yard.lab.project.recipe("tiny")
    notices = [rollback_notice(store, recipe, r.export.digest) for r in releases(store, recipe)]
    assert notices[0] is None
    assert "stays version 1. To undo that: weightline rollback tiny --to 3" in notices[2]

    yard.run("d")
    assert yard.champion() == "d"
    yard.roll_back(to=3)
    assert (yard.champion(), len(yard.versions())) == ("c", 4)


def test_partitions_take_the_alias_in_their_own_order_and_stay_judged(yard):
    for month in MONTHS:
        yard.lab.write(f"data/{month}.txt", month)
    data = {"files": "data/{partition}.txt"}
    yard.lab.recipe(release=NO_WORSE, data=data, partitions={"names": MONTHS})
    yard.scores = {"jan": 3.0, "feb": 2.0, "mar": 1.0, "late": 9.0}
    for month in ("jan", "mar", "feb"):
        yard.run(month, month)

    assert (yard.champion(), len(yard.versions())) == ("mar", 3)
    assert [yard.run(month, month) for month in MONTHS] == [[], [], []]
    with pytest.raises(GateMissed, match="scores 3 "):
        yard.run("late", "jan")
    project = yard.lab.project
    assert last_released_before(project.store, project.recipe("tiny"), "mar").partition == "feb"
    yard.roll_back()
    assert yard.champion() == "jan"


def test_releases_outlive_gc_and_a_lost_database(yard):
    for model in "abc":
        yard.run(model)
    yard.roll_back()
    project = yard.lab.project
    for forgotten in ("uses", project.store.own("recipes/tiny/release")):
        project.store.storage.delete_tree(forgotten)
    collect(project.store, older_than=0)
    yard.run("b")
    (project.home / "mlflow.db").unlink()
    shutil.rmtree(project.home / "mlartifacts")

    assert yard.run("b") == ["release"]

    assert (yard.versions(), yard.champion()) == ({1: "a", 2: "b", 3: "c"}, "b")
    assert yard.run("b") == []


def test_versions_follow_a_moved_project(yard, monkeypatch):
    yard.run("a")
    yard.lab.root = yard.lab.root.rename(yard.lab.root.with_name("elsewhere"))
    build, reasons = Materializer._build, []

    def note_the_reason(materializer, decision, observer):
        reasons.append(decision.reason)
        return build(materializer, decision, observer)

    monkeypatch.setattr(Materializer, "_build", note_the_reason)

    assert yard.run("a") == ["release"]

    assert reasons == ["MLflow or the Hub must be updated, as after a move"]
    source = yard.client.get_model_version_download_uri("tiny", "1")
    assert source.startswith(yard.lab.root.as_uri()) and yard.versions() == {1: "a"}


def test_an_mlflow_that_is_down_fails_the_release_and_a_rerun_mends_it(yard, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        yard.lab.settings(tracking=f"http://me:hush@127.0.0.1:{refusing.getsockname()[1]}")
        with pytest.raises(StageFailed, match=r"needs MLflow at .* nothing is rebuilt") as failure:
            yard.run("a")
    assert "hush" not in str(failure.value)

    yard.lab.settings()
    assert (yard.run("a"), yard.champion()) == (["release"], "a")


@pytest.fixture
def clone(yard, built_lab, tmp_path):
    """Returns a way to act as another clone, with its own store and the same MLflow."""
    labs = {"first": yard.lab, "second": built_lab.copy_to(tmp_path / "second")}
    for lab in labs.values():
        lab.recipe(release=NO_WORSE)
        lab.settings(tracking=f"sqlite:///{tmp_path / 'server' / 'mlflow.db'}")

    def act_as(name):
        yard.lab = labs[name]
        return yard

    return act_as


def test_the_champion_of_a_clone_with_another_store_must_be_matched(yard, clone):
    yard.scores = {"a": 3.1, "worse": 4.18, "better": 2.0}
    clone("first").run("a")

    with pytest.raises(GateMissed, match=r"is 4.18, .*@champion scores 3.1 "):
        clone("second").run("worse")
    assert yard.champion() == "a"

    yard.run("better")
    assert (yard.champion(), yard.run("better")) == ("better", [])
    assert clone("first").run("a") == [] and yard.champion() == "better"
    clone("second").roll_back()
    assert yard.champion() == "a"


def test_a_clone_with_another_store_does_not_release_what_was_rolled_back(yard, clone):
    clone("first").run("a")
    yard.run("b")
    yard.roll_back()

    clone("second").run("b")
    assert (yard.champion(), yard.run("b")) == ("a", [])

    yard.roll_back(to=2)
    assert yard.champion() == "b"


@pytest.mark.parametrize("next_model", ["b", "c"])
def test_a_database_that_missed_a_rollback_follows_it(yard, tmp_path, next_model):
    """As that of a clone which shares the store, but has an MLflow of its own."""
    yard.scores = {"a": 2.0, "b": 1.0, "c": 2.05}
    yard.run("a")
    yard.run("b")
    yard.lab.settings(tracking=f"sqlite:///{tmp_path}/other.db")
    yard.roll_back()
    yard.lab.settings()

    yard.run(next_model)

    assert yard.champion() == {"b": "a", "c": "c"}[next_model]
    assert yard.run(next_model) == []
    made = releases(yard.lab.project.store, yard.lab.project.recipe("tiny"))
    assert [each.version for each in made if each.rolled_back] == [2]


def test_the_alias_stays_with_a_champion_that_cannot_be_had(yard, clone):
    clone("first").run("a")
    (weights,) = yard.lab.project.home.glob("mlartifacts/models/*/model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1000])

    with pytest.raises(StageFailed, match=r"@champion stays .*version 1 can't be had .*damaged"):
        clone("second").run("b")
    shutil.rmtree(weights.parents[1])
    with pytest.raises(StageFailed, match="version 1 can't be had"):
        yard.run("b")
    assert yard.versions() == {1: "a"}


def test_restoring_versions_to_a_shared_server_does_not_take_its_alias(yard, clone):
    yard.scores = {"a": 1.0, "b": 3.0}
    clone("first").run("a")
    shared = clone("second").lab.project.tracking_uri
    yard.lab.settings()
    yard.run("b")

    yard.lab.settings(tracking=shared)
    yard.run("b")

    assert (yard.versions(), yard.champion()) == ({1: "a", 2: "b"}, "a")


def test_an_alias_that_was_moved_by_hand_is_compared_with_and_gone_back_to(yard):
    yard.scores = {"a": 2.0, "b": 2.08, "c": 2.15, "d": 1.0}
    yard.run("a")
    yard.run("b")
    yard.client.set_registered_model_alias("tiny", "champion", "1")

    with pytest.raises(GateMissed, match="@champion scores 2 "):
        yard.run("c")
    yard.run("d")
    yard.roll_back()

    assert yard.champion() == "a"


def test_a_model_that_weightline_did_not_register_is_compared_with(yard):
    yard.scores = {"a": 1.0, "b": 3.0, "c": 3.0}
    yard.run("a")
    source = yard.client.get_model_version_download_uri("tiny", "1")
    yard.client.create_model_version("tiny", source)
    yard.client.set_registered_model_alias("tiny", "champion", "2")

    with pytest.raises(GateMissed, match="@champion scores 1 "):
        yard.run("b")


@pytest.mark.parametrize("dies_in", ["point", "_save", "_push", "_tell"])
def test_a_rollback_that_is_killed_and_repeated_goes_back_once(yard, monkeypatch, dies_in):
    for model in "abc":
        yard.run(model)
    owner = {"point": Registry, "_tell": rollback}.get(dies_in, Publisher)
    original = getattr(owner, dies_in)

    def die_once_it_has_moved(*arguments):
        original(*arguments)
        if yard.champion() == "b":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, dies_in, die_once_it_has_moved)
        rollback.rollback("tiny", folder=yard.lab.root)
    rollback.rollback("tiny", folder=yard.lab.root)
    assert yard.champion() == "b"

    rollback.rollback("tiny", folder=yard.lab.root)
    assert yard.champion() == "a"


@pytest.mark.parametrize("victim", ["store", "copy", "copy, at its size"])
def test_damage_to_a_released_model_is_in_one_place_and_is_mended(yard, victim):
    yard.run("a")
    project = yard.lab.project
    (copy,) = project.home.glob("mlartifacts/models/*/model/model.safetensors")
    file = next(each for each in yard.export("a").files if each.path == "model.safetensors")
    stored, whole = Path(project.store.storage.uri(file.stored_at)), copy.read_bytes()
    damaged, sound = (stored, copy) if victim == "store" else (copy, stored)

    with damaged.open("r+b") as opened:
        opened.write(b"?" * 8) if "size" in victim else opened.truncate(100)
    assert sound.read_bytes() == whole
    if victim != "copy":
        with pytest.raises(typer.Exit):
            upkeep.verify(folder=project.root)
        upkeep.verify(repairing=True, folder=project.root)

    assert yard.run("a") == ([] if victim == "store" else ["release"])
    assert copy.read_bytes() == stored.read_bytes() == whole
    assert yard.run("a") == []


def test_a_copy_that_is_linked_into_the_store_is_separated_by_the_next_run(yard):
    yard.run("a")
    project = yard.lab.project
    (copy,) = project.home.glob("mlartifacts/models/*/model/model.safetensors")
    (copy.parents[1] / "files.json").unlink()
    file = next(each for each in yard.export("a").files if each.path == "model.safetensors")
    copy.unlink()
    copy.hardlink_to(project.store.storage.uri(file.stored_at))

    assert yard.run("a") == []

    assert (copy.stat().st_nlink, copy.stat().st_size) == (1, file.size)


def test_a_new_version_never_gets_the_folder_of_another_recipe(yard):
    """Release 0.1.0 had one for each export, with the card of whichever recipe came first."""
    export, project = yard.export("a"), yard.lab.project
    theirs = project.home / "mlartifacts" / "models" / export.digest
    (theirs / "model").mkdir(parents=True)
    for file in export.files:
        shutil.copyfile(project.store.storage.uri(file.stored_at), theirs / "model" / file.path)

    yard.run("a")

    source = yard.client.get_model_version("tiny", "1").source
    assert source.rpartition("/")[2].startswith(f"{export.digest}-")
    assert yard.run("a") == []
