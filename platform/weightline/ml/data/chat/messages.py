"""Cells as messages in one form, whichever vendor's or tool's form they are written in.

A message has a `role`, and its text as `content`. The assistant's may have `reasoning_content`,
`tool_calls` as OpenAI writes them, and `weight: 0` if it is not to be learnt.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightline.ml.data.chat.example import (
    Message,
    Turns,
    Unusable,
    as_json_text,
    as_text,
    bare_name,
    fields_of,
    first_of,
    is_blank,
    listed,
    parsed,
    structure_in,
)
from weightline.ml.data.chat.marks import MEDIA, is_unwanted_turn, require_no_attached_media
from weightline.ml.data.chat.tools import as_call

# By bare names: a part's `type`, or else the key that it has, as with Gemini and Bedrock.
_TEXTS = ("text", "inputtext", "outputtext", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoningcontent", "reasoningtext", "summarytext")
CALLS = ("tooluse", "toolcall", "functioncall")
RESULTS = ("toolresult", "functionresponse", "functioncalloutput", "toolresponse")
_MEDIA = re.compile("(input|output)?(image|audio|video)(url)?|inlinedata|filedata")
_BESIDE_TEXT = {"text", "thought", "thoughtsignature", "cachecontrol", "train", "loss", "weight"}
_HIDDEN = "a message's reasoning is encrypted"

_MAX_MESSAGES = 1000

# Roles and keys by their bare names.
_CALLERS = ("functioncall", "toolcall")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", *RESULTS),
}
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_SPEAKER_KEYS = ("role", "from", "author")
_CONTENT_KEYS = ("content", "value", "parts", "message", "text")
_REASONING_KEYS = (
    *("reasoningcontent", "reasoning", "thinking", "thought"),
    *("reasoningdetails", "thinkingblocks", "toolplan"),
)
_KEPT_KEYS = {"name": "name", "toolcallid": "tool_call_id", "weight": "weight"}
_ITEMS = ("reasoning", "functioncall", "functioncalloutput")
_OPENS_A_MESSAGE = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value|parts)["']""", re.I)
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](\w+)""", re.I)
_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@dataclass
class Content:
    text: str = ""
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def reads_by_itself(role_key: str, content_key: str, roles: Mapping[str, str]) -> bool:
    """Whether messages with these keys are understood, each role as the one that it stands for."""

    def meaning(role: str) -> tuple[str | None, bool]:
        return _ROLE_OF.get(bare_name(role)), bare_name(role) in _CALLERS

    is_usual = (role_key, content_key) in zip(_SPEAKER_KEYS[:2], _CONTENT_KEYS, strict=False)
    return is_usual and all(meaning(written) == meaning(meant) for written, meant in roles.items())


def _content_of(value: Any) -> Content:
    if not isinstance(value, list | dict):
        return Content(as_text(value, "a message"))
    content = Content()
    for part in listed(value):
        fields = {"text": part} if isinstance(part, str) and value == [part] else fields_of(part)
        kind = kind_of(fields)
        if kind in _THOUGHTS or (kind == "text" and fields.get("thought") is True):
            content.thoughts.append(_reasoning_in(fields))
        elif kind in _TEXTS:
            text = first_of(fields, "text", "value", "content", "refusal")
            content.text += as_text(text, "a message")
        elif kind in CALLS:
            content.calls.append(as_call(first_of(fields, kind, "value") or fields))
        elif kind in RESULTS:
            content.results.append(_result_of(fields_of(fields.get(kind)) or fields))
        elif kind != "cachepoint":
            raise _untrainable(kind)
    return content


def kind_of(part: dict[str, Any]) -> str:
    if "type" in part:
        return bare_name(part["type"])
    # Media come first, so that a caption beside a picture does not hide it.
    known = (*filter(_MEDIA.fullmatch, part), *CALLS, *RESULTS, *_THOUGHTS, *_TEXTS, "cachepoint")
    kind = next((name for name in known if name in part), "")
    # An object with a `text` among other things is data, of which the rest would be lost.
    return "" if kind == "text" and part.keys() - _BESIDE_TEXT else kind


def _reasoning_in(value: Any) -> str:
    """Vendors nest the text in blocks, and in lists of them, beside signatures."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning_in, value)))
    if not isinstance(value, dict):
        return "" if isinstance(value, bool) else as_text(value, "a message's reasoning")
    fields = fields_of(value)
    keys = (*_THOUGHTS, "text", "value", "content", "summary")
    text = next(filter(None, (_reasoning_in(fields.get(key)) for key in keys)), "")
    if not text and any(map(fields.get, ("data", "redactedcontent", "encryptedcontent"))):
        raise Unusable(_HIDDEN)
    return text


def _result_of(fields: dict[str, Any]) -> Message:
    value = first_of(fields, "content", "response", "output", "outputs", "value")
    message = {"role": "tool", "content": _result_text(value)}
    if name := fields.get("name") or fields_of(fields.get("call")).get("name"):
        message["name"] = name
    if identifier := first_of(fields, "toolcallid", "tooluseid", "callid", "id"):
        message["tool_call_id"] = identifier
    return message


def _result_text(value: Any, has_types: bool = False) -> str:
    """A tool returns text, parts, or any JSON. With `has_types`, parts must name their type."""
    if not isinstance(value, list | dict):
        return as_text(value, "a message")
    texts = [_result_part(fields_of(each), has_types) for each in listed(value)]
    if isinstance(value, dict) or None in texts:
        return as_json_text(value)
    return "".join(filter(None, texts))


def _result_part(part: dict[str, Any], has_types: bool) -> str | None:
    if "type" not in part and (has_types or len(part) != 1):
        return None
    kind = bare_name(part.get("type", next(iter(part))))
    if kind in _TEXTS and (part.keys() & {"text", "value"} or len(part) == 1):
        return as_text(first_of(part, "text", "value"), "a message")
    if kind == "json" and kind in part:
        return as_json_text(part[kind])
    if kind == "document" and (data := fields_of(part.get(kind)).get("data")):  # Cohere
        return data if isinstance(data, str) else as_json_text(data)
    is_block = "type" in part or isinstance(part.get(kind), dict)
    if is_block and (_MEDIA.fullmatch(kind) or kind in ("document", "file", "inputfile")):
        raise _untrainable(kind)
    return None


def _untrainable(kind: str) -> Unusable:
    if kind == "redactedthinking":
        return Unusable(_HIDDEN)
    return Unusable(MEDIA if _MEDIA.fullmatch(kind) else "a message has a part that is not text")


def as_turns(value: Any, what: str) -> Turns:
    """Messages if the cell holds any, and otherwise its text."""
    if isinstance(value, str) and _OPENS_A_MESSAGE.match(value):
        named = _NAMES_A_ROLE.search(value)
        if named and bare_name(named[2]) in _ROLE_OF:
            return as_messages(value)
    return as_messages(value) if isinstance(value, list | dict) else as_text(value, what)


def as_messages(value: Any) -> list[Message]:
    value = parsed(value, "the conversation")
    written = [value] if isinstance(value, dict) else value
    if isinstance(written, list):
        written = list(map(structure_in, written))
    if not isinstance(written, list) or not all(isinstance(each, dict) for each in written):
        raise Unusable("the conversation is not a list of messages")
    if len(written) > _MAX_MESSAGES:
        raise Unusable(f"the conversation has more than {_MAX_MESSAGES:,} messages")
    messages: list[Message] = []
    for fields in map(fields_of, written):
        for message in _messages(fields):
            if messages and _goes_on(messages[-1], message, fields):
                messages[-1] = _merged(messages[-1], message)
            else:
                messages.append(message)
    for message in messages:
        if message["role"] in ("user", "assistant") and _says_nothing(message):
            raise Unusable(f"a message of the {message['role']} is empty")
    return messages


def as_system_prompt(value: Any) -> str:
    """Text, or parts of it as Anthropic, Bedrock and Gemini write them."""
    inner = structure_in(value)
    if isinstance(inner, dict):
        inner = first_of(fields_of(inner), "parts", "content")
    are_parts = isinstance(inner, list) and all("text" in fields_of(each) for each in inner)
    if isinstance(value, str) and not are_parts:
        return as_text(value, "the system prompt")
    if not isinstance(inner, list):
        return as_text(value if inner is None else inner, "the system prompt")
    return "\n\n".join(filter(None, (_content_of([each]).text for each in inner)))


def _messages(fields: dict[str, Any]) -> list[Message]:
    """One entry may be several: Anthropic, Bedrock and Gemini put results into a user's turn."""
    speaker = bare_name(first_of(fields, *_SPEAKER_KEYS) or "")
    if not speaker:
        return [message for each in _with_roles(fields) for message in _messages(each)]
    if speaker not in _ROLE_OF:
        raise Unusable("a message has an unknown role")
    require_no_attached_media(fields)
    role, written = _ROLE_OF[speaker], first_of(fields, *_CONTENT_KEYS)
    content = _content(speaker, written, fields)
    message: Message = {"role": role, "content": content.text}
    # Some clients write each call twice: as a part, and beside the content.
    beside = _calls(fields.get("toolcalls") or fields.get("functioncall"))
    if calls := content.calls + [call for call in beside if call not in content.calls]:
        message["tool_calls"] = calls
    message |= {name: fields[key] for key, name in _KEPT_KEYS.items() if key in fields}
    if role == "assistant":
        message["content"] = content.text or as_text(fields.get("refusal"), "a message")
        thoughts = [_reasoning_in(fields.get(key)) for key in _REASONING_KEYS]
        if fields.get("channel") == "analysis" and not calls:  # gpt-oss's own form
            thoughts.append(content.text)
            message["content"] = ""
        # Gateways write the same reasoning under two keys.
        if thoughts := [each for each in dict.fromkeys(thoughts + content.thoughts) if each]:
            message["reasoning_content"] = "\n\n".join(thoughts)
        if is_unwanted_turn(fields, written if isinstance(written, list) else []):
            message["weight"] = 0
    elif calls or content.thoughts:
        raise Unusable("a message that is not the assistant's has tool calls or reasoning")
    if content.results and _says_nothing(message):
        return content.results
    if content.results and role == "assistant":
        raise Unusable("a message of the assistant holds a tool's result")
    return [*content.results, message]


def _with_roles(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Entries that name no speaker: items of OpenAI's Responses, or a question and its answer."""
    if (kind := bare_name(fields.get("type"))) in _ITEMS:
        role = "user" if kind in RESULTS else "assistant"
        return [{"role": role, "content": [fields]}]
    if "parts" in fields:  # Gemini's default
        return [fields | {"role": "user"}]
    for asks, answers in (("human", "assistant"), ("user", "assistant"), ("input", "output")):
        if asks in fields and answers in fields:
            system = (
                [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
            )
            answer = fields | {"role": "assistant", "content": fields[answers]}
            return [*system, {"role": "user", "content": fields[asks]}, answer]
    raise Unusable("a message has no role")


def _content(speaker: str, written: Any, fields: dict[str, Any]) -> Content:
    if speaker in _CALLERS:
        thoughts = []
        if isinstance(written, str) and (found := _THOUGHT_FIRST.fullmatch(written)):
            thoughts, written = [found[1].strip()], found[2]
        if isinstance(written, str) and written.lstrip().startswith("<tool_call>"):
            calls = [call for each in _TAGGED_CALL.findall(written) for call in _calls(each)]
            return Content(_TAGGED_CALL.sub("", written).strip(), thoughts, calls)
        return Content("", thoughts, _calls(written))
    if _ROLE_OF[speaker] != "tool":
        return _content_of(written)
    if results := listed(fields.get("toolresults")):  # Cohere's first form
        return Content(results=[_result_of(fields_of(each)) for each in results])
    kinds = (kind_of(fields_of(each)) for each in listed(written))
    if "parts" in fields or (isinstance(written, list) and set(kinds) & {*RESULTS}):
        return _content_of(written)
    return Content(_result_text(written, has_types=True))


def _calls(value: Any) -> list[dict[str, Any]]:
    return [as_call(call) for call in listed(parsed(value or [], "a tool call") or [])]


def _goes_on(before: Message, message: Message, fields: dict[str, Any]) -> bool:
    """Whether two entries are one turn, as its reasoning, text and calls are in some forms."""
    if not before["role"] == message["role"] == "assistant":
        return False
    if is_blank(before["content"]) and "tool_calls" not in before:
        return True
    is_item = bare_name(fields.get("type")) in _ITEMS and "role" not in fields
    is_call = bare_name(first_of(fields, *_SPEAKER_KEYS)) == "toolcall"
    return (is_item or is_call) and (before.get("weight") == 0) == (message.get("weight") == 0)


def _merged(before: Message, after: Message) -> Message:
    merged = before | after
    for key in ("content", "reasoning_content"):
        if key in merged:
            merged[key] = "\n\n".join(filter(None, (before.get(key), after.get(key))))
    if "tool_calls" in merged:
        merged["tool_calls"] = [*before.get("tool_calls", []), *after.get("tool_calls", [])]
    return merged | {"weight": 0} if before.get("weight") == 0 else merged


def _says_nothing(message: Message) -> bool:
    return all(is_blank(message.get(key)) for key in ("content", "tool_calls", "reasoning_content"))
