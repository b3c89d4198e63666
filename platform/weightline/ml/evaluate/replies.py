"""Takes apart what a chat model wrote: its reasoning, its answer and its calls of tools."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from weightline.ml.data.chat.example import Unusable, fields_of, listed
from weightline.ml.data.chat.tools import as_call

# What opens reasoning, and what closes it.
_THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|content_thinking|>", "<|end_message|>"),
    ("to=self<|message|>", "<|eom|>"),
)
_FINAL_CHANNEL = re.compile(r"(<\|start\|>assistant)?(<\|channel\|>final| ?to=user)<\|message\|>")

_NAME = r"([\w.-]{1,200})"
_BEFORE_ARGUMENTS = re.compile(
    rf"to=functions\.{_NAME}[^{{]{{0,80}}"  # gpt-oss
    rf"|\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"  # Mistral
    rf"|tool\u2581sep\uff5c>{_NAME}\s*```json\s*"  # DeepSeek
    rf"|call\u2581begin\uff5c>{_NAME}<\uff5ctool\u2581sep\uff5c>(?=\{{)"
)
_FUNCTION_TAG = re.compile(rf"<function={_NAME}>(.*?)</function>", re.DOTALL)  # Qwen 3.5
_PARAMETER_TAG = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_INVOKE_TAG = re.compile(rf'invoke name="{_NAME}">(.*?)</[^<>]*invoke>', re.DOTALL)  # DeepSeek 4
_NAMED_PARAMETER = re.compile(r'parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>', re.DOTALL)
_NAMED_CALL = re.compile(rf"<tool_call>{_NAME}\s*(<arg_key>.*?)?</tool_call>", re.DOTALL)  # GLM
_ARGUMENT_TAG = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_GEMMA_CALL = re.compile(rf"<\|tool_call>call:{_NAME}(\{{.*?\}})<tool_call\|>", re.DOTALL)
_PYTHON_CALLS = re.compile(  # LFM and Olmo
    r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</function_calls>)",
    re.DOTALL,
)
_OPENS_JSON_CALLS = re.compile(
    r"(?:\A|<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|_tool_json\|>)\s*(?=[\[{])"
)
_OPENS_A_CALL = re.compile(r"<tool_call>|<\|tool_call>|call\u2581begin\uff5c>|to=functions\.")
_ARGUMENT_KEYS = {"arguments", "parameters", "args"}
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, Unusable

Call = dict[str, Any]
"""Its `name` and `arguments`."""


class Reply(NamedTuple):
    text: str
    """All that follows the reasoning, with any calls as they were written."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    has_broken_call: bool = False

    @property
    def shown(self) -> str:
        """Calls are in one form, whichever template they were written for."""
        if self.has_broken_call or not self.calls:
            return self.text
        return "\n".join(json.dumps(each, ensure_ascii=False, default=str) for each in self.calls)


def read_reply(
    written: str, prompt: str = "", tools: list[Any] | None = None, special: Collection[str] = ()
) -> Reply:
    """`written` has the `special` tokens spelt out. The prompt may have opened the reasoning."""
    reasoning, text = _reasoning_apart(written, prompt)
    calls = tuple(_calls_in(text, tools or []))
    is_broken = len(_OPENS_A_CALL.findall(text)) > len(calls)
    text = _FINAL_CHANNEL.sub("", text)
    for token in special:
        text, reasoning = text.replace(token, ""), reasoning.replace(token, "")
    return Reply(text.strip(), reasoning.strip(), calls, is_broken)


def _reasoning_apart(written: str, prompt: str) -> tuple[str, str]:
    """Reasoning that is never closed has no answer after it."""
    for opening, closing in _THOUGHTS:
        text = opening + written if prompt.rstrip().endswith(opening) else written
        if opening in text:
            thought = re.compile(rf"{re.escape(opening)}(.*?)(?:{re.escape(closing)}|\Z)", re.S)
            return "\n\n".join(thought.findall(text)), thought.sub("", text)
    reasoning, _, text = written.rpartition("</think>")
    return reasoning, text


def _calls_in(text: str, tools: list[Any]) -> Iterator[Call]:
    for found in _BEFORE_ARGUMENTS.finditer(text):
        with contextlib.suppress(*_UNREADABLE):
            arguments, _ = json.JSONDecoder(strict=False).raw_decode(text, found.end())
            yield {"name": next(filter(None, found.groups())), "arguments": arguments}
    for call, argument in (
        (_FUNCTION_TAG, _PARAMETER_TAG),
        (_INVOKE_TAG, _NAMED_PARAMETER),
        (_NAMED_CALL, _ARGUMENT_TAG),
    ):
        for name, body in call.findall(text):
            pairs = argument.findall(body)
            yield {"name": name, "arguments": {k: _typed(v, name, k, tools) for k, v in pairs}}
    for name, body in _GEMMA_CALL.findall(text):
        with contextlib.suppress(*_UNREADABLE):
            yield {"name": name, "arguments": _gemma_arguments(body)}
    for body in _PYTHON_CALLS.findall(text):
        with contextlib.suppress(*_UNREADABLE):
            yield from _python_calls(body)
    for found in _OPENS_JSON_CALLS.finditer(text):
        with contextlib.suppress(*_UNREADABLE):
            yield from _json_calls(text[found.end() :], is_marked=bool(found[0].strip()))


def _json_calls(text: str, is_marked: bool) -> Iterator[Call]:
    """An object that nothing marks as a call is one only if it has arguments."""
    while text.startswith(("{", "[")):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        for each in listed(value):
            if is_marked or fields_of(each).keys() & _ARGUMENT_KEYS:
                yield as_call(each)["function"]
        text = text[end:].lstrip(" \n;,")


def _typed(value: str, name: str, key: str, tools: list[Any]) -> Any:
    """Between tags, only the tool's schema tells the text 7 from the number."""
    for function in (fields_of(tool["function"]) for tool in tools):
        properties = fields_of(function.get("parameters")).get("properties")
        schema = fields_of(properties.get(key) if isinstance(properties, dict) else None)
        if function.get("name") == name and "string" in listed(schema.get("type")):
            return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_UNREADABLE):
            return parse(value)
    return value


def _gemma_arguments(body: str) -> Any:
    """JSON with bare keys, and with a token for the quotation mark."""
    parts = body.split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,])\s*([^\s{}\[\],:]+):", r'\1"\2":', part) for part in parts[::2])
    return json.loads("".join(parts))


def _python_calls(body: str) -> Iterator[Call]:
    class JsonConstants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            known = {"true": True, "false": False, "null": None}
            return ast.Constant(known[node.id]) if node.id in known else node

    lines = (
        line.value
        for line in JsonConstants().visit(ast.parse(body.strip())).body
        if isinstance(line, ast.Expr)
    )
    for call in (each for line in lines for each in getattr(line, "elts", [line])):
        if isinstance(call, ast.Call):
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            yield {"name": ast.unparse(call.func), "arguments": arguments}
