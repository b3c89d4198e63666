"""What `doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    """What was checked."""
    status: Literal["ok", "warning", "failed"]
    """The verdict."""
    detail: str
    """What was found."""
    fix: str = ""
    """What to do about it. It may be empty."""
