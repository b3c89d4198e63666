"""Follows both tutorials as a reader would, with the real model, SLURM and a browser.

With WEIGHTLINE_RENEW_PICTURES=1, it also saves their pictures anew.
"""

import os
import re
import shutil

import pytest
import yaml

from support import ROOT, manual
from support.lab import merged
from support.tutorial import Reader, is_shown_by
from weightline.engine.lineage import current_artifact
from weightline.recipe.release import Limit

ASSISTANT, CLUSTER = "docs/tutorial-assistant.md", "docs/tutorial-cluster.md"
IMAGES = ROOT / "docs/images"
# Another CPU rounds differently, and may get a reply or two wrong that this one gets right.
MARGIN = 2 / 16


def report(reader, page):
    page.set_viewport_size({"width": 960, "height": 640})
    page.set_content(reader.report.read_text())
    page.get_by_text("Passed its gate.").wait_for()


def answers(reader, page):
    report(reader, page)
    page.set_viewport_size({"width": 960, "height": 676})
    page.get_by_text(re.compile("^I'm sorry")).first.wait_for()
    title = page.get_by_role("heading", name="Answers: faq")
    title.evaluate("title => { title.scrollIntoView(); scrollBy(0, -16) }")


def schedule(reader, page):
    page.set_viewport_size({"width": 1100, "height": 420})
    page.goto(f"{reader.ui.dagster}/automation")
    page.get_by_text("At 03:00 AM UTC, on day 1 of the month").wait_for()
    query = "{ repositoriesOrError { ... on RepositoryConnection { nodes { schedules { %s } } } } }"
    assert "'RUNNING'" in str(reader.ui.graphql(query % "scheduleState { status }"))


def gates(reader, page):
    page.set_viewport_size({"width": 1200, "height": 620})
    page.goto(f"{reader.ui.dagster}/assets/sft/report?view=checks")
    page.get_by_text("faq_accuracy_no_worse").first.click()
    page.get_by_text(re.compile("@champion scores")).first.wait_for()
    page.get_by_text("Succeeded").nth(1).wait_for()


PICTURES = {f"tutorial-{view.__name__}.png": view for view in (report, answers, schedule, gates)}


def look_at(reader, page, name):
    PICTURES[name](reader, page)
    if os.environ.get("WEIGHTLINE_RENEW_PICTURES"):
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / name, animations="disabled")


def built(reader, stage, partition=None):
    return current_artifact(reader.lab.project.store, "sft", stage, partition)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """One who has been through the first tutorial."""
    folder = tmp_path_factory.mktemp("tutorials")
    reader = Reader(folder, look_at)
    try:
        reader.follow(ASSISTANT)
        yield reader
    finally:
        shutil.rmtree(folder)  # Its models take gigabytes.


@pytest.mark.servers
@pytest.mark.usefixtures("slurm_rig")  # So that it runs in the process that takes the next test.
def test_a_spreadsheet_becomes_a_gated_and_served_assistant(reader):
    assert not reader.surprises[ASSISTANT], "\n\n".join(reader.surprises[ASSISTANT])
    gate = Limit.parse(reader.lab.project.recipe("sft").release.require["faq.accuracy"])
    assert gate.admits(built(reader, "evaluation").metrics["faq.accuracy"] - MARGIN)


@pytest.mark.servers
@pytest.mark.usefixtures("slurm_rig")
def test_the_readmes_quick_start_is_the_same_project_and_gets_a_reply(reader):
    lines = (w for b in manual.command_blocks(["README.md"]) for w in manual.shell_commands(b))
    init, *later = filter(None, map(manual.weightline_arguments, lines))
    [shown] = (yaml.safe_load(block.text) for block in manual.blocks("yaml", pages=["README.md"]))
    recipe = yaml.safe_load((reader.lab.root / "recipes/sft.yaml").read_text())

    assert (init[0], init[2:]) == ("init", ["--template", "sft"])
    assert merged(recipe, shown) == recipe
    *_, chat = (reader.lab.cli(*words) for words in later)
    assert chat.stdout.strip()  # It is sampled, so its words may differ.


@pytest.mark.servers
def test_the_recipe_moves_to_slurm_and_is_retrained_by_month(reader, slurm):
    reader.move_project("on-the-cluster")

    reader.follow(CLUSTER)

    assert not reader.surprises[CLUSTER], "\n\n".join(reader.surprises[CLUSTER])
    checks = built(reader, "report", "2026-01-01").params["verdict"]["checks"]
    assert [each["value"] - MARGIN >= each["limit"] for each in checks] == [True, True]
    assert built(reader, "weights", "2026-01-01").made.cluster == "hpc"


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("a  built  1m22s  40 steps\nb  faq 87.5%\nc", True),
        ("…\nb …\n…", True),
        ("a built 3s 40 steps\n…\nb …\nc", True),
        ("a built 3s 41 steps\n…", False),
        ("a reused …\n…", False),
        ("a …\nc", False),
        ("a …\nb …", False),
        ("…\nc\n…\nb …", False),
    ],
)
def test_shown_output_may_differ_only_in_what_varies_or_is_marked_as_left_out(shown, matches):
    assert is_shown_by("a  built  9s  40 steps\nb  faq 81.2%\nc\n", shown) == matches


def test_the_pictures_are_small():
    assert all((IMAGES / name).stat().st_size < 120_000 for name in PICTURES)
