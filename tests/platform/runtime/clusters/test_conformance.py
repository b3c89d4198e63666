"""What every kind of cluster promises. Each has a module in tests/support/benches."""

import importlib
import json
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.lab import until
from weightline.base.errors import ClusterUnavailable, WeightlineError
from weightline.engine.placement import Clusters
from weightline.job.task import ExtraNode, Layout, Task
from weightline.recipe.compute import Compute
from weightline.runtime.clusters import KINDS, cluster_settings, cluster_type
from weightline.runtime.clusters.base import Launch
from weightline.runtime.supervisor import launch_of, numbered
from weightline.store.manifest import Provenance
from weightline.store.store import Store

LIVE = [*KINDS, "slurm_over_ssh"]
AWKWARD = 'it\'s "so" $HOME ${A} $(id) $$ `id` 100%j \\n é\n#SBATCH --hold\r\nEND\n- a: b\\'
PIECES = [*"'\"$`\\ \t\n\r#%!*~;&|<>(){}=:,-aé“\x85\u2028", "$HOME", "${A}", "$(id)", "$$"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)

PROGRAM = """
import json, os, signal, sys, time
node, fate = os.environ["WEIGHTLINE_NODE"], sys.argv[2]
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
names = "TEXT", "FROM_SETUP", "API_KEY", "WEIGHTLINE_STORAGE_OPTIONS"
# In one write: of a log's first line, podman's --tail gives only the last piece.
os.write(1, f"ready {json.dumps([node, sys.argv[3], *map(os.environ.get, names)])}\\n".encode())
if fate == "succeed":
    sys.exit(0)
if fate == "fail" and node == "1":
    sys.exit(3)
while fate == "deaf" or not stop:
    time.sleep(0.1)
"""


def bench_of(name):
    return importlib.import_module(f"support.benches.{name}")


def opened(values, home):
    return cluster_type(values["kind"])("bench", cluster_settings(values), home)


def describe(kind, launch, home=Path("/lab/.weightline"), **changes):
    return opened(bench_of(kind).SETTINGS | changes, home).describe(launch)


def launch_with(text, layout=None, **changes):
    values = {"env": {"TEXT": text}, "labels": {"recipe": text}} | changes
    return Launch("wl-a-1-b", ["-m", "weightline.worker", text], layout or Layout(), 5, **values)


@pytest.mark.parametrize("kind", KINDS)
class TestDescribing:
    def test_it_needs_no_cluster_and_shows_no_secret(self, kind, monkeypatch, tmp_path):
        monkeypatch.setenv("PASS", "hunter2-named")
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
        env = {"API_KEY": "hunter2-key", "DB": "pg://me:hunter2@db", "PLAIN": "shown"}
        launch = launch_with("a", env=env, storage_options={"secret": "hunter2-of-the-store"})

        text = describe(kind, launch, tmp_path / ".weightline", secrets=["PASS"])

        assert "shown" in text and "hunter2" not in text
        assert list(tmp_path.iterdir()) == []

    def test_a_secret_inside_another_value_is_not_written(self, kind, monkeypatch, tmp_path):
        monkeypatch.setenv("PASS", "hunter2-named")
        monkeypatch.setenv("PASS_ID", "shown-in-a-path")
        env = {"HEADER": "Bearer hunter2-named", "PLAIN": "/shown-in-a-path"}
        values = bench_of(kind).SETTINGS | {"secrets": ["PASS", "PASS_ID"], "env": env}
        cluster = opened(values, tmp_path / ".weightline")
        store = Store(str(tmp_path), {"headers": {"Authorization": "Bearer hunter2-named"}})
        task = Task(stage="tokenizer", version=1, key="a", params={}, made=Provenance(recipe="a"))

        text = cluster.describe(launch_of(numbered(task, 1), store, cluster, Compute()))

        assert "/shown-in-a-path" in text and "hunter2" not in text

    def test_nor_is_one_that_only_its_name_gives_away(self, kind, monkeypatch, empty_lab):
        monkeypatch.setenv("API_TOKEN", "hunter2-unlisted")
        monkeypatch.setenv("DB_USER", "shown-user")
        env = {"HEADER": "Bearer ${API_TOKEN}", "PLAIN": "/home/shown-user"}
        empty_lab.settings(
            clusters={"c": bench_of(kind).SETTINGS | {"env": env}},
            tracking="http://${DB_USER}:${API_TOKEN}@127.0.0.1:1",
        )
        cluster, store = Clusters(empty_lab.project).named("c"), empty_lab.project.store
        task = Task(stage="tokenizer", version=1, key="a", params={}, made=Provenance(recipe="a"))
        launches = (
            launch_of(numbered(task, 1), store, cluster, Compute()),
            Launch.sample(cluster.settings),
        )

        for text in map(cluster.describe, launches):
            assert "shown" in text and "hunter2" not in text

    @settings(max_examples=25)
    @given(text=texts)
    @example(text=AWKWARD)
    def test_text_stays_text(self, kind, text):
        launch = launch_with(text)

        described = describe(kind, launch, Path("/lab", text, ".weightline"))

        arguments, variables = bench_of(kind).worker(described)
        assert arguments[-3:] == launch.arguments
        assert variables["TEXT"] == text

    def test_its_shell_passes_shellcheck(self, kind, tmp_path):
        gang = Layout(nodes=2, extra=ExtraNode())
        launches = [launch_with("a"), launch_with(AWKWARD, gang), launch_with("“$a”", gang)]
        setup = ["module load cuda/12.4", 'export CUDA_HOME="$HOME/cuda"']
        described = [describe(kind, launch, setup=setup) for launch in launches]
        scripts = [script for text in described for script in bench_of(kind).scripts(text)]
        paths = [tmp_path / f"{number}.sh" for number in range(len(scripts))]
        for path, script in zip(paths, scripts, strict=True):
            path.write_text(script)

        shellcheck = [Path(sys.executable).with_name("shellcheck"), "--shell=bash", *paths]
        checked = subprocess.run(shellcheck, capture_output=True, text=True)

        assert checked.returncode == 0, checked.stdout + checked.stderr


class Live:
    """A cluster that runs jobs. Each `open` is what another process would see."""

    def __init__(self, bench, values, home):
        self.bench, self._values, self._home = bench, values, home
        self.names = []

    def open(self, **changes):
        return opened(self._values | changes, self._home)

    def launch(self, fate, nodes=2, grace=5):
        self.names.append(f"wl-{fate}-1-{uuid.uuid4().hex[:8]}")
        return Launch(
            self.names[-1],
            # `local` knows its agents from their children by the third word.
            ["-c", PROGRAM, "weightline.worker", fate, AWKWARD],
            Layout(nodes=nodes),
            grace,
            env={"TEXT": AWKWARD, "API_KEY": f"private {AWKWARD}"},
            storage_options={"anon": True},
            labels={"recipe": AWKWARD},
        )


@pytest.fixture(params=[pytest.param(name, marks=bench_of(name).MARKS) for name in LIVE])
def live(request, tmp_path):
    bench, home = bench_of(request.param), tmp_path / "it's a $lab 100%j é" / ".weightline"
    home.mkdir(parents=True)
    live = Live(bench, bench.live(request), home)
    yield live
    for name in live.names:
        live.open().cancel(name, 0)


def reports(cluster, name, count):
    def look():
        found = [line.partition("ready ")[2] for line in cluster.logs(name) if "ready [" in line]
        return sorted(map(json.loads, found)) if len(found) >= count else None

    return until(look, pause=0.3)


def wait_for(cluster, name, state):
    until(lambda: cluster.status(name).state == state, pause=0.2)


def test_a_gang_starts_once_is_found_by_its_name_and_stops_when_asked(live):
    cluster = live.open(setup=["FROM_SETUP=$(echo set up)", "export FROM_SETUP"])
    # Unless the workers are told to stop, this grace outlasts any test run.
    is_patient = getattr(live.bench, "SIGNALS_AFTER_THE_GRACE", False)
    launch = live.launch("wait", grace=0.5 if is_patient else 36000)
    assert cluster.status(launch.name).state == "ended"

    job = cluster.submit(launch)

    wait_for(cluster, launch.name, "running")
    seen = [AWKWARD, AWKWARD, "set up", f"private {AWKWARD}", '{"anon": true}']
    assert reports(cluster, launch.name, 2) == [["0", *seen], ["1", *seen]]
    other = live.open()
    assert other.status(launch.name).state == "running"
    assert set(other.submit(launch).split(",")) == set(job.split(","))
    assert len(reports(other, launch.name, 2)) == 2
    other.cancel(launch.name, launch.grace_seconds)
    assert live.open().status(launch.name).state == "ended"
    wait_for(cluster, launch.name, "ended")
    other.cancel(launch.name, 0)


def test_a_gang_ends_with_its_work_with_one_failed_node_or_by_force(live):
    cluster = live.open()
    for launch in (live.launch("succeed"), live.launch("fail")):
        cluster.submit(launch)
        reports(cluster, launch.name, 1)
        wait_for(cluster, launch.name, "ended")
        assert cluster.status(launch.name).cause is None
        cluster.cancel(launch.name, 5)

    cluster.submit(deaf := live.launch("deaf", nodes=1, grace=1))
    reports(cluster, deaf.name, 1)
    cluster.cancel(deaf.name, 1)
    assert live.open().status(deaf.name).state == "ended"


@pytest.mark.parametrize(
    "live",
    [pytest.param(name, marks=bench_of(name).MARKS) for name in LIVE if bench_of(name).REFUSED],
    indirect=True,
)
def test_a_refusal_is_in_the_schedulers_own_words(live):
    changes, words = live.bench.REFUSED

    with pytest.raises(WeightlineError, match=words) as refusal:
        live.open(**changes).submit(live.launch("succeed"))

    assert not isinstance(refusal.value, ClusterUnavailable)
