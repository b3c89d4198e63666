"""Which project a folder is, to a store that others may share."""

import contextlib
import re
import socket
import subprocess
from pathlib import Path

from weightline.base.errors import InputError
from weightline.base.hashing import fingerprint
from weightline.store.store import ID_FILE, PROJECTS, Store, remembered_name

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_REMOTE = re.compile(r"(?:\w+://)?(?:[^/]*@)?([^/:]*)(?::\d+(?=/))?[:/]*(.*?)(?:\.git)?/*")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("should be up to 100 letters, digits, ., _ and -, as in support-bot")
    return name


def project_name(root: Path, home: Path, store: Store, written: str | None) -> str:
    """`written` is the `project` of its settings."""
    remembered = remembered_name(home)
    if remembered and not _NAME.fullmatch(remembered):
        raise InputError(f"{home / ID_FILE}: holds no project's name. Restore or delete it.")
    if written and remembered and written != remembered:
        known = store.storage.children(PROJECTS)
        if remembered in known and written not in known:
            raise InputError(
                f"weightline.yaml: project is {written}, but the store has this folder's runs "
                f"and releases under {remembered}. To keep them, write `project: {remembered}`. "
                f"To begin a new project, delete {home / ID_FILE}."
            )
    return written or remembered or _only_user(home, store) or _derived_name(root)


def clone_name(root: Path) -> str:
    """Outside git the host does not count, since each of a deployment's pods has another."""
    return fingerprint([socket.gethostname() if _is_in_git(root) else "", str(root)])[:10]


def namesake_notes(store: Store, recipe: str, written: str | None) -> list[str]:
    """For a recipe with no history, since a clone may have been taken for a new project."""
    others = set() if written else set(store.storage.children(PROJECTS)) - {store.owner.name}
    return [
        f"The project {other} has a recipe {recipe} in this store too, with its own "
        f"history. To act as that project, add `project: {other}` to weightline.yaml."
        for other in sorted(others)
        if store.storage.children(f"{PROJECTS}/{other}/recipes/{recipe}")
    ]


def _only_user(home: Path, store: Store) -> str | None:
    """All of `.weightline` but the store may be deleted."""
    known = store.storage.children(PROJECTS) if store.lies_in(home) else []
    return known[0] if len(known) == 1 else None


def _derived_name(root: Path) -> str:
    """The same in every clone of a repository, however it is reached. Else the folder's own."""
    url = _git(root, "config", "--get", "remote.origin.url")
    if url and (remote := _REMOTE.fullmatch(url)):
        place = [remote[1].lower(), remote[2].lower(), _git(root, "rev-parse", "--show-prefix")]
        title = Path(place[1], place[2]).name
    else:
        place, title = [socket.gethostname(), str(root)], root.name
    words = re.findall(r"[a-z0-9]+", title.lower()[:40])
    return "-".join([*words, fingerprint(place)[:10]])


def _is_in_git(root: Path) -> bool:
    return any((folder / ".git").exists() for folder in (root, *root.parents))


def _git(root: Path, *arguments: str) -> str:
    if _is_in_git(root):
        with contextlib.suppress(OSError):
            done = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
            return done.stdout.decode(errors="replace").strip()
    return ""
