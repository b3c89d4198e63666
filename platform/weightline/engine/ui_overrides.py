"""What a trial from the Dagster UI may change. The UI has no login, so all else is refused.

Numbers, switches and plain words can tune a training. They can't name a command, a module, a kernel
or a file, also where an outside trainer's command puts them into a shell.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from weightline.base.errors import InputError, raise_together
from weightline.engine.project import Project
from weightline.ml.objectives import OBJECTIVES
from weightline.recipe.overrides import Overrides
from weightline.recipe.recipe import Recipe
from weightline.recipe.train import plain_type, trainer_keys

Check = Callable[[Any], bool]

_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float)


def _is_switch(value: Any) -> bool:
    return value is None or type(value) is bool


def _is_word(value: Any) -> bool:
    return _is_switch(value) or (isinstance(value, str) and bool(_WORD.fullmatch(value)))


def _each(check: Check) -> Check:
    return lambda value: all(map(check, value if isinstance(value, list) else [value]))


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _keys(section: str, names: str, check: Check) -> dict[str, Check]:
    return {f"{section}.{name}": check for name in names.split()}


ALLOWED_KEYS: dict[str, Check] = {
    **_keys("data", "validation max_tokens validation_max_tokens max_dropped", _is_number),
    "data.system_prompt": _is_text,
    "tokenizer.vocab_size": _is_number,
    "model.depth": _is_number,
    "model.dtype": _is_word,
    "model.attn_implementation": lambda value: value in ("eager", "sdpa"),
    **_keys(
        "model.config",
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
        "head_dim max_position_embeddings vocab_size n_embd n_layer n_head n_inner n_positions "
        "rope_theta initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop",
        _is_number,
    ),
    "model.config.tie_word_embeddings": _is_switch,
    "train.global_batch_size": _is_number,
    **_keys(
        "train",
        "packing assistant_only_loss bf16 fp16 tf32 gradient_checkpointing full_determinism "
        "activation_checkpointing eval_on_start logging_first_step disable_dropout "
        "use_weighting mask_truncated_completions log_completions",
        _is_switch,
    ),
    **_keys(
        "train",
        "objective optim lr_scheduler_type scale_rewards importance_sampling_level "
        "f_divergence_type",
        _is_word,
    ),
    "train.loss_type": _each(_is_word),
    "train.loss_weights": _each(_is_number),
    **_keys(
        "train.lr_scheduler_kwargs",
        "min_lr min_lr_rate min_lr_ratio num_cycles num_decay_steps num_stable_steps power lr_end",
        _is_number,
    ),
    "train.lora": lambda value: value in (None, {}),
    **_keys("train.lora", "r lora_alpha lora_dropout", _is_number),
    **_keys("train.lora", "use_rslora use_dora", _is_switch),
    **_keys("train.lora", "bias init_lora_weights", _is_word),
    **_keys("train.lora", "target_modules exclude_modules modules_to_save", _each(_is_word)),
    "compute.micro_batch_size": lambda value: value == "auto" or _is_number(value),
    **_keys("evaluate", "limit max_new_tokens", _is_number),
    "evaluate.prompts": _each(_is_text),
}


def check_ui_overrides(project: Project, name: str, overrides: Overrides) -> None:
    """Call it before the overrides are applied: loading a recipe may already read files."""
    allowed = ALLOWED_KEYS | _trainers_numbers() | _of_recipe(project, project.recipe(name))
    problems = []
    for key, value in (leaf for each in overrides.assignments() for leaf in _leaves(*each)):
        if key not in allowed:
            problems.append(f"overrides: {key} can't be set from the Dagster UI.")
        elif not allowed[key](value):
            problems.append(f"overrides: {key} can't be given that value from the Dagster UI.")
    if problems:
        problems.append(
            "From there, a trial may change numbers, switches and choices, such as "
            f"train.learning_rate. For anything else, use `weightline run {name} --set KEY=VALUE`."
        )
    raise_together(problems)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A section's value is merged key by key, so each of its keys is judged."""
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value


def _trainers_numbers() -> dict[str, Check]:
    return {
        f"train.{key}": _is_number
        for objective in OBJECTIVES.values()
        for key, annotation in trainer_keys(objective).items()
        if plain_type(annotation) in (int, float)
    }


def _of_recipe(project: Project, recipe: Recipe) -> dict[str, Check]:
    """The numbers that it has of its own, and the data that the project names."""
    own = recipe.train.trainer_arguments.items()
    keys = [f"train.{key}" for key, value in own if type(value) in (int, float)]
    for name in recipe.train.rewards:
        keys += [f"train.rewards.{name}", f"train.rewards.{name}.weight"]
    for name in recipe.evaluate.tasks:
        keys += [f"evaluate.tasks.{name}.limit", f"evaluate.tasks.{name}.shots"]
    for index in range(len(recipe.data.mixture) if recipe.data else 0):
        keys += [f"data.mixture.{index}.weight", f"data.mixture.{index}.fraction"]

    def is_named(value: Any) -> bool:
        return value in list(_named_files(project, recipe))

    files = _keys("data", "files validation_files", _each(is_named))
    return dict.fromkeys(keys, _is_number) | files


def _named_files(project: Project, recipe: Recipe) -> Iterator[str]:
    """Those of the recipes that exclude nothing which this one would read."""
    excluded = set(recipe.data.exclude if recipe.data else [])
    for name in project.recipe_names():
        try:
            data = project.recipe(name).data
        except InputError:
            continue
        if data and set(data.exclude) <= excluded:
            yield from data.validation_files
            yield from (entry for source in data.sources for entry in source.files)
