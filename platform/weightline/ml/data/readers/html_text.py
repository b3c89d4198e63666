"""The text of a web page, as a reader sees it."""

import codecs
import re
from collections.abc import Mapping

_UNSEEN = {
    *("title", "script", "style", "template", "noscript", "noframes", "iframe", "object"),
    *("svg", "canvas", "audio", "video", "nav", "select", "textarea", "annotation"),
    *("rp", "rt", "xml"),
}
_PARAGRAPHS = {"p", "pre", "blockquote", "table", "hr", "h1", "h2", "h3", "h4", "h5", "h6"}
_LINES = {
    *("div", "section", "article", "main", "header", "footer", "aside", "address", "center"),
    *("ul", "ol", "li", "dl", "dt", "dd", "tr", "caption", "figure", "figcaption", "form"),
    *("details", "summary", "fieldset", "legend"),
}
_HIDING_STYLE = re.compile(r"(?i)display\s*:\s*none")
_CHARSET = re.compile(rb"""(?i)<(?:meta|\?xml)[^<>]*?(?:charset|encoding)\s*=\s*["']?([\w-]+)""")
# Browsers read these names as the larger code pages that pages really use.
_MEANT = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}


def declared_encoding(start: bytes) -> str | None:
    """The code page that a page names, if it is one in which that name could be read."""
    if not (found := _CHARSET.search(start)):
        return None
    try:
        codec = codecs.lookup(found[1].decode().lower().replace("windows-", "cp")).name
        is_code_page = codec != "utf-8" and "<a".encode(codec) == b"<a"
        return _MEANT.get(codec, codec) if is_code_page else None
    except (LookupError, UnicodeError):
        return None


def html_text(markup: str, keeps_spaces: bool = False) -> str:
    from lxml import etree

    parser = etree.HTMLParser(
        target=_Text(keeps_spaces), encoding="utf-8", huge_tree=True, no_network=True
    )
    parser.feed(markup.encode() or b" ")
    return str(parser.close())


class _Text:
    """Takes lxml's events. With no tree, nesting has no limit past which text would be lost."""

    def __init__(self, keeps_spaces: bool) -> None:
        self._pieces: list[str] = []
        self._unseen, self._preformatted, self._cells = 0, int(keeps_spaces), 0
        self._lists: list[int | None] = []
        """Each open list's last number, or None if it has bullets."""
        self._line_ends, self._gap, self._marker = 0, "", ""
        """What goes before the next text, if any follows."""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        hides = "hidden" in attributes or _HIDING_STYLE.search(attributes.get("style", ""))
        is_menu = attributes.get("role") == "navigation"
        # A page that hides all of itself does so only until its scripts have run.
        if self._unseen or tag in _UNSEEN or is_menu or (hides and tag not in ("html", "body")):
            self._unseen += 1
            return
        self._separate(tag)
        if tag == "br":
            self._line_ends = min(self._line_ends + 1, 2)
        elif tag == "pre":
            self._preformatted += 1
        elif tag in ("td", "th"):
            self._cells += 1
        elif tag in ("ul", "ol"):
            first = attributes.get("start", "")
            before = int(first) - 1 if re.fullmatch("[0-9]{1,9}", first) else 0
            self._lists.append(before if tag == "ol" else None)
        elif tag == "li":
            self._marker = "- "
            if self._lists and (last := self._lists[-1]) is not None:
                self._lists[-1], self._marker = last + 1, f"{last + 1}. "
        elif tag == "sup" and self._pieces and self._pieces[-1][-1].isdigit():
            self._gap = self._gap or "^"  # Or ten squared would read 102.

    def end(self, tag: str) -> None:
        if self._unseen:
            self._unseen -= 1
            return
        if tag == "pre":
            self._preformatted -= 1
        elif tag in ("td", "th"):
            self._cells -= 1
            self._line_ends, self._gap = 0, self._gap.strip(" ") + "\t"
        elif tag in ("ul", "ol"):
            self._lists.pop()
        elif tag == "li":
            self._marker = ""
        elif tag == "sup":
            self._gap = self._gap.strip("^")
        self._separate(tag)

    def data(self, text: str) -> None:
        if self._unseen:
            return
        if self._preformatted:
            self._write(text.removeprefix("\n") if self._line_ends else text)
            return
        text = re.sub(r"[ \t\r\n\f\xa0]+", " ", text)
        if text.startswith(" "):
            self._gap = self._gap or " "
        self._write(text.strip(" "))
        if text.endswith(" "):
            self._gap = self._gap or " "

    def close(self) -> str:
        return "".join(self._pieces)

    def _separate(self, tag: str) -> None:
        """A table's row stays on one line, unless a cell has several paragraphs."""
        if (tag in _PARAGRAPHS or tag in _LINES) and not (self._cells and "\t" in self._gap):
            is_set_off = tag in _PARAGRAPHS and not self._cells and not self._lists
            self._line_ends = max(self._line_ends, 1 + is_set_off)

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._pieces:
            ended = self._pieces[-1].endswith("\n")
            self._pieces.append("\n" * (self._line_ends - ended) if self._line_ends else self._gap)
        self._pieces.append(self._marker + text)
        self._line_ends, self._gap, self._marker = 0, "", ""
