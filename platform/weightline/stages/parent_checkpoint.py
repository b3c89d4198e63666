"""The checkpoint that `model.from: recipe:NAME@STEP` starts from, for either back end."""

from weightline.job.saved_weights import training_key_of
from weightline.recipe.recipe import Recipe
from weightline.runtime.pruning import complete_checkpoints, newest_checkpoint
from weightline.store.manifest import Manifest, StoredFile
from weightline.store.store import Store


def saved_files(
    recipe: Recipe, weights: Manifest, store: Store
) -> tuple[list[StoredFile], str | None]:
    """Those of the checkpoint that `model.from` names, or else why there are none."""
    assert recipe.model.parent
    parent, step = recipe.model.parent
    key = training_key_of(weights)
    if step and (checkpoint := newest_checkpoint(store, key, step)):
        return checkpoint.files, None
    saved = dict.fromkeys(each.step for each in complete_checkpoints(store, key))
    remaining = ", ".join(map(str, saved))
    choices = (
        f"The steps that remain: {remaining}. Name one, or use" if saved else "None remain. Use"
    )
    problem = (
        f"names step {step}, but {parent} has no checkpoint of it. "
        f"{choices} recipe:{parent} for the finished model."
    )
    return [], recipe.problem("model.from", problem)
