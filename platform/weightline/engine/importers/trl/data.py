"""Data sets, mixtures and templates."""

from weightline.engine.importers.draft import Keys
from weightline.recipe.data import DEFAULT_VALIDATION

_FILE_LOADERS = ("json", "csv", "parquet", "text")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")
_SINGLE = "dataset_name dataset_config dataset_train_split dataset_split"
_OF_OPEN_R1 = ("chat_template", "system_prompt", "dataset_prompt_column")
LOCAL = "Paths start at the project's folder. See that this one leads to the file from there."


def import_data(keys: Keys, objective: str) -> None:
    if "dataset_mixture" in keys:
        _mixture(mixture := keys.section("dataset_mixture"))
        mixture.drop("seed", "Other rows are picked than in the original, whatever the seed.")
    elif keys.items("datasets"):
        _mixture(keys)
    elif "dataset_mixer" in keys:
        _mixer(keys)
    elif "dataset_name" in keys:
        split = "dataset_train_split" if "dataset_train_split" in keys else "dataset_split"
        import_source(keys, "data", "dataset_name", "dataset_config", split)
    else:
        raise keys.error("dataset_name", "is missing. Add the data set to train on.")
    keys.drop(_SINGLE, "The mixture takes its place.")

    if str(keys.get("eval_strategy", keys.get("evaluation_strategy"))) in ("steps", "epoch"):
        question = "Left out. To evaluate on this split, name its files as data.validation_files."
        keys.decide("dataset_test_split", question)
    keys.drop("dataset_test_split", "The original did not evaluate.")
    note = "This share of the rows is held out to evaluate the model. The original trained on it."
    keys.draft.default("data.validation", DEFAULT_VALIDATION, note, fate="decide")

    keys.map("chat_template", "data.chat_template")
    if str(keys.get("chat_template_path")).lower().endswith((".jinja", ".j2")):
        keys.map("chat_template_path", "data.chat_template", note=LOCAL, fate="decide")
    keys.decide("chat_template_path", "Left out. Give that model's template as data.chat_template.")
    # open-r1's grpo, which has these keys, makes a user's message of every prompt.
    makes_turns = objective == "grpo" and any(map(keys.get, _OF_OPEN_R1))
    if keys.draft.get("data.chat_template") and not makes_turns:
        note = "TRL gives the template only to rows of messages, and keeps strings plain."
        keys.draft.default("data.plain_prompts", True, note)
    if objective == "grpo":
        keys.map("system_prompt", "data.system_prompt")
        # open-r1 makes it a user's message, as a question is and a plain prompt is not.
        keys.map("dataset_prompt_column", "data.columns.question")
    keys.drop("system_prompt", f"In {objective} it reached only the benchmarks, not the training.")
    if keys.get("dataset_text_field") == "text":
        keys.drop("dataset_text_field", "A column of that name is recognized.")
    column = "messages" if keys.get("dataset_text_field") == "messages" else "text"
    keys.map("dataset_text_field", f"data.columns.{column}")


def import_source(keys: Keys, target: str, name_key: str, config_key: str, split_key: str) -> None:
    name, files = str(keys.get(name_key)), keys.get("data_files")
    if name in _FILE_LOADERS and files:
        keys.drop([name_key], "A file's format is recognized.")
        if isinstance(files, dict):
            split = str(keys.get(split_key, "train"))
            keys.merge([split_key], f"{target}.files")
            if split not in files:
                raise keys.error("data_files", f"has no split {split}. Add it.")
            files = files[split]
        keys.map("data_files", f"{target}.files", files, LOCAL, fate="decide")
    elif (
        name.startswith((".", "/", "~"))
        or name.lower().endswith(_FILE_SUFFIXES)
        or name.count("/") > 1
    ):
        keys.map(name_key, f"{target}.files", note=LOCAL, fate="decide")
    else:
        keys.map(name_key, f"{target}.hub.name")
        keys.map(config_key, f"{target}.hub.config")
        if "[" in (split := str(keys.get(split_key))):
            note = "Its slice is left out. A mixture's fraction keeps a share of a split."
            keys.map(split_key, f"{target}.hub.split", split.split("[")[0], note, fate="decide")
        keys.map(split_key, f"{target}.hub.split")
    keys.decide([config_key, split_key], "Left out: every row of the files is read.")


def _mixture(keys: Keys) -> None:
    if not (parts := keys.sections("datasets")):
        raise keys.error("datasets", "is missing. List the data sets to mix.")
    keys.draft.put("data.mixture", [{} for _ in parts])
    for index, part in enumerate(parts):
        target = f"data.mixture.{index}"
        if "id" in part:  # As open-r1 has it.
            import_source(part, target, "id", "config", "split")
        elif "path" in part:
            import_source(part, target, "path", "name", "split")
        else:
            raise part.error("id", "is missing. Name the data set.")
        _fraction(part, "weight", target)
        part.map("fraction", f"{target}.weight", note="A share of the mixture.")
        part.drop("columns", "Rows are recognized by their columns; data.columns settles doubts.")
    if keys.number("test_split_size") < 1:
        keys.map("test_split_size", "data.validation")
    keys.decide("test_split_size", "Left out: it counts rows. Set data.validation to their share.")


def _mixer(keys: Keys) -> None:
    """The alignment handbook's first form: names with fractions, and splits told by their names."""
    split = next((each for each in keys.items("dataset_splits") if "train" in str(each)), "train")
    names = (mixer := keys.section("dataset_mixer")).remaining()
    keys.draft.put("data.mixture", [{"hub": {"name": name, "split": split}} for name in names])
    for index, name in enumerate(names):
        _fraction(mixer, name, f"data.mixture.{index}")
    keys.merge("dataset_splits", "data.mixture", "Only the first training split.")


def _fraction(keys: Keys, key: str, target: str) -> None:
    if keys.number(key) > 1:
        keys.decide([key], "Left out: it is the fraction to keep, which can't be above 1.")
    keys.map(key, f"{target}.fraction", note="The share of this source that is kept.")
