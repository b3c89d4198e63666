"""docs/reference/families.md: the model families, from those that the tests tune and export."""

from manual.reference.markdown import table

_START = """\
<!-- Generated from tests/support/families.py by `make reference`. -->

# Model families

A tiny random model of each family is tested through SFT, with and without LoRA, to an
[export](recipe.md#export). Other causal language models of transformers take the same path. Models
that also read pictures or sound are tuned on text.

"""


def page() -> str:
    from support.families import FAMILIES  # It imports torch.

    rows = [
        [
            family,
            f"`{model_class}`",
            "yes" * ("experts" in str(config)),
            "yes" * ("vision_config" in config),
        ]
        for family, (model_class, config) in FAMILIES.items()
    ]
    headings = ["family", "class", "LoRA adapts its experts", "keeps its vision tower"]
    return f"{_START}{table(headings, rows)}\n"
