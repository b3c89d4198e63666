"""What a newcomer types before anything is built."""

import subprocess

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from weightline.base.errors import InputError
from weightline_jobs.cli.commands import app
from weightline_jobs.cli.options import invocation


@pytest.fixture
def weightline(empty_lab, monkeypatch):
    monkeypatch.chdir(empty_lab.root)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).output


@pytest.mark.parametrize("command", ["status", "logs", "checkpoints", "cancel"])
@pytest.mark.parametrize("file", ["recipes/tiny.yaml", "./recipes/tiny.yaml", "tiny.yaml"])
def test_a_recipe_may_be_named_by_its_file(weightline, command, file):
    assert "tiny" in (expected := weightline(f"{command} tiny"))
    assert weightline(f"{command} {file}") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run ../other/recipes/tiny.yaml", "Write tiny, and name another project with --project"),
        ("run tiny/weights", "Write tiny; .* --until weights"),
        ("get recipes/tiny.yaml out", "^the model of tiny is not built yet"),
        ("show tiny/dataset", "^tiny/dataset is not built yet"),
        ("plan tiny train.max_steps=3", "write --set train.max_steps=VALUE"),
        ("plan tiny other", "^other: .* Name one recipe"),
        ("compare recipes/tiny.yaml", "^tiny has no model yet"),
        ("plan tiny --set max_steps=3", r"--set: max_steps .* Did you mean train.max_steps\?"),
        ("plan tiny --set model=gpt2", "Write model: {from: …}"),
        ("plan tiny --set from=gpt2", r"Did you mean tokenizer.from or model.from\?"),
    ],
)
def test_a_slip_is_answered_with_what_to_type(weightline, line, message):
    with pytest.raises(InputError, match=message):
        weightline(line)


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("train tiny", "Use `weightline run`."),
        ("stats", "Did you mean 'status'?"),
        ("run", "Name a recipe. Choose from tiny."),
        ("logs --project . --follow", "Name a recipe. Choose from tiny."),
        ("import", "Missing argument 'FILE'."),
        ("run tiny --learning_rate 1", "as in: -- --learning_rate 3e-4"),
        ("run tiny --dryrun", "(Possible options: --dry-run)"),
        ("status --learning_rate 1", "No such option: --learning_rate"),
    ],
)
def test_a_wrong_use_is_answered_with_the_right_one(weightline, monkeypatch, line, ending):
    monkeypatch.setattr(invocation, "project", None)

    assert weightline(line).rstrip().endswith(ending)


def test_help_gives_defaults_in_words(weightline):
    said = " ".join(weightline("chat --help").split())

    assert "that a reply may have. Default: `200`. --temperature" in said


def test_status_goes_on_past_a_recipe_whose_hub_is_out_of_reach(weightline, empty_lab, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    empty_lab.recipe("remote", data={"files": None, "hub": {"name": "a/chats"}})

    rows = [line.split()[:2] for line in weightline("status").splitlines()]

    assert rows[:2] == [["remote", "unknown"], ["tiny/corpus", "missing"]]


def test_the_list_of_commands_cuts_no_sentence(weightline):
    listed = weightline("--help").partition("Set up a project:")[2]

    assert "verify" in listed and "..." not in listed


def test_init_among_other_files_leaves_data_and_gitignore_alone(weightline, empty_lab):
    gitignore = empty_lab.write(".gitignore", "*.log\n")

    said = weightline("init")

    assert f"Wrote a project in {empty_lab.root}." in said
    assert gitignore.read_text() == "*.log\n"
    assert [each.name for each in (empty_lab.root / "data").iterdir()] == ["a.txt"]


def test_git_passes_over_the_store_whatever_the_project_ignores(empty_lab):
    empty_lab.project.store.initialize()

    for command in ("init", "add ."):
        subprocess.run(["git", *command.split()], cwd=empty_lab.root, check=True)

    added = subprocess.check_output(["git", "ls-files"], cwd=empty_lab.root, text=True)
    assert added.split() == ["data/a.txt", "recipes/tiny.yaml"]
