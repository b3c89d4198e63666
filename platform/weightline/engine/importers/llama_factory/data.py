"""The data sets, which `dataset_info.json` describes, and the template."""

from pathlib import Path

from weightline.base.errors import suggest
from weightline.engine.importers import templates
from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.llama_factory.rows import import_rows
from weightline.engine.importers.paths import find, from_project
from weightline.engine.importers.sources import (
    LocalRows,
    import_held_out_share,
    keep_rows,
    source_targets,
    without_needless_mixture,
)
from weightline.recipe.document import Document, read_document

DEFAULT = "LLaMA-Factory's default."
_INFO = "dataset_info.json"
_OTHER_HUBS = {"ms_hub_url": "ModelScope", "om_hub_url": "Modelers"}
_WRITTEN_OUT = {
    "chatml": templates.CHATML,
    "llama3": templates.llama3(),
    "alpaca": templates.ALPACA,
    "default": templates.HUMAN_AND_ASSISTANT,
}
_SYSTEM_PROMPTS = {
    "alpaca": f"{templates.ALPACA_TASK}. {templates.ALPACA_REQUEST}\n\n",
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    **dict.fromkeys(
        ("gemma4", "gemma4n", "mimo", "minimax1", "qwen2_audio", "qwen2_omni", "qwen2_vl"),
        "You are a helpful assistant.",
    ),
}
_UNCOUNTED = (
    "Left out, so every row is trained on: they could not be counted. "
    "To take fewer, set a source's fraction, or data.max_tokens."
)


def names_in(keys: Keys, key: str) -> list[str]:
    """A list, or names with commas between them."""
    parts = (part.strip() for each in keys.items(key) for part in str(each).split(","))
    return [part for part in parts if part]


def import_data(keys: Keys, choices: Choices, objective: str) -> None:
    if not (names := names_in(keys, "dataset")):
        raise keys.error("dataset", f"is missing. Name the data sets, as {_INFO} does.")
    info = _read_info(keys, choices)
    targets = source_targets(keys.draft, len(names))
    _interleaving(keys, targets)
    entries = [_entry(keys, "dataset", info, name) for name in names]
    counts, has_tools = [], False
    for entry, target in zip(entries, targets, strict=True):
        rows = LocalRows(_source(entry, choices, info, target))
        has_tools |= import_rows(keys, entry, choices, objective, target, rows)
        counts.append(_limits(keys, entry, target, rows))
    keys.merge("dataset dataset_dir", "data")
    if None in counts:
        keys.decide("max_samples", _UNCOUNTED)
    keys.drop("max_samples", "No data set has more rows.")
    without_needless_mixture(keys.draft)

    keys.decide("eval_dataset", "Left out. Name its files as data.validation_files.")
    total = None if None in counts else sum(filter(None, counts))
    import_held_out_share(keys, "val_size", DEFAULT, total)
    if objective == "pretrain":
        keys.drop("template default_system enable_thinking", "Documents have no template.")
    else:
        _template(keys, has_tools)


def _read_info(keys: Keys, choices: Choices) -> Document | None:
    folder = keys.text("dataset_dir", "data")
    if folder == "ONLINE":
        return None
    if folder.startswith("REMOTE:"):
        problem = (
            f"is on the hub, and import is offline. Download its {_INFO}, and name its folder."
        )
        raise keys.error("dataset_dir", problem)
    if not (path := find(keys.draft, choices, f"{folder}/{_INFO}")):
        raise keys.error(
            "dataset",
            f"is described in {folder}/{_INFO}, which was not found. Import from the folder in "
            "which LLaMA-Factory ran, or set dataset_dir.",
        )
    return read_document(path, str(path))


def _entry(keys: Keys, key: str, info: Document | None, name: str) -> Keys:
    if info is None:
        info = Document(keys.draft.origin, {name: {"hf_hub_url": name}}, {})
    if not isinstance(entry := info.values.get(name), dict):
        hint = suggest(name, info.values)
        nearest = hint if hint.endswith("?") else "Add it there."
        raise keys.error(key, f"names {name}, which {info.name} does not describe. {nearest}")
    return keys.draft.open(info, (name,), entry)


def _source(entry: Keys, choices: Choices, info: Document | None, target: str) -> Path | None:
    """Returns the path of a local one."""
    path = None
    if "hf_hub_url" in entry:
        if "folder" in entry:
            files = f"hf://datasets/{entry.text('hf_hub_url')}/{entry.text('folder')}"
            note = "Every split in this folder is read. Narrow it with a glob."
            entry.map("hf_hub_url", f"{target}.files", files, note, fate="decide")
            entry.merge("folder", f"{target}.files")
        else:
            entry.map("hf_hub_url", f"{target}.hub.name")
            entry.map("subset", f"{target}.hub.config")
            entry.map("split", f"{target}.hub.split")
        entry.drop([*_OTHER_HUBS, "file_name"], "The Hugging Face Hub's copy is read.")
    elif hub := next((key for key in _OTHER_HUBS if key in entry), None):
        raise entry.refusal(hub, f"reading from {_OTHER_HUBS[hub]}", "Download it, as file_name.")
    elif "script_url" in entry:
        raise entry.refusal(
            "script_url", "running a loading script", "Save its rows, as file_name."
        )
    elif "cloud_file_name" in entry:
        entry.map("cloud_file_name", f"{target}.files")
    elif "file_name" in entry and info:
        path = Path(info.name).parent / entry.text("file_name")
        entry.map("file_name", f"{target}.files", from_project(path, choices))
    else:
        raise entry.error("file_name", "is missing. Give it, or hf_hub_url.")
    entry.decide("subset split folder", "Left out: every row of the files is read.")
    return path


def _limits(keys: Keys, entry: Keys, target: str, rows: LocalRows) -> int | None:
    """Returns the number of rows that are left, if it was needed and could be found."""
    if not ("max_samples" in keys or "num_samples" in entry or keys.number("val_size") >= 1):
        return None
    count = left = rows.count()
    for owner, key in ((entry, "num_samples"), (keys, "max_samples")):
        if key not in owner:
            continue
        wanted = owner.whole(key, at_least=1)
        if owner is entry and count and wanted > count:
            entry.decide(key, "Left out: it repeats rows. Give each source a weight instead.")
        if not keep_rows(owner, key, target, min(wanted, left or wanted), count):
            entry.decide("num_samples", _UNCOUNTED)
            return None
        left = min(wanted, left or wanted)
    entry.drop("num_samples", "The file has as many rows.")
    return left


def _interleaving(keys: Keys, targets: list[str]) -> None:
    strategy = keys.text("mix_strategy", "concat")
    if strategy == "concat" or len(targets) == 1:
        keys.drop("mix_strategy interleave_probs", "The sources are joined.")
        return
    try:
        weights = list(map(float, names_in(keys, "interleave_probs"))) or [1.0] * len(targets)
        pairs = list(zip(targets, weights, strict=True))
    except ValueError:
        raise keys.error("interleave_probs", "should have a number for each data set.") from None
    for target, weight in pairs:
        keys.draft.put(f"{target}.weight", weight)
    keys.merge("interleave_probs", "data.mixture")
    if strategy == "interleave_under":
        keys.merge("mix_strategy", "data.mixture")
    keys.decide("mix_strategy", "Rows are mixed by weight until one source ends, and none repeats.")


def _template(keys: Keys, has_tools: bool) -> None:
    name = keys.text("template")
    if name in _WRITTEN_OUT and not has_tools:
        templates.write_out(keys, "template", _WRITTEN_OUT[name])
    keys.decide(
        "template",
        "The model's own chat template is used. LLaMA-Factory's may differ in its system prompt, "
        "its empty <think> blocks and its wording of tools. Compare with weightline preview, and "
        "set data.chat_template if the model has none or it differs.",
    )
    if keys.get("default_system") == "":
        keys.drop("default_system", "It is empty. The model's template may add one of its own.")
    elif "default_system" in keys:
        keys.map("default_system", "data.system_prompt")
    elif name in _SYSTEM_PROMPTS:
        keys.draft.default("data.system_prompt", _SYSTEM_PROMPTS[name], "The template's default.")
    if "enable_thinking" in keys and not keys.flag("enable_thinking"):
        if name.endswith("_nothink") or name in _WRITTEN_OUT:
            keys.drop("enable_thinking", "This template has no reasoning.")
        note = "The original also took the reasoning out of the rows. Here it is trained."
        target = "data.chat_template_kwargs.enable_thinking"
        keys.map("enable_thinking", target, False, note, fate="decide")
    keys.drop("enable_thinking", "It is turned on for the rows that have reasoning.")
    keys.decide_if_on(
        "tool_format preserve_thinking", "Left out: the chat template decides how this is written."
    )
