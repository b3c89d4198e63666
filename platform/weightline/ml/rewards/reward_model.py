"""Rewards a completion with the score that another recipe's reward model gives it."""

import math
from pathlib import Path
from typing import Any

from weightline.base.errors import InputError, StageFailed
from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.data.chat.encoding import ExampleEncoder
from weightline.ml.data.chat.example import Example, Turns, Unusable, as_text, said, text_of
from weightline.ml.data.chat.settings import ExampleParams
from weightline.ml.data.chat.vocabulary import Vocabulary
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import CHAT_FILE
from weightline.ml.models.loading import Loading
from weightline.ml.models.score_head import scores_of

_TOKENS_AT_ONCE = 4096
_LONGEST_TEXT = 1 << 20


class Renderer:
    """Makes of a prompt and its answer the tokens that they would be as the model's own row."""

    def __init__(self, name: str, folder: Path, chat: dict[str, Any]) -> None:
        """`chat` is what the export's chat.json holds."""
        self.converses = bool(chat["conversational"])
        vocabulary, stops = Vocabulary(folder), chat["stop_token_ids"]
        params = ExampleParams(
            objective="",
            max_length=_LONGEST_TEXT,
            max_dropped=0,
            chat_template=None,
            chat_template_kwargs=chat.get("chat_template_kwargs"),
            system_prompt=chat.get("system_prompt"),
            eos_token=None if self.converses else vocabulary.decode(stops[:1]),
            assistant_only_loss=False,
            packing=False,
        )
        subject = f"The chat template of {name}"
        self._encoder = ExampleEncoder(params, vocabulary, vocabulary.template, subject, True)

    def __call__(self, prompt: Turns, answer: str, **template_inputs: Any) -> list[int]:
        answer = as_text(answer, "the completion")
        conversations = []
        if self.converses:
            asked = [said("user", prompt)] if isinstance(prompt, str) else prompt
            example = Example(asked, ([said("assistant", answer)],), **template_inputs)
            conversations = self._encoder.prepare(example).conversations
        else:
            if not isinstance(prompt, str):
                prompt = text_of([each for each in prompt if each["role"] != "system"])
            example = Example(prompt, (answer,))
        [text] = self._encoder.whole_texts(example, conversations)
        return self._encoder.ids("", text)


class RewardModel:
    def __init__(self, name: str, export: Artifact, loading: Loading, work: BuildContext) -> None:
        """Make it before the trainer's arguments, after which ZeRO-3 would shard it."""
        self._name, self._work, self._warned = name, work, set[str]()
        folder, place = export.folder(), work.rank_info
        # Scores are taken without autocast, which flash attention needs for float32 weights.
        loading = loading.model_copy(update={"attn_implementation": None})
        if place.uses_gpus:
            self._model = loading.load_onto_gpu(folder, place.local_rank)
        else:
            self._model = loading.load(folder)
        self._limit = context_of(self._model.config)["max_length"] or _LONGEST_TEXT
        self._render = Renderer(name, folder, export.read_json(CHAT_FILE))

    def __call__(
        self, prompts: list[Turns], texts: list[str], template_inputs: list[dict[str, Any]]
    ) -> list[float | None]:
        sequences = list(map(self._tokens, prompts, texts, template_inputs))
        at_once = max(1, _TOKENS_AT_ONCE // max(map(len, sequences)))
        scores: list[float] = []
        for first in range(0, len(sequences), at_once):
            scores += scores_of(self._model, sequences[first : first + at_once])
            self._work.report.advance()
        if not all(map(math.isfinite, scores)):
            raise StageFailed(
                f"The reward {self._name} gave a score that is no finite number. "
                "Check that recipe's training, or set model.dtype: float32 here."
            )
        return [*scores]

    def _tokens(self, prompt: Turns, text: str, template_inputs: dict[str, Any]) -> list[int]:
        if not (self._render.converses or isinstance(prompt, str)):
            self._warn_once(
                "learnt from plain text, so it gets each conversation's words without roles or "
                "system prompt. To train it on conversations, give it a data.chat_template."
            )
        try:
            ids = self._render(prompt, text, **template_inputs)
        except Unusable as error:
            raise InputError(
                f"The reward {self._name} can't read a prompt of this recipe: {error}. "
                "Train it with a data.chat_template that renders such conversations."
            ) from None
        if len(ids) > self._limit:  # Cut at its end, an answer could go on with anything.
            self._warn_once(
                f"reads at most {self._limit:,} tokens, so it sees only the end of longer texts. "
                "Lower train.max_length or train.max_completion_length."
            )
        return ids[-self._limit :]

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._work.report.warn(f"The reward {self._name} {text}")
