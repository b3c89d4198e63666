"""The trainer's optimizers that come from a library which may not be installed."""

import re
from collections.abc import Iterator

from weightline.base.errors import how_to_add_extra
from weightline.job.requirements import Requirement

_OF_BITSANDBYTES = re.compile(r"^paged_|^lion_|^ademamix|bnb|(?<!torch)_8bit")
# The start of an optimizer's name, with its module and the package that has it.
_OF_OTHERS = {
    "adamw_torch_4bit": ("torchao", "torchao"),
    "adamw_torch_8bit": ("torchao", "torchao"),
    "apollo": ("apollo_torch", "apollo-torch"),
    "galore": ("galore_torch", "galore-torch"),
    "grokadamw": ("grokadamw", "grokadamw"),
    "schedule_free": ("schedulefree", "schedulefree"),
    "stable_adamw": ("optimi", "torch-optimi"),
}


def is_of_bitsandbytes(optimizer: str | None) -> bool:
    return bool(_OF_BITSANDBYTES.search(optimizer or ""))


def optimizer_requirements(optimizer: str | None) -> Iterator[Requirement]:
    fixes = {
        module: f"Run: pip install {package}."
        for start, (module, package) in _OF_OTHERS.items()
        if (optimizer or "").startswith(start)
    }
    if is_of_bitsandbytes(optimizer):
        fixes["bitsandbytes"] = how_to_add_extra("qlora")
    for module, fix in fixes.items():
        yield Requirement(
            asked_by=f"the optimizer {optimizer}",
            modules=[module],
            fix=f"{fix} Or remove train.optim, to train with the default one.",
        )
