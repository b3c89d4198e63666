"""How an evaluation's sample is shown. It imports no torch, unlike the code that writes one."""

from collections.abc import Mapping
from typing import Any


def prompt_and_completion(sample: Mapping[str, Any]) -> tuple[str, str]:
    """To be put one after the other. A reply begins a new line, and a continuation does not."""
    return sample["prompt"] + "\n" * sample.get("is_reply", False), sample["completion"]
