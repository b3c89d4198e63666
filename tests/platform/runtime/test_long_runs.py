"""What is read of a long training does not grow with it, and is still right."""

import collections
import math
import random

import pytest

from support.records import Records
from weightline.engine.retention.collect import collect, recent_keys
from weightline.job import curve_summary
from weightline.job.curve_summary import Summarizer
from weightline.job.events import Event
from weightline.job.observer import Observer
from weightline.job.task import Layout, Outcome, attempts
from weightline.runtime.pruning import Claims, survey
from weightline.runtime.watch import Follower
from weightline.stages.reporting import training
from weightline.store.checkpoints import Checkpoints, Save
from weightline.store.storage import Entry
from weightline.store.store import Store
from weightline_jobs.cli import control


class Counting:
    """A store's objects in memory. It counts requests, and the names that listings return."""

    def __init__(self, storage, monkeypatch):
        self.objects, self.counts = {}, collections.Counter()
        for name in ("read", "entry", "size", "children", "walk"):
            monkeypatch.setattr(storage, name, self._counted(getattr(self, name)))
        for name in ("write", "create", "delete"):
            monkeypatch.setattr(storage, name, getattr(self, name))
        monkeypatch.setattr(storage, "upload", lambda file, at: self.write(at, file.read_bytes()))
        self.times = {}

    def _counted(self, call):
        def counted(path):
            found = call(path)
            self.counts.update(requests=1, names=len(found) if isinstance(found, list) else 0)
            return found

        return counted

    def during(self, action):
        self.counts.clear()
        return action(), self.counts["requests"], self.counts["names"]

    def read(self, path):
        return self.objects.get(path)

    def size(self, path):
        return len(self.objects[path]) if path in self.objects else None

    def entry(self, path):
        is_there = path in self.objects
        return Entry(path, self.size(path), self.times.get(path, 0)) if is_there else None

    def walk(self, prefix):
        return [self.entry(path) for path in sorted(self.objects) if path.startswith(f"{prefix}/")]

    def children(self, prefix):
        below = (path for path in list(self.objects) if path.startswith(f"{prefix}/"))
        return sorted({path[len(prefix) + 1 :].split("/")[0] for path in below})

    def write(self, path, data):
        self.objects[path] = data

    def create(self, path, data):
        return self.objects.setdefault(path, data) == data

    def delete(self, path):
        self.objects.pop(path, None)


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def counting(store, monkeypatch):
    return Counting(store.storage, monkeypatch)


@pytest.fixture
def records(store, counting):
    return Records(store)


def line(kind, **data):
    return Event(kind=kind, data=data).to_line().encode()


def fill(attempt, stream, count, content, node=0):
    for index in range(count):
        attempt.store.storage.write(attempt.chunk_path(stream, node, index), content(index))


@pytest.mark.parametrize("count", [0, 1, 4, 5, 7, 8, 63, 64, 65, 700])
def test_a_stream_is_counted_and_read_whole_without_a_listing(records, counting, count):
    fill(attempt := records.attempt("k"), "logs", count, lambda n: b"%d" % n)

    found, requests, names = counting.during(lambda: attempt.chunk_count("logs", 0))

    assert (found, names) == (count, 0) and requests < 20
    assert [int(data) for _, data in attempt.chunks("logs", {})] == list(range(count))


def test_attaching_and_status_read_only_the_ends(records, counting):
    attempt, told = records.attempt("k"), []
    fill(attempt, "events", 5000, lambda n: line("progress", done=n, total=None, unit="steps"))
    fill(attempt, "events", 1, lambda _: line("started", host="first"))
    fill(attempt, "logs", 5000, lambda _: b"text\n")
    observer = Observer()
    observer.event = observer.output = told.append

    def attach():
        (follower := Follower(attempt, observer)).look()
        return follower.progress.hosts, attempt.latest("progress").data["done"]

    found, requests, names = counting.during(attach)

    assert (found, names) == (({0: "first"}, 4999), 0) and requests < 150 and len(told) <= 60


def test_logs_show_the_end_unless_all_is_asked_for(records, counting, monkeypatch, capsys):
    monkeypatch.setattr(control, "_NEWEST_CHUNKS", 100)
    for number in range(40):
        last = records.attempt("k", "preempted", name=f"job-{number}", layout=Layout(nodes=2))
        fill(last, "logs", 70, lambda n, number=number: b"%d.%d\n" % (number, n))
        fill(last, "logs", 1, lambda _: b"quiet\n", node=1)

    def printed(reader):
        reader.read_up_to(last)
        return [each for each in capsys.readouterr().out.splitlines() if each.startswith("[")]

    end = control._LogReader(False, False, everything=False)
    tail, requests, _ = counting.during(lambda: printed(end))
    whole = printed(control._LogReader(False, False, everything=True))

    assert len(whole) == 40 * 71 and tail == whole[-100:] and not end.is_whole and requests < 220
    assert counting.during(lambda: printed(end))[:2] == ([], 0)


def train(records, chance, tries, summarized):
    """Attempts that die, and go back to any earlier save. Return the losses that count."""
    kept, saves, step = {}, [0], 0
    for _ in range(tries):
        attempt = records.attempt("k", "preempted")
        saves = saves[: max(1, len(saves) - chance.choice([0, 0, 0, 1, 5]))]
        step, agent, unheard = saves[-1], Summarizer(attempt, 0), None
        kept = {at: loss for at, loss in kept.items() if at <= step}
        chunk = line("training", resumed_from_step=step)
        for index in range(chance.randint(1, 90)):
            for step in range(step + 1, step + 4):  # noqa: B020
                kept[step] = chance.random() * chance.choice([1] * 50 + [1000])
                chunk += line("metrics", step=step, values={"loss": kept[step]})
            attempt.store.storage.write(attempt.chunk_path("events", 0, index), chunk)
            agent.absorb(chunk)
            if unheard:  # The agent hears of a save when later steps have been shipped.
                agent.saved(unheard)
                saves.append(unheard)
            if summarized and (unheard or index == 0):
                agent.store()
            chunk, unheard = b"", step - 1 if index % 11 == 10 else None
    return kept


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("summarized", [True, False])
def test_curves_hold_every_kept_step_and_no_lost_one(
    records, counting, monkeypatch, seed, summarized
):
    for name, value in {"MOST_SPANS": 16, "_STEPS_HELD_APART": 8, "_SAVES_HELD_APART": 3}.items():
        monkeypatch.setattr(curve_summary, name, value)
    monkeypatch.setattr(training, "attempts_behind", lambda _, tried: tried)
    kept = train(records, random.Random(seed), 12, summarized)
    tried = attempts(records.store, "k")

    spans = training.Curves.read(None, tried).spans["loss"]

    assert len(spans) <= 16 and sum(span.values for span in spans) == len(kept)
    for span in spans:
        losses = [kept[step] for step in range(span.first, span.last + 1)]
        assert (span.least, span.greatest) == (min(losses), max(losses))
        assert span.total == pytest.approx(sum(losses))
    assert training.every_logged_value(tried) == {at: {"loss": x} for at, x in kept.items()}


def test_curves_cost_a_few_requests_for_each_attempt(records, counting, monkeypatch):
    monkeypatch.setattr(training, "attempts_behind", lambda _, tried: tried)
    train(records, random.Random(0), 20, summarized=True)
    tried = attempts(records.store, "k")

    curves, requests, names = counting.during(lambda: training.Curves.read(None, tried))
    assert requests < 5 * len(tried) and names == 0

    counting.write(tried[-1].path("curves/0.json"), b"{damaged")
    assert training.Curves.read(None, tried) == curves


def save(attempt, folder, step, loss=math.nan):
    (folder / "model").write_text("0123456789")
    saved = Save(step=step, strategy="ddp", world_size=1, metrics={"validation_loss": loss})
    checkpoints = Checkpoints(attempt.store, "k", attempt.task.generation)
    return checkpoints.upload(folder, saved, attempt.number, node=0, nodes=1)[0][0].stored_at


@pytest.mark.parametrize("seed", range(12))
def test_a_brief_survey_removes_what_a_full_one_does(records, counting, tmp_path, seed):
    chance, store = random.Random(seed), records.store
    records.policy("k", keep_every=2, keep_last=chance.randint(1, 5), keep_best=seed % 4)
    for generation, steps in ((1, range(2, 2 + seed % 3)), (2, range(4, 30)), (2, range(28, 60))):
        attempt = records.attempt("k", generation=generation)
        for step in (step for step in steps if step % 2 == 0 or chance.random() < 0.3):
            file = save(attempt, tmp_path, step, chance.random())
            if (luck := chance.random()) < 0.15:
                counting.write(file, b"cut")
            elif luck < 0.2:
                counting.delete(f"{file.rpartition('/')[0]}.json")
        if steps.stop < 60 or seed % 2:
            attempt.record(Outcome(cause="preempted"))

    full, brief = (survey(store, "k", Claims.read(store), brief=each) for each in (False, True))

    assert set(brief.removals) == set(full.removals) and full.removals
    assert len(brief.complete) < len(full.complete)


def test_a_tick_and_a_resume_read_few_of_many_checkpoints(records, counting, tmp_path):
    records.policy("k", keep_every=10, keep_best=1)
    for first in range(10, 1000, 100):
        attempt = records.attempt("k", "preempted")
        for step in range(first, first + 100, 10):
            save(attempt, tmp_path, step, loss=abs(step - 500))
    save(attempt, tmp_path, 701, loss=0.5)

    def tick():
        return survey(records.store, "k", Claims.read(records.store), brief=True).removals

    tick()  # With keep_best, a process reads each marker once.
    removals, requests, _ = counting.during(tick)
    assert [each.what for each in removals] == ["step 701"] and requests < 25
    newest, requests, _ = counting.during(Checkpoints(records.store, "k", 1).newest)
    assert (newest.step, requests) == (1000, 2)


def test_gc_hears_a_long_task_without_listing_it_and_still_sizes_it(records, counting):
    fill(attempt := records.attempt("k", "failed"), "events", 3000, lambda _: b"0" * 100)
    for lease in counting.walk("tasks/k/leases"):
        counting.delete(lease.path)
    assert recent_keys(records.store, 60) == set()
    assert sum(each.size for each in collect(records.store, 0, dry_run=True).removed) > 300_000

    counting.times[attempt.chunk_path("events", 0, 2999)] = math.inf
    found, requests, names = counting.during(lambda: recent_keys(records.store, 60))

    assert found == {"k"} and requests < 50 and names < 50
