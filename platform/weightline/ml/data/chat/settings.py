"""What a recipe, and the model that it starts from, say about its rows. `plan` imports this."""

import re
from pathlib import Path
from typing import Any

from weightline.job.stage import Params
from weightline.ml.data.readers.text import read_text
from weightline.ml.data.sources.local import locate
from weightline.ml.models.context_length import DEFAULT_MAX_LENGTH, LIMIT_KEYS, length_within
from weightline.ml.models.dimensions import DEFAULT_ARCHITECTURE
from weightline.recipe.data import Data
from weightline.recipe.library_names import architecture_defaults
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import Manifest, StoredFile

DEFAULT_TEMPLATE = "default"
"""As `data.chat_template`, it asks for weightline's own."""

_OTHER_SPELLINGS = ("n_positions", "context_length")
_JINJA = re.compile(r"\{[{%]")
_LARGEST_TEMPLATE = 1_000_000


class Purpose(Params):
    """What rows are read for."""

    objective: str
    prompts_are_turns: bool = False
    """A lone string is a user's message. That changes no text, so a tokenizer can do without."""
    reward_columns: dict[str, list[str]] = {}
    is_rendered_again: bool | None = None
    """A reward model lays each prompt out anew, so it needs all that a template is given."""


class ExampleParams(Purpose):
    max_length: int
    max_dropped: float
    chat_template: str | None
    """Its text, wherever that came from."""
    chat_template_kwargs: dict[str, Any] | None = None
    system_prompt: str | None
    eos_token: str | None
    assistant_only_loss: bool
    packing: bool
    drops_long_rows: bool | None = None


def example_params(recipe: Recipe, purpose: Purpose, max_length: int) -> ExampleParams:
    assert recipe.data
    return ExampleParams(
        objective=purpose.objective,
        reward_columns=purpose.reward_columns,
        is_rendered_again=purpose.is_rendered_again,
        prompts_are_turns=asks_for_conversations(recipe.data),
        max_length=max_length,
        drops_long_rows=recipe.data.long_rows == "drop" or None,
        chat_template=given_template(recipe),
        chat_template_kwargs=recipe.data.chat_template_kwargs or None,
        **recipe.data.model_dump(include={"max_dropped", "system_prompt"}),
        **recipe.train.model_dump(include={"eos_token", "assistant_only_loss", "packing"}),
    )


def asks_for_conversations(data: Data) -> bool:
    is_for_chat = data.system_prompt or data.chat_template or data.chat_template_kwargs
    return bool(is_for_chat) and not data.plain_prompts


def given_template(recipe: Recipe) -> str | None:
    """The text of `data.chat_template`, which is either Jinja or the name of a file of it."""
    if not recipe.data or not (text := recipe.data.chat_template):
        return None
    if text == DEFAULT_TEMPLATE and not (recipe.root / text).is_file():
        return text
    if not _JINJA.search(text):
        text = _template_file(recipe, text)
    import jinja2

    from weightline.ml.data.chat.renderer import Template

    try:
        Template(text, f"{recipe.place('data.chat_template')}: data.chat_template").check()
    except jinja2.TemplateError as error:
        joint = " " if str(error).startswith("on its line") else ": "
        problem = f"is not valid Jinja{joint}{str(error).rstrip('.')}. Correct it."
        raise recipe.error("data.chat_template", problem) from None
    return text


def _template_file(recipe: Recipe, name: str) -> str:
    try:
        path: Path = locate(recipe.root, name)
        fits = path.is_file() and path.stat().st_size <= _LARGEST_TEMPLATE
    except (OSError, ValueError):
        fits = False
    if not fits:
        problem = "which is neither Jinja nor a file of at most 1 MB. Correct it"
        raise recipe.error(
            "data.chat_template",
            f"is {name[:80]}, {problem}; relative paths start at the project's folder.",
        )
    return "".join(read_text(path, StoredFile(path="template.txt", size=0, source=name), None))


def example_length(recipe: Recipe, tokenizer: Manifest) -> int:
    """The most tokens in an example."""
    first = recipe
    while parent := first.parent:
        first = parent
    context = tokenizer.details.get("context", {}) if first.model.source else _context_of(first)
    return length_within(recipe, context)


def _context_of(recipe: Recipe) -> dict[str, Any]:
    """Of a model with random weights."""
    model = recipe.model
    defaults = architecture_defaults(model.architecture or DEFAULT_ARCHITECTURE)
    for key in (*_OTHER_SPELLINGS, *LIMIT_KEYS):
        if defaults.get(key, "").isdigit():
            given = model.config.get(key, model.config.get("max_position_embeddings"))
            limit = given or (DEFAULT_MAX_LENGTH if model.depth else int(defaults[key]))
            if isinstance(limit, int) and limit > 0:
                fixed_by = None if "rope_parameters" in defaults else key
                return {"max_length": limit, "max_length_key": fixed_by}
    return {}
