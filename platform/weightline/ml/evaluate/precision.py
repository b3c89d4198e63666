"""The precision that a model is scored in, and what of it is keyed. It needs no torch.

A GPU scores in the export's own precision, as a server would run it, and a CPU in `model.dtype`.
Only a precision other than `model.dtype` is in the key.
"""

from collections.abc import Callable

from weightline.job.stage import PlanContext
from weightline.store.manifest import Manifest

_PRECISIONS = ("float32", "bfloat16", "float16")


def precision_of(evaluation: Manifest) -> str | None:
    """None for a user's command."""
    params = evaluation.params
    return params.get("precision") or (params.get("loading") or {}).get("dtype")


def keyed_precision(
    usual: str,
    exported: Callable[[], str | None],
    stored: Callable[[str | None], Manifest | None],
    context: PlanContext,
) -> str | None:
    """`usual` is `model.dtype`, and `stored` finds the evaluation with a precision in its key."""
    if context.original:  # A champion or a parent is scored as the model that it is compared with.
        return context.original.params.get("precision")
    if (served := exported()) == usual or served not in _PRECISIONS:
        return None
    # Either is a right score, so a change of machines scores nothing again. The first one stays,
    # although a later comparison may add the other.
    if found := [each for each in map(stored, (None, served)) if each]:
        return min(found, key=lambda each: each.made.at).params.get("precision")
    gpu = context.gpu()
    return served if gpu and (gpu.has_bf16 or served != "bfloat16") else None
