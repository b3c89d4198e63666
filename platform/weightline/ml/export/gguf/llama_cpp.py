"""Finds llama.cpp's converter and programs, and runs them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from weightline.base.errors import InputError, StageFailed, require_extra
from weightline.job.requirements import Requirement, find_programs

if TYPE_CHECKING:
    import numpy as np

FOLDER_VARIABLE = "WEIGHTLINE_LLAMA_CPP"
CONVERTER = "convert_hf_to_gguf.py"
CONTEXT = 512
"""The most tokens that a check gives a model."""

_PROGRAMS = (CONVERTER, "llama-quantize", "llama-tokenize", "llama-results", "llama-server")
_MODULES = ("gguf", "sentencepiece", "httpx")
_INSTALL = (
    "Install it with `micromamba create -p DIR -c conda-forge 'llama.cpp=8646=cpu*'`, or build "
    f"its source in DIR/build. Then set {FOLDER_VARIABLE}=DIR."
)
_ON_CPU = ("--device", "none", "--ctx-size", str(CONTEXT))
_SECONDS_TO_SERVE = 1800
_FAULT = re.compile(r"error|failed|not supported", flags=re.IGNORECASE)

Ask = Callable[[str, Mapping[str, Any] | None], Any]
"""Gets a path of the server, or posts a body to it. It gives the answer, or None for a refusal."""


class ToolFailed(StageFailed):
    """The message names the program, and has its last words."""


@dataclass(frozen=True)
class LlamaCpp:
    paths: Mapping[str, str]

    @classmethod
    def find(cls, subject: str) -> Self:
        """`subject` starts a message, by saying what needs it."""
        found = find_programs(_PROGRAMS, FOLDER_VARIABLE)
        if missing := [name for name in _PROGRAMS if name not in found]:
            given = os.environ.get(FOLDER_VARIABLE)
            place = f"{given}, which {FOLDER_VARIABLE} names," if given else "PATH"
            raise InputError(
                f"{subject} needs llama.cpp, but {place} has no {', '.join(missing)}. {_INSTALL}"
            )
        for module in _MODULES:
            require_extra(module, "gguf", subject)
        return cls(found)

    @staticmethod
    def requirements(asked_by: str) -> Iterator[Requirement]:
        in_an_image = "For an image, install it with the build argument SETUP."
        yield Requirement(
            asked_by=asked_by,
            programs=list(_PROGRAMS),
            folder_variable=FOLDER_VARIABLE,
            fix=f"They are part of llama.cpp. {_INSTALL} {in_an_image}",
        )
        yield Requirement.extra("gguf", asked_by, *_MODULES)

    def version(self) -> str:
        said = self._run("llama-results", "--version").stderr
        return found[1] if (found := re.search(r"^version: (.*)", said, re.MULTILINE)) else said

    def convert(self, folder: Path, file: Path, kind: str, *flags: str) -> None:
        """Offline and with no cache: for some families it runs any code that a tokenizer names."""
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE"), empty)
            arguments = (folder, "--outfile", file, "--outtype", kind, *flags)
            self._run(CONVERTER, *arguments, variables=caches | {"HF_HUB_OFFLINE": "1"})

    def quantize(self, source: Path, file: Path, kind: str, threads: int) -> None:
        self._run("llama-quantize", source, file, kind.upper(), threads)

    def tokens(self, file: Path, text: str) -> list[int]:
        """With the special tokens that it adds, and those that the text spells."""
        flags = ("--ids", "--stdin", "--no-escape")
        return json.loads(self._run("llama-tokenize", "--model", file, *flags, text=text).stdout)

    def logits(self, file: Path, text: str, threads: int) -> tuple[list[int], "np.ndarray"]:
        """The text's tokens, and a row for each."""
        from gguf import GGUFReader

        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.gguf")
            flags = ("--threads", threads, "--prompt", text, "--output", results)
            self._run("llama-results", "--model", file, *_ON_CPU, *flags)
            tensors = {each.name: each.data.copy() for each in GGUFReader(results).tensors}
        return tensors["tokens"].tolist(), tensors["logits"].reshape(len(tensors["tokens"]), -1)

    @contextlib.contextmanager
    def serving(self, file: Path, threads: int) -> Iterator[Ask]:
        """On a socket in a private folder, so that no other user of the node can reach it."""
        import httpx

        # A socket's path must be short, which a job's TMPDIR need not be.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
            socket, log = f"{folder}/llama.sock", Path(folder, "log")
            flags = ("--host", socket, "--threads", threads, "--parallel", 1, "--no-warmup")
            command = self._command("llama-server", ["--model", file, *_ON_CPU, *flags, "--jinja"])
            output = stack.enter_context(log.open("wb"))
            server = subprocess.Popen(command, env=_environment(), stdout=output, stderr=output)
            stack.enter_context(server)
            stack.callback(server.kill)
            transport = httpx.HTTPTransport(uds=socket)
            client = httpx.Client(transport=transport, base_url="http://llama", trust_env=False)
            stack.enter_context(client)

            def failure() -> ToolFailed:
                return ToolFailed(f"llama-server: {_last_words(log.read_text(errors='replace'))}")

            def is_ready() -> bool:
                with contextlib.suppress(httpx.TransportError):
                    return client.get("/health").is_success
                return False

            def ask(path: str, body: Mapping[str, Any] | None) -> Any:
                method = "POST" if body else "GET"
                try:
                    answer = client.request(method, path, json=body, timeout=_SECONDS_TO_SERVE)
                except httpx.TransportError:
                    raise failure() from None
                return answer.json() if answer.is_success else None

            deadline = time.monotonic() + _SECONDS_TO_SERVE
            while not is_ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise failure()
                time.sleep(0.05)
            yield ask

    def _command(self, name: str, arguments: Sequence[object]) -> list[str]:
        python = [sys.executable] if name == CONVERTER else []
        return [*python, self.paths[name], *map(str, arguments)]

    def _run(
        self, name: str, *arguments: object, text: str = "", variables: Mapping[str, str] = {}
    ) -> subprocess.CompletedProcess[str]:
        try:
            done = subprocess.run(
                self._command(name, arguments),
                env=_environment() | dict(variables),
                input=text,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise ToolFailed(f"{self.paths[name]} does not start: {error.strerror}") from None
        if done.returncode:
            raise ToolFailed(f"{name} ended with {done.returncode}: {_last_words(done.stderr)}")
        return done


def _environment() -> dict[str, str]:
    """Without the variables that llama.cpp takes for flags, which are meant for users' servers."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _last_words(output: str) -> str:
    """A traceback ends with its cause. llama.cpp's programs begin with theirs."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it said nothing"]
    faults = [] if "Traceback" in output else [line for line in lines if _FAULT.search(line)]
    return (faults[0] if faults else lines[-1])[:400].rstrip(".")
