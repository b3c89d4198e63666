"""The report, built from records. tests/jobs/test_run.py has that of a real run."""

import io
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from support.finished import SCORES, Finished
from support.ui import browser_page
from weightline.job.curve_summary import Span
from weightline.job.task import attempts
from weightline.ml.evaluate.metrics import mean_of
from weightline.stages.reporting.page import Banner, Cell, Exchange, Page, Reply, Sample, Section
from weightline.stages.reporting.training import Curves, thinned
from weightline.store.manifest import content_digest
from weightline.store.store import Store

MARKUP = "<script>alert(1)</script><img src=x> ![a](b) [c](d) **e** `f` | $g$ {{ 7*7 }} &amp;"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.raw = set(), [], ""
        self.feed(html)
        self.text = " ".join(self.raw.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.raw += " " * (tag in ("td", "th", "small", "dd", "span"))

    def handle_data(self, data):
        self.raw += data


def rendered(markdown):
    return Parsed(MarkdownIt().enable("table").render(markdown))


def both_forms(files):
    return Parsed(files["report.html"].decode()), rendered(files["report.md"].decode())


def check(passed, text):
    return {"name": "n", "metric": "m", "value": 1, "limit": 1, "passed": passed, "text": text}


@pytest.fixture
def finished(tmp_path):
    return Finished(Store(str(tmp_path / "store")))


def test_the_verdict_comes_first_and_scores_stand_beside_the_parents_and_the_champions(finished):
    overlap = {"overlap": {"quiz": {"items": 200, "overlapping": 3}}}
    made = finished.model(details=overlap)
    others = {
        "parent": finished.model("base", SCORES | {"bits_per_byte": 2.5}, seed=2),
        "champion": finished.model("tiny", SCORES | {"bits_per_byte": 1.99}, vocabulary=500),
    }
    verdict = {"checks": [check(True, "It is small."), check(False, "It is worse.")]}

    files, _ = finished.report(made, others=others, verdict=verdict)

    for form in both_forms(files):
        order = ["Missed 1 of 2 gates", "It is worse.", "It is small.", "Parent", "Champion"]
        order += ["2.0000 ± 0.0100", "2.5000 ± 0.0100", "behind by 0.5000", "differs by 0.0100"]
        order += ["the same", "n/a"]  # The champion's loss is of other tokens.
        order += ["quiz 200 3 (1.5%)", "Source Use Size", "a.txt training 1 kB"]
        order += [made["weights"].key[:12]]
        places = [form.text.index(text) for text in order]
        assert places == sorted(places)
        assert "ahead by" not in form.text  # The champion's lead is within the errors.


@pytest.mark.parametrize(
    ("bundled", "note"), [(True, "the bundle's 1 task,"), (False, "the recipe's 2 tasks,")]
)
def test_core_says_which_tasks_it_is_the_mean_of(finished, bundled, note):
    tasks = {"first": {"bundled": bundled}, "own": {"bundled": False}}
    details = {"tasks": {name: {"centered": 0.5} for name in tasks}}

    files, _ = finished.report(finished.model(scores={"core": 0.5}, tasks=tasks, details=details))

    for form in both_forms(files):
        assert note in form.text


def test_users_text_and_model_output_stay_text_and_no_credential_is_shown(finished):
    completion = f"```\n{MARKUP}\n````\n</pre># title\x1b[2J"
    made = finished.model(
        scores={f"{MARKUP}.accuracy": 0.5},
        files={"train/0": MARKUP, "train/1": "https://me:secret@host/b.txt?token=secret"},
        details={"samples": [{"prompt": MARKUP, "completion": completion}]},
        note=MARKUP,
    )
    verdict = {"checks": [check(True, MARKUP)]}

    files, _ = finished.report(made, recipe=MARKUP, description=MARKUP, verdict=verdict)

    for form in both_forms(files):
        assert not form.tags & {"script", "img", "a"}
        assert form.text.count(MARKUP) >= 9
        assert completion.replace("\x1b", "\N{REPLACEMENT CHARACTER}") in form.raw
        assert "https://host/b.txt" in form.text and "secret" not in form.text


@given(st.text("`~<>[]()!#*_&\\|\n -=:ab", min_size=1))
def test_no_text_adds_an_element_to_the_markdown(text):
    def tags(words):
        exchange = Exchange(Cell("Right"), words, words, [Reply(Cell("Parent"), words, words)])
        section = Section("S", [Sample(words, words), exchange])
        page = Page("t", "s", words, Banner("v", words), [], [section])
        return rendered(page.markdown()).tags

    assert tags(text) == tags("plain")


def test_curves_hold_the_steps_that_made_the_weights(finished):
    weights = finished.model()["weights"]
    finished.attempt(weights, {9: {"loss": 9}}, cause="cancelled")
    lost = {1: {"loss": 4}, 2: {"loss": 3}, 3: {"loss": 7, "validation_loss": 7}}
    finished.attempt(weights, lost, cause="preempted", generation=2)
    finished.attempt(weights, {3: {"loss": 2}, 4: {"loss": None}}, resumed=2, generation=2)

    curves = Curves.read(weights, attempts(finished.store, weights.key))

    assert (curves.by_name, curves.resumed_at) == ({"loss": {1: 4, 2: 3, 3: 2}}, [2])


@given(st.dictionaries(st.integers(1, 10**6), st.floats(-1e9, 1e9), min_size=1), st.integers(1, 9))
def test_a_thinned_curve_is_short_and_keeps_its_extremes(curve, most):
    spans = [Span(step, step, 1, x, x, x) for step, x in sorted(curve.items())]
    steps, _, least, greatest = zip(*thinned(spans, most), strict=True)

    assert len(steps) == min(most, len(curve)) and list(steps) == sorted(steps)
    assert (min(least), max(greatest)) == (min(curve.values()), max(curve.values()))


@pytest.mark.parametrize(
    ("objective", "logged", "titles"),
    [
        ("sft", ["validation_loss", "learning_rate"], ["Loss", "Learning rate"]),
        ("dpo", ["loss", "rewards/accuracies"], ["Loss", "Reward accuracy"]),
        ("kto", ["rewards/chosen", "kl"], ["Reward of desirable answers", "KL term"]),
        ("grpo", ["reward", "rewards/_$\\a$/mean", "rewards/b/mean"], ["Reward", "Each reward"]),
    ],
)
def test_each_objective_has_its_plots_and_the_page_holds_them(finished, objective, logged, titles):
    made = finished.model(objective=objective)
    finished.attempt(made["weights"], {n: dict.fromkeys(logged, 1 / n) for n in (1, 2, 3)})

    files, result = finished.report(made)

    plots, (page, markdown) = result.details["plots"], both_forms(files)
    assert list(plots) == titles and markdown.addresses == list(plots.values())
    assert [address.split(",")[0] for address in page.addresses[1:]] == [
        "data:image/png;base64"
    ] * len(titles)
    for path in plots.values():
        assert len(files[path]) < 30_000
        assert Image.open(io.BytesIO(files[path])).convert("RGB").getpixel((0, 0)) == (255,) * 3


def test_a_model_that_was_only_evaluated_has_no_training_and_no_data(finished):
    files, result = finished.report(finished.model(objective=None, scores={"quiz.accuracy": 0.26}))

    assert result.details["plots"] == {}
    for form in both_forms(files):
        assert "Evaluation of owner/pretrained" in form.text and "0.2600" in form.text
        assert "Training" not in form.text and "Source" not in form.text


def test_cost_counts_every_attempt_and_needs_a_price_for_every_gpu(finished):
    made, layout = finished.model(), {"nodes": 2, "gpus_per_node": 4}
    finished.attempt(
        made["weights"], {}, cause="preempted", held=1800, cluster="spot", layout=layout
    )
    with_server = layout | {"extra": {"gpus": 2}}
    finished.attempt(made["weights"], {}, held=3600, cluster="own", layout=with_server)

    files, priced = finished.report(made, prices={"spot": 1.0, "own": 2.5})
    partly_priced, partly = finished.report(made, prices={"own": 2.5})

    assert priced.metrics == {"gpu_hours": 14, "cost": 29}
    assert all("14.00 29.00" in form.text for form in both_forms(files))
    assert partly.metrics == {"gpu_hours": 14}
    assert b"spot has no price_per_gpu_hour" in partly_priced["report.html"]
    assert content_digest(priced.files) == content_digest(partly.files)
    _, judged = finished.report(made, verdict={"checks": [check(True, "Good.")]})
    assert content_digest(judged.files) != content_digest(priced.files)


@pytest.mark.servers
def test_in_a_browser_it_asks_for_nothing_and_fits_a_phone(finished):
    long = "x" * 300
    samples = [{"prompt": MARKUP, "completion": long}]
    made = answering(finished, [0] * 9, text=long, files={"train/0": long}, samples=samples)
    finished.attempt(made["weights"], {1: {"loss": 2}, 2: {"loss": 1}})
    others = {
        role: answering(finished, [1] * 9, role, text=MARKUP) for role in ("parent", "champion")
    }
    verdict = {"checks": [check(False, long)]}
    files, _ = finished.report(made, others=others, description=long, verdict=verdict)

    with browser_page(width=360, height=740) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.set_content(files["report.html"].decode())

        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        clipped = "tables => tables.some(each => each.scrollWidth > each.clientWidth)"
        assert not page.locator(".scrolls").evaluate_all(clipped)
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
        assert page.locator("pre b").inner_text() == MARKUP
        assert page.locator(".replies .written").nth(1).inner_text() == MARKUP
        assert all(url.startswith("data:") for url in requests)


def test_the_scores_of_a_users_command_keep_their_names_and_claim_no_tasks(finished):
    files, _ = finished.report(finished.model(scores={"f1_score": 0.5, "core": 0.25}))

    for form in both_forms(files):
        assert "f1 score" in form.text and "0.2500" in form.text
        assert "0 tasks" not in form.text


def test_what_was_not_scored_is_said_and_a_champion_is_shown_on_the_same_text(finished):
    left_out = {"task": None, "unit": "tokens", "count": 7, "of": 90}
    made = finished.model(details={"left_out": [left_out]})
    paired = {"beside": {"bits_per_byte": 2.25}}
    champion = finished.model("old", SCORES | {"bits_per_byte": 2.5}, details=paired, seed=2)

    files, _ = finished.report(made, others={"champion": champion})

    for form in both_forms(files):
        assert "7 of 90 held-out tokens" in form.text
        assert "behind by 0.2500" in form.text and "behind by 0.5000" not in form.text


def answering(finished, scores, name="tiny", text=None, facts=None, samples=(), **more):
    """A model with these scores on the task faq, as a list or by the items' numbers."""
    scores = scores if isinstance(scores, dict) else dict(enumerate(scores))
    rows = [
        {"id": f"id{n}", "score": score, "reasoning": "unshown thoughts", "reason": text}
        | {"question": text or f"Q{n}?", "expected": text or f"E{n}."}
        | {"answer": text or f"{name} says {n}."}
        for n, score in scores.items()
    ]
    metrics = mean_of("faq.accuracy", [s for s in scores.values() if s is not None])
    details = {"tasks": {"faq": facts or {"score": "exact"}}, "samples": samples}
    return finished.model(name, metrics, details=details, answers={"faq": rows}, **more)


def test_answers_stand_side_by_side_by_their_ids_and_regressions_come_first(finished):
    made = answering(finished, [1, 0, 1, 0, 0, None])
    others = {
        "parent": answering(finished, {5: 1, 4: 0, 3: 1, 2: 0, 1: 0, 0: 1}, "base"),
        "champion": answering(finished, {4: 1, 3: 0, 2: 1, 1: 0}, "old"),
    }

    files, _ = finished.report(made, others=others)

    for form in both_forms(files):
        order = ["Parent 5 1 1 +0.0000 within noise", "Champion 4 0 1 -0.2500 within noise"]
        order += ["Q4?", "E4.", "tiny says 4.", "base says 4.", "old says 4.", "Q3?"]
        order += ["Improvement", "Q2?", "Not right", "Q1?", "No verdict", "Q5?", "not asked", "Q0?"]
        places = [form.text.index(text) for text in order]
        assert places == sorted(places)
        assert "model-labelled" not in form.text and "unshown" not in form.text


def test_pairing_finds_a_difference_that_the_standard_errors_hide(finished):
    made = answering(finished, [1] * 50 + [0] * 50)
    others = {
        "parent": answering(finished, [1] * 45 + [0] * 55, "base"),
        "champion": answering(finished, [1] * 56 + [0] * 44, "old"),
    }

    for form in both_forms(finished.report(made, others=others)[0]):
        assert "differs by 0.0500, p = 0.06" in form.text and "+0.0500 within noise" in form.text
        assert "ahead by 0.0600, p = 0.031" in form.text and "worse, beyond noise" in form.text


def test_a_judges_scores_are_called_model_labelled_wherever_they_stand(finished):
    made = answering(finished, [1, 0], facts={"score": "judge", "judge": "big-model"})
    verdict = {"checks": [check(True, "Enough.") | {"metric": "faq.accuracy"}]}

    for form in both_forms(finished.report(made, verdict=verdict)[0]):
        assert "Enough. The score is model-labelled." in form.text
        assert "faq.accuracy, model-labelled" in form.text
        assert "model-labelled: big-model gave them" in form.text
        assert form.text.count("model-labelled") == 4


def test_answers_stay_text(finished):
    text = f"{MARKUP} https://example.com www.example.com \\| </p>\ud800"
    made, parent = (answering(finished, [0], name, text=text) for name in ("tiny", "base"))

    files, _ = finished.report(made, others={"parent": parent})

    for form in both_forms(files):
        assert not form.tags & {"script", "img", "a"}
        assert form.text.count(text[:-1] + "\N{REPLACEMENT CHARACTER}") == 6
    assert b"https://example" not in files["report.md"] and b"www.ex" not in files["report.md"]


def test_many_long_answers_make_a_small_report(finished):
    text = f"start {'x' * 5000} end"
    made, parent = (answering(finished, [n] * 200, f"m{n}", text=text) for n in (0, 1))

    files, _ = finished.report(made, others={"parent": parent})

    assert len(files["report.html"]) < 100_000
    for form in both_forms(files):
        assert "regression 20 of 200" in form.text and "4,410 characters" in form.text
        assert form.text.count("x end") == 20 * 6
