"""`forget` and `du`, with the real engine and MLflow, and jobs that take no time."""

import contextlib
import io
import json
import shutil
import sys

import pytest

from support.records import Records
from support.stages import prose
from support.team import Team
from weightline.base.errors import Cancelled, InputError
from weightline.engine.retention.verify import Verifier
from weightline.job.saved_weights import publish_saved_weights, saved_weights
from weightline.job.task import last_attempt
from weightline.runtime.pruning import complete_checkpoints
from weightline.stages.releasing.record import read_ledger
from weightline.store.history import History, Order, Slot
from weightline.store.shared import Memo, SharedFiles
from weightline.store.storage import Storage
from weightline.tracking.connection import connect
from weightline_jobs.cli.forget import forget

CHILD = {"data": {"files": "other/*.txt"}, "train": {"max_steps": 5, "max_length": 32}}
SECRET = "Ada's card is 4111."


@pytest.fixture
def team(built_lab, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTLINE_CACHE", str(tmp_path / "node"))
    return Team(tmp_path, built_lab, monkeypatch)


@pytest.fixture
def member(team):
    lab = team.member("lab")
    lab.write("other/b.txt", prose(seed=9))
    return lab


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "gc" not in path.parts)
    return {path: path.read_bytes() for path in files}


def mentions(folder, *words):
    found = contents(folder).items()
    return [path for path, data in found for w in words if w in str(path) or w.encode() in data]


def stored(lab, built):
    return {stage for stage, each in built.items() if lab.project.store.manifest(stage, each.key)}


def is_sound(lab):
    return Verifier(lab.project.store).damage() == []


def test_a_file_takes_its_earlier_contents_and_all_made_from_them(member, tmp_path):
    member.recipe("child", CHILD, model={"from": "recipe:tiny"})
    member.recipe("apart", data={"files": "other/*.txt"})
    member.write("data/a.txt", prose() + SECRET)
    first, child, apart = member.run(), member.run("child"), member.run("apart")
    member.write("data/a.txt", prose(seed=2))
    second = member.run()
    (member.root / "data/a.txt").unlink()
    cached = [tmp_path / "node/files" / run["corpus"].files[0].sha256 for run in (first, apart)]
    cached[0].parent.mkdir(parents=True)
    for each in cached:
        each.touch()
    before = contents(tmp_path / "store")

    shown = member.ask("forget", "data/a.txt", "--dry-run")
    with pytest.raises(InputError, match="Add --yes"):
        member.ask("forget", "data/a.txt")
    assert contents(tmp_path / "store") == before and mentions(tmp_path / "store", SECRET)

    assert member.ask("forget", "data/a.txt", "--yes") == shown | {"dry_run": False}
    keys = [each.key for run in (first, second) for each in run.values()]
    assert mentions(tmp_path / "store", SECRET, *keys, child["weights"].key) == []
    assert stored(member, child) == {"corpus"} and stored(member, apart) == set(apart)
    assert [each.exists() for each in cached] == [False, True]
    assert is_sound(member)


def test_a_deleted_file_that_last_held_the_same_keeps_its_earlier_models(member, tmp_path):
    january = member.run()
    member.write("data/a.txt", prose() + SECRET)
    march = member.run()
    (member.root / "data/a.txt").rename(member.root / "data/ada-lovelace.txt")
    member.run()
    assert mentions(tmp_path / "store", "ada-lovelace")

    [left] = member.ask("forget", "data/ada-lovelace.txt", "--yes")["left"]

    assert "forget --file data/a.txt" in left["needed_by"]
    assert mentions(tmp_path / "store", SECRET, "ada-lovelace", march["weights"].key) == []
    assert stored(member, january) == set(january) and is_sound(member)
    member.ask("forget", "--file", "data/a.txt", "--yes")
    assert stored(member, january) == set()


def test_a_file_takes_an_unfinished_training_on_an_equal_data_set(member):
    dataset, records = member.run()["dataset"], Records(member.project.store)
    equal = dataset.model_copy(update={"key": "equal"})
    records.save(records.attempt("longer", "failed", inputs=[equal]), 20)

    member.ask("forget", "data/a.txt", "--yes")

    assert records.steps("longer") == []


def test_the_verdicts_of_a_checkpoint_whose_scoring_failed_go_too(member):
    training, store = member.run()["weights"].key, member.project.store
    SharedFiles(store).remember("v", Memo(files=[], details={"score": 1, "reason": SECRET}))
    Records(store).attempt("scoring", "failed", "checkpoint_scores")
    slot = Slot(recipe="tiny", stage="checkpoint_scores")
    History(store).place(Order(slot=slot, key="scoring", fingerprint=training))

    member.ask("forget", training, "--yes")

    assert SharedFiles(store).recall("v") is None


def test_the_key_of_an_export_takes_its_training_and_leaves_its_data(member, tmp_path):
    old = member.run()
    member.recipe(train={"learning_rate": 0.02})
    new, store = member.run(), member.project.store
    verdicts = {"on old": "It says 4111.", "on new": "Fine."}
    for name, reason in verdicts.items():
        SharedFiles(store).remember(name, Memo(files=[], details={"score": 1, "reason": reason}))
    row = json.dumps({"reason": verdicts["on old"]}).encode()
    store.storage.write(f"{old['evaluation'].folder}/answers/faq.jsonl", row)

    training = old["weights"].key
    checkpoint = complete_checkpoints(store, training)[-1]
    step = publish_saved_weights(
        store, saved_weights(last_attempt(store, training).task, checkpoint)
    )
    Records(store).attempt(
        "scoring", "finished", "checkpoint_scores", attachments={"saved": checkpoint.files}
    )
    scored = {"stage": "checkpoint_scores", "key": "scoring", "inputs": {}, "files": []}
    store.publish(old["evaluation"].model_copy(update=scored))
    slot = Slot(recipe="tiny", stage="checkpoint_scores")
    History(store).place(Order(slot=slot, key="scoring", fingerprint=training))

    member.ask("forget", old["hf_export"].key[:8], "--yes")

    assert mentions(tmp_path / "store", training, step.key, "scoring") == []
    assert stored(member, old) == {"corpus", "tokenizer", "dataset", "init_checkpoint"}
    assert Records(store).steps(old["weights"].key) == [] and stored(member, new) == set(new)
    assert [name for name in verdicts if SharedFiles(store).recall(name)] == ["on new"]
    assert [each["key"] for each in member.ask("history", "tiny")["models"]] == [
        new["hf_export"].key
    ]


def test_a_recipe_leaves_what_another_shares_with_it_and_says_so(member, tmp_path):
    member.recipe("twin", train={"learning_rate": 0.02})
    built, trial = member.run(), member.run("tiny", None, "train.seed=3")
    twin = member.run("twin")

    left = member.ask("forget", "tiny", "--yes")["left"]

    assert {"what": f"corpus {twin['corpus'].key}", "needed_by": "the recipe twin"} in left
    assert stored(member, twin) == set(twin) and is_sound(member)
    assert mentions(tmp_path / "store", built["weights"].key, trial["weights"].key) == []
    member.ask("forget", "recipes/twin.yaml", "--yes")
    assert not any(member.project.store.storage.walk(p) for p in ("artifacts", "shared", "tasks"))


def test_what_another_project_needs_stays_until_it_forgets_too(team, tmp_path):
    first, second, third = map(team.member, ("first", "second", "third"))
    for lab in (first, second):
        lab.write("data/a.txt", prose() + SECRET)
    built, _, unrelated = first.run(), second.run(), third.run()

    answer = first.ask("forget", "data/a.txt", "--yes")

    holder = f"the project {second.project.store.owner.name}"
    assert answer["removed"] == [] and {each["needed_by"] for each in answer["left"]} == {holder}
    assert stored(second, built) == set(built) and is_sound(second)
    second.ask("forget", "data/a.txt", "--yes")
    assert mentions(tmp_path / "store", SECRET) == []
    assert stored(third, unrelated) == set(unrelated) and is_sound(third)


@pytest.mark.slow
def test_a_model_is_not_taken_from_under_an_alias_unasked(team, member):
    runs = []
    for rate in (0.01, 0.02, 0.03):
        member.recipe(train={"learning_rate": rate}, release={})
        runs.append(member.run())
    old, staged, champion = (run["hf_export"] for run in runs)
    client = connect(member.project.tracking_uri, member.project.home)
    client.set_registered_model_alias("tiny", "staging", "2")
    run_id = client.get_model_version("tiny", "1").run_id
    client.log_text(run_id, SECRET, "evaluation/samples.json")

    for model, alias in ((staged, "staging"), (champion, "champion")):
        with pytest.raises(InputError, match=f"tiny@{alias} would lose its model"):
            member.ask("forget", model.key, "--yes")
    member.ask("forget", old.key, "--yes")

    assert sorted(int(each.version) for each in client.search_model_versions()) == [2, 3]
    assert mentions(member.project.home / "mlartifacts", SECRET, old.key, old.digest) == []
    assert client.get_run(run_id).info.lifecycle_stage == "deleted"
    trained = len(team.trained)
    member.run()
    assert len(team.trained) == trained
    member.ask("rollback", "tiny")
    assert int(client.get_model_version_by_alias("tiny", "champion").version) == 2

    member.ask("forget", staged.key, "--yes", "--drop-aliases")
    assert client.get_registered_model("tiny").aliases == {}
    assert read_ledger(member.project.store, "tiny").aliases == {}
    member.recipe(train={"learning_rate": 0.02}, release={})
    member.run()
    assert int(client.get_model_version_by_alias("tiny", "champion").version) == 4


def test_it_refuses_beside_a_job_and_without_a_yes(member, monkeypatch, capsys):
    built = member.run()
    monkeypatch.setattr(sys, "stdin", typed := io.StringIO("no\n"))
    typed.isatty = lambda: True
    with pytest.raises(Cancelled):
        forget("tiny", folder=member.root)
    saved = Records(member.project.store).steps(key := built["weights"].key)
    assert f"{key[:12]}  {len(saved)} checkpoints" in capsys.readouterr().out

    Records(member.project.store).attempt("elsewhere")
    with pytest.raises(InputError, match="r is running on this store"):
        member.ask("forget", "tiny", "--yes")
    assert stored(member, built) == set(built)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name one file, key or recipe"),
        (["data"], "is a folder"),
        (["tinny"], "nothing of the recipe tinny"),
        (["--key", "a"], "6 or more"),
        (["--file", "no.txt"], "nothing of the file no.txt"),
    ],
)
def test_what_names_nothing_is_refused(member, monkeypatch, words, message):
    monkeypatch.chdir(member.root)
    with pytest.raises(InputError, match=message):
        member.ask("forget", "--yes", *words)


@pytest.mark.parametrize("stride", [29, pytest.param(4, marks=pytest.mark.slow)])
def test_one_that_is_cut_off_leaves_a_sound_store_and_is_finished(member, tmp_path, stride):
    member.write("data/a.txt", prose() + SECRET)
    keys = [each.key for each in member.run().values()]
    (member.root / "data/a.txt").unlink()
    store, delete = tmp_path / "store", Storage.delete
    shutil.copytree(store, tmp_path / "whole")

    for allowed in range(1, 1000, stride):
        done = []

        def delete_some(storage, path, done=done, allowed=allowed):
            if not path.startswith("gc/") and len(done) >= allowed:
                raise SystemExit
            done.append(path)
            delete(storage, path)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
            patch.setattr(Storage, "delete", delete_some)
            member.ask("forget", "data/a.txt", "--yes")
            break
        assert is_sound(member)
        member.ask("forget", "data/a.txt", "--yes")
        assert mentions(store, SECRET, *keys) == []
        shutil.rmtree(store)
        shutil.copytree(tmp_path / "whole", store)
    assert 30 < allowed < 900


def test_du_counts_every_byte_once_and_foretells_gc(member, tmp_path):
    member.recipe("twin", train={"learning_rate": 0.02})
    member.run(), member.run("twin"), member.run("twin", None, "train.seed=3")
    member.project.store.storage.delete_tree("uses")  # Those of this process, which still runs.

    usage = member.ask("du", "--older-than", "0s")

    sizes = {(each["recipe"], each["kind"]): each["bytes"] for each in usage["usage"]}
    assert (
        sum(sizes.values())
        == usage["bytes"]
        == sum(map(len, contents(tmp_path / "store").values()))
    )
    assert sizes["tiny", "corpus"] > len(prose()) and ("twin", "corpus") not in sizes
    assert sizes["twin", "checkpoints"] == pytest.approx(2 * sizes["tiny", "checkpoints"], abs=20)
    assert member.ask("du")["bytes_gc_would_free"] == 0
    assert usage["bytes_gc_would_free"] == member.ask("gc", "--older-than", "0s")["bytes_freed"] > 0
