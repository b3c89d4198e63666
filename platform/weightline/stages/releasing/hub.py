"""Pushes an export to the Hugging Face Hub. The token never leaves this module."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_session,
    get_token,
)
from huggingface_hub.lfs import UploadInfo, post_lfs_batch_info

from weightline.base.errors import InputError, StageFailed
from weightline.base.secrets import redact
from weightline.job.build_context import Artifact
from weightline.job.events import Reporter
from weightline.ml.export.card import CARD_FILE, Title, is_unedited
from weightline.ml.export.published import left_over, rewritten_files
from weightline.recipe.recipe import Recipe
from weightline.recipe.release import HubRepo
from weightline.store.web import http_status

_REPO_KEY = "release.hub.repo"
_CARD_BESIDE_README = "MODEL_CARD.md"
# Only its words tell a full quota: the status is 403 for an upload, and 400 for a commit.
_FULL_QUOTA = re.compile(r"[^:\n]*\bstorage (limit|space|quota|patterns)[^\n]*", re.IGNORECASE)
_WITHOUT_A_RELEASE = "To build without a release, use --until report."


class HubFailure(StageFailed):
    """The hub did not answer, or not as it should."""


class Hub:
    """`subject` starts a message, by saying where the recipe names the repository."""

    def __init__(self, target: HubRepo, subject: str) -> None:
        self._target, self._subject = target, subject
        self._token = get_token() or ""
        if not self._token:
            raise InputError(
                f"{subject}, but there is no token to push with. Set HF_TOKEN to one that may "
                f"write, or run `hf auth login`. {_WITHOUT_A_RELEASE}"
            )
        self._api = HfApi(token=self._token)

    def check(self) -> None:
        """Refuse now what a push would refuse. An outage may be over when training is."""
        with contextlib.suppress(HubFailure), self._explained():
            if fault := _token_fault(self._api.whoami(), self._target.repo):
                raise InputError(
                    f"{self._subject}, but {fault}. Set HF_TOKEN to one that may write there. "
                    f"{_WITHOUT_A_RELEASE}"
                )
            with contextlib.suppress(errors.RepositoryNotFoundError):
                self._checked_privacy()
                self._api.auth_check(self._target.repo, write=True)
                self._ask_for_room()

    def push(self, export: Artifact, report: Reporter, title: Title) -> tuple[str, str]:
        """In one commit, so that nobody loads half a model. Return its URL and the commit."""
        repo, folder = self._target.repo, export.folder()
        files: dict[str, Path | bytes] = {name: folder / name for name in export.files}
        files |= rewritten_files(export, title)
        with self._explained():
            url = self._api.create_repo(repo, private=self._target.private, exist_ok=True)
            if self._checked_privacy() and not self._target.private:
                report.warn(f"{repo} is private, and stays so. Make it public in its settings.")
            if not is_unedited(self._readme()):
                files[_CARD_BESIDE_README] = files.pop(CARD_FILE)
                report.warn(
                    f"{repo} has a {CARD_FILE} of your own, which stays. "
                    f"This model's card is in {_CARD_BESIDE_README}."
                )
            stale = left_over(self._api.list_repo_files(repo), files)
            operations = [
                *(CommitOperationDelete(name) for name in stale),
                *(CommitOperationAdd(name, content) for name, content in files.items()),
            ]
            message = f"Release export {export.manifest.key}"
            commit = self._api.create_commit(repo, operations, commit_message=message)
        return str(url), commit.oid

    def _ask_for_room(self) -> None:
        """It asks where a new file could be sent, and sends none."""
        file = UploadInfo(size=2**20, sample=b"", sha256=os.urandom(32))
        _, refusals, _ = post_lfs_batch_info(
            [file], self._token, "model", self._target.repo, endpoint=self._api.endpoint
        )
        if refusals:
            raise HubFailure(refusals[0]["error"]["message"])

    def _readme(self) -> str:
        url = f"{self._api.endpoint}/{self._target.repo}/resolve/main/{CARD_FILE}"
        answer = get_session().get(
            url, headers={"Authorization": f"Bearer {self._token}"}, timeout=60
        )
        return "" if answer.status_code == 404 else str(answer.raise_for_status().text)

    def _checked_privacy(self) -> bool:
        """Whether the repository is private."""
        is_private = bool(self._api.model_info(self._target.repo).private)
        if self._target.private and not is_private:
            raise InputError(
                f"{self._subject}, which is public. Make it private, name another, "
                "or set release.hub.private to false."
            )
        return is_private

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each of its transports fails in a way of its own.
            text = redact(str(error), [self._token])
            if full := _FULL_QUOTA.search(text):
                raise InputError(
                    f"{self._subject}, but its owner's storage on the hub is full "
                    f"({full[0].strip()[:200].rstrip('.')}). Free some or raise the quota, then "
                    f"run again. {_WITHOUT_A_RELEASE}"
                ) from None
            if http_status(error) in (401, 403):
                raise InputError(
                    f"{self._subject}, but the hub refuses the token. "
                    "Set HF_TOKEN to one that may write there."
                ) from None
            reason = " ".join(text.split())[:300].rstrip(".")
            raise HubFailure(
                f"can't push to {self._target.repo}: {reason}. Run again; nothing is rebuilt."
            ) from None


def _token_fault(user: dict[str, Any], repo: str) -> str | None:
    """What the hub's description of a token rules out, also for a repository that is yet to be."""
    token = user.get("auth", {}).get("accessToken", {})
    owner = repo.partition("/")[0].lower()
    if token.get("role") == "read":
        return "the token is read-only"
    if (scopes := token.get("fineGrained", {}).get("scoped")) is not None:
        writable = {
            scope["entity"].get("name", owner).lower()
            for scope in scopes
            if any(re.fullmatch(r"repo\..*write", each) for each in scope["permissions"])
        }
        if not writable & {owner, repo.lower()}:
            return "the fine-grained token has no permission to write to it"
    elif token.get("role") == "write" and "orgs" in user:
        own = {each["name"].lower() for each in [user, *user["orgs"]]}
        if owner not in own:
            return f"the token is {user['name']}'s, who is no member of {owner}"
    return None


def refuse_shared_repository(recipe: Recipe) -> None:
    """Each recipe's release would replace the other's model."""
    assert recipe.release and recipe.release.hub
    project, repo = recipe.project, recipe.release.hub.repo
    for name in project.recipe_names():
        try:
            other = project.recipe(name)
        except InputError:
            continue
        hub = other.release and other.release.hub
        # One that only inherits the repository is refused when it is run itself.
        is_inherited = other.extends and other.place(_REPO_KEY) == recipe.place(_REPO_KEY)
        if hub and hub.repo.lower() == repo.lower() and name != recipe.name and not is_inherited:
            raise recipe.error(
                _REPO_KEY,
                f"is {repo}, to which {name} also pushes, and each would replace the other's "
                "model. Give them a repository each.",
            )
