"""Does what a tutorial's page says, and notes where the result is not what the page shows.

A `console` block is typed. Any other block is a file, which the paragraph before it names last:
"is `FILE`:" shows the file, "as `FILE`:" writes it, and "in" or "to `FILE`:" changes those keys.
"""

import contextlib
import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml

from support import manual
from support.lab import COMMAND, Lab, merged
from support.ui import browser_page, serving

_VARIES = re.compile(
    r"""\b(\d+m)?\d+s\b                          # a duration
    | \b[0-9a-f]{12}\b                           # a key
    | (?<=127\.0\.0\.1:)\d+ | (?<=job\ )\d+ | (?<=--jobs=)\d+
    | (?<=loss\ )[\d.]+ | [\d.]+k?(?=\ tokens/s)
    | (?<=faq\ )[\d.]+ | (?<=accuracy\ is\ )[\d.]+""",
    re.VERBOSE,
)
_SHOWN_SERVER = "http://127.0.0.1:8000/v1"


def is_shown_by(output, shown):
    """`…` stands for any part of a line, and alone on its line for any number of lines."""

    def lines(text):
        return [" ".join(line.split()) for line in _VARIES.sub("#", text).strip().splitlines()]

    pattern = "".join(
        r"(?:.*\n)*" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + "\n"
        for line in lines(shown)
    )
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(output))))


class Reader:
    def __init__(self, folder, look_at):
        """`look_at(reader, page, name)` brings what a picture shows into the browser's page."""
        self.lab, self._look_at = Lab(folder), look_at
        self.surprises = defaultdict(list)
        """By page. A run takes minutes, so it goes on after one and finds them all."""
        self.report = self.ui = None
        self._server = _SHOWN_SERVER

    def follow(self, name):
        paragraph, page = "", None
        with contextlib.ExitStack() as self._open:
            self._open.callback(lambda: self.lab.close())
            for token in manual.tokens(name):
                if token.type == "fence" and token.info == "console":
                    self.surprises[name] += self._type_all(token.content)
                elif token.type == "fence":
                    self._use_file(paragraph, token.content)
                elif token.type == "inline":
                    paragraph = token.content
                    for image in (each for each in token.children if each.type == "image"):
                        page = page or self._open.enter_context(browser_page())
                        self._look_at(self, page, Path(image.attrs["src"]).name)

    def move_project(self, name):
        self.lab = Lab(self.lab.root.rename(self.lab.root.with_name(name)))

    def _use_file(self, paragraph, text):
        named = re.search(r"\b(is|as|in|to)\s`(\S+)`:$", paragraph)
        assert named, f"This does not say which file its block is: {paragraph}"
        word, file = named[1], self.lab.root / named[2]
        if word == "as":
            file.write_text(text)
        elif word == "is":
            assert yaml.safe_load(text) == yaml.safe_load(file.read_text())
        else:
            changed = merged(yaml.safe_load(file.read_text()), yaml.safe_load(text))
            file.write_text(yaml.safe_dump(changed, sort_keys=False))

    def _type_all(self, transcript):
        for entry in re.split(r"^\$ ", transcript.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            words = shlex.split(command.replace(_SHOWN_SERVER, self._server))
            output = self._type(words, fails="error: " in shown)
            print(f"$ {command}\n{output}")  # To copy from, with `pytest -s`.
            if not is_shown_by(output, shown):
                yield f"$ {command}\nThe page shows:\n{shown}But it printed:\n{output}"

    def _type(self, words, fails):
        match words:
            case ["cd", folder]:
                self.lab = Lab(self.lab.root / folder)
                return ""
            case ["weightline", "ui"]:
                self.ui = self._open.enter_context(serving(self.lab))
                return _until_it_waits(self.ui.process)
            case ["weightline", "serve", *rest]:
                output = _until_it_waits(self.lab.start("serve", *rest, "--port", 0))
                self._server = re.search(r"http://\S+/v1", output)[0]
                return output
            case ["weightline", *rest]:
                words = [*COMMAND, *rest]
        merged_streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(words, cwd=self.lab.root, timeout=1800, **merged_streams)
        assert done.returncode == fails, done.stdout
        if named := re.search(r"^Report: (.*)", done.stdout, flags=re.MULTILINE):
            self.report = Path(named[1])
        return done.stdout


def _until_it_waits(process):
    output = ""
    for line in process.stderr:
        output += line
        if "Ctrl-C" in line:
            return output
    raise AssertionError(output)
