import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import dagster as dg
import pytest

from weightline.base.errors import Cancelled, GateMissed, InputError, StageFailed
from weightline.engine import notify
from weightline.engine.graph import build_order
from weightline.engine.materialize import Materializer
from weightline.engine.resolver import Resolver
from weightline.job.stage import StageRef
from weightline.job.task import Attempt, Outcome, attempts
from weightline.runtime.supervisor import Supervisor, numbered
from weightline_assets.steps import Engine
from weightline_jobs import build_definitions, runner

SECRET = "T0/B0/very-secret"


@pytest.fixture
def webhook(empty_lab):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            hook.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            hook.login = self.headers["Authorization"]
            hook.awake.wait()
            self.send_response(hook.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook = SimpleNamespace(posts=[], status=200, awake=threading.Event())
        hook.url = f"http://me:pw@127.0.0.1:{server.server_port}/{SECRET}"
        hook.awake.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        empty_lab.settings(notify=hook.url)
        yield hook
        hook.awake.set()
        server.shutdown()


def from_the_command_line(lab, stages):
    engine = Engine(Materializer(Resolver(lab.project, "tiny")))
    with pytest.MonkeyPatch.context() as patch:  # One on disk takes seconds to create.
        patch.setattr(runner, "open_instance", lambda _: dg.DagsterInstance.ephemeral())
        runner.run_in_dagster(engine, [StageRef("tiny", stage) for stage in stages])


def from_the_ui(lab, stages):
    job = build_definitions(lab.root).resolve_implicit_global_asset_job_def()
    job.execute_in_process(asset_selection=[dg.AssetKey(["tiny", stage]) for stage in stages])


def as_a_trial(lab, stages):
    config = {"recipe": "tiny", "overrides": ["train.seed=7"], "until": stages[-1]}
    job = build_definitions(lab.root).resolve_job_def("weightline_trial")
    job.execute_in_process(run_config={"ops": {"trial": {"config": config}}})


def jobs_end_with(monkeypatch, *outcomes):
    remaining = iter(outcomes)

    def start(self, *_):
        task = numbered(self.task, len(attempts(self.store, self.task.key)) + 1)
        (attempt := Attempt(self.store, task.key, task.attempt)).record(task)
        return SimpleNamespace(
            attempt=attempt,
            started_in_part=False,
            until_over=lambda *_: None,
            conclude=lambda: next(remaining),
        )

    monkeypatch.setattr(Supervisor, "_start", start)


every_way = pytest.mark.parametrize("run", [from_the_command_line, from_the_ui, as_a_trial])


@every_way
def test_a_run_that_builds_posts_once_and_one_that_reuses_never(empty_lab, webhook, run):
    run(empty_lab, ["corpus"])
    run(empty_lab, ["corpus"])
    (post,) = webhook.posts
    assert post["text"] == "my lab é: a run finished. Built tiny/corpus."
    assert [(each["recipe"], each["stage"]) for each in post["built"]] == [("tiny", "corpus")]
    assert webhook.login == "Basic bWU6cHc="
    stored = (path for path in empty_lab.project.home.rglob("*") if path.is_file())
    assert not any(SECRET.encode() in path.read_bytes() for path in stored)


@every_way
def test_a_stall_and_a_failure_are_each_posted_once(empty_lab, webhook, monkeypatch, run):
    stall = Outcome(cause="stalled", message="Rank 1 is behind.", host="node-b")
    fault = Outcome(cause="failed", message=f"<!channel> & {webhook.url}")
    jobs_end_with(monkeypatch, stall, fault)
    with pytest.raises((StageFailed, dg.Failure)):
        run(empty_lab, ["corpus", "tokenizer"])
    stalled, failed = webhook.posts
    assert (stalled["event"], stalled["host"], stalled["restarting"]) == ("stalled", "node-b", True)
    assert failed["event"] == "failed" and "<!channel> & ***" in failed["message"]
    assert "&lt;!channel&gt; &amp; ***" in failed["text"]


def test_a_missed_gate_is_raised_and_posted(lab, webhook):
    lab.settings(notify=webhook.url)
    lab.recipe(release={"require": {"bits_per_byte": "<= 0.1"}})
    with pytest.raises(GateMissed, match=r"must be <= 0\.1"):
        from_the_command_line(lab, [ref.stage for ref in build_order(lab.project.recipe, "tiny")])
    (post,) = webhook.posts
    assert post["event"] == "missed_gate" and "must be <= 0.1" in post["message"]


def test_a_cancelled_run_posts_nothing(empty_lab, webhook, monkeypatch):
    jobs_end_with(monkeypatch, Outcome(cause="cancelled"))
    with pytest.raises(Cancelled):
        from_the_command_line(empty_lab, ["corpus", "tokenizer"])
    assert webhook.posts == []


@every_way
def test_an_interrupted_run_posts_nothing(empty_lab, webhook, monkeypatch, run):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "run", interrupt)
    with contextlib.suppress(KeyboardInterrupt, dg.DagsterExecutionInterruptedError, Cancelled):
        run(empty_lab, ["corpus", "tokenizer"])
    assert webhook.posts == []


@pytest.mark.parametrize("status", [302, 500, None])
def test_a_failing_webhook_is_a_warning_without_the_url(
    empty_lab, webhook, monkeypatch, capsys, status
):
    if status:
        webhook.status = status
    else:
        webhook.awake.clear()
        monkeypatch.setattr(notify, "TIMEOUT_SECONDS", 0.05)
    from_the_command_line(empty_lab, ["corpus"])
    said = capsys.readouterr().err
    assert said.count("warning: The notify webhook") == 1 and str(status or "no answer") in said
    assert SECRET not in said and "127.0.0.1" not in said


@pytest.mark.parametrize("value", [SECRET, f"file:///{SECRET}", [SECRET], {"url": SECRET}])
def test_a_bad_url_is_refused_without_being_shown(empty_lab, value):
    empty_lab.settings(notify=value)
    with pytest.raises(InputError, match=r"weightline.yaml:1: notify should be one URL") as error:
        _ = empty_lab.project.settings
    assert SECRET not in str(error.value)


def test_an_unset_variable_turns_it_off(empty_lab):
    empty_lab.settings(notify="${WEIGHTLINE_NO_SUCH_WEBHOOK:-}")
    assert empty_lab.project.settings.notify is None


@pytest.mark.slow
def test_steps_in_processes_of_their_own_post_once(empty_lab, webhook):
    empty_lab.recipe("other", data={"files": "more/*.txt"})
    empty_lab.write("more/b.txt", "Other words.\n" * 2000)
    code = "from weightline_jobs import build_definitions\ndefs = build_definitions('.')"
    empty_lab.write("defs.py", code)
    home = empty_lab.write("home/dagster.yaml", "telemetry: {enabled: false}").parent
    command = ["asset", "materialize", "-f", "defs.py", "--select", "tiny/corpus,other/corpus"]
    subprocess.run(
        [sys.executable, "-m", "dagster", *command],
        cwd=empty_lab.root,
        env=os.environ | {"DAGSTER_HOME": str(home)},
        check=True,
    )
    (post,) = webhook.posts
    assert sorted(each["recipe"] for each in post["built"]) == ["other", "tiny"]
