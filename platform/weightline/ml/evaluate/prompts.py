"""A question as the prompt that training would have made of it. It needs no torch."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightline.ml.data.chat.encoding import ExampleEncoder
from weightline.ml.data.chat.example import Example, Unusable, said, text_of
from weightline.ml.data.chat.settings import ExampleParams
from weightline.ml.data.chat.template_forms import ASKED, TOOL, calling
from weightline.ml.data.chat.turns import Conversation
from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate.replies import read_reply
from weightline.ml.models.files import CHAT_FILE, TEMPLATE_FILE
from weightline.store.manifest import Manifest
from weightline.store.store import Store

_TOKENIZER_CONFIG = "tokenizer_config.json"


class Prompts:
    """Without a template, a question is plain text for the model to continue."""

    def __init__(self, tokenizer: Path, template: str | None, trained: Mapping[str, Any]) -> None:
        """`trained` is the content of `chat.json`."""
        self.vocabulary, self._plain = Vocabulary(tokenizer), Encoder(tokenizer)
        self.is_conversation = template is not None
        self._kwargs = trained.get("chat_template_kwargs") or {}
        params = ExampleParams(
            objective="",  # Only a reader of rows asks for it.
            max_length=0,
            max_dropped=0,
            chat_template=template,
            chat_template_kwargs=self._kwargs,
            system_prompt=trained.get("system_prompt"),
            eos_token=None,
            assistant_only_loss=True,
            packing=False,
        )
        subject = "The model's chat template"
        self._encoder = ExampleEncoder(params, self.vocabulary, template, subject, False)

    @classmethod
    def of_model(cls, folder: Path, converses: bool | None = None) -> "Prompts":
        """By default, a model that was not trained on rows converses if it has a template."""
        trained, config = (_json_in(folder / name) for name in (CHAT_FILE, _TOKENIZER_CONFIG))
        file = folder / TEMPLATE_FILE
        template = file.read_text("utf-8") if file.exists() else config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        converses = trained.get("conversational", True) if converses is None else converses
        return cls(folder, (template or None) if converses else None, trained)

    def text(self, example: Example) -> str:
        """It raises `Unusable` if the template refuses the conversation."""
        if not self.is_conversation:
            return text_of(example.prompt)
        return self._encoder.chat.prompt(self._conversation(example))

    def ids(self, text: str) -> list[int]:
        if not self.is_conversation:
            return self._plain.encode_prompt(text)
        return self.vocabulary.ids_after("", text)

    def omission(self, example: Example) -> str | None:
        """What the model is not shown of the question, if anything."""
        if not self.is_conversation:
            return "the model has no chat template to list its tools" if example.tools else None
        try:
            self._encoder.chat.checked_prompt(self._conversation(example))
        except Unusable as reason:
            return str(reason)
        return None

    def stop_ids(self) -> list[int]:
        ends = {self._encoder.chat.end_of_call} if self.is_conversation else set()
        return self._encoder.stop_token_ids(self.is_conversation, ends)

    def writes_unknown_calls(self) -> bool:
        """Whether the template has a form for calls that `read_reply` can't read."""
        call = calling("Paris")[0]
        with contextlib.suppress(Unusable):
            if self.is_conversation:
                turn = self._encoder.chat.turn(Conversation([ASKED, call], [TOOL], self._kwargs), 1)
                read = read_reply(turn.reply, turn.prompt, [TOOL]).calls
                return read != (call["tool_calls"][0]["function"],)
        return False

    def _conversation(self, example: Example) -> Conversation:
        turns = example.prompt
        turns = [said("user", turns)] if isinstance(turns, str) else turns
        asked = Example(turns, (), example.tools, template_kwargs=example.template_kwargs)
        return self._encoder.prepare(asked).conversations[0]


def is_chat_model(model: Manifest, store: Store) -> bool:
    """From the records alone. A borrowed tokenizer's template says nothing of a pretraining."""
    files = {file.path: file for file in model.files}
    if model.role != "hf_export":
        files = {file.path: file for file in store.require(model.inputs["tokenizer"]).files} | files

    def content(name: str) -> dict[str, Any]:
        stored = name in files and store.storage.read(str(files[name].stored_at))
        return json.loads(stored) if stored else {}

    if CHAT_FILE in files:
        return bool(content(CHAT_FILE).get("conversational"))
    if TEMPLATE_FILE not in files and not content(_TOKENIZER_CONFIG).get("chat_template"):
        return False
    weights = store.require(model.inputs["weights"]) if "weights" in model.inputs else model
    return weights.role != "weights" or "command" in weights.params


def _json_in(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}
