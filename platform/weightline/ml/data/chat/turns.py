"""A conversation as the assistant's turns, each after the prompt that it has at inference.

Most templates only add to the text as a conversation goes on, and then a row is one sequence.
Others rewrite a turn once another follows: Qwen3 removes its <think> block, and gpt-oss changes
the token that ends it. The next turn then starts a new sequence, with the earlier ones as context.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jinja2 import TemplateError

from weightline.base.errors import InputError
from weightline.ml.data.chat.example import Message, Unusable, shared_start
from weightline.ml.data.chat.renderer import Template
from weightline.ml.data.chat.template import MARK, default_template
from weightline.ml.data.chat.template_forms import (
    ANSWER,
    ANSWERED,
    ASKED,
    QUESTION,
    REASONING,
    THINKING_SWITCHES,
    THOUGHT,
    TOOL,
    Endings,
    calling,
    form_of,
    with_thought_apart,
)
from weightline.ml.data.chat.vocabulary import BREAK, ESCAPED_BREAK, Spellings, Vocabulary

_ANOTHER = "give another data.chat_template"
_WITH_TOOLS = "set data.chat_template to one that renders them, such as `default`"
_INPUTS = {"system": "system prompt", "user": "user's message", "tool": "tool results"}
_THINK_TAG = re.compile(r"</?think>")

_UNCLEAR = "the chat template does not show where the assistant's turn begins"
_NO_ROOM_TO_THINK = (
    "it has reasoning, but the chat template's prompt turns thinking off; "
    "change chat_template_kwargs"
)
_LABEL = "Ll4lL"
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


def _require_tools(prompt: str, tools: list[Any] | None) -> None:
    if not all(_shows(prompt, name_of(tool)) for tool in tools or []):
        raise Unusable(f"the chat template leaves out its tools; {_WITH_TOOLS}")


def name_of(tool: dict[str, Any]) -> str:
    return str(tool["function"].get("name") or "") if isinstance(tool["function"], dict) else ""


def _require_answer(reply: str, answer: Message) -> None:
    functions = [call["function"] for call in answer.get("tool_calls", [])]
    names = Counter(function["name"] for function in functions)
    if any(reply.count(name) < count for name, count in names.items() if name.isascii()):
        if any(name in reply for name in names):
            raise Unusable(f"the chat template leaves out some of a turn's tool calls; {_ANOTHER}")
        raise Unusable(f"the chat template leaves out its tool calls; {_WITH_TOOLS}")
    if not all(_shows(reply, text) for each in functions for text in _texts_in(each["arguments"])):
        raise Unusable(f"the chat template leaves out a tool call's arguments; {_ANOTHER}")
    *thoughts, content = _THINK_TAG.split(answer["content"])
    if not all(_shows(reply, text) for text in (answer.get(REASONING) or "", *thoughts)):
        raise Unusable(f"the chat template leaves out its reasoning; {_ANOTHER}")
    if not _shows(reply, content):
        what = "the text beside a tool call" if functions else "an answer"
        raise Unusable(f"the chat template leaves out {what}; {_ANOTHER}")


def _require_inputs(
    prompt: str, messages: Sequence[Message], first: int, render: Callable[[list[Message]], str]
) -> None:
    """Of the messages from `first` on. `render` gives the prompt of such messages."""
    doubtful = {
        number: f"Mm{number}mM"
        for number, message in enumerate(messages)
        if number >= first
        and message["role"] in _INPUTS
        and message["content"].strip()
        and (message["role"] != "user" or message["content"].strip() not in prompt)
    }
    if not doubtful:
        return
    # A template may quote or trim a text, and a short one may be there by chance. Labels are exact.
    text = render(
        [each | {"content": doubtful.get(n, each["content"])} for n, each in enumerate(messages)]
    )
    for number, label in doubtful.items():
        if label not in text:
            role = messages[number]["role"]
            fix = _WITH_TOOLS if role == "tool" else _ANOTHER
            raise Unusable(f"the chat template leaves out its {_INPUTS[role]}; {fix}")


def _shows(text: str, part: str) -> bool:
    """As it is, or quoted in some way that keeps its words."""
    if part.strip() in text or json.dumps(part)[1:-1] in text:
        return True
    words = set(re.findall(r"\w+", part))
    return bool(words) and all(word in text for word in words)


def _texts_in(value: Any) -> Iterator[str]:
    """The keys, strings and numbers in it. Each family spells the constants in its own way."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for each in value:
            yield from _texts_in(each)
    elif type(value) in (str, int, float) and re.search(r"\w", str(value)):
        yield str(value)


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: list[Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def before(self, number: int, *then: Message) -> "Conversation":
        return replace(self, messages=[*self.messages[:number], *then])


class Turn(NamedTuple):
    prompt: str
    reply: str
    """All that the model writes, with the token that ends it."""
    end: str


class Chat:
    def __init__(
        self,
        template: str | None,
        subject: str,
        eos_token: str | None,
        vocabulary: Vocabulary,
        kwargs: Mapping[str, Any],
    ) -> None:
        """`subject` is what messages call the template. Without one, the default is used."""
        self._vocabulary, self._subject, self._kwargs = vocabulary, subject, kwargs
        if template is None:
            chatml = {"<|im_start|>", "<|im_end|>"} <= vocabulary.added
            eos_token = eos_token or ("<|im_end|>" if chatml else vocabulary.eos)
            template = default_template(vocabulary.opening, eos_token, chatml)
        self.template = template
        if unread := [name for name in kwargs if not self.reads(name)]:
            raise self._refusal(
                f"does not read {unread[0]}, which data.chat_template_kwargs sets", "Remove it"
            )
        self._renderer = Template(template, subject)
        self._switches = {name: True for name in THINKING_SWITCHES if self.reads(name)}
        self.form = form_of(template, lambda messages: self._attempt(messages, self._switches))

        probe = Conversation([ASKED, ANSWERED], None, kwargs)
        try:
            answered, opened = self.text(probe), self.prompt(probe.before(1))
        except Unusable as error:
            raise self._refusal(f"fails on a plain conversation ({error})") from None
        if ANSWER not in answered or QUESTION not in opened:
            raise self._refusal("leaves out what the user or the assistant says")
        self._endings = endings = Endings(
            lambda messages: self._attempt(self.form.written(messages), {}),
            vocabulary.added,
            vocabulary.special,
            eos_token,
        )
        if eos_token and endings.written and eos_token not in endings.tail:
            fault = f"ends a turn with {endings.written}, but train.eos_token is {eos_token}"
            raise self._refusal(fault, "Remove train.eos_token")
        self.end_of_turn = endings.answer or vocabulary.eos
        self.end_of_call = endings.call or self.end_of_turn
        self.spellings = Spellings(vocabulary.special, vocabulary.added, template, answered)
        self.thinking = self._switch_for_reasoning()
        """The template's variable that must be on for a row with reasoning, if it has one."""

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"(?<![\w./<|]){re.escape(variable)}\b", self.template))

    def require_clear_turns(self) -> None:
        """Refuse a template under which a user's words would be trained, or no answer."""
        probe = Conversation([ASKED, ANSWERED] * 2, None, self._kwargs)
        with contextlib.suppress(Unusable):
            if all(QUESTION not in self.turn(probe, number).reply for number in (1, 3)):
                return
        raise self._refusal(
            "does not show which text is the assistant's",
            "Put {% generation %} and {% endgeneration %} around that text alone",
        )

    def text(self, conversation: Conversation) -> str:
        return self._marked(conversation).replace(MARK, "")

    def prompt(self, conversation: Conversation) -> str:
        """What the model is given when it is to answer."""
        return self._marked(conversation, add_generation_prompt=True).replace(MARK, "")

    def checked_prompt(self, conversation: Conversation, first: int = 0) -> str:
        """It holds the tools, and what others say from the message `first` on."""
        prompt = self.prompt(conversation)
        _require_tools(prompt, conversation.tools)
        _require_inputs(
            prompt,
            conversation.messages,
            first,
            lambda messages: self.prompt(replace(conversation, messages=messages)),
        )
        return prompt

    def turn(self, conversation: Conversation, number: int, first: int = 0) -> Turn:
        """The message `number`, rendered as the last, since templates rewrite earlier ones."""
        answer = conversation.messages[number]
        parts = self._marked(conversation.before(number + 1)).split(MARK)
        text = "".join(parts)
        if number:
            prompt = self.checked_prompt(conversation.before(number), first)
        else:
            prompt = self._before_greeting(conversation, parts)
        if text.startswith(prompt):
            answers = sum(e["role"] == "assistant" for e in conversation.messages[: number + 1])
            marked = "".join(parts[:-2]).rstrip(" ") if len(parts) == 2 * answers + 1 else ""
            if marked[len(prompt) :].strip():  # The template's author wants less to be trained.
                _require_answer(text[len(prompt) :], answer)
                return self._ended(marked, text[len(marked) :], answer)
            reply = text[len(prompt) :]
            if _OPEN_THOUGHT.search(prompt) and "</think>" not in reply:
                reply = self._reply_after(prompt, conversation, number)
        else:
            reply = self._reply_after(prompt, conversation, number)
        _require_answer(reply, answer)
        return self._ended(prompt, reply, answer)

    def _ended(self, prompt: str, reply: str, answer: Message) -> Turn:
        is_call = bool(answer.get("tool_calls"))
        return Turn(prompt, *self._endings.ended(reply, is_call, self._vocabulary.eos))

    def _before_greeting(self, conversation: Conversation, parts: list[str]) -> str:
        """A template can't render a prompt of no messages, so it is cut from the first turn."""
        if len(parts) == 3:
            return parts[0].rstrip(" ")
        labelled = self.text(conversation.before(0, ANSWERED))
        if ANSWER not in labelled:
            raise Unusable(_UNCLEAR)
        shared = shared_start(labelled.partition(ANSWER)[0], "".join(parts))
        return _without_open_tag(shared).rstrip(" ")

    def _reply_after(self, prompt: str, conversation: Conversation, number: int) -> str:
        """For a prompt that the finished turn does not begin with.

        It may open or close a thought, or have the system prompt or tools in another place.
        """
        answer = conversation.messages[number]
        opening, written = self._tails(conversation, number, answer)
        is_open = _OPEN_THOUGHT.search(prompt)
        if written.startswith(opening) and (not is_open or "</think>" in written[len(opening) :]):
            return written[len(opening) :]
        answer = with_thought_apart(answer)
        thought = answer.get(REASONING) or ""
        _, reasoned = self._tails(conversation, number, answer | {REASONING: _LABEL * 2})
        if reasoned.startswith(opening) and _LABEL * 2 in reasoned:
            return reasoned[len(opening) :].replace(_LABEL * 2, thought, 1)
        if thought and not is_open:
            _require_answer(written, answer)
            raise Unusable(_NO_ROOM_TO_THINK)
        _, written = self._tails(conversation, number, answer | {REASONING: ""})
        reply = written[len(_without_open_tag(shared_start(opening, written))) :]
        if not is_open:
            return reply
        # The template writes no reasoning back, but the model must still close what was opened.
        before, closed, rest = reply.partition("</think>")
        is_closed = closed and before.strip() in ("", "<think>")
        return thought + (closed + rest if is_closed else f"\n</think>\n\n{reply}")

    def _tails(self, conversation: Conversation, number: int, answer: Message) -> tuple[str, str]:
        """What follows the message before the turn: in the prompt, and once it is answered."""
        if not number:
            raise Unusable(_UNCLEAR)
        labelled = conversation.messages[number - 1] | {"content": f"{_LABEL}."}
        # Gemma 4 moves the text beside a call behind the results, and only a prompt closes it.
        bare = [e | {"content": ""} if e.get("tool_calls") else e for e in conversation.messages]
        conversation = replace(conversation, messages=bare)
        texts = (
            self.prompt(conversation.before(number - 1, labelled)),
            self.text(conversation.before(number - 1, labelled, answer)),
        )
        if any(f"{_LABEL}." not in text for text in texts):
            raise Unusable(_UNCLEAR)
        opening, written = (text.partition(f"{_LABEL}.")[2] for text in texts)
        return opening, written

    def _switch_for_reasoning(self) -> str | None:
        def renders_reasoning(answer: Message, kwargs: Mapping[str, Any]) -> bool:
            probe = Conversation([ASKED, answer | {REASONING: THOUGHT}], None, kwargs)
            with contextlib.suppress(Unusable):
                return THOUGHT in self.turn(probe, 1).reply
            return False

        # Some of Gemma 4's templates show reasoning only before a call.
        for answer in (ANSWERED, calling("Vv1")[0]):
            if not self._switches or renders_reasoning(answer, self._kwargs):
                return None
            for name in self._switches:
                if renders_reasoning(answer, {**self._kwargs, name: True}):
                    return name
        return None

    def _attempt(self, written: Sequence[Message], kwargs: Mapping[str, Any]) -> str:
        tools = [TOOL] if any("tool_calls" in message for message in written) else None
        try:
            text = self._render(Conversation(written, tools, {**self._kwargs, **kwargs}), False)
        except Unusable:
            return ""
        return text.replace(MARK, "")

    def _marked(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        written = replace(conversation, messages=self.form.written(conversation.messages))
        return self._render(written, add_generation_prompt)

    def _render(self, written: Conversation, add_generation_prompt: bool) -> str:
        variables = {"documents": None, **self._vocabulary.named, **written.kwargs} | {
            "messages": written.messages,
            "tools": written.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            text = self._renderer.render(**variables)
        except (TemplateError, RecursionError) as error:
            raise Unusable(f"the chat template refuses it: {str(error)[:120]}") from None
        if ESCAPED_BREAK in text and any(BREAK in each for each in _texts_in(variables)):
            return text.replace(ESCAPED_BREAK, BREAK)
        return text

    def _refusal(self, fault: str, fix: str = "Correct it") -> InputError:
        return InputError(f"{self._subject} {fault}. {fix}, or give another data.chat_template.")


def _without_open_tag(text: str) -> str:
    """<think> and </think> begin alike, but a turn does not begin within a tag."""
    return re.sub(r"<[^<>\s]*\Z", "", text)
