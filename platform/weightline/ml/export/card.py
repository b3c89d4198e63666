"""The model card: what an export is, and what it was made from."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from weightline.base.hashing import fingerprint
from weightline.base.nested import leaves
from weightline.base.secrets import TOKEN, URL_LOGIN, certain_secrets, names_a_credential, redact
from weightline.base.units import format_bytes
from weightline.ml.data.cleaning import summary
from weightline.ml.models.heads import has_score_head
from weightline.recipe.objective import DEFAULT_OBJECTIVE, TEACHER
from weightline.store.ancestry import Ancestry, source_sizes
from weightline.store.manifest import Manifest
from weightline.store.store import Store

CARD_FILE = "README.md"

_SEAL = "<!-- Keep this line, and weightline will not replace your edits: "
_SOURCES_LISTED = 20
_OUTSIDE = re.compile(r"/|~[^/]*/|(\./)*\.\./|file://")
_PATH_IN_TEXT = re.compile(r"""(?<=[\s=,'"(\[])(file://|~|\.\.)?/([^\s/'",]+/)+""")
_NUMBER_OR_SWITCH = re.compile(r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?|true|false", re.IGNORECASE)
_SAID_OF_A_COMMAND = ("objective", "adapter", "launch")
_USAGE = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", model="path/to/this/folder")
print(generate("Once upon a time")[0]["generated_text"])
```"""
_CHAT_USAGE = """\
```python
from transformers import pipeline

generate = pipeline("text-generation", model="path/to/this/folder")
print(generate([{"role": "user", "content": "Hello!"}])[0]["generated_text"][-1]["content"])
```"""
_SCORE_USAGE = """\
```python
from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
{inputs}
print(model(**inputs).logits.item())  # The higher, the better the answer.
```"""
_SCORED_CHAT = """\
messages = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi!"}]
inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")"""
_SCORED_TEXT = """\
inputs = tokenizer("A prompt, and its answer." + tokenizer.eos_token, return_tensors="pt")"""
_ADAPTER_NOTE = (
    "The LoRA adapter is merged into these weights. `adapter/` holds it alone, for "
    "`PeftModel.from_pretrained` on top of the model that training started from."
)


class Title(NamedTuple):
    """What a card says of the recipe, which is no part of the export."""

    name: str
    description: str | None = None


UNTITLED = Title("Model")


def model_card(
    store: Store,
    weights: Manifest,
    config: Mapping[str, Any],
    chat: Mapping[str, Any],
    parameters: int,
    title: Title,
) -> str:
    """From records alone. `weights` is an `init_checkpoint` where nothing was trained."""
    trained = weights.role == "weights"
    start = _input(store, weights, "init_checkpoint") if trained else weights
    params = weights.params
    methods = [params.get("objective"), params.get("lora") and "lora"]
    front_matter = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if has_score_head(config) else "text-generation",
        "tags": ["weightline", *(tag for tag in methods if tag not in (None, DEFAULT_OBJECTIVE))],
    }
    if start and (hub := start.details.get("hub")):
        front_matter["base_model"] = hub["name"]
    facts = {
        "Architecture": config.get("model_type"),
        "Parameters": parameters,
        "Precision": config.get("dtype") or config.get("torch_dtype"),
        "Started from": start and _origin(store, start),
        "Objective": params.get("objective"),
        **(_further_models(store, weights) if trained else {}),
        "LoRA": params.get("lora") and _adapter(params),
        "Rewards": _rewards(params),
        "System prompt": _without_secrets(chat.get("system_prompt")),
        "Weights key": weights.key,
    }
    blocks = [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {as_text(title.name)}",
        *(as_text(paragraph) for paragraph in _without_secrets(title.description).split("\n\n")),
        _table("Model", {name: fact for name, fact in facts.items() if fact}),
        _usage(config, chat),
        _ADAPTER_NOTE if params.get("lora") else "",
        *(_training(store, weights) if trained else []),
    ]
    text = "\n\n".join(block for block in blocks if block)
    return f"{text}\n\n{_SEAL}{fingerprint(text)} -->\n"


def _usage(config: Mapping[str, Any], chat: Mapping[str, Any]) -> str:
    converses = chat.get("conversational")
    if has_score_head(config):
        return _SCORE_USAGE.format(inputs=_SCORED_CHAT if converses else _SCORED_TEXT)
    return _CHAT_USAGE if converses else _USAGE


def says_no_more(stored: str, card: str) -> bool:
    """Whether a stored card has the other's name and description, and no word or path beyond it."""
    heads = {text.partition("\n| Model |")[0] for text in (stored, card)}
    words, allowed = (set(re.findall(r"[\w/~-]+", text)) for text in (stored, card))
    return len(heads) == 1 and words <= allowed


def is_unedited(card: str) -> bool:
    """Whether nobody's words are lost if it is replaced. The first release's cards have no seal."""
    text, sealed, seal = card.rpartition(f"\n\n{_SEAL}")
    if sealed:
        return seal.strip() == f"{fingerprint(text)} -->"
    return not card.strip() or "\n| Weights key | " in card


def without_paths(text: str) -> str:
    """A path that leads out of the project says whose machine it is. Its last part does not."""
    if _OUTSIDE.match(text):
        return text.rstrip("/").rpartition("/")[2]
    return _PATH_IN_TEXT.sub("", text)


def as_text(value: object) -> str:
    """Markdown that shows a value as it is, on one line."""
    escaped = re.sub(r"[\\`*\[\]|#~$]|(?<!\w)_|_(?!\w)|^[-+=]", r"\\\g<0>", _one_line(value))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _one_line(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else " ".join(str(value).split())


def _without_secrets(prose: str | None) -> str:
    text = redact(prose or "", [*certain_secrets(), *TOKEN.findall(prose or "")])
    return URL_LOGIN.sub("", text)


def _input(store: Store, manifest: Manifest | None, role: str) -> Manifest | None:
    """None also if the store no longer has it: the model is whole without it."""
    wanted = manifest.inputs.get(role) if manifest else None
    return store.find(wanted) if wanted else None


def _origin(store: Store, start: Manifest) -> str:
    if wanted := start.inputs.get("parent"):
        return _export(_input(store, start, "parent"), wanted.key)
    hub = start.details.get("hub")
    on_hub = hub and f"{hub['name']} (commit {hub['commit']})"
    if merged := start.details.get("merged"):
        adapter = on_hub or "of a folder"
        return f"the adapter {adapter}, merged into {merged['base']} (digest {start.digest})"
    if on_hub:
        return str(on_hub)
    if random := start.params.get("random"):
        return f"random weights (seed {random['seed']})"
    if start.params.get("command"):
        return f"the weights of model.command (digest {start.digest})"
    folder = next((file.source.rpartition("/")[0] for file in start.files if file.source), "")
    return f"the folder {without_paths(folder)} (digest {start.digest})"


def _further_models(store: Store, weights: Manifest) -> dict[str, str]:
    found = {}
    for name, wanted in weights.inputs.items():
        label, model = name.replace("_", " ").capitalize(), _input(store, weights, name)
        if wanted.role == "hf_export":
            found[label] = _export(model, wanted.key)
        elif model and wanted.role == TEACHER:
            found[label] = _origin(store, model)
    return found


def _export(model: Manifest | None, key: str) -> str:
    return f"{f'recipe {model.made.recipe}' if model else 'an earlier model'} (export {key})"


def _adapter(params: Mapping[str, Any]) -> str:
    base = ", trained on four-bit weights" if params.get("load_in_4bit") else ""
    return f"rank {params['lora']['r']}{base}"


def _rewards(params: Mapping[str, Any]) -> str:
    rewards = params.get("rewards") or {}
    return ", ".join(
        f"{without_paths(name)} (weight {each['weight']:g})" for name, each in rewards.items()
    )


def _training(store: Store, weights: Manifest) -> Iterator[str]:
    if dataset := _input(store, weights, "dataset"):
        corpus = _input(store, dataset, "corpus")
        # Only the first corpus knows the names of the source files.
        yield from _data(dataset, corpus and store.find(store.original(corpus.as_input())))
        if cleaned := summary.cleaning_in(Ancestry.of(store, dataset)):
            yield from _cleaning(cleaned)
    yield "## Training"
    yield _table("Setting", dict(_settings(weights.params)))
    results = weights.metrics
    yield _table(
        "Result", {k: results[k] for k in ("steps", "tokens", "train_loss") if k in results}
    )


def _settings(params: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of a command only numbers and switches: its other words may be hosts, paths or secrets."""
    is_command = "command" in params
    of_command = ("values", "settings", "max_steps", "global_batch_size", "max_length")
    said = (*_SAID_OF_A_COMMAND, *of_command) if is_command else params.keys() - {"rewards"}
    for (*sections, name), value in leaves({key: params[key] for key in params if key in said}):
        # The trainer's arguments keep the names that a recipe gives them.
        key = ".".join([*(each for each in sections if each != "arguments"), name])
        if names_a_credential(key):
            continue
        if not is_command:
            is_text = isinstance(value, str | list)
            yield key, without_paths(_without_secrets(str(value))) if is_text else value
        elif key in _SAID_OF_A_COMMAND or _NUMBER_OR_SWITCH.fullmatch(str(value)):
            yield key, value


def _data(dataset: Manifest, corpus: Manifest | None) -> Iterator[str]:
    sources = source_sizes(corpus.files if corpus else [])
    lines = [
        f"- {as_text(without_paths(source))} ({use}, {format_bytes(size)})"
        for (source, use), size in list(sources.items())[:_SOURCES_LISTED]
    ]
    if len(sources) > _SOURCES_LISTED:
        lines.append(f"- and {len(sources) - _SOURCES_LISTED:,} more files")
    yield "## Data"
    yield "\n".join(lines)
    yield _table("Data set", {**dataset.metrics, "digest": dataset.digest})


def _cleaning(cleaned: summary.Cleaned) -> Iterator[str]:
    """Counts alone: a card is published, and the rows are not."""
    tally, steps = cleaned.tally, as_text(", ".join(cleaned.steps))
    kept = f"{tally.kept:,} of {summary.total(tally):,} rows were kept"
    yield f"The data was cleaned ({steps}): {kept}."
    dropped = {f"dropped for {reason}": rows for reason, rows in summary.reasons(tally)}
    yield _table("Cleaning", dropped | dict(sorted(tally.counts.items())))


def _table(title: str, values: Mapping[str, Any]) -> str:
    rows = [f"| {as_text(key)} | {as_text(value)} |" for key, value in values.items()]
    return "\n".join([f"| {title} | |", "| --- | --- |", *rows]) if rows else ""
