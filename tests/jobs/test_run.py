"""The main job and its promises, through the real command line."""

import codecs
import json
import math
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.lab import COMMAND
from support.stages import prose
from support.team import Member
from weightline.stages import STAGE_NAMES
from weightline_jobs.cli import ui

USUAL_STAGES = [name for name in STAGE_NAMES if name not in ("clean", "teacher", "gguf", "release")]


def statuses(stages):
    return {name: stage["status"] for name, stage in stages.items()}


def jobs_started(lab):
    return len(list(lab.root.glob(".weightline/store/tasks/*/attempts/*")))


def test_the_first_run_builds_a_model_that_has_learned(built_lab):
    stages = built_lab.first_run

    assert statuses(stages) == dict.fromkeys(USUAL_STAGES, "built")
    assert all({"recipe", "partition", "key", "digest", "uri"} <= s.keys() for s in stages.values())
    weights = stages["weights"]["metrics"]
    assert (weights["steps"], weights["tokens"]) == (20, 20 * 8 * 32)
    assert (weights["attempts"], weights["resumed_from_step"]) == (1, 0)
    assert weights["tokens_per_second"] > 0 and 0 < weights["goodput"] < 1
    assert stages["hf_export"]["metrics"]["max_logit_error"] < 1e-5
    assert stages["evaluation"]["metrics"]["validation_loss"] < 0.8 * math.log(300)
    assert "weightline chat tiny" in built_lab.first_progress
    assert "weightline serve tiny" in built_lab.first_progress


def test_the_run_names_its_report_which_has_the_curves_scores_and_sample(built_lab):
    folder = Path(built_lab.first_run["report"]["uri"])
    page, markdown = ((folder / name).read_text() for name in ("report.html", "report.md"))

    assert f"{folder}/report.html" in built_lab.first_progress
    plots = sorted(path.stem for path in folder.glob("plots/*.png"))
    assert plots == ["gradient-norm", "learning-rate", "loss", "tokens-per-second"]
    bits = built_lab.first_run["evaluation"]["metrics"]["bits_per_byte"]
    for text in (f"{bits:.4f}", "The miller", "data/a.txt", "Steps kept", "No GPU was held"):
        assert text in page and text in markdown
    assert built_lab.root.name not in page


def test_plain_transformers_loads_what_get_copies(built_lab, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    built_lab.cli("get", "tiny", tmp_path / "model")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    generated = model.generate(
        **tokenizer("The miller", return_tensors="pt"), max_new_tokens=8, do_sample=False
    )
    [sample] = Member(built_lab.root).ask("show", "tiny/evaluation")["details"]["samples"]
    assert tokenizer.decode(generated[0]) == sample["prompt"] + sample["completion"]
    assert "data/a.txt" in (tmp_path / "model/README.md").read_text()
    (tmp_path / "model/README.md").write_text("my notes")
    assert "--force" in built_lab.cli("get", "tiny", tmp_path / "model", code=2).stderr
    assert (tmp_path / "model/README.md").read_text() == "my notes"


def test_mlflow_has_one_run_with_the_curve_and_the_way_back(built_lab):
    from mlflow import MlflowClient

    client = MlflowClient(built_lab.project.tracking_uri)
    [run] = client.search_runs([each.experiment_id for each in client.search_experiments()])

    assert run.info.status == "FINISHED"
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss")) == [
        *range(1, 21)
    ]
    assert run.data.metrics["tokens_per_second"] > 0
    assert run.inputs.dataset_inputs[0].dataset.digest == built_lab.first_run["dataset"]["digest"]
    made = Member(built_lab.root).ask("show", "tiny/weights")["made"]
    assert {built_lab.first_run["weights"]["key"], made["dagster_run_id"]} <= set(
        run.data.tags.values()
    )


def test_the_workers_output_is_in_the_dagster_run(built_lab):
    import dagster as dg

    run_id = Member(built_lab.root).ask("show", "tiny/weights")["made"]["dagster_run_id"]
    with dg.DagsterInstance.from_config(str(built_lab.root / ".weightline/dagster")) as instance:
        assert any("step 20: loss" in entry.user_message for entry in instance.all_logs(run_id))


def test_moving_touching_changing_compute_and_losing_all_but_the_store_rebuild_nothing(
    lab, built_lab
):
    os.utime(lab.root / "data/a.txt", (0, 0))
    lab.recipe(
        compute={"processes_per_node": 2, "micro_batch_size": 2},
        checkpoints={"every_steps": 3},
        train={"logging_steps": 7},
    )
    for path in (lab.root / ".weightline").iterdir():
        if path.name != "store":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = jobs_started(lab)

    stages = lab.stages("run", "tiny")

    assert statuses(stages) == dict.fromkeys(USUAL_STAGES, "reused")
    assert [s["digest"] for s in stages.values()] == [
        s["digest"] for s in built_lab.first_run.values()
    ]
    assert jobs_started(lab) == before


@pytest.mark.parametrize("command", ["plan", "run"])
def test_with_nothing_to_build_no_heavy_library_is_imported(lab, command):
    if command == "run":
        Member(lab.root).ask("run", "tiny")  # The copy's Dagster has recorded nothing yet.
    traced = [sys.executable, "-X", "importtime", *COMMAND[1:], command, "tiny"]
    done = subprocess.run(traced, cwd=lab.root, capture_output=True, text=True, check=True)

    imported = {line.rsplit("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "mlflow", "matplotlib", "dagster"}


def test_a_new_learning_rate_rebuilds_from_weights_on_and_plan_says_why(lab):
    lab.recipe(train={"learning_rate": 0.02})
    files = sorted(lab.root.rglob("*"))

    plan = lab.stages("plan", "tiny")

    assert [name for name, stage in plan.items() if stage["status"] == "build"] == list(
        USUAL_STAGES[4:]
    )
    assert plan["weights"]["reason"] == "learning_rate: 0.01 → 0.02"
    assert sorted(lab.root.rglob("*")) == files
    assert statuses(lab.stages("status"))["weights"] == "stale"
    shown = lab.cli("show", "tiny/weights")
    assert "stale" in shown.stderr
    assert list(yaml.safe_load(shown.stdout))[-1] == "metrics"


def test_a_second_recipe_shares_equal_stages_however_it_spells_them(lab):
    text = (lab.root / "recipes/tiny.yaml").read_text().replace("0.01", "1e-2")
    lab.write("recipes/twin.yaml", text.replace("data/*.txt", "elsewhere"))
    lab.write("elsewhere/renamed.txt", prose())

    stages = statuses(lab.stages("run", "twin"))

    assert stages == dict.fromkeys(USUAL_STAGES[:-1], "reused") | {"report": "built"}


@pytest.mark.slow
def test_text_saved_on_windows_stops_the_rebuild_at_the_dataset(lab, built_lab):
    lab.write("data/a.txt", codecs.BOM_UTF8 + prose().replace("\n", "\r\n").encode())
    assert lab.stages("plan", "tiny")["corpus"]["reason"] == "data/a.txt changed"

    stages = lab.stages("run", "tiny", "--until", "weights")

    assert stages["dataset"]["digest"] == built_lab.first_run["dataset"]["digest"]
    assert (stages["dataset"]["status"], stages["weights"]["status"]) == ("built", "reused")


@pytest.mark.slow
def test_a_trial_leaves_the_current_version_and_is_reused_once_written_down(lab, built_lab):
    trial = lab.stages(
        "run", "tiny", "--data-fraction", "0.25", "--skip-export", "--", "--weight_decay", "0"
    )

    assert (trial["weights"]["metrics"]["steps"], list(trial)[-1]) == (5, "weights")
    ask = Member(lab.root).ask
    assert ask("show", "tiny/weights")["key"] == built_lab.first_run["weights"]["key"]
    assert ask("lineage", "tiny")["artifacts"][-1]["key"] == built_lab.first_run["report"]["key"]
    lab.recipe(train={"max_steps": 5, "weight_decay": 0})
    shown = ask("show", "tiny/weights")
    assert shown["key"] == trial["weights"]["key"] and shown["made"]["trial"]


@pytest.mark.slow
def test_a_recipe_goes_on_from_another_and_its_lineage_needs_only_the_store(lab):
    lab.write("more.txt", prose(seed=1))
    child = {"data": {"files": "more.txt"}, "model": {"from": "recipe:tiny"}}
    lab.recipe(
        "child", base=child, train={"max_length": 32, "global_batch_size": 8, "max_steps": 2}
    )

    stages = lab.json("run", "child", "--until", "weights")["stages"]

    by_name = {(stage["recipe"], stage["stage"]): stage for stage in stages}
    assert by_name["child", "tokenizer"]["digest"] == by_name["tiny", "tokenizer"]["digest"]
    assert by_name["child", "weights"]["metrics"]["train_loss"] < 0.8 * math.log(300)
    for path in [*lab.root.glob("recipes/*"), *lab.root.glob("**/*.txt")]:
        path.unlink()
    lineage = lab.cli("lineage", "child").stdout
    assert all(name in lineage for name in ("data/a.txt", "more.txt", "tiny/weights"))


def test_a_missed_gate_suggests_no_run_before_something_has_changed(lab):
    lab.recipe(release={"require": {"bits_per_byte": "<= 0.001"}})

    advice, _, commands = lab.cli("run", "tiny", code=1).stderr.partition("Next:")

    assert "loosen the gate at recipes/tiny.yaml" in advice
    assert commands.split() == ["weightline", "chat", "tiny", "weightline", "ui"]


def test_chat_continues_each_line_even_if_the_recipe_has_since_got_a_typo(lab):
    [sample] = Member(lab.root).ask("show", "tiny/evaluation")["details"]["samples"]
    lab.recipe(modle={})

    done = lab.cli(
        "chat", "tiny", "--temperature=0", "--max-new-tokens=8", input="The miller\n" * 2
    )

    assert done.stdout == f"{sample['completion']}\n" * 2
    assert "using the last tiny/hf_export" in done.stderr


def test_what_is_built_can_be_had_while_its_source_does_not_answer(lab):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        lab.recipe(data={"files": f"http://127.0.0.1:{deaf.getsockname()[1]}/a.txt"})

        assert "can't be downloaded" in lab.cli("get", "tiny", "out").stderr
        lab.cli("checkpoints", "tiny")

    assert (lab.root / "out/model.safetensors").exists()


def test_the_uis_servers_never_get_one_port(empty_lab, monkeypatch):
    monkeypatch.setattr(ui, "bindable", lambda port: port or 40000)

    assert ui._usual_or_free(5000, {"Dagster": 3000}) == 5000
    assert ui._usual_or_free(5000, {"Dagster": 5000}) == 40000
    assert "both 3000" in empty_lab.cli("ui", "--mlflow-port", 3000, code=2).stderr


def test_a_job_that_exits_well_without_a_result_materializes_nothing(empty_lab):
    empty_lab.settings(clusters={"local": {"kind": "local", "setup": ["exec true"]}})

    failed = empty_lab.cli("run", "tiny", "--until", "tokenizer", code=1)

    assert "ended without a result" in failed.stderr
    assert statuses(empty_lab.stages("status"))["tokenizer"] == "failed"
    assert not list(empty_lab.root.glob(".weightline/store/artifacts/tokenizer/*/manifest.json"))


def test_all_missing_inputs_are_named_before_anything_starts(empty_lab):
    data = {"files": ["gone.txt", "data/a.txt", "nothing/*.txt"], "validation_files": "held.txt"}
    empty_lab.recipe(base={"data": data, "model": {"from": "./no-model"}})

    refused = empty_lab.cli("run", "tiny", "--json", code=2)

    assert all(
        name in refused.stderr for name in ("gone.txt", "nothing/*.txt", "held.txt", "no-model")
    )
    assert json.loads(refused.stdout)["exit_code"] == 2
    assert not (empty_lab.root / ".weightline").exists()


def test_a_bad_row_deep_in_a_file_exits_two_with_its_line(empty_lab):
    rows = [json.dumps({"text": line}) for line in prose(3000).splitlines()]
    empty_lab.write("rows.jsonl", "\n".join([*rows, "{broken"]))
    empty_lab.recipe(data={"files": "rows.jsonl"})

    refused = empty_lab.cli("run", "tiny", "--until", "tokenizer", code=2)

    assert "rows.jsonl:3001" in refused.stderr
    assert jobs_started(empty_lab) <= 1


def test_init_writes_a_project_that_plans_offline_and_overwrites_nothing(empty_lab):
    empty_lab.cli("init", "new é")
    empty_lab.write(
        "new é/recipes/demo.yaml",
        "# mine\n" + (empty_lab.root / "new é/recipes/demo.yaml").read_text(),
    )
    empty_lab.cli("init", "new é")

    assert (empty_lab.root / "new é/recipes/demo.yaml").read_text().startswith("# mine")
    assert set(statuses(empty_lab.stages("plan", "demo", "--project", "new é")).values()) == {
        "build"
    }
