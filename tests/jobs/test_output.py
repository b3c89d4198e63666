from types import SimpleNamespace

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from weightline_jobs.cli.commands import app
from weightline_jobs.cli.output import summary_of_metrics
from weightline_jobs.cli.run import scores_before_and_after


def test_a_summary_names_a_few_tasks_and_gives_many_as_core():
    few = {"quiz.accuracy": 0.26, "quiz.accuracy_stderr": 0.03, "core": 0.1}
    many = {f"task{number}.accuracy": 0.5 for number in range(4)} | {"core": 0.25}

    assert summary_of_metrics(few) == "quiz 26.0%"
    assert summary_of_metrics(many | {"bits_per_byte": 2}) == "2.000 bits per byte, CORE 0.250"


def test_a_summary_gives_the_change_of_the_reward_as_one_phrase():
    metrics = {"steps": 20, "first_reward": 0.25, "final_reward": 0.5}

    assert summary_of_metrics(metrics) == "20 steps, reward from 0.250 to 0.500"


@pytest.mark.parametrize("command", sorted(get_command(app).commands))
def test_every_command_has_help_and_refuses_an_unknown_option(command):
    helped, refused = (
        CliRunner().invoke(app, [command, flag]) for flag in ("--help", "--nonsense")
    )

    assert helped.exit_code == 0 and f" {command} [OPTIONS]" in helped.stdout
    assert refused.exit_code == 2 and "--nonsense" in refused.stderr


def test_a_summary_gives_each_gguf_file_with_its_size():
    metrics = {"q8_0.bytes": 145_000_000, "q8_0.kl_divergence": 0.001, "q2_k.bytes": 188_000_000}

    assert summary_of_metrics(metrics) == "q8_0 145 MB, q2_k 188 MB"


def test_scores_before_and_after_are_of_the_same_text_and_in_the_same_units():
    old = {"quiz.accuracy": 0.25, "bits_per_byte": 3, "validation_loss": 9}
    new = {"quiz.accuracy": 0.75, "bits_per_byte": 1, "validation_loss": 8, "teacher_kl": 0.5}
    store = SimpleNamespace(find=lambda manifest: manifest)
    inputs = {"evaluation": SimpleNamespace(metrics=new)}
    report = SimpleNamespace(inputs=inputs)
    assert scores_before_and_after(store, report) is None

    inputs["parent"] = SimpleNamespace(metrics=old, details={"beside": {"bits_per_byte": 2}})

    assert scores_before_and_after(store, report).splitlines() == [
        "Before training: 3.000 bits per byte, quiz 25.0%",
        "After training:  2.000 bits per byte, quiz 75.0%",
    ]
