"""Where the data sets lie, what is held out, and the template."""

import re

from weightline.base.errors import InputError
from weightline.engine.importers import templates
from weightline.engine.importers.axolotl.rows import BRADLEY_TERRY, Layout, import_rows
from weightline.engine.importers.draft import Choices, Keys
from weightline.engine.importers.paths import find, from_project
from weightline.engine.importers.sources import (
    OTHER_ROWS,
    LocalRows,
    import_held_out_share,
    keep_rows,
    source_targets,
    without_needless_mixture,
)
from weightline.engine.importers.trl.data import import_source

DEFAULT = "Axolotl's default."
_FIRST_OF_A_SPLIT = re.compile(r"([\w.-]+)\[0?:(\d{1,12})(%?)\]")
_WRITTEN_OUT = {"chatml": templates.CHATML, "llama3": templates.llama3("message.content | trim")}
_TEMPLATE_KEYS = "chat_template chat_template_jinja"


def data_sets(keys: Keys) -> list[Keys]:
    if isinstance(name := keys.get("pretraining_dataset"), str):
        raise keys.error("pretraining_dataset", f"should be a list, as in [{{path: {name}}}].")
    if keys.get("pretraining_dataset"):
        keys.drop("datasets", "pretraining_dataset takes its place.")
    if not (sets := keys.sections("pretraining_dataset") or keys.sections("datasets")):
        raise InputError(
            f"{keys.draft.origin}: is no training recipe to import. It names no datasets."
        )
    return sets


def is_documents(keys: Keys, sets: list[Keys]) -> bool:
    usual = "pretrain" if keys.get("pretraining_dataset") else None
    return all(each.get("type", usual) in ("completion", "pretrain") for each in sets)


def import_data(keys: Keys, sets: list[Keys], choices: Choices, objective: str) -> None:
    layouts = []
    for each, target in zip(sets, source_targets(keys.draft, len(sets)), strict=True):
        _source(each, choices, target)
        layouts.append(import_rows(each, choices, objective, target))
    without_needless_mixture(keys.draft)
    keys.decide("test_datasets", "Left out. Name its files as data.validation_files.")
    import_held_out_share(keys, "val_set_size", DEFAULT)
    if keys.flag("dataset_exact_deduplication"):
        keys.map("dataset_exact_deduplication", "data.clean.dedup", "exact")
    keys.drop("dataset_exact_deduplication", "It is off.")

    has_turns = any(each != "plain" for each in layouts)
    if has_turns:
        _template(keys, sets, layouts, choices)
    if "plain" in layouts and objective != "pretrain":
        keys.draft.default("data.plain_prompts", True, "Plain text gets no chat template.")
    for each in (keys, *sets):
        each.drop(f"{_TEMPLATE_KEYS} chat_template_kwargs", "No row is laid out by it.")
    keys.drop("default_system_message", "It reached only the saved template, and no row.")
    _tokens(keys, objective, has_turns)
    _long_rows(keys, sets, objective)


def _source(keys: Keys, choices: Choices, target: str) -> None:
    if "path" not in keys:
        raise keys.error("path", "is missing. Name the data set.")
    name, files = keys.text("path"), keys.items("data_files")
    is_loader = name in ("json", "csv", "parquet", "text", "arrow")
    local = None if is_loader else find(keys.draft, choices, name)
    if files and not all(isinstance(each, str) for each in files):
        raise keys.error("data_files", "should be a path, or a list of them.")
    if files and (is_loader or local):
        found = [find(keys.draft, choices, each) for each in files]
        paths = [from_project(a, choices) if a else b for a, b in zip(found, files, strict=True)]
        keys.map("data_files", f"{target}.files", paths)
        keys.drop("path", "data_files takes its place.")
        local = found[0] if len(found) == 1 else None
    elif files:
        revision = f"@{keys.text('revision')}" if "revision" in keys else ""
        urls = [f"hf://datasets/{name}{revision}/{each}" for each in files]
        keys.map("data_files", f"{target}.files", urls)
        keys.merge("path revision", f"{target}.files")
    elif local:
        keys.map("path", f"{target}.files", from_project(local, choices))

    split = keys.text("split", "train")
    if first := _FIRST_OF_A_SPLIT.fullmatch(split):
        split, number = first[1], int(first[2])
        if first[3] and 0 < number <= 100:
            keys.map("split", f"{target}.fraction", number / 100, OTHER_ROWS)
        elif number and keep_rows(keys, "split", target, number, LocalRows(local).count()):
            keys.drop("split", "The file has no more rows.")
        keys.decide("split", "Every row is trained on. For fewer, set fraction or data.max_tokens.")
    if split == "train" and (files or local):
        keys.drop("split", "Every row of the files is read.")
    if "path" in keys.remaining():
        import_source(keys, target, "path", "name", "split")
    if keys.draft.get(f"{target}.hub"):
        keys.map("revision", f"{target}.hub.revision")
        if first:
            keys.draft.put(f"{target}.hub.split", split)
    keys.decide("name split", "Left out: every row of the files is read.")
    keys.decide("shards shards_idx skip", "Left out, so every row is read. See fraction.")
    keys.drop("ds_type", "A file's format is recognized.")
    keys.drop("trust_remote_code", "Loading scripts never run.")


def _template(keys: Keys, sets: list[Keys], layouts: list[Layout], choices: Choices) -> None:
    """A data set may have its own, but a recipe has one."""
    owners = [
        each if "chat_template" in each or "chat_template_jinja" in each else keys
        for each, layout in zip(sets, layouts, strict=True)
        if layout == "turns"
    ]
    names = {_template_name(each) for each in owners}
    names |= {each for each in layouts if each in _WRITTEN_OUT}
    texts = {each.text("chat_template_jinja") for each in owners if "jinja" in names}
    if len(names) > 1 or len(texts) > 1:
        what = f"several chat templates in one training ({', '.join(sorted(names))})"
        raise keys.refusal("datasets", what, "Give all data sets the same.")
    (name,) = names
    if not owners:
        template = templates.llama3() if name == "llama3" else _WRITTEN_OUT[name]
        keys.draft.default("data.chat_template", template, "As the data set's type writes it.")
    for each in owners:
        if name in _WRITTEN_OUT:
            templates.write_out(each, "chat_template", _WRITTEN_OUT[name])
        elif name == "jinja":
            file = find(keys.draft, choices, each.text("chat_template_jinja"))
            each.map(
                "chat_template_jinja", "data.chat_template", file and from_project(file, choices)
            )
            each.merge("chat_template", "data.chat_template")
        elif name == "tokenizer_default":
            each.drop("chat_template", "The model's own is the default.")
        each.decide(
            "chat_template",
            "The model's own chat template is used, which may differ or be missing. For Axolotl's, "
            "name its file from axolotl/utils/chat_templates/templates/ as data.chat_template.",
        )
    if owners:
        keys.map("chat_template_kwargs", "data.chat_template_kwargs")


def _template_name(keys: Keys) -> str:
    return keys.text(
        "chat_template", "jinja" if "chat_template_jinja" in keys else "tokenizer_default"
    )


def _tokens(keys: Keys, objective: str, has_turns: bool) -> None:
    special = keys.section("special_tokens")
    special.drop("pad_token unk_token", "It is never trained on.")
    if has_turns:
        special.decide(
            "eos_token",
            "Left out: the tokenizer keeps its own end token, also where a template writes "
            "eos_token, and gets no new one. See how a turn ends in weightline preview.",
        )
    elif objective != "pretrain":
        special.map("eos_token", "train.eos_token")
    other = "Left out: the model's tokenizer is used as it is. Name another as tokenizer.from."
    special.decide(special.remaining(), other)
    keys.decide_if_on("tokens added_tokens_overrides", other)
    keys.drop("eot_tokens", "The tokens that end a turn are found from the chat template.")


def _long_rows(keys: Keys, sets: list[Keys], objective: str) -> None:
    key = "excess_length_strategy"
    if objective == "pretrain":
        keys.drop(key, "Long documents go on in the next sequence.")
    elif objective == "reward" and all(each.get("type") == BRADLEY_TERRY for each in sets):
        keys.drop(key, "Axolotl cut these pairs whatever it says, as weightline does.")
    elif objective == "grpo" or keys.get(key) == "truncate":
        keys.drop(key, "weightline does the same.")
    else:
        keys.map(key, "data.long_rows", "drop")
        keys.draft.default("data.long_rows", "drop", DEFAULT)
