"""Documents and workbooks that a folder or glob sweeps in, but that are not to be read."""

from collections import Counter
from collections.abc import Collection, Mapping

from weightline.base.errors import raise_together
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.ml.data.readers.formats import (
    DOCUMENTS,
    NO_TEXT,
    SPREADSHEETS,
    Unreadable,
    format_of,
    name_of,
)
from weightline.ml.data.readers.text import read_document
from weightline.ml.data.sources.local import Group
from weightline.recipe.recipe import Recipe
from weightline.store.manifest import StoredFile
from weightline.store.storage import in_parallel

_EXPORTS = {
    **dict.fromkeys(("pdf", "docx"), (".txt", ".md")),
    **dict.fromkeys(SPREADSHEETS, (".csv", ".tsv", ".jsonl", ".json", ".parquet")),
}
_NAMES_SHOWN = 10


def is_no_table(recipe: Recipe, group: Group, name: str) -> bool:
    """A document where rows are needed, with no transform that could make some of it."""
    if format_of(name) not in DOCUMENTS or group.is_transformed:
        return False
    return recipe.objective.reads_rows and format_of(group.suffixes(name)) in DOCUMENTS


def has_an_export(name: str, names: Collection[str | None], sheet: str | None) -> bool:
    """As `a.pdf` has beside `a.txt` or `a.pdf.txt`. Reading both would train on it twice."""
    kind = format_of(name)
    if kind not in _EXPORTS or (sheet and kind in SPREADSHEETS):
        return False
    stems = name, name.rpartition(".")[0]
    return any(stem + end in names for end in _EXPORTS[kind] for stem in stems)


def without_unreadable(
    files: list[StoredFile], encodings: Mapping[str, str], most: float, work: BuildContext
) -> tuple[list[StoredFile], list[str]]:
    """The files but for scans, locked files and the like, and warnings that name those.

    `encodings` are by folder. A source in which they are over the share `most` is refused.
    """

    def fault(file: StoredFile) -> str | None:
        local = work.inputs["files"].fetch(file.path)
        try:
            read_document(local, file, encodings.get(_folder(file)), only_start=True)
        except Unreadable as error:
            return error.fault
        finally:
            work.report.advance()
        return None

    documents = [file for file in files if format_of(file.path) in DOCUMENTS]
    with working("opening", len(documents), "documents") as opened:
        found = zip(documents, in_parallel(opened.counting(fault), documents), strict=True)
    faults = {file: each for file, each in found if each}
    counts, problems = Counter(map(_folder, files)), []
    for folder, count in Counter(map(_folder, faults)).items():
        own = {file: each for file, each in faults.items() if _folder(file) == folder}
        if counts[folder] == 1:
            raise Unreadable(*next((name_of(file), each) for file, each in own.items()))
        if count == counts[folder] or count > most * counts[folder]:
            problems.append(
                f"{count:,} of a source's {counts[folder]:,} files can't be read. "
                f"{'. '.join(_by_fault(own))}. Run OCR on scans, and unlock what is locked. "
                "To train on the rest, add them to data.exclude, or set data.max_dropped: 1."
            )
    raise_together(problems)
    if faults:
        work.out.details["unreadable"] = {name_of(file): each for file, each in faults.items()}
    kept = [file for file in files if file not in faults]
    return kept, [f"Left out {line}" for line in _by_fault(faults)]


def _by_fault(faults: Mapping[StoredFile, str]) -> list[str]:
    lines = []
    for fault in sorted(set(faults.values())):
        names = [name_of(file) for file, each in faults.items() if each == fault]
        more = [f"and {len(names) - _NAMES_SHOWN:,} more"] * (len(names) > _NAMES_SHOWN)
        which = "1 file that" if len(names) == 1 else f"{len(names):,} files, each of which"
        hint = ", such as a scan" * (fault == NO_TEXT)
        lines.append(f"{which} {fault}{hint}: {', '.join(names[:_NAMES_SHOWN] + more)}")
    return lines


def _folder(file: StoredFile) -> str:
    return file.path.rpartition("/")[0]
