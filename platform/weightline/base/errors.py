"""Errors that a person can act on. They are shown without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class WeightlineError(Exception):
    """The base of the others. It also covers the rest, such as a store that does not answer."""

    exit_code = 1


class InputError(WeightlineError):
    """A fault in a recipe, argument or data file. The message names the place and the fix."""

    exit_code = 2


class EmptyPartition(InputError):
    """A partition has no files, and `if_empty: skip` says that this is no failure."""


class StageFailed(WeightlineError):
    """A stage or a sweep's point can't finish, and trying again as it is would not help."""


class Diverged(StageFailed):
    """The loss or the weights are no longer finite."""


class Outdated(StageFailed):
    """What a stage was asked to do changed while it waited. Asking again helps."""


class GateMissed(WeightlineError):
    """A model was built, but is not good enough to be released. Its recipe's history has it."""


class Cancelled(WeightlineError):
    """Someone cancelled or interrupted the work. Running it again goes on with it."""


class ClusterUnavailable(WeightlineError):
    """A cluster did not answer. It may later."""


class StoreError(WeightlineError):
    """The store refused an operation."""


class StoreUnavailable(StoreError):
    """The store did not answer. It may later."""


class StoreMisconfigured(StoreError, InputError):
    """The bucket, the credentials or `storage_options` are wrong. Waiting would not help."""


class DamagedFile(StoreError):
    """A stored file is missing, or is not what its manifest says."""


def raise_together(problems: Iterable[str]) -> None:
    """Raise one error that names every problem, so that a person fixes them in one go."""
    if distinct := list(dict.fromkeys(problems)):
        raise InputError("\n".join(distinct))


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known spelling, or lists what there is."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    if not choices:
        return "There are none."
    return f"Choose from {', '.join(choices[:20])}{', …' if len(choices) > 20 else '.'}"


def how_to_add_extra(extra: str) -> str:
    return (
        f"In weightline's source folder, run: pip install '.[{extra}]'. "
        f"For an image, add {extra} to the build argument EXTRAS."
    )


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which is not installed. {how_to_add_extra(extra)}"
        )
