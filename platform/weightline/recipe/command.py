"""A command of the user's own, as a recipe gives it."""

import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator

from weightline.base.shell_scripts import without_quotes
from weightline.recipe.gguf import GgufTypes
from weightline.recipe.section import Section

PLACEHOLDER = re.compile(r"\{\{([A-Za-z_]\w*)\}\}|(?<!\$)\{([A-Za-z_]\w*)\}", flags=re.ASCII)
"""Its first group is an escaped name, and its second one to fill in. `${NAME}` is a shell's."""

_CLOSING_TEE = re.compile(r"(?<!\|)\|&?\s*tee\s[^|;&\n]*\s*$")
_BEFORE_A_FLAG = re.compile(r"\n(?=[ \t]*-)")
# A line that is not indented, and that is more than flags, values or `name=value`. No shell
# would find a program `train.py`, so that is an argument too.
_NEXT_COMMAND = re.compile(r"\n(?![-+{_\s]|[\w-]+\.(py|ya?ml|json)(\s|$)|(\S+=\S*[ \t]*)+(\n|$))")


def placeholders_in(words: Iterable[str]) -> set[str]:
    return {match[2] for word in words for match in PLACEHOLDER.finditer(word) if match[2]}


def tee_index(script: str) -> int | None:
    """Where a closing `| tee FILE` begins."""
    found = _CLOSING_TEE.search(without_quotes(script))
    return found.start() if found else None


def split_words(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = shlex.split(re.sub(r"\\\r?\n", " ", value))
        except ValueError:
            raise ValueError("should close its quotes") from None
    if not isinstance(value, list):
        raise ValueError("should be a line of text, or a list of words")
    words = []
    for word in value:
        # In a YAML list, a bare {output} is a section with one empty key.
        if isinstance(word, dict) and list(word.values()) in ([None], []):
            raise ValueError('should have its placeholders in quotes, as in "{output}"')
        if isinstance(word, str) and "\0" in word:
            raise ValueError("should hold no NUL character")
        words.append(str(word).lower() if isinstance(word, bool) else word)
    return words


def _command(value: Any) -> Any:
    words = split_words(value)
    if not words or not str(words[0]).strip():
        raise ValueError("should name a program")
    if isinstance(value, str) and _needs_a_shell(value):
        script = _with_flags_joined(value.strip())
        # `stopping_on_failure` sees to every pipe. Stored keys hold this wording.
        if tee_index(script) is not None:
            return ["bash", "-c", f"set -o pipefail; {script}"]
        return ["sh", "-c", script]
    return ["env", *words] if re.match(r"[A-Za-z_]\w*=", str(words[0])) else words


def _needs_a_shell(text: str) -> bool:
    bare = without_quotes(text.strip(), keep_comments=True)
    return bool(re.search(r"[|;<>]|&&", bare) or _NEXT_COMMAND.search(bare))


def _with_flags_joined(script: str) -> str:
    """A line that begins with a flag goes on from the one before, as it does without a shell."""
    if "<<" not in (bare := without_quotes(script)):
        for found in reversed(list(_BEFORE_A_FLAG.finditer(bare))):
            end = len(bare[: found.start()].rstrip())
            script = f"{script[:end]} {script[found.end() :].lstrip()}"
    return script


Words = Annotated[list[str], BeforeValidator(split_words, json_schema_input_type=str | list[str])]
Command = Annotated[list[str], BeforeValidator(_command, json_schema_input_type=str | list[str])]


def is_unset(value: Any) -> bool:
    """Keeps a newer key out of the fingerprints of recipes that don't use it."""
    return not value


class Export(Section):
    command: Command | None = None
    """A command that converts what `train.command` wrote into a transformers model with safetensors
    weights. It reads `{weights}`, or their last `{checkpoint}`, and writes to `{output}`. It runs
    once, on one node without GPUs. Only with `train.command`."""
    source: str | None = None
    """The folder that `command` runs in. With a folder of its own, editing the converter trains
    nothing again. Default: `train.source`."""
    gguf: GgufTypes = []
    """The types of GGUF file to make for llama.cpp, Ollama and LM Studio, such as `[q8_0, q4_k_m]`.
    Case and order don't matter. llama.cpp must be installed, and the tokenizer must be a published
    one.

    The types are `f32`, `bf16`, `f16`, `q8_0`, `q6_k`, `q5_k_m`, `q5_k_s`, `q5_1`, `q5_0`,
    `q4_k_m`, `q4_k_s`, `q4_1`, `q4_0`, `iq4_nl`, `iq4_xs`, `q3_k_l`, `q3_k_m`, `q3_k_s` and `q2_k`.

    Changing this key needs no new training or evaluation. A model that also reads pictures gets
    only its text part. With an outside trainer or `model.trust_remote_code`, a model that llama.cpp
    does not know is refused only after the training.

    weightline looks for llama.cpp in the folder that `WEIGHTLINE_LLAMA_CPP` names, with its `bin`
    and `build/bin`, or else on `PATH`. Both the workers and the machine that starts the run need
    it, and the worker image lacks it. `compute.stages.gguf.cluster: local` makes the files where
    you start the run.

    If conda-forge's build 8646 is too old for your model, build llama.cpp from its source, since
    conda-forge's build 9222 has no converter. Upgrading llama.cpp does not rebuild stored files.
    """
