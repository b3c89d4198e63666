"""What every row format needs to turn an example into tokens: the template and the tokenizer."""

import functools
import itertools
from typing import NamedTuple

from weightline.base.errors import InputError
from weightline.ml.data.chat.example import Example, Message, TooLong
from weightline.ml.data.chat.settings import ExampleParams
from weightline.ml.data.chat.template_forms import REASONING, with_thought_apart
from weightline.ml.data.chat.turns import Chat, Conversation, Turn, name_of
from weightline.ml.data.chat.vocabulary import Vocabulary

_LONGEST_TOKEN = 256  # Characters. It spares encoding a vast row that will be cut anyway.


class Prepared(NamedTuple):
    conversations: list[Conversation]
    """One for each reply, or the prompt alone."""
    notes: frozenset[str]
    """How the row was fitted to the template, for the user."""


class ExampleEncoder:
    def __init__(
        self,
        params: ExampleParams,
        vocabulary: Vocabulary,
        template: str | None,
        subject: str,
        has_answers: bool,
    ) -> None:
        self.params, self._vocabulary, self._has_answers = params, vocabulary, has_answers
        self._template, self._subject = template, subject
        self._eos = params.eos_token or vocabulary.eos
        if vocabulary.id_of(self._eos) is None:
            known = ", ".join(sorted(vocabulary.added)[:12])
            raise InputError(
                f"train.eos_token is {self._eos}, which is not one token of the tokenizer. "
                f"Use one that it has, such as: {known}"
            )
        self.no_room = f"the prompt fills all {params.max_length:,} tokens of train.max_length"

    @functools.cached_property
    def chat(self) -> Chat:
        """Made for the first conversation, so that plain rows don't depend on any template."""
        params = self.params
        kwargs = params.chat_template_kwargs or {}
        chat = Chat(self._template, self._subject, params.eos_token, self._vocabulary, kwargs)
        if self._has_answers and params.assistant_only_loss:
            chat.require_clear_turns()
        return chat

    def stop_token_ids(self, conversational: bool, ends: set[str]) -> list[int]:
        usual = self.chat.end_of_turn if conversational else self._eos, self._vocabulary.eos
        ids = map(self._vocabulary.id_of, [*usual, *sorted(ends)])
        return list(dict.fromkeys(number for number in ids if number is not None))

    def prepare(self, example: Example) -> Prepared:
        assert isinstance(example.prompt, list)
        chat, params, notes = self.chat, self.params, set()
        # The recipe's own system prompt and variables are no row's text, and may spell a token.
        asked = self.with_system(list(map(chat.spellings.in_message, example.prompt)))
        replies = [
            list(map(chat.spellings.in_message, reply))
            for reply in example.replies
            if isinstance(reply, list)
        ]
        given = (params.chat_template_kwargs or {}) | example.template_kwargs
        kwargs = {name: value for name, value in given.items() if chat.reads(name)}
        kwargs |= {
            n: chat.spellings.in_value(kwargs[n]) for n in example.template_kwargs if n in kwargs
        }
        answers = (each for reply in replies for each in reply if each["role"] == "assistant")
        reasons = any(with_thought_apart(each).get(REASONING) for each in answers)
        if reasons and chat.thinking and chat.thinking not in kwargs:
            kwargs[chat.thinking] = True
            notes.add(f"Rows with reasoning, for which the chat template got {chat.thinking}: true")
        tools, conversations = chat.spellings.in_value(example.tools), []
        if tools and not chat.reads("tools"):
            # DeepSeek's templates write calls, and leave it to the system prompt to list the tools.
            said = itertools.chain(asked, *replies)
            called = {call["function"]["name"] for e in said for call in e.get("tool_calls", [])}
            tools = [tool for tool in tools if name_of(tool) not in called]
            if called:
                notes.add("Rows whose calls the chat template renders, but not their list of tools")
        for reply in replies or [[]]:
            messages = chat.form.arranged([*asked, *reply])
            if len(messages) > len(asked) + len(reply):
                notes.add("Rows whose calls are made one after the other, as the template needs")
            conversations.append(Conversation(messages, tools, kwargs))
        return Prepared(conversations, frozenset(notes))

    def with_system(self, messages: list[Message]) -> list[Message]:
        system = self.params.system_prompt
        if system and all(message["role"] != "system" for message in messages):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def opened(self, prompt: str, rest: str = "") -> str:
        """With exactly one BOS, if the tokenizer uses one."""
        opening = self._vocabulary.opening
        return prompt if (prompt or rest).startswith(opening) else opening + prompt

    def ended(self, reply: str) -> str:
        return reply.rstrip() if reply.rstrip().endswith(self._eos) else reply + self._eos

    def last_turns(self, example: Example, conversations: list[Conversation]) -> list[Turn]:
        """Each reply as text, after the prompt that the model would have been given for it."""
        if conversations:
            return [self.chat.turn(each, len(each.messages) - 1) for each in conversations]
        prompt = self.opened(str(example.prompt))
        return [Turn(prompt, self.ended(str(reply)), self._eos) for reply in example.replies]

    def whole_texts(self, example: Example, conversations: list[Conversation]) -> list[str]:
        """Each reply with its prompt, and with all that the template writes after it."""
        if conversations:
            return list(map(self.chat.text, conversations))
        return [turn.prompt + turn.reply for turn in self.last_turns(example, [])]

    def prompt_ids(self, prompt: str) -> list[int]:
        """They leave room for at least one token of an answer."""
        if len(ids := self.ids("", prompt)) >= self.params.max_length:
            raise TooLong(self.no_room)
        return ids

    def ids(self, before: str, text: str) -> list[int]:
        return self._vocabulary.ids_after(before, text[: self.params.max_length * _LONGEST_TOKEN])
