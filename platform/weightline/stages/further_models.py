"""The models that a training reads beside the one that it trains."""

from weightline.job.stage import Role
from weightline.recipe.recipe import Recipe


def further_inputs(recipe: Recipe) -> dict[str, Role]:
    """Another recipe's export, or else what this recipe's stage of that name has fetched."""
    return {
        name: Role("hf_export", each.link.name) if each.link else Role(name)
        for name, each in recipe.further_models.items()
    }
