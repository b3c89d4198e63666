"""Data sets on the Hugging Face Hub: pinned to a commit, and read from their own data files."""

import contextlib
import glob
import re
from collections.abc import Iterator
from typing import Any

from weightline.base.errors import InputError, StoreUnavailable, WeightlineError, suggest
from weightline.base.progress import working
from weightline.ml.data.readers.formats import binary_by_name, format_of, is_converted, suffixes
from weightline.ml.data.sources.local import is_litter, natural_order
from weightline.recipe.data import HubDataset
from weightline.store.manifest import StoredFile
from weightline.store.storage import in_parallel
from weightline.store.web import as_sha256, http_status

_NOT_DATA = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json"}
# A split of many files lies in several parts, and one that the hub cut short is `partial-`.
_IN_A_COPY = re.compile(
    r"(?P<config>[^/]+)/(?P<cut>partial[-/])?(?P<split>[^/]+?)(-part\d+)?/\d{4,}\.parquet"
)


def pin_commit(dataset: HubDataset) -> HubDataset:
    """The same data set, with the commit that its revision names now."""
    if re.fullmatch("[0-9a-f]{40}", dataset.revision or ""):
        return dataset
    with _hub(dataset) as api:
        commit = api.dataset_info(dataset.name, revision=dataset.revision, timeout=30).sha
    return dataset.model_copy(update={"revision": commit})


def hub_files(dataset: HubDataset) -> list[StoredFile]:
    """The files of a pinned data set's split, in reading order."""
    from fsspec.utils import glob_translate

    base = f"hf://datasets/{dataset.name}@{dataset.revision}"
    with _hub(dataset) as api:
        card = api.dataset_info(dataset.name, revision=dataset.revision, timeout=30).card_data
        configs = (card and card.get("configs")) or []
        listing = api.list_repo_tree(
            dataset.name, repo_type="dataset", revision=dataset.revision, recursive=True
        )
        tree = {entry.path: entry for entry in listing}
        data = [path for path, entry in tree.items() if _is_data(entry)]
        saved = {path.rpartition("/")[0] for path in data if format_of(path) == "arrow"}
        data = [path for path in data if not _describes_a_save(path, saved)]
        # Only its layout tells a Parquet copy, since a recipe may name it by its commit.
        in_a_copy = [found for path in data if (found := _IN_A_COPY.fullmatch(path))]
        if data and len(in_a_copy) == len(data) and not (configs and "README.md" in tree):
            splits = _splits_of_a_copy(dataset, in_a_copy)
        else:
            splits = _splits(dataset, base, configs)
    if dataset.split not in splits:
        raise InputError(
            f"{dataset.name} has no split {dataset.split}. {suggest(dataset.split, splits)}"
        )
    wanted = re.compile("|".join(map(glob_translate, splits[dataset.split])))
    files = [tree[path] for path in data if wanted.match(path)]
    # Beside rows, text files are licences and notes.
    files = [file for file in files if format_of(file.path) != "txt"] or files
    # Beside other rows, Arrow files are a copy of them.
    others = [file for file in files if format_of(file.path) != "arrow"]
    files = others or [file for file in files if "/cache-" not in f"/{file.path}"]
    if not files:
        raise InputError(
            f"{dataset.name} has no text, JSON, CSV or Parquet files in its split {dataset.split}. "
            "Try its Parquet copy, with revision: refs/convert/parquet."
        )
    with _hub(dataset), working("pinning", len(files), "files") as work:
        hashes = in_parallel(work.counting(lambda file: _sha256(dataset, file)), files)
    by_path = {file.path: sha256 for file, sha256 in zip(files, hashes, strict=True)}
    return [
        StoredFile(
            path=suffixes(file.path),
            size=file.size,
            sha256=by_path[file.path],
            version=file.blob_id,
            pinned_at=f"{base}/{file.path}",
            source=f"{base}/{file.path}",
        )
        for file in sorted(files, key=lambda file: natural_order(file.path))
    ]


def _sha256(dataset: HubDataset, file: Any) -> str | None:
    """A gated set's listing may mask it. The file itself tells whoever may read it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not file.lfs or as_sha256(file.lfs.sha256):
        return file.lfs.sha256 if file.lfs else None
    url = hf_hub_url(dataset.name, file.path, repo_type="dataset", revision=dataset.revision)
    if not (sha256 := as_sha256(get_hf_file_metadata(url).etag)):
        raise _gated(dataset)
    return sha256


def _gated(dataset: HubDataset) -> InputError:
    return InputError(
        f"{dataset.name} is gated. Accept its terms on the hub, and set HF_TOKEN to a token "
        "that may read gated repositories."
    )


def _describes_a_save(path: str, folders_of_arrow: set[str]) -> bool:
    folder, _, name = path.rpartition("/")
    return name == "dataset_dict.json" or (name == "state.json" and folder in folders_of_arrow)


def _is_data(entry: Any) -> bool:
    parts = entry.path.split("/")
    if not getattr(entry, "size", 0) or parts[-1] in _NOT_DATA or any(map(is_litter, parts)):
        return False
    is_code_or_notes = entry.path.lower().endswith((".py", ".md")) or is_converted(entry.path)
    return binary_by_name(entry.path) is False and not is_code_or_notes


def _splits_of_a_copy(dataset: HubDataset, files: list[re.Match[str]]) -> dict[str, list[str]]:
    """Each split's globs in `refs/convert/parquet`, which has a folder CONFIG/SPLIT for each."""
    config = _config(dataset, [{"config_name": file["config"]} for file in files])["config_name"]
    splits: dict[str, list[str]] = {}
    for file in files:
        if file["config"] == config:
            globs = splits.setdefault("partial-" * bool(file["cut"]) + file["split"], [])
            if (folder := f"{glob.escape(file[0].rpartition('/')[0])}/*") not in globs:
                globs.append(folder)
    if dataset.split not in splits and f"partial-{dataset.split}" in splits:
        raise InputError(
            f"{dataset.name}'s Parquet copy holds only the start of its split {dataset.split}. "
            f"Name the original files, or take that start with split: partial-{dataset.split}."
        )
    return splits


def _splits(dataset: HubDataset, base: str, configs: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Each split's globs, as the card declares them or as the files' names imply."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    config = _config(dataset, configs)
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    if "data_files" in config:
        splits = sanitize_patterns(config["data_files"])
    else:
        splits = get_data_patterns(f"{base}/{folder}".rstrip("/"))
    return {
        str(split): [folder + each.removeprefix("./") for each in globs]
        for split, globs in splits.items()
    }


def _config(dataset: HubDataset, configs: list[dict[str, Any]]) -> dict[str, Any]:
    by_name = {str(config["config_name"]): config for config in configs}
    if dataset.config is None:
        for name, config in by_name.items():
            if config.get("default") or name == "default" or len(by_name) == 1:
                return config
        if by_name:
            raise InputError(f"{dataset.name} needs a config. {suggest('', by_name)}")
        return {}
    if not by_name:  # With no card, a config is a folder.
        return {} if dataset.config == "default" else {"data_dir": dataset.config}
    if dataset.config not in by_name:
        raise InputError(
            f"{dataset.name} has no config {dataset.config}. {suggest(dataset.config, by_name)}"
        )
    return by_name[dataset.config]


@contextlib.contextmanager
def _hub(dataset: HubDataset) -> Iterator[Any]:
    from huggingface_hub import HfApi, errors

    try:
        yield HfApi()
    except WeightlineError:
        raise
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{dataset.name} has no revision {dataset.revision}. Name a branch, tag or commit."
        ) from None
    except errors.GatedRepoError:
        raise _gated(dataset) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{dataset.name} is not on the hub, or is private or gated. "
            "Correct the name, or set HF_TOKEN."
        ) from None
    except FileNotFoundError:
        raise InputError(f"{dataset.name} has no data files. Check its name and config.") from None
    except Exception as error:  # The client lets its transport's errors through.
        if http_status(error) in (401, 403):
            raise InputError(
                f"The hub refuses access to {dataset.name}. Set HF_TOKEN to a token that may read "
                "it. A fine-grained one needs a permission for gated repositories."
            ) from None
        raise StoreUnavailable(
            f"can't ask the hub about {dataset.name}: {str(error).rstrip('.')}. "
            "Check the network and HF_ENDPOINT."
        ) from None
