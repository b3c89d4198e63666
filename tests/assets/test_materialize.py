import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import dagster as dg
import pytest

from weightline.runtime.supervisor import Supervisor
from weightline_jobs import build_definitions
from weightline_jobs.report_server import serving_reports


@pytest.fixture(autouse=True)
def nothing_is_launched(monkeypatch):
    monkeypatch.setattr(Supervisor, "run", lambda self: pytest.fail("a job was launched"))


def materialize(lab, *keys):
    job = build_definitions(lab.root).resolve_implicit_global_asset_job_def()
    selection = [dg.AssetKey(key.split("/")) for key in keys] or None
    return job.execute_in_process(asset_selection=selection, raise_on_error=False)


def materializations(result):
    found = [event.materialization for event in result.get_asset_materialization_events()]
    return {each.asset_key.path[-1]: each for each in found}


def refusal(result):
    (event,) = result.get_step_failure_events()
    return event.step_failure_data.error.message


def test_materializing_again_reuses_and_describes_every_stage(lab, built_lab):
    made = materializations(materialize(lab))
    assert set(made) == set(built_lab.first_run)
    for stage, each in made.items():
        manifest = lab.project.store.manifest(stage, built_lab.first_run[stage]["key"])
        assert each.tags["dagster/data_version"] == manifest.digest
        assert each.metadata["status"].value == "reused"
        assert each.metadata["dagster/uri"].value == lab.project.store.uri(manifest)
    assert made["evaluation"].metadata["bits_per_byte"].value > 0
    assert "The miller" in made["evaluation"].metadata["sample"].value
    assert "/runs/" in made["weights"].metadata["mlflow"].value


def test_a_downstream_asset_is_materialized_alone(lab):
    assert set(materializations(materialize(lab, "tiny/hf_export"))) == {"hf_export"}


def test_a_missing_upstream_is_named(empty_lab):
    message = refusal(materialize(empty_lab, "tiny/tokenizer"))
    assert "needs tiny/corpus, which is not built yet" in message


def test_an_outdated_upstream_is_named(lab):
    lab.recipe(train={"learning_rate": 0.02})
    message = refusal(materialize(lab, "tiny/hf_export"))
    assert "needs tiny/weights, which no longer matches" in message


def test_a_broken_recipe_fails_with_its_fault(empty_lab):
    empty_lab.recipe("bad", train={"learning_rat": 1})
    assert "learning_rat" in refusal(materialize(empty_lab, "bad/error"))


def test_a_trial_from_the_launchpad_reports_no_materialization(lab, built_lab):
    lab.recipe(train={"learning_rate": 0.02})  # The override leads back to what is built.
    config = {"recipe": "tiny", "overrides": ["train.learning_rate=0.01"], "until": "weights"}
    job = build_definitions(lab.root).resolve_job_def("weightline_trial")
    result = job.execute_in_process(run_config={"ops": {"trial": {"config": config}}})
    assert not materializations(result)
    (output,) = [event for event in result.all_events if event.is_successful_output]
    assert output.step_output_data.metadata["key"].value == built_lab.first_run["weights"]["key"]


def test_the_dagster_command_materializes_a_recipe_of_any_name(lab, tmp_path):
    lab.recipe("v1.5 é")
    home = tmp_path / "home"
    home.mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    command = ["asset", "materialize", "-m", "weightline_jobs.definitions", "--select", "*"]
    done = subprocess.run(
        [sys.executable, "-m", "dagster", *command],
        cwd=lab.root,
        env=os.environ | {"DAGSTER_HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    with dg.DagsterInstance.from_config(str(home)) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(["v1.5 é", "weights"]))
    assert event.asset_materialization.metadata["status"].value == "reused"


def test_a_missed_gate_leaves_a_report_with_a_red_check_and_no_release(lab):
    lab.recipe(release={"require": {"bits_per_byte": "<= 0.1", "validation_loss": "<= 100"}})
    result = materialize(lab)
    made = materializations(result)
    assert not result.success and "release" not in made
    assert "](data:image/png;base64,iVBOR" in made["report"].metadata["plots"].value
    checks = {each.check_name: each for each in result.get_asset_check_evaluations()}
    assert checks["validation_loss_limit"].passed
    missed = checks["bits_per_byte_limit"]
    assert not missed.passed and "must be <= 0.1" in missed.description
    assert next(iter(made["report"].metadata.items())) == (
        "not released",
        dg.MetadataValue.text(missed.description),
    )
    [failed] = result.get_step_failure_events()
    assert f"is not released:\n  {missed.description}" in failed.step_failure_data.error.message
    assert missed.metadata["limit"].value == 0.1
    assert missed.metadata["value"].value == made["evaluation"].metadata["bits_per_byte"].value


def test_the_link_to_a_report_serves_that_page_alone(lab, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("WEIGHTLINE_REPORTS_URL", server := f"http://127.0.0.1:{port}")
    link = materializations(materialize(lab, "tiny/report"))["report"].metadata["report"].value
    with serving_reports(lab.root, [port]):
        with urllib.request.urlopen(link) as page:
            assert "The miller" in page.read().decode()
        for url, host, status in [
            (f"{server}/{'0' * 32}", "localhost", 404),
            (f"{server}/../../weightline.yaml", "localhost", 404),
            (link, "elsewhere.example", 403),
        ]:
            with pytest.raises(urllib.error.HTTPError, match=str(status)):
                urllib.request.urlopen(urllib.request.Request(url, headers={"Host": host}))


def test_loading_mlflow_beside_a_step_neither_breaks_its_queries_nor_warns():
    code = (
        "import sys, warnings, weightline_assets.steps\n"
        "warnings.warn('SOCKS support in urllib3 requires optional dependencies')\n"
        "print('sqlalchemy.orm.exc' in sys.modules)"
    )

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert (done.stdout, done.stderr) == ("True\n", "")
