"""Projects share a store, and nothing that one of them wants is lost."""

import contextlib
import random
import shutil
import subprocess

import pytest

from support.records import Records
from support.stages import prose
from support.team import Team
from weightline.base.errors import InputError
from weightline.engine.lineage import current_artifact
from weightline.engine.retention.verify import Verifier
from weightline.stages.releasing.record import read_ledger
from weightline.store.history import CancellationWatch
from weightline_jobs.cli.history import history

CHILD = {"data": {"files": "data/*.txt"}, "train": {"max_steps": 5, "max_length": 32}}
NOW = ("--older-than", "0s")


@pytest.fixture
def team(built_lab, tmp_path, monkeypatch):
    return Team(tmp_path, built_lab, monkeypatch)


def gc(lab, *flags):
    lab.project.store.storage.delete_tree("uses")  # Those of this process, which still runs.
    return lab.ask("gc", *NOW, *flags)


def is_stored(lab, *manifests):
    return all(lab.project.store.manifest(each.stage, each.key) for each in manifests)


def steps(lab, built):
    return Records(lab.project.store).steps(built["weights"].key)


def test_two_projects_with_one_name_for_a_recipe_keep_their_own(team):
    first, second = team.member("first"), team.member("second")
    second.recipe(train={"learning_rate": 0.02})
    watch = CancellationWatch.from_now(first.project.store, ["tiny"])
    models = {lab: lab.run() for lab in (first, second)}

    gc(second, "--superseded")
    second.ask("cancel", "tiny")

    assert not watch.is_cancelled(["tiny"])
    for lab, built in models.items():
        assert is_stored(lab, *built.values())
        assert current_artifact(lab.project.store, "tiny", "hf_export") == built["hf_export"]


def test_a_shared_training_keeps_what_either_project_asks_for(team):
    first, second = team.member("first"), team.member("second")
    first.recipe(checkpoints={"keep_every": 10, "keep_last": 1})
    second.recipe(checkpoints={"keep_last": 1})
    built = first.run()

    assert second.run()["weights"] == built["weights"]
    second.ask("prune", "--superseded")
    assert steps(first, built) == [10, 20]

    first.recipe(checkpoints={"keep_last": 1})
    first.run()
    offered = first.ask("prune")
    assert (offered["removed"], offered["bytes_superseded"]) == ([], 10)
    assert first.ask("prune", "--superseded")["removed"] == offered["superseded"]
    assert steps(first, built) == [20]


@pytest.mark.parametrize("edited", ["recipe", "data"])
def test_the_model_of_an_undone_edit_stays_even_when_earlier_ones_go(team, edited):
    lab = team.member("lab")

    def write(version):
        if edited == "recipe":
            lab.recipe(train={"learning_rate": 0.01 * version})
        else:
            lab.write("data/a.txt", prose(seed=version))

    first, second, third = ((write(version), lab.run())[1] for version in (1, 2, 3))
    write(1)

    assert gc(lab)["removed"] == []
    offered = gc(lab, "--dry-run")
    assert is_stored(lab, *second.values())
    removed = gc(lab, "--superseded")
    assert {each["uri"] for each in offered["superseded"]} >= {e["uri"] for e in removed["removed"]}
    assert offered["bytes_superseded"] == pytest.approx(removed["bytes_freed"], rel=0.1)
    assert is_stored(lab, *first.values(), *third.values())
    assert not is_stored(lab, second["weights"]) and not steps(lab, second)


def test_a_trial_stays_once_its_values_are_written_into_the_recipe(team):
    lab = team.member("lab")
    best, other = (lab.run("tiny", None, f"train.learning_rate={rate}") for rate in (0.02, 0.03))
    lab.recipe(train={"learning_rate": 0.02})

    gc(lab)

    assert is_stored(lab, best["weights"], best["evaluation"])
    assert not is_stored(lab, other["weights"])


def test_a_shared_model_goes_when_the_last_project_lets_go(team):
    labs = team.member("first"), team.member("second")
    for lab in labs:
        old = lab.run()["weights"]
        lab.recipe(train={"learning_rate": 0.02})
        lab.run()

    gc(labs[0], "--superseded")
    assert is_stored(labs[0], old)
    gc(labs[1], "--superseded")
    assert not is_stored(labs[0], old)


def test_a_pin_outlasts_its_recipes_absence_and_its_parents_next_training(team):
    lab = team.member("lab")
    lab.recipe(checkpoints={"keep_last": 1})
    lab.recipe("child", CHILD, model={"from": "recipe:tiny@15"})
    built = lab.run()

    (lab.root / "recipes/child.yaml").rename(lab.root / "on another branch")
    lab.run()
    lab.ask("prune")
    gc(lab)
    (lab.root / "on another branch").rename(lab.root / "recipes/child.yaml")
    lab.recipe(checkpoints={"keep_last": 1}, train={"learning_rate": 0.02})
    later = lab.run()
    lab.ask("prune")

    assert steps(lab, built) == steps(lab, later) == [15, 20]


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def test_clones_of_a_repository_are_one_project_however_they_reach_it(team):
    remotes = [
        "git@git.example:team/bot.git",
        "https://ci:hush@git.example/team/bot",
        "ssh://git@git.example:2222/team/bot.git/",
        "git@git.example:team/other.git",
    ]
    names = []
    for number, remote in enumerate(remotes):
        lab = team.member(str(number))
        git(lab.root, "init")
        git(lab.root, "remote", "add", "origin", remote)
        names.append(lab.project.store.owner.name)

    assert len(set(names[:3])) == 1 and names[0].startswith("bot-") and names[3] != names[0]


def test_a_name_joins_folders_and_is_refused_where_it_would_hide_a_history(team):
    laptop = team.member("laptop")
    built, name = laptop.run(), laptop.project.store.owner.name

    deployment = team.member("deployment", project=name)
    assert current_artifact(deployment.project.store, "tiny", "weights") == built["weights"]
    with pytest.raises(InputError, match=f"project is bot, but .* write `project: {name}`"):
        team.member("laptop", project="bot").run()


def test_a_project_keeps_its_history_when_it_is_moved_or_loses_its_state(team):
    lab = team.member("lab")
    built = lab.run()

    shutil.rmtree(lab.root / ".weightline")
    assert current_artifact(lab.project.store, "tiny", "weights") == built["weights"]
    lab.run()
    lab.root = lab.root.rename(lab.root.with_name("moved"))
    assert current_artifact(lab.project.store, "tiny", "weights") == built["weights"]


def test_a_clone_is_told_of_the_project_that_it_may_belong_to(team, capsys):
    first, clone = team.member("first"), team.member("clone")
    first.run(until="weights")

    history("tiny", folder=clone.root)

    assert f"add `project: {first.project.store.owner.name}`" in capsys.readouterr().err


def test_clones_share_an_experiment_whatever_their_folders_are_called(team):
    first, second = (team.member(name, project="bot") for name in ("first", "second"))
    for lab in (first, second):
        lab.run(until="corpus")

    assert first.project.experiment == second.project.experiment == "first"
    assert team.member("other").project.experiment == "other"


@pytest.mark.parametrize("bens_rate", [0.01, 0.03])
def test_a_clone_that_has_diverged_keeps_its_model_and_checkpoints(team, bens_rate):
    ann, ben = (team.member(name, project="bot") for name in ("ann", "ben"))
    ben.recipe(train={"learning_rate": bens_rate}, checkpoints={"keep_every": 10, "keep_last": 1})
    ben.recipe("child", CHILD, model={"from": "recipe:tiny@15"})
    bens = ben.run()
    for rate in (0.01, 0.04, 0.02):
        ann.recipe(train={"learning_rate": rate}, checkpoints={"keep_last": 1})
        anns = ann.run()

    ann.ask("prune", "--superseded")
    gc(ann, "--superseded")

    assert is_stored(ben, *bens.values()) and steps(ben, bens) == [10, 15, 20]
    assert len(ben.project.store.storage.children("artifacts/weights")) == 2
    for lab, built in ((ann, anns), (ben, bens)):
        current = [each for each in lab.ask("history", "tiny")["models"] if each["current"]]
        assert [each["key"] for each in current] == [built["hf_export"].key]

    gc(ann, "--superseded", "--unowned")
    assert is_stored(ann, *anns.values()) and not is_stored(ben, bens["weights"])


class Wants:
    """What one project may count on, as its user would reckon it."""

    def __init__(self, lab):
        self.lab, self.rate, self.keep_every, self.pins = lab, 0.01, None, False
        self.models, self.steps, self.released, self.last = {}, {}, [], None
        self.write()

    def write(self):
        checkpoints = {"keep_last": 1, "keep_every": self.keep_every}
        self.lab.recipe(train={"learning_rate": self.rate}, checkpoints=checkpoints, release={})
        self.lab.recipe("child", CHILD, model={"from": "recipe:tiny@15"})
        if not self.pins:
            (self.lab.root / "recipes/child.yaml").unlink()

    def asked(self):
        return {20, *([10] if self.keep_every else []), *([15] if self.pins else [])}

    def run(self, team, releases):
        trained = len(team.trained)
        built = self.lab.run(until=None if releases else "report")
        assert self.rate not in self.models or len(team.trained) == trained
        self.models[self.rate], self.last = built, self.rate
        there = set(steps(self.lab, built))
        assert len(team.trained) == trained or self.asked() <= there
        self.steps[self.rate] = self.steps.get(self.rate, set()) | (self.asked() & there)
        if releases:
            self.released += [built[stage] for stage in ("weights", "hf_export", "evaluation")]

    def let_go(self, of_models):
        kept = (self.rate, self.last)
        for rate in list(self.models):
            self.steps[rate] &= self.asked() - (set() if rate in kept else {15})
            if of_models and rate not in kept:
                del self.models[rate], self.steps[rate]

    def check(self):
        assert is_stored(self.lab, *self.released)
        for rate, built in self.models.items():
            assert is_stored(self.lab, *(built[s] for s in ("dataset", "weights", "hf_export")))
            assert self.steps[rate] <= set(steps(self.lab, built))
        store = self.lab.project.store
        if self.last:
            assert current_artifact(store, "tiny", "weights") == self.models[self.last]["weights"]
        exports = {each.digest for each in self.released if each.stage == "hf_export"}
        assert {each.export.digest for each in read_ledger(store, "tiny").releases} == exports


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_nothing_wanted_is_lost_whatever_three_projects_do(team, seed):
    chance = random.Random(seed)
    projects = [Wants(team.member(name)) for name in "abc"]
    actions = ["run"] * 3 + ["edit"] * 3 + ["release", "release", "rollback", "prune", "gc", "gc"]

    for action in chance.choices(actions, k=70):
        wants, lets_go = chance.choice(projects), chance.random() < 0.4
        flags = ["--superseded"] * lets_go
        print(wants.lab.root.name, action, flags)
        if action == "edit":  # With few values, many edits undo an earlier one.
            wants.rate = chance.choice([0.01, 0.02, 0.03])
            wants.keep_every, wants.pins = chance.choice([None, 10]), chance.random() < 0.5
            wants.write()
        elif action in ("run", "release"):
            wants.run(team, releases=action == "release")
        elif action == "rollback":
            with contextlib.suppress(InputError):  # There may be nothing to go back to.
                wants.lab.ask("rollback", "tiny")
        else:
            gc(wants.lab, *flags) if action == "gc" else wants.lab.ask("prune", *flags)
            if lets_go:
                wants.let_go(of_models=action == "gc")
        for each in projects:
            each.check()

    assert len(set(team.trained)) > 1
    assert Verifier(projects[0].lab.project.store).damage() == []
