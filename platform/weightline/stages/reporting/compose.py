"""Puts a report together, in the order in which a reader asks: is it good, and then why."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightline import __version__
from weightline.base.units import format_bytes, format_count, format_duration
from weightline.job.build_context import Artifact, BuildContext
from weightline.job.task import Attempt, read_attempts
from weightline.ml.evaluate.metrics import PER_TOKEN, scores_beside
from weightline.ml.evaluate.sample_text import prompt_and_completion
from weightline.ml.models.heads import NEW_HEAD
from weightline.ml.objectives import OBJECTIVES
from weightline.stages import side_stages
from weightline.stages.evaluation import BESIDE
from weightline.stages.releasing.champion import with_other_tokens
from weightline.stages.reporting.answers import answer_sections, read_answers
from weightline.stages.reporting.cleaning import cleaning_blocks
from weightline.stages.reporting.gguf import gguf_blocks
from weightline.stages.reporting.page import (
    Banner,
    Block,
    Cell,
    Facts,
    Note,
    Page,
    Plot,
    Sample,
    Section,
    Table,
)
from weightline.stages.reporting.params import ReportParams
from weightline.stages.reporting.scores import (
    MODEL_LABELLED,
    Rival,
    count_bundled,
    judge_of,
    overlap_blocks,
    score_blocks,
    scores_of,
)
from weightline.stages.reporting.training import Curves, curve_blocks, throughput_blocks
from weightline.store.ancestry import Ancestry, maker
from weightline.store.manifest import Manifest, Metrics, now

_SOURCES_LISTED = 12
_SHORT_HASH = 12
_COUNTS = {
    "documents": "Documents",
    "rows": "Rows",
    "dropped_rows": "Dropped rows",
    "duplicate_rows": "Duplicate rows",
    "train_examples": "Training examples",
    "validation_examples": "Held-out examples",
    "train_tokens": "Training tokens",
    "validation_tokens": "Held-out tokens",
}


def data_blocks(ancestry: Ancestry) -> list[Block]:
    weights = ancestry.stages.get("weights")
    read = weights.details.get("read", {}) if weights else {}
    sources = [*ancestry.sources().items()]
    sources += [((each["from"], name), each["bytes"]) for name, each in read.items()]
    if not sources:
        return []
    rows = [[name, use, format_bytes(size)] for (name, use), size in sources[:_SOURCES_LISTED]]
    if rest := sources[_SOURCES_LISTED:]:
        rows.append([f"and {len(rest):,} more", "", format_bytes(sum(size for _, size in rest))])
    counts = ancestry.metrics("dataset")
    facts = {label: f"{counts[name]:,}" for name, label in _COUNTS.items() if name in counts}
    if vocabulary := ancestry.metrics("tokenizer").get("vocab_size"):
        facts["Vocabulary"] = f"{vocabulary:,}"
    return [Table(["Source", "Use", "Size"], rows, numbers_from=2), Facts(facts)]


def lineage_blocks(ancestry: Ancestry, owner: str) -> list[Block]:
    named = [(Cell("parent", maker(ancestry.parent)), ancestry.parent)] if ancestry.parent else []
    named += [(stage_label(each, owner), each) for each in ancestry.stages.values()]
    rows: list[list[Cell | str]] = [
        [
            label,
            Cell(manifest.key[:_SHORT_HASH], code=True),
            Cell(manifest.digest[:_SHORT_HASH], code=True),
            f"{manifest.made.at:%Y-%m-%d %H:%M}",
        ]
        for label, manifest in named
    ]
    settings = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in ancestry.settings().items()
    }
    made = (ancestry.stages.get("weights") or ancestry.stages["evaluation"]).made
    versions = ", ".join(f"{name} {version}" for name, version in made.versions.items())
    return [
        Table(["Artifact", "Key", "Digest", "Built (UTC)"], rows, numbers_from=3),
        *([Note(f"Made with {versions}.")] if versions else []),
        Facts(settings, folded_under="Settings"),
    ]


def stage_label(manifest: Manifest, owner: str) -> Cell:
    """It says so if the work was first done for another recipe or partition."""
    return Cell(manifest.stage, "" if maker(manifest) == owner else f"from {maker(manifest)}")


@dataclass(frozen=True)
class ClusterTime:
    """One stage's time on one size of one cluster."""

    label: Cell
    cluster: str
    gpus: int
    seconds: float
    price: float | None

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.seconds / 3600


def uses_of(
    label: Cell, manifest: Manifest, attempts: Sequence[Attempt], prices: Mapping[str, float]
) -> list[ClusterTime]:
    held: dict[tuple[str, int], float] = {}
    for attempt in attempts:
        if outcome := attempt.outcome():
            place = attempt.task.made.cluster or "", attempt.task.layout.all_gpus
            held[place] = held.get(place, 0.0) + outcome.timeline.held
    made = manifest.made
    if not held and made.cluster:  # The attempts' records are gone; the manifest has their sum.
        held[made.cluster, sum(len(machine.gpus) for machine in made.machines)] = made.seconds
    return [
        ClusterTime(label, cluster, gpus, seconds, prices.get(cluster))
        for (cluster, gpus), seconds in held.items()
    ]


def totals(uses: Sequence[ClusterTime]) -> Metrics:
    """There is a cost only if every GPU has a price: a part must not pass for the whole."""
    found = {"gpu_hours": sum(use.gpu_hours for use in uses)}
    on_gpus = [use for use in uses if use.gpus]
    if on_gpus and all(use.price is not None for use in on_gpus):
        found["cost"] = sum(use.gpu_hours * (use.price or 0) for use in on_gpus)
    return {name: round(float(value), 4) for name, value in found.items()}


def cost_blocks(uses: Sequence[ClusterTime]) -> list[Block]:
    if not uses:
        return []
    total, on_gpus = totals(uses), [use for use in uses if use.gpus]
    prices = {use.cluster: use.price for use in on_gpus}
    columns = 3 + 2 * bool(on_gpus) + any(price is not None for price in prices.values())
    rows: list[list[Cell | str]] = [
        [
            use.label,
            use.cluster,
            format_duration(use.seconds),
            str(use.gpus),
            amount(use.gpu_hours),
            "" if use.price is None else amount(use.gpu_hours * use.price),
        ]
        for use in uses
    ]
    seconds, cost = sum(use.seconds for use in uses), total.get("cost")
    sums = ["Total", "", format_duration(seconds), "", amount(total["gpu_hours"])]
    sums.append("" if cost is None else amount(cost))
    rows.append([Cell(text, strong=bool(text)) for text in sums])
    head = ["Stage", "Cluster", "Held", "GPUs", "GPU hours", "Cost"]
    notes = [
        f"{cluster} has no price_per_gpu_hour."
        if price is None
        else f"A GPU hour on {cluster} costs {price:g}."
        for cluster, price in prices.items()
    ]
    return [
        Table(head[:columns], [row[:columns] for row in rows], numbers_from=2),
        Note(" ".join(["Failed attempts count too.", *(notes or ["No GPU was held."])])),
    ]


def amount(value: float) -> str:
    return "< 0.01" if 0 < value < 0.005 else f"{value:,.2f}"


_OTHERS = ("parent", "champion")
_SCORES_IN_HEADLINE = 2


def compose(params: ReportParams, work: BuildContext) -> tuple[Page, list[Plot], Metrics]:
    inputs, owner = work.inputs, " ".join(filter(None, [params.recipe, params.partition]))
    evaluation = inputs["evaluation"]
    own = [inputs[role].manifest for role in ("weights", "hf_export") if role in inputs]
    side = [inputs[stage.name].manifest for stage in side_stages() if stage.name in inputs]
    ancestry = Ancestry.of(evaluation.records, *own, evaluation.manifest, *side)
    others = {role: inputs[role] for role in _OTHERS if role in inputs}
    uses = list(_uses(ancestry, others, owner, work))
    plots, training = _training(inputs["weights"]) if "weights" in inputs else ([], [])
    manifests = {role: each.manifest for role, each in inputs.items()}
    other_tokens = with_other_tokens(evaluation.records, manifests)
    answers = read_answers(evaluation, others)
    comparisons = {name: task.comparisons() for name, task in answers.items()}
    beside: dict[Cell, Rival] = {}
    on_less_text: list[Block] = []
    for role, other in others.items():
        heading = _heading(role, other, ancestry, params.recipe)
        tests = {f"{name}.accuracy": by[role] for name, by in comparisons.items() if role in by}
        column = {heading: Rival(_comparable(other, role in other_tokens), tests)}
        if BESIDE in other.manifest.details:
            paired = {"metrics": scores_beside(evaluation.manifest, other.manifest)}
            on_less_text.append(Note(f"On the text that the {role} was not trained on either:"))
            on_less_text += score_blocks(evaluation.manifest.model_copy(update=paired), column)
        else:
            beside |= column
    page = Page(
        title=owner,
        subtitle=_subtitle(params, ancestry),
        description=params.description or "",
        verdict=_verdict(params, evaluation.manifest),
        headlines=list(_headlines(ancestry, totals(uses))),
        sections=[
            *training,
            Section("Scores", score_blocks(evaluation.manifest, beside) + on_less_text),
            *answer_sections(evaluation, answers, comparisons),
            Section("Overlap", overlap_blocks(evaluation.manifest, ancestry.metrics("dataset"))),
            Section("Samples", _samples(evaluation.manifest)),
            Section("GGUF files", gguf_blocks(manifests.get("gguf"))),
            Section("Cost", cost_blocks(uses)),
            Section("Data", data_blocks(ancestry)),
            Section("Cleaning", cleaning_blocks(ancestry)),
            Section("Lineage", lineage_blocks(ancestry, owner)),
        ],
        footer=f"Written by weightline {__version__} on {now():%Y-%m-%d at %H:%M} UTC.",
    )
    return page, plots, totals(uses)


def _training(weights: Artifact) -> tuple[list[Plot], list[Section]]:
    from weightline.stages.reporting.plots import plots_of

    manifest = weights.manifest
    tried = read_attempts(weights.records, manifest.key)
    curves = Curves.read(manifest, tried)
    plots = plots_of(curves, OBJECTIVES[manifest.params["objective"]])
    return plots, [
        Section("Training", curve_blocks(plots, curves)),
        Section("Throughput and goodput", throughput_blocks(manifest, tried)),
    ]


def _uses(
    ancestry: Ancestry, others: Mapping[str, Artifact], owner: str, work: BuildContext
) -> Iterator[ClusterTime]:
    jobs = {each.key: (stage_label(each, owner), each) for each in ancestry.stages.values()}
    for role, other in others.items():
        jobs.setdefault(other.manifest.key, (Cell("evaluation", f"of the {role}"), other.manifest))
    for label, manifest in jobs.values():
        tried = read_attempts(work.inputs["evaluation"].records, manifest.key)
        yield from uses_of(label, manifest, tried, work.options["prices"])


def _heading(role: str, evaluation: Artifact, own: Ancestry, recipe: str) -> Cell:
    model = evaluation.upstream("hf_export").manifest
    if model.role == "init_checkpoint":
        is_random = model.details.get(NEW_HEAD)
        head = "with a random score head, which may land far from guessing's 0.5"
        return Cell(role.title(), note=", ".join(filter(None, [own.origin, is_random and head])))
    # A champion is this recipe's, even where another recipe did the same work first.
    name = maker(model) if role == "parent" or model.made.recipe == recipe else recipe
    return Cell(role.title(), note=f"{name}, {model.digest[:8]}")


def _comparable(evaluation: Artifact, has_other_tokens: bool) -> Metrics:
    """A loss is per token, so it says nothing beside that of a model with other tokens."""
    metrics = evaluation.manifest.metrics
    return {name: metrics[name] for name in metrics if not (has_other_tokens and name == PER_TOKEN)}


def _subtitle(params: ReportParams, ancestry: Ancestry) -> str:
    if weights := ancestry.stages.get("weights"):
        method = OBJECTIVES[weights.params["objective"]].title
        method += " with LoRA" if weights.params.get("lora") else ""
        what = f"{method} from {ancestry.origin or 'random weights'}"
        if "command" in weights.params:
            what = f"An outside trainer ({weights.params['adapter'] or 'no adapter'})"
    else:
        what = f"Evaluation of {ancestry.origin}"
    start = ancestry.stages.get("init_checkpoint")
    parts = [
        "Trial" if params.trial else "",
        what,
        start.details.get("model_type") if start else "",
        f"{(weights or ancestry.stages['evaluation']).made.at:%Y-%m-%d}",
    ]
    return " · ".join(filter(None, parts))


def _verdict(params: ReportParams, evaluation: Manifest) -> Banner:
    if params.verdict is None:
        if params.trial:
            return Banner("A trial", "It is not judged, and never released.")
        return Banner("No gates", "This model was not judged against any limit.")
    labelled = f" The score is {MODEL_LABELLED}."
    checks = [
        (each.passed, each.text + labelled * bool(judge_of(evaluation, each.metric)))
        for each in sorted(params.verdict.checks, key=lambda each: each.passed)
    ]
    count, missed = len(checks), sum(not passed for passed, _ in checks)
    if missed:
        title = f"Missed {missed} of {count} gates" if count > 1 else "Missed its gate"
        return Banner(title, "This model will not be released.", "bad", checks)
    title = {1: "Passed its gate", 2: "Passed both gates"}.get(count, f"Passed all {count} gates")
    return Banner(title, "This model is fit for release.", "good", checks)


def _headlines(ancestry: Ancestry, cost: Metrics) -> Iterator[Cell]:
    training = ancestry.metrics("weights")
    if "final_reward" in training:
        yield Cell(f"{training['final_reward']:.3f}", note="final reward")
    scores = scores_of(ancestry.metrics("evaluation"))
    # A loss says what bits per byte say, in a unit that depends on the tokenizer.
    lesser = {"validation_loss", "train_bits_per_byte"}
    if not count_bundled(ancestry.stages["evaluation"]):
        lesser.add("core")  # Over a recipe's own tasks, it is not the CORE that readers know.
    names = [name for name in scores if name not in lesser]
    for name in names[:_SCORES_IN_HEADLINE]:
        label = name if "." in name else name.replace("_", " ")
        label += f", {MODEL_LABELLED}" * bool(judge_of(ancestry.stages["evaluation"], name))
        yield Cell(f"{scores[name].value:.3f}", note="CORE" if name == "core" else label)
    sizes = (ancestry.metrics(each).get("parameters") for each in ("init_checkpoint", "hf_export"))
    if parameters := next(filter(None, sizes), None):
        yield Cell(format_count(parameters), note="parameters")
    if "tokens" in training:
        yield Cell(format_count(training["tokens"]), note="tokens trained")
    if "cost" in cost:
        yield Cell(amount(cost["cost"]), note=f"cost of {amount(cost['gpu_hours'])} GPU hours")
    elif cost["gpu_hours"]:
        yield Cell(amount(cost["gpu_hours"]), note="GPU hours")
    elif training:
        yield Cell(format_duration(ancestry.stages["weights"].made.seconds), note="to train")


def _samples(evaluation: Manifest) -> list[Block]:
    samples = evaluation.details.get("samples", [])
    blocks: list[Block] = [Sample(*prompt_and_completion(each)) for each in samples]
    return (
        [Note("Each prompt, and what the model writes for it, without sampling."), *blocks]
        if blocks
        else []
    )
