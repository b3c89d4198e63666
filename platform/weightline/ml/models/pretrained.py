"""Where an existing model or tokenizer comes from: a name on the hub, or a folder."""

import contextlib
import fnmatch
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from weightline.base.errors import InputError, StoreUnavailable
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.stage import Params, PlanContext
from weightline.ml.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    PROCESSOR_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    Part,
    adapter_fault,
    base_of,
    file_patterns,
    files_matching,
    has_vocabulary,
    is_adapter,
    link_into,
    model_fault,
    needed_files,
)
from weightline.ml.models.hub_weights import fetch_weights, is_hub_outage
from weightline.recipe.model import recipe_reference
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import StoredFile
from weightline.store.web import http_status

Key = Literal["model.from", "tokenizer.from"]

ROLE = "pretrained"
"""The attachment that holds a folder's files."""
ADAPTER_ROLE, BASE_ROLE = "adapter", "adapter_base"
"""In its place, for an adapter's folder and, unless that is on the hub, for its base."""

_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", flags=re.ASCII)
# The first of these that a repository has settles the commit.
_DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
_USUAL_NAMES = (
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
)


class Pretrained(Params):
    """A hub model, as written. A folder has no name: its content is keyed, as an attachment."""

    name: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False


def locate(recipe: Recipe, key: Key) -> Path | Pretrained:
    """The folder that a key names, whether or not it exists, or else the hub model."""
    section = recipe.model if key == "model.from" else recipe.tokenizer
    return _place(recipe, str(section.source), section.revision)


def locate_part(recipe: Recipe, key: Key, part: Part) -> Path | Pretrained:
    """As `locate`, but a Trainer's checkpoint without a tokenizer has that of its run."""
    found = locate(recipe, key)
    if part == "model" or not isinstance(found, Path) or not _lacks_its_runs_tokenizer(found):
        return found
    if has_vocabulary(run := found.resolve().parent):
        return run
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if started_from := json.loads((found / "config.json").read_bytes())["_name_or_path"]:
            start = _place(recipe, started_from, None)
            return start if isinstance(start, Pretrained) or start.is_dir() else found
    return found


def locate_whole_model(recipe: Recipe, key: Key) -> Path | Pretrained:
    """As `locate`, but for an adapter its base. It asks the hub."""
    found = locate(recipe, key)
    if isinstance(found, Path):
        return _base_of_folder(recipe, found) or found
    hub, holds_adapter = _look_up(found)
    return _base_on_hub(found, hub.folder) if holds_adapter else found


def own_tokenizer(recipe: Recipe) -> Path | None:
    """Where `model.from` has its tokenizer, if it has one. None if that is on the hub."""
    found = locate(recipe, "model.from")
    if isinstance(found, Path) and not has_vocabulary(found):
        found = _base_of_folder(recipe, found) or found
    return found if isinstance(found, Path) else None


def pretrained_problems(recipe: Recipe, key: Key) -> Iterator[str]:
    """What can be seen to be wrong without the network."""
    section = recipe.model if key == "model.from" else recipe.tokenizer
    if not section.source or recipe_reference(section.source):
        return
    if not isinstance(folder := locate(recipe, key), Path):
        return
    needs_vocabulary = key == "tokenizer.from" or not recipe.tokenizer.source
    faults = []
    if not folder.is_dir():
        faults.append("is no folder. Name a folder written by save_pretrained, or a hub model.")
    else:
        if section.revision:
            faults.append("is a folder, and so has no revision. Remove revision.")
        if key == "model.from" and (fault := _start_fault(recipe, folder)):
            faults.append(fault)
        if needs_vocabulary and not _finds_vocabulary(recipe, key):
            faults.append("has no tokenizer. Save one there, or name one as tokenizer.from.")
    for fault in faults:
        yield recipe.problem(key, f"is {section.source}, which {fault}")


def pretrained_request(
    recipe: Recipe, key: Key, context: PlanContext, part: Part
) -> tuple[Pretrained, dict[str, list[StoredFile]]]:
    """The parameters and attachments of a stage that reads `key`. It needs no network."""
    given, found = locate(recipe, key), locate_part(recipe, key, part)
    if isinstance(given, Pretrained):
        return given, {}
    if isinstance(found, Pretrained):
        return found, {}
    source = str(recipe.model.source if key == "model.from" else recipe.tokenizer.source)
    trust = recipe.model.trust_remote_code
    copy = recipe.model.copy_files or part == "tokenizer"

    def pinned(folder: Path, names: list[str]) -> list[StoredFile]:
        written = source if folder == given else os.path.relpath(folder, recipe.root)
        pin = context.local_files.pin
        return [pin(folder / name, name, f"{written}/{name}", copy) for name in names]

    unnamed = Pretrained(trust_remote_code=trust)
    # With an adapter's own tokenizer, only model.from needs the base's config, for its length.
    is_enough = key == "tokenizer.from" and has_vocabulary(found)
    if is_enough or not (base := _base_of_folder(recipe, found)):
        return unnamed, {ROLE: pinned(found, needed_files(found, part, trust))}
    own = ADAPTER_FILES if part == "model" else needed_files(found, part, trust)
    adapter = {ADAPTER_ROLE: pinned(found, sorted({ADAPTER_CONFIG, *own}))}
    if isinstance(base, Pretrained):
        return base, adapter
    processor = files_matching(base, PROCESSOR_FILES) if part == "model" else []
    names = [*needed_files(base, part, trust), *processor]
    return unnamed, adapter | {BASE_ROLE: pinned(base, names)}


def fetch_pretrained(source: Pretrained, work: BuildContext, part: Part) -> Path:
    """A read-only folder with just the part's files. An adapter is merged into its base.

    A hub commit goes into `details["hub"]`, and what an adapter was merged into, into
    `details["merged"]`.
    """
    if ROLE in work.inputs and source.name is None:
        return work.inputs[ROLE].folder()
    adapter = work.inputs[ADAPTER_ROLE].folder() if ADAPTER_ROLE in work.inputs else None
    if source.name is None:
        whole = work.inputs[BASE_ROLE].folder()
    elif adapter:
        whole = _download(source, work, part, PROCESSOR_FILES)[0]
    else:
        whole, holds_adapter = _download(source, work, part)
        work.out.details["hub"] = {"name": source.name, "commit": whole.name}
        if holds_adapter and part == "model" and (fault := adapter_fault(whole)):
            raise InputError(f"{source.name} {fault}")
        if holds_adapter and (part == "model" or not has_vocabulary(whole)):
            adapter, source = whole, _base_on_hub(source, whole)
            whole = _download(source, work, part, PROCESSOR_FILES)[0]
    if part == "model" and (fault := model_fault(whole)):
        raise InputError(f"{source.name} {fault}")

    files = {name: whole / name for name in needed_files(whole, part, source.trust_remote_code)}
    if adapter and part == "tokenizer":  # Its training may have added tokens or a template.
        own = {n: adapter / n for n in needed_files(adapter, part, source.trust_remote_code)}
        if has_vocabulary(adapter):
            files = {name: whole / name for name in files_matching(whole, ["config.json"])}
        files |= own
    # The hub's cache may hold more of this model than was asked for, pickles included.
    folder = _linked(files, work.scratch / f"pretrained-{part}")
    if not adapter or part == "tokenizer":
        return folder
    base_name = f"{source.name} (commit {whole.name})" if source.name else "a folder"
    work.out.details["merged"] = {"base": base_name}
    own = {name: adapter / name for name in ADAPTER_FILES}
    adapter = _linked(own, work.scratch / "adapter")
    with work.report.busy():
        from weightline.ml.models.adapters import merge_into_base  # It imports torch.

        merged = merge_into_base(adapter, folder, source.trust_remote_code, work.scratch)
    link_into(merged, whole, files_matching(whole, PROCESSOR_FILES))
    return merged


class HubFiles:
    """Downloads a hub model's files by name, as transformers does, all at one commit.

    Mirrors and proxies answer for files, but not always for the listing that `snapshot_download`
    needs. `folder` is the commit's in the hub's cache, and may hold more than was asked for.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.folder = self._description(revision).parent
        self.commit = self.folder.name

    def fetch(self, file: str) -> None:
        """Unless the model has no such file. Any other failure is raised."""
        from huggingface_hub import errors, hf_hub_download

        is_large = file.endswith(".safetensors") and not (self.folder / file).exists()
        try:
            if is_large and self._has_answered:
                fetch_weights(self.name, file, self.folder)
            else:
                hf_hub_download(self.name, file, revision=self.commit)
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if not _is_missing(error):
                raise

    def fetch_matching(self, patterns: Iterable[str]) -> None:
        """Without a network, the cache's files are all there is."""
        if (listed := self._listed) is None:
            return
        known = [name for name in listed or _USUAL_NAMES if "/" not in name]
        for pattern in patterns:
            # Without a listing, only asking for a file shows whether it is there.
            for file in fnmatch.filter(known, pattern) if listed or "*" in pattern else [pattern]:
                self.fetch(file)

    def has(self, file: str) -> bool:
        """It downloads nothing."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        if (is_cached := (self.folder / file).exists()) or self._listed is None:
            return is_cached
        if self._listed:
            return file in self._listed
        try:
            get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.commit))
        except errors.HfHubHTTPError as error:
            if _is_missing(error):
                return False
            raise
        return True

    @property
    def _has_answered(self) -> bool:
        return self._listed is not None

    @functools.cached_property
    def _listed(self) -> list[str] | None:
        """Empty if the hub gives no listing, and None if it can't be reached."""
        from huggingface_hub import errors, list_repo_files

        try:
            return list(list_repo_files(self.name, revision=self.commit))
        except (errors.HfHubHTTPError, ValueError):
            return []
        except Exception:  # Offline mode, and each transport, fail in ways of their own.
            return None

    def _description(self, revision: str | None) -> Path:
        from huggingface_hub import errors, hf_hub_download

        failures = []
        for file in _DESCRIPTIONS:
            try:
                return Path(hf_hub_download(self.name, file, revision=revision))
            except errors.EntryNotFoundError as error:
                # Without an answer, the cache may still hold the next one.
                if not _is_missing(error) and http_status(error):
                    raise
                failures.append(error)
        raise failures[0]


@contextlib.contextmanager
def hub_errors(source: Pretrained) -> Iterator[None]:
    """Turn the hub's refusals into messages that name the fix."""
    from huggingface_hub import errors

    name = source.name
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {source.revision}. Correct it.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(
            f"{name} has no config.json on the hub. Check the name and revision."
        ) from None
    except errors.HFValidationError:
        raise InputError(f"{name} is neither a folder nor a hub name. Correct it.") from None
    except Exception as error:
        refusals = errors.HfHubHTTPError | errors.LocalEntryNotFoundError | ConnectionError
        if not (isinstance(error, refusals) or is_hub_outage(error)):
            raise
        if http_status(error) in (401, 403, 404):
            raise InputError(
                f"{name} is neither a folder nor a model on the hub. "
                "Check the name and revision; a private model needs HF_TOKEN."
            ) from None
        raise StoreUnavailable(
            f"can't download {name}: the hub does not answer. Check the network, or use a folder."
        ) from error


def _place(recipe: Recipe, source: str, revision: str | None) -> Path | Pretrained:
    if not _HUB_NAME.fullmatch(source) or (recipe.root / source.split("/")[0]).exists():
        return recipe.root / (Path.home() / source[2:] if source.startswith("~/") else source)
    trust = recipe.model.trust_remote_code
    return Pretrained(name=source, revision=revision, trust_remote_code=trust)


def _base_of_folder(recipe: Recipe, folder: Path) -> Path | Pretrained | None:
    if not is_adapter(folder) or not (base := base_of(folder)):
        return None
    return _place(recipe, base.name, base.revision)


def _base_on_hub(source: Pretrained, snapshot: Path) -> Pretrained:
    """A path in a stranger's adapter is of their machine, and is never looked for on this one."""
    if not (base := base_of(snapshot)) or not _HUB_NAME.fullmatch(base.name):
        raise InputError(
            f"{source.name} is an adapter that names no base on the hub. Download it, "
            f"and correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return source.model_copy(update={"name": base.name, "revision": base.revision})


def _lacks_its_runs_tokenizer(folder: Path) -> bool:
    is_checkpoint = _CHECKPOINT.fullmatch(folder.name) or (folder / "trainer_state.json").exists()
    return bool(is_checkpoint) and folder.is_dir() and not has_vocabulary(folder)


def _finds_vocabulary(recipe: Recipe, key: Key) -> bool:
    """True also where only the hub can tell, or where an adapter has another fault."""
    found = locate_part(recipe, key, "tokenizer")
    if isinstance(found, Pretrained) or has_vocabulary(found):
        return True
    if key == "model.from" and is_adapter(found) and _start_fault(recipe, found):
        return True
    base = _base_of_folder(recipe, found)
    return isinstance(base, Pretrained) or bool(base and base.is_dir() and has_vocabulary(base))


def _look_up(source: Pretrained) -> tuple[HubFiles, bool]:
    """Its files, and whether it is an adapter. Some tools save the base's config beside one."""
    assert source.name
    with hub_errors(source):
        hub = HubFiles(source.name, source.revision)
        hub.fetch_matching([ADAPTER_CONFIG])
        is_named = (hub.folder / ADAPTER_CONFIG).exists()
        return hub, is_named and not (hub.has(WEIGHTS) or hub.has(WEIGHTS_INDEX))


@working("downloading from the hub")
def _download(
    source: Pretrained, work: BuildContext, part: Part, beside: Sequence[str] = ()
) -> tuple[Path, bool]:
    """The commit's folder, and whether it is an adapter."""
    hub, holds_adapter = _look_up(source)
    with hub_errors(source):
        own = [ADAPTER_WEIGHTS] if holds_adapter and part == "model" else []
        hub.fetch_matching([*file_patterns(part, source.trust_remote_code), *own, *beside])
        names = needed_files(hub.folder, part, source.trust_remote_code)
        for done, name in enumerate(names, start=1):
            hub.fetch(name)
            work.report.progress(done, len(names), "files")
    return hub.folder, holds_adapter


def _linked(files: Mapping[str, Path], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(path.resolve())
    return folder


def _start_fault(recipe: Recipe, folder: Path) -> str | None:
    if not is_adapter(folder):
        return model_fault(folder)
    base = _base_of_folder(recipe, folder)
    if (fault := adapter_fault(folder)) or not isinstance(base, Path):
        return fault
    if not base.is_dir():
        fault = f"is no folder. Correct base_model_name_or_path in the adapter's {ADAPTER_CONFIG}."
    fault = fault or model_fault(base)
    return fault and f"is an adapter for {base}, which {fault}"


def _is_missing(error: Exception) -> bool:
    """A mirror's 404 lacks the hub's own header, and is then reported as a lost connection."""
    return http_status(error) == 404
