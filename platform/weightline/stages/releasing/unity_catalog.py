"""What Databricks' Unity Catalog demands of a model's name and tags, beyond what MLflow does."""

import re
from collections.abc import Collection, Iterator, Mapping

from weightline.base.hashing import fingerprint
from weightline.recipe.recipe import Recipe

# It takes 50. Some are left for rollbacks and for people.
_MOST_TAGS = 45
_LONGEST_KEY, _LONGEST_VALUE = 255, 1000


def problems(recipe: Recipe) -> Iterator[str]:
    if re.search(r"[\s.']", recipe.name):
        yield recipe.problem(
            "release",
            "needs a name that Unity Catalog takes. Rename the recipe, without dots, spaces or '.",
        )
    elif recipe.project.registered_name(recipe.name) == recipe.name:
        yield recipe.problem(
            "release",
            "needs a place in Unity Catalog. In weightline.yaml, add "
            "`mlflow: {models_in: CATALOG.SCHEMA}`.",
        )


def tag_key(key: str) -> str:
    """Dots and slashes only part a key's words. Other changes add a hash, so two never meet."""
    plain = re.sub("[./]", "_", key)
    safe = re.sub("[-,=:]", "_", plain).strip()
    return plain if safe == plain else f"{safe[: _LONGEST_KEY - 9]}_{fingerprint(key)[:8]}"


def fitting_tags(tags: Mapping[str, str], present: Collection[str] = ()) -> dict[str, str]:
    """The first ones for which a version has room, beside those that are `present`."""
    fitting, keys = {}, set(present)
    for name, value in tags.items():
        if (key := tag_key(name)) in keys or len(keys) < _MOST_TAGS:
            keys.add(key)
            fitting[key] = value[:_LONGEST_VALUE].strip()
    return fitting
