"""Each command is killed at each of its writes and deletions in turn, and then run again."""

import itertools
import re
import shutil
from pathlib import Path

import pytest

from support import actors
from support.chaos import FULL, SEED, tally
from support.deaths import Fate, Operation
from support.forks import Fork, forking, kill
from support.lab import until
from support.outside import quick_recipe
from support.records import Records
from support.releasing import Shipyard
from support.stages import prose
from weightline.base.hashing import fingerprint
from weightline.engine.retention.verify import Verifier
from weightline.runtime.pruning import Claims, Pin, complete_checkpoints
from weightline.stages.releasing.record import read_ledger

pytestmark = pytest.mark.slow

STEERS_A_BUILD = r"(manifest|task|result|outcome)\.json|/orders/|^shared/"


@pytest.fixture(scope="module", autouse=True)
def forks():
    with forking(actors.__name__):
        yield


class Ordeal:
    """Runs a command undisturbed, which lists its operations, and then once for each death."""

    def __init__(self, lab, actor, *arguments):
        self._lab, self._command = lab, (actor, *arguments)
        self._start, self._signs = lab.root.with_name("start"), lab.root.with_name("signs")
        shutil.copytree(lab.root, self._start)
        counting = self._fate()
        self.undisturbed = self.run(counting)
        self._operations = counting.operations()
        assert self._operations, "it wrote and deleted nothing"

    def run(self, fate=None):
        return call(self._lab, *self._command, fate=fate)

    def deaths(self, name, in_short_form, first=None):
        """Yield each death once it has happened, in a store that `verify` finds clean.

        The short form takes the operation `first`, and a seeded sample of the rest.
        """
        points = list(itertools.product(self._operations, ("before", "after")))
        points.sort(key=lambda point: (point[0] != first, fingerprint([SEED, point])))
        assert first in (None, *self._operations)
        tally(f"{name}: writes and deletions", len(self._operations))
        struck = 0
        for operation, moment in points:
            print(f"Dying {moment} {operation}")
            self._start_again()
            self.run(fate := self._fate(operation, moment))
            # The number of heartbeats, and of prunings beside a training, varies from run to run.
            if not fate.has_struck:
                tally(f"{name}: points that did not come up again")
                continue
            assert Verifier(self._lab.project.store).damage() == []
            yield fate
            assert Verifier(self._lab.project.store).damage() == []
            until(lambda: not actors.workers_of(self._lab.root))
            tally(f"{name}: interruptions")
            if (struck := struck + 1) == in_short_form and not FULL:
                break
        assert struck

    def _start_again(self):
        shutil.rmtree(self._lab.root)
        shutil.copytree(self._start, self._lab.root)

    def _fate(self, *point):
        shutil.rmtree(self._signs, ignore_errors=True)
        self._signs.mkdir()
        return Fate(self._signs, SEED, *point)


@pytest.fixture(autouse=True)
def no_worker_is_left(tmp_path):
    yield
    for root in tmp_path.iterdir():
        for worker in actors.workers_of(root):
            kill(worker)


def call(lab, actor, *arguments, fate=None):
    return Fork(actor, lab.root, fate, *arguments).result()


def digests(manifests):
    return {stage: (each.key, each.digest) for stage, each in manifests.items()}


def contents(lab):
    """Every object but the leases of cleaners, which each of them adds to."""
    store = Path(lab.project.store.storage.url)
    files = (path for path in store.rglob("*") if path.is_file() and path.suffix != ".partial")
    found = {str(path.relative_to(store)): path.read_bytes() for path in files}
    return {path: data for path, data in found.items() if not path.startswith("gc/")}


def steps(lab, key):
    return [each.step for each in complete_checkpoints(lab.project.store, key)]


def test_a_build(empty_lab):
    ordeal = Ordeal(empty_lab, actors.build, "dataset")
    assert list(ordeal.undisturbed) == ["corpus", "tokenizer", "dataset"]

    for death in ordeal.deaths("build", in_short_form=8):
        published = {p: data for p, data in contents(empty_lab).items() if "manifest.json" in p}
        if is_collected := death.moment == "before":
            call(empty_lab, actors.collect)
        assert digests(ordeal.run()) == digests(ordeal.undisturbed)
        assert is_collected or published.items() <= contents(empty_lab).items()


def test_a_training_that_saves_and_prunes(empty_lab):
    quick_recipe(empty_lab, train={"max_steps": 4}, checkpoints={"keep_last": 1})
    call(empty_lab, actors.open_mlflow)
    ordeal = Ordeal(empty_lab, actors.build)
    key = ordeal.undisturbed["weights"].key
    last_marker = Operation("weights worker", "create", "checkpoints/*/1/step-*-attempt-1.json", 2)

    for death in ordeal.deaths("training", in_short_form=4, first=last_marker):
        if death.moment == "before":
            call(empty_lab, actors.collect)
        again = ordeal.run()
        assert digests(again) == digests(ordeal.undisturbed)
        assert {*Records(empty_lab.project.store).steps(key)} == {*steps(empty_lab, key)} == {4}
        if death.operation.actor == "command":  # Its job went on, or had not begun.
            assert again["weights"].metrics["resumed_from_step"] == 0
        elif death.operation == last_marker:
            assert again["weights"].metrics["resumed_from_step"] >= 2


def test_a_save_on_two_nodes(empty_lab):
    records = Records(store := empty_lab.project.store)
    records.order("k", "tiny")
    records.policy("k", keep_last=1)
    records.save(records.attempt("k"), 10)
    ordeal = Ordeal(empty_lab, actors.save, "k", 1, 20)

    def saved():
        files = complete_checkpoints(store, "k")[-1].files
        return {file.path: file.sha256 for file in files}

    whole = saved()
    assert len(whole) == 6
    for death in ordeal.deaths("save", in_short_form=8):
        is_marked = death.operation.verb == "create" and death.moment == "after"
        call(empty_lab, actors.prune)
        assert steps(empty_lab, "k") == ([20] if is_marked else [10])
        call(empty_lab, actors.save, "k", records.attempt("k").number, 20)
        assert saved() == whole


def test_a_prune(empty_lab):
    records = Records(store := empty_lab.project.store)
    records.order("k", "tiny")
    records.policy("k", keep_last=1)
    records.save(records.attempt("k", "cancelled"), 10)
    records.save(crashed := records.attempt("k", "crashed", generation=2), 10, 20, 30)
    records.begin_save(crashed, 40)
    records.save(running := records.attempt("k", generation=2), 40)
    records.begin_save(running, 50)
    for folder in {path.rpartition("/")[0] for path in records.paths() if "safetensors" in path}:
        store.storage.write(f"{folder}/optimizer.pt", b"so that a folder can be half gone")
    claims = Claims.read(store)
    claims.add(Pin(project="elsewhere", parent="tiny", child="child", step=20, key="k"))
    claims.save()
    ordeal = Ordeal(empty_lab, actors.prune)
    needed = contents(empty_lab)
    assert (steps(empty_lab, "k"), records.steps("k")) == ([20, 40], [20, 40, 50])

    for _ in ordeal.deaths("prune", in_short_form=8):
        assert needed.items() <= contents(empty_lab).items()
        ordeal.run()
        assert contents(empty_lab) == needed


def test_gc(empty_lab):
    def build(seed, max_steps, *faults):
        empty_lab.write("data/a.txt", prose(seed=seed))
        data = {"data": {"files": "data/*.txt"}, "tokenizer": {"vocab_size": 300}}
        quick_recipe(empty_lab, *faults, train={"max_steps": max_steps}, **data)
        return digests(call(empty_lab, actors.build))

    old = 1, 2, ("1", "die")  # Its training takes two attempts.
    old_digests = build(*old)
    build(2, 1)
    trial = call(empty_lab, actors.build, None, {"settings": ("train.max_steps=2",)})
    ordeal = Ordeal(empty_lab, actors.collect, True)
    needed = contents(empty_lab)
    gone = [trial["weights"].key, *(key for key, _ in old_digests.values())]
    assert not any(key in path for key in gone for path in needed)
    # `gc` itself writes down the models that it removes, so an early death leaves no record yet.
    records = {path: data for path, data in needed.items() if "/models/" in path}
    assert records

    for death in ordeal.deaths("gc", in_short_form=8):
        assert needed.items() - records.items() <= contents(empty_lab).items()
        # The old recipe comes back. Just before the next deletion, the same state meets a `gc`.
        if death.moment == "after" and re.search(STEERS_A_BUILD, death.operation.target):
            assert build(*old) == old_digests
        else:
            ordeal.run()
            assert contents(empty_lab).keys() == needed.keys()
            assert records.items() <= contents(empty_lab).items()


@pytest.mark.parametrize("earlier", ["", "a"], ids=["first", "later"])
def test_a_release(lab, monkeypatch, earlier):
    lab.recipe(release={"no_worse_than": {}})
    yard = Shipyard(lab, monkeypatch)
    for model in earlier:
        call(lab, actors.release, model)
    models = dict(enumerate(f"{earlier}b", start=1))
    for model in models.values():
        yard.export(model)
    ordeal = Ordeal(lab, actors.release, "b")

    for _ in ordeal.deaths("release", in_short_form=3):
        assert not earlier or yard.champion() in models.values()
        assert ordeal.run().digest == ordeal.undisturbed.digest
        assert (yard.versions(), yard.champion()) == (models, "b")
        ledger = read_ledger(lab.project.store, "tiny")
        assert [each.version for each in ledger.releases] == list(models)


def test_a_rollback(lab, monkeypatch):
    lab.recipe(release={"alias": "champion"})
    yard = Shipyard(lab, monkeypatch)
    for model in "abc":
        call(lab, actors.release, model)
        yard.export(model)
    ordeal = Ordeal(lab, actors.roll_back)

    for death in ordeal.deaths("rollback", in_short_form=3):
        # Its last act, once it has told the user, is to forget that it was under way.
        if (death.operation.verb, death.moment) != ("delete", "after"):
            ordeal.run()
        call(lab, actors.release, "c")
        assert (yard.versions(), yard.champion()) == ({1: "a", 2: "b", 3: "c"}, "b")
        assert len(read_ledger(lab.project.store, "tiny").rollbacks) == 1
