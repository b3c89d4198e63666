"""Records which experts a mixture chose, and has another run break its near ties the same way.

Where two experts score nearly alike, rounding decides between them, and the token's logits then
differ by far more than rounding. That is no fault of the weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Routing(TorchFunctionMode):
    """Routers have no interface in common, but they choose with `topk`."""

    def __init__(self, earlier: Sequence[torch.Tensor], rounding: Callable[[], float]) -> None:
        """`rounding` gives the share of the scores' spread by which two runs may differ."""
        super().__init__()
        self._earlier, self._rounding = iter(earlier), rounding
        self.choices: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk) or not args:
            return result
        scores, earlier = args[0], next(self._earlier, None)
        self.choices.append(result.indices.cpu().contiguous().clone())
        is_by_last_dimension = scores.shape[:-1] == result.indices.shape[:-1]
        if earlier is None or earlier.shape != result.indices.shape or not is_by_last_dimension:
            return result
        if earlier.max() >= scores.shape[-1]:
            return result
        earlier = earlier.to(scores.device)
        is_tie = self._is_near_tie(scores.float(), result.indices, earlier)
        chosen = torch.where(is_tie, earlier, result.indices)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))

    def _is_near_tie(
        self, scores: torch.Tensor, own: torch.Tensor, earlier: torch.Tensor
    ) -> torch.Tensor:
        """For each token, whether its own choice is better only by what rounding explains."""
        ours, theirs = (scores.gather(-1, each).sort().values for each in (own, earlier))
        # Some routers put minus infinity in the place of the groups that they have ruled out.
        finite = scores.where(scores.isfinite(), torch.nan)
        spread = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True)
        spread = spread.maximum(spread.nanmean())  # A token whose scores all tie is rounded too.
        return (ours - theirs <= self._rounding() * spread.sqrt()).all(-1, keepdim=True)
