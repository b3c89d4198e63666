"""Which steps two trainings share, if they differ only in their length. It needs no torch.

The order of samples never depends on the length, every batch is whole, and nothing stops early.
That leaves the learning rate, and optimizers or DeepSpeed files with a schedule of their own.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

_STABLE_THEN_DECAYING = "warmup_stable_decay"
_OF_ANY_LENGTH = ("constant", "constant_with_warmup", "inverse_sqrt")
_DECAYING_AFTER_WARMUP = ("linear", "cosine")
_KEYWORDS, _DECAY = "lr_scheduler_kwargs", "num_decay_steps"
# Others are told the length, or keep a schedule or an average of their own.
_PLAIN_OPTIMIZER = re.compile(r"muon|sgd|adafactor|adagrad|(paged_)?(adamw|lion|rmsprop)(_\w+)?")
_WOULD_SHARE = "lr_scheduler_type: warmup_stable_decay or constant_with_warmup"
_WHOLE_WARMUP = "warmup_steps as a number of steps"


@dataclass(frozen=True)
class Schedule:
    steps: int
    arguments: Mapping[str, Any]
    """The trainer's."""
    deepspeed: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> Self:
        return cls(params["max_steps"], params["arguments"], params.get("deepspeed"))

    def shared_with(self, other: "Schedule") -> int:
        """The last step whose checkpoint is the same in both. It holds the next step's rate too."""
        is_alike = without_length(self.arguments) == without_length(other.arguments)
        if not is_alike or self.deepspeed != other.deepspeed or self.warmup != other.warmup:
            return 0
        return min(self.settled, other.settled)

    @property
    def step_to_keep(self) -> int:
        """The one that any longer training would go on from, or 0 if it is not worth a save."""
        return 0 if self.why_it_shares_little else self.settled

    @property
    def why_it_shares_little(self) -> str | None:
        """With the fix. None for a schedule that a longer training can go on with."""
        if own := self._own_schedule:
            return f"{own}. Without it, {_WOULD_SHARE} would let a longer training go on"
        if self._kind not in (*_OF_ANY_LENGTH, _STABLE_THEN_DECAYING):
            fix = f"{_WOULD_SHARE}, and {_WHOLE_WARMUP}," if self._is_ratio else f"{_WOULD_SHARE},"
            what = f"a {self._kind} schedule depends on the length"
            return f"{what}. With {fix} a longer training would go on"
        if self._is_ratio:
            what = "the warm-up is a share of the length"
            return f"{what}. With {_WHOLE_WARMUP}, a longer training would go on"
        return None

    @property
    def _kind(self) -> str:
        return self.arguments.get("lr_scheduler_type") or "linear"

    @property
    def _given_warmup(self) -> float:
        return 0 if self._kind == "constant" else self.arguments.get("warmup_steps") or 0

    @property
    def _is_ratio(self) -> bool:
        return 0 < self._given_warmup < 1

    @property
    def warmup(self) -> int:
        given = self._given_warmup
        return math.ceil(given * self.steps) if self._is_ratio else int(given)

    @property
    def _own_schedule(self) -> str | None:
        if "scheduler" in (self.deepspeed or {}):
            return "the DeepSpeed file has a scheduler"
        optimizer = self.arguments.get("optim") or "adamw"
        if not _PLAIN_OPTIMIZER.fullmatch(optimizer):
            return f"optim: {optimizer} may have a schedule of its own"
        return None

    @property
    def settled(self) -> int:
        """Up to this step, the rate is the same for any greater length with this warm-up."""
        keywords = self.arguments.get(_KEYWORDS) or {}
        if self._own_schedule or not isinstance(keywords, Mapping):
            return 0
        if self._kind in _OF_ANY_LENGTH:
            return self.steps
        if self._kind == _STABLE_THEN_DECAYING and _DECAY in keywords:
            # The first step of a decay still has the full rate.
            stable = keywords.get("num_stable_steps")
            end = self.steps - keywords[_DECAY] if stable is None else self.warmup + stable
            end -= keywords[_DECAY] < 1
            return min(int(end), self.steps) if end >= self.warmup else 0
        is_known = self._kind in _DECAYING_AFTER_WARMUP
        return self.warmup if is_known and self.warmup < self.steps else 0


def without_length(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's arguments but for the decay's steps, whose default follows the length."""
    if not isinstance(keywords := arguments.get(_KEYWORDS), Mapping):
        return dict(arguments)
    return {**arguments, _KEYWORDS: {key: keywords[key] for key in keywords if key != _DECAY}}
