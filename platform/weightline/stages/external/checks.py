"""What is wrong with a recipe's commands, found before anything is built."""

import re
from collections.abc import Iterator

from weightline.base.errors import suggest
from weightline.base.secrets import secret_values
from weightline.ml.data.sources.local import locate
from weightline.ml.train.settings import is_option
from weightline.recipe.compute import AUTO_STRATEGY
from weightline.recipe.recipe import Recipe
from weightline.stages.external import files, stage_selection
from weightline.stages.external.adapters import adapter_named
from weightline.stages.external.invocation import BATCH_VALUES, MACHINE_VALUES, OWN_PLACES
from weightline.stages.external.request import ROLES, STAGES, Written, recipe_values, size_of
from weightline.stages.external.words import misdirects_arguments, unknown_placeholders

# Stands in for the dataset's size, to learn whether the steps will be known once it is built.
_SOME_TOKENS = 10**9
# They count steps and tokens even for a trainer that is not told them.
_ALSO_FOR_US = ("max_steps", "global_batch_size", "max_length")
_WRITTEN_SECRET = re.compile(
    r"""(?<![^\s'"])(?P<name>(--)?([\w-]*[_-])?(api[_-]?key|(secret|access)[_-]key|secret|password"""
    r"|(hf|hub|auth|access|api|github)[_-]token)|--token)"
    r"""(?(2)[= ]|=)["']?[^\s$`{/"'-][^\s"']{7}""",
    re.IGNORECASE,
)
_SUPPLIED_BY = {
    "data": "data.files",
    "corpus": "data.files",
    "tokenizer": "data.files or tokenizer.from",
    "init": "model.from, model.command, or model.architecture with a tokenizer",
    "weights": "data.files",
    "checkpoint": "data.files",
    "export": "export.command",
    "depth": "model.depth",
    "partition": "partitions",
    **{name: f"train.{name}" for name in ("max_steps", "global_batch_size", "max_length")},
    **{name: f"train.{name}" for name in ("learning_rate", "eval_steps", "num_train_epochs")},
    **dict.fromkeys(BATCH_VALUES, "train.global_batch_size"),
}


def command_problems(recipe: Recipe, written: Written) -> Iterator[str]:
    if not written.command:
        return
    missing = []
    if written.source:
        missing = list(files.source_problems(recipe, written.source_key, written.source))
    yield from missing or _script_problems(recipe, written)
    for name in written.input_names(recipe):
        yield from files.input_problems(recipe, name)
    yield from _placeholder_problems(recipe, written)


def trainer_problems(recipe: Recipe) -> Iterator[str]:
    train, adapter = recipe.train, adapter_named(recipe.train.adapter)
    yield from adapter.problems(recipe)
    yield from command_problems(recipe, Written.of(recipe, "train"))
    # Or unequal trials and points of a sweep would all be the same training.
    yield from (text for key, text in _ignored_keys(recipe).items() if _is_varied(recipe, key))
    program = misdirects_arguments(train.command or [])
    if (train.arguments or adapter.passes_steps) and program:
        problem = f'ends with {program}, which would get the arguments. Put "$@" after the trainer.'
        yield recipe.problem("train.command", problem)
    taken = {name for name, stage in ROLES.items() if stage not in stage_selection.left_out(recipe)}
    taken |= {*OWN_PLACES, *MACHINE_VALUES, *BATCH_VALUES, "weights", "checkpoint", "export"}
    for name in train.inputs:
        if name in taken or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            why = "a placeholder already" if name in taken else "not made of letters, digits and _"
            yield recipe.problem(f"train.inputs.{name}", f"has a name that is {why}. Rename it.")
    is_told = adapter.passes_steps or train.names("max_steps")
    if recipe.data_fraction < 1 and not (is_told and size_of(recipe, _SOME_TOKENS).steps):
        fix = "Set train.max_steps" + ("." if is_told else ", and put {max_steps} into it.")
        yield recipe.problem("train.command", f"can't be shortened by --data-fraction. {fix}")
    if recipe.tokenizer.vocab_size and stage_selection.inherits_tokenizer(recipe):
        problem = "trains a new tokenizer, but the weights of model.from bring theirs. Remove it."
        yield recipe.problem("tokenizer.vocab_size", problem)
    continues = recipe.partitions and recipe.partitions.continue_from
    has_hf_init = "init_checkpoint" not in stage_selection.left_out(
        recipe
    ) and not stage_selection.has_own_init(recipe)
    if continues and not (has_hf_init and stage_selection.exports(recipe)):
        problem = "needs a trainer that starts from a transformers {init} and exports. Remove it."
        yield recipe.problem("partitions.continue_from", problem)


def ending_problems(recipe: Recipe) -> Iterator[str]:
    """Of what follows the training, whoever trains."""
    if recipe.release and not stage_selection.exports(recipe):
        yield recipe.problem(
            "release", f"needs an export, but {stage_selection.why_no_export(recipe)}"
        )
    if recipe.release and recipe.release.no_worse_than and recipe.evaluate.command:
        problem = "would have evaluate.command score other models. Use release.require."
        yield recipe.problem("release.no_worse_than", problem)


def unused_keys(recipe: Recipe) -> Iterator[str]:
    """Warnings. A recipe may have inherited these keys from one that does use them."""
    evaluate = recipe.evaluate
    for key, problem in _ignored_keys(recipe).items():
        if key not in _ALSO_FOR_US:
            yield problem
    if "strategy" in recipe.compute.model_fields_set and recipe.compute.strategy != AUTO_STRATEGY:
        problem = "does not reach an outside trainer. Set it in train.command."
        yield recipe.problem("compute.strategy", problem)
    if "evaluation" in stage_selection.left_out(recipe) and evaluate.model_fields_set:
        yield recipe.problem("evaluate", f"is left out: {stage_selection.why_no_export(recipe)}")


def refuse_written_secrets(recipe: Recipe, written: Written) -> None:
    """Only before building: what is stored already stays of use."""
    words = [*written.command, *written.arguments]
    keys = recipe.train.trainer_arguments if written.section == "train" else {}
    text = " ".join([*words, *(f"{key}={value}" for key, value in keys.items())])
    found = _WRITTEN_SECRET.search(text)
    if found or secret_values({"command": text}):
        raise recipe.error(
            written.key,
            f"is given {'the value of ' + found['name'] if found else 'a URL with a password'}, "
            "which would be saved in the store. Have it read a variable, and name that in the "
            "cluster's secrets.",
        )


def _ignored_keys(recipe: Recipe) -> dict[str, str]:
    named = {name for section in STAGES for name in Written.of(recipe, section).named}
    return {
        key: recipe.problem(f"train.{key}", f"does not reach the trainer. {fix}")
        for key, fix in sorted(adapter_named(recipe.train.adapter).ignored_keys(recipe).items())
        if key in recipe.train.model_fields_set - named
    }


def _is_varied(recipe: Recipe, key: str) -> bool:
    return recipe.is_varied(f"train.{key}") and not is_option(key)


def _placeholder_problems(recipe: Recipe, written: Written) -> Iterator[str]:
    size, stages = size_of(recipe, _SOME_TOKENS if recipe.data else None), written.consumes(recipe)
    known = {*OWN_PLACES, *MACHINE_VALUES, *recipe.train.inputs, *recipe_values(recipe, size)}
    known |= {name for name in written.named & written.may_name() if ROLES[name] in stages}
    if written.section == "train" and size.global_batch_size:
        known |= set(BATCH_VALUES)
    if written.section == "model" and recipe.model.source:
        known.add("init")
    if recipe.partitions:
        known.add("partition")
    later = ROLES.keys() - written.may_name() - {"init"}
    for name in sorted((written.named - known) & _SUPPLIED_BY.keys()):
        if name in later or (name in BATCH_VALUES and written.section != "train"):
            fix = "which this command can't have. Remove it."
        elif name == "init" and written.section == "model":
            fix = "which here is model.from. Add that, or write to {output}."
        else:
            fix = f"but the recipe has none. Add {_SUPPLIED_BY[name]}."
        yield recipe.problem(written.key, f"has {{{name}}}, {fix}")
    choices = known | written.may_name()
    for name in unknown_placeholders(written.command, choices | _SUPPLIED_BY.keys()):
        hint = f"{suggest(name, choices)} For plain braces, write {{{{{name}}}}}."
        yield recipe.problem(written.key, f"has {{{name}}}, which is no placeholder. {hint}")


def _script_problems(recipe: Recipe, written: Written) -> Iterator[str]:
    """Only the first script is surely there before the command runs."""
    script = next((w for w in written.command if re.fullmatch(r"[\w./-]+\.(py|sh)", w)), None)
    if script is None or script.startswith("/") or "-c" in written.command[:2]:
        return
    is_on_path = script == written.command[0] and "/" not in script
    if written.source and not (locate(recipe.root, written.source) / script).is_file():
        if not is_on_path:
            problem = f"runs {script}, which is not in {written.source}. Name it from there."
            yield recipe.problem(written.key, problem)
    elif not written.source and not is_on_path:
        fix = f"Set {written.source_key} to the folder that holds it."
        yield recipe.problem(written.key, f"runs {script}, which no worker would have. {fix}")
