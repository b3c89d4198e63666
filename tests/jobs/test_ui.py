"""The real `weightline ui` and its daemon, in a browser. What it trains, it finds in the store."""

import re

import pytest

from support.lab import until
from support.stages import prose
from support.ui import browser_page, serving
from weightline.base.processes import is_alive

pytestmark = pytest.mark.servers

MONTHS = ["2024-01-01", "2024-02-01"]


def test_a_project_is_built_browsed_backfilled_and_gated_in_a_browser(lab, built_lab):
    with serving(lab) as ui:
        with browser_page() as page:
            materialize_everything(ui, page, built_lab)
            add_recipes(ui, lab)
            follow_the_lineage(ui, page)
            miss_a_gate(ui, page)
            backfill(ui, page)
            change_things(ui, page, lab)

        servers = ui.servers()
        assert len(servers) >= 2
        ui.stop()
        assert ui.process.returncode == 0
        until(lambda: not any(map(is_alive, servers)))


def materialize_everything(ui, page, built_lab):
    page.goto(ui.group("tiny"))
    for stage in built_lab.first_run:
        page.get_by_text(stage, exact=True).first.wait_for()
    page.get_by_role("button", name="Materialize all").click()
    until(ui.runs, pause=0.5)
    page.goto("about:blank")  # Its spinners would take a core.


def add_recipes(ui, lab):
    """While that run is under way."""
    lab.recipe("gated", release={"require": {"bits_per_byte": "<= 0.1"}})
    lab.write(f"months/{MONTHS[1]}/a.txt", prose())
    lab.recipe(
        "monthly",
        data={"files": "months/{partition}/*.txt"},
        partitions={
            "every": "month",
            "start": MONTHS[0],
            "continue_from": "previous",
            "if_empty": "skip",
        },
    )
    until(lambda: {"gated/release", "monthly/report"} <= ui.statuses().keys(), pause=1)
    assert ui.ended_run()["status"] == "SUCCESS"
    assert ui.statuses()["tiny/report"] == "FRESH" and not ui.unsynced()


def follow_the_lineage(ui, page):
    page.goto(f"{ui.dagster}/assets/tiny/report?view=lineage&lineageScope=upstream&lineageDepth=9")
    for stage in ("sources", "corpus", "weights"):
        page.get_by_text(stage, exact=True).first.wait_for()

    page.goto(f"{ui.dagster}/assets/tiny/report")
    mlflow = page.locator('a[href*="/mlflow/#/"]').first.get_attribute("href")
    report = page.get_by_role("row").filter(has_text=re.compile("^report")).get_by_role("link")
    report_url = report.first.get_attribute("href")
    page.get_by_text("[Show Markdown]").first.click()
    page.wait_for_function("document.querySelector('img[src^=\"data:image/png\"]')?.naturalWidth")
    page.goto(report_url)
    page.get_by_text("The miller").first.wait_for()
    page.goto(mlflow)
    page.get_by_text(re.compile("tokens_per_second")).first.wait_for()
    assert page.url.startswith(ui.mlflow)


def miss_a_gate(ui, page):
    before = len(ui.runs())
    page.goto(f"{ui.dagster}/asset-groups/")
    page.locator("foreignObject").get_by_text("gated", exact=True).click(button="right")
    page.get_by_text(re.compile("^Materialize assets")).click()
    until(lambda: len(ui.runs()) > before, pause=0.5)
    page.goto("about:blank")
    assert ui.ended_run()["status"] == "FAILURE"
    statuses = ui.statuses()
    assert (statuses["gated/report"], statuses["gated/release"]) == ("FRESH", "MISSING")
    why = r"bits_per_byte is [\d.]+, but must be <= 0\.1"
    for path, words in [
        (f"runs/{ui.runs()[0]['id']}", f"is not released:\\s+{why}"),
        ("runs", r"not_released.*bits_per_byte [\d.]+, limit 0\.1"),
        ("assets/gated/report", why),
    ]:
        page.goto(f"{ui.dagster}/{path}")
        page.get_by_text(re.compile(words)).first.wait_for()
    page.goto(f"{ui.dagster}/assets/gated/report?view=checks")
    page.get_by_text("Failed", exact=True).first.wait_for()
    page.get_by_text(re.compile(why)).first.wait_for()


def backfill(ui, page):
    """January is empty, and February has the text that `tiny` was trained on."""
    page.goto(ui.group("monthly"))
    ui.launch_backfill(page, MONTHS[0], MONTHS[1])
    until(lambda: ui.backfills() != ["REQUESTED"], seconds=300, pause=1)
    assert ui.backfills() == ["COMPLETED_SUCCESS"]
    assert ui.materializations("monthly/weights") == [(MONTHS[0], "skipped"), (MONTHS[1], "reused")]


def change_things(ui, page, lab):
    lab.write("data/late.txt", "Late words.\n")
    lab.recipe(evaluate={"prompts": ["The baker"]})
    expected = {"tiny/corpus", "tiny/evaluation", "tiny/report", "gated/corpus"}
    until(lambda: ui.unsynced() == expected, pause=1)
    page.goto(f"{ui.dagster}/assets/tiny/corpus")
    page.get_by_text(re.compile("Unsynced")).first.wait_for()
