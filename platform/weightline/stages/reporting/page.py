"""What a report is made of, and its two forms. All strings are plain text until rendered."""

import base64
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jinja2

from weightline.ml.export.card import as_text

Tone = Literal["", "good", "bad"]


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""
    """Follows the text, more quietly."""
    note: str = ""
    """Stands below it."""
    tone: Tone = ""
    """Of the note, if there is one."""
    strong: bool = False
    code: bool = False


@dataclass(frozen=True)
class Table:
    head: Sequence[Cell | str]
    rows: Sequence[Sequence[Cell | str]]
    numbers_from: int | None = None
    """The first of the columns that are aligned to the right."""


@dataclass(frozen=True)
class Facts:
    values: dict[str, str]
    folded_under: str = ""
    """With a title here, the page shows them on request."""


@dataclass(frozen=True)
class Plot:
    title: str
    png: bytes

    @property
    def path(self) -> str:
        return f"plots/{self.title.lower().replace(' ', '-')}.png"

    @property
    def data_uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass(frozen=True)
class Plots:
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Shares:
    """Parts of a whole: for each, its name, its share and its amount."""

    parts: Sequence[tuple[str, float, str]]


@dataclass(frozen=True)
class Sample:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Reply:
    model: Cell
    """With the reply's score as the note."""
    text: str
    remark: str = ""


@dataclass(frozen=True)
class Exchange:
    """One question, and several models' replies side by side."""

    title: Cell
    question: str
    expected: str
    replies: Sequence[Reply]


@dataclass(frozen=True)
class Note:
    text: str


Block = Table | Facts | Plots | Shares | Sample | Exchange | Note


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    """A section without any is left out."""


@dataclass(frozen=True)
class Banner:
    title: str
    text: str
    tone: Tone = ""
    checks: Sequence[tuple[bool, str]] = ()


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    description: str
    verdict: Banner
    headlines: Sequence[Cell] = field(default_factory=list)
    """The few figures that a reader looks for first, each with its name as the note."""
    sections: Sequence[Section] = field(default_factory=list)
    footer: str = ""

    def html(self) -> str:
        return self._render(_template("report.html.j2", autoescape=True))

    def markdown(self) -> str:
        # `finalize` does for Markdown what autoescape does for HTML: nothing is left to a filter.
        return self._render(_template("report.md.j2", finalize=_markdown_text))

    def _render(self, template: jinja2.Template) -> str:
        return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", template.render(page=self))


@functools.cache
def _template(name: str, **escaping: Any) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("weightline.stages.reporting", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **escaping,
    )
    environment.filters.update(
        kind=lambda block: type(block).__name__,
        cell=lambda value: value if isinstance(value, Cell) else Cell(value),
        fenced=_fenced,
        unlinked=_unlinked,
    )
    return environment.get_template(name)


# A model may write anything: terminal commands, or half of a surrogate pair, which has no UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


class _Markdown(str):
    """Already safe."""


def _markdown_text(value: object) -> str:
    return value if isinstance(value, _Markdown) else as_text(value)


def _unlinked(text: str) -> _Markdown:
    """Viewers make a link of a bare address, and a model may write any."""
    return _Markdown(re.sub(r":(?=//)|\.(?=[^\W\d])|@", r"\\\g<0>", as_text(text)))


def _fenced(text: str) -> _Markdown:
    """A code block that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _Markdown(f"{fence}text\n{text}\n{fence}")
