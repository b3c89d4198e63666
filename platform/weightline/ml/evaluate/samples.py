"""Puts prompts to a model in the form in which it was trained, and continues them."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from weightline.base.errors import InputError
from weightline.base.progress import working
from weightline.job.events import Reporter
from weightline.ml.data.chat.renderer import render_as_served
from weightline.ml.data.tokenizer.encoder import Encoder
from weightline.ml.evaluate.generation import GREEDY, generate_all
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import CHAT_FILE
from weightline.ml.models.loading import quietly, stop_ids_of

_OPENING_TOKENS = 12
_ROWS_ANSWERED = 3


def generate(
    model: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    goes_on: Callable[[int], bool] = lambda token: True,
) -> list[int]:
    """The new tokens, without a stop token. `goes_on` is told of each, and may end it early.

    A temperature of 0 is greedy. A prompt that leaves no room for an answer loses its start.
    """
    prompt = _with_room(model, prompt, max_new_tokens)
    if limit := context_of(model.config)["max_length"]:
        max_new_tokens = max(1, min(max_new_tokens, limit - len(prompt)))
    stops = stop_ids_of(model)
    tokens: list[int] = []

    def is_done(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        if not (done := (token := int(input_ids[0, -1])) in stops):
            tokens.append(token)
            done = not goes_on(token)
        return torch.tensor([done], device=input_ids.device)

    sampling = {"do_sample": True, "temperature": temperature}
    input_ids = torch.tensor([list(prompt)], device=model.device)
    with quietly():
        model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            stopping_criteria=[is_done],
            **(sampling if temperature else GREEDY),
        )
    return tokens


def _with_room(model: Any, prompt: Sequence[int], max_new_tokens: int) -> list[int]:
    limit = context_of(model.config)["max_length"]
    return list(prompt[-max(limit - max_new_tokens, limit // 2, 1) :] if limit else prompt)


def text_after(decode: Callable[[list[int]], str], prompt: list[int], tokens: list[int]) -> str:
    """Decoded alone, the first new token would lose its leading space in some tokenizers."""
    before, whole = decode(prompt), decode(prompt + tokens)
    return whole[len(before) :] if whole.startswith(before) else decode(tokens)


Message = dict[str, str]


class Prompter:
    """An export that was not trained on rows is taken to converse if it has a chat template."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        with quietly():
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
        self._encoder = Encoder(folder)
        file = folder / CHAT_FILE
        trained = json.loads(file.read_bytes()) if file.exists() else {}
        self.is_conversation = bool(trained.get("conversational", self._tokenizer.chat_template))
        self._kwargs = trained.get("chat_template_kwargs")
        system = trained.get("system_prompt")
        self._opening = [{"role": "system", "content": system}] if system else []

    def encode(self, text: str, earlier: Sequence[Message] = ()) -> list[int]:
        if not self.is_conversation:
            return self._encoder.encode_prompt(text)
        messages = [*self._opening, *earlier, {"role": "user", "content": text}]
        subject = f"The model's chat template, given the prompt {text[:60]!r},"
        try:
            rendered = render_as_served(self._tokenizer, messages, subject, True, self._kwargs)
        except TemplateError as error:
            raise InputError(f"{subject} fails: {error}. Correct one of them.") from None
        with quietly():
            return self._tokenizer.encode(rendered, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self._encoder.decode(ids)

    def spell_out(self, ids: list[int]) -> str:
        """With the template's special tokens, as the model sees it."""
        return self._tokenizer.decode(ids) if self.is_conversation else self.decode(ids)


def write_samples(
    model: Any,
    encoder: Encoder,
    prompts: Sequence[str],
    windows: Sequence[np.ndarray],
    max_new_tokens: int,
    report: Reporter,
) -> list[dict[str, Any]]:
    """With no prompts, continue two places in the held-out text, or else start a document."""
    texts = prompts or _openings(encoder, windows) or [""]
    asked = [(text, encoder.encode_prompt(text)) for text in texts]
    return _complete(model, asked, encoder.decode, max_new_tokens, report)


def answer_samples(
    model: Any,
    prompter: Prompter,
    prompts: Sequence[str],
    of_rows: Iterable[list[int]],
    max_new_tokens: int,
    report: Reporter,
) -> list[dict[str, Any]]:
    """With no prompts, answer those of the first rows."""
    asked = [(text, prompter.encode(text)) for text in prompts]
    if not asked:
        held_out = itertools.islice(of_rows, _ROWS_ANSWERED)
        asked = [(prompter.spell_out(ids), ids) for ids in held_out]
    samples = _complete(model, asked, prompter.decode, max_new_tokens, report)
    if prompts and prompter.is_conversation:
        return [each | {"is_reply": True} for each in samples]
    return samples


@working("writing samples")
def _complete(
    model: Any,
    asked: Sequence[tuple[str, list[int]]],
    decode: Callable[[list[int]], str],
    max_new_tokens: int,
    report: Reporter,
) -> list[dict[str, Any]]:
    prompts = [_with_room(model, ids, max_new_tokens) for _, ids in asked]
    # In 16 bits, a batch would change the answers.
    batch_tokens = None if model.dtype == torch.float32 else 1
    written = generate_all(model, prompts, max_new_tokens, (), batch_tokens, report)
    return [
        {"prompt": prompt, "completion": text_after(decode, ids, answer.tokens)}
        for (prompt, ids), answer in zip(asked, written, strict=True)
    ]


def _openings(encoder: Encoder, windows: Sequence[np.ndarray]) -> list[str]:
    places = sorted({0, len(windows) // 2}) if len(windows) else []
    openings = (encoder.decode(windows[place][:_OPENING_TOKENS].tolist()) for place in places)
    # A cut may fall within a character.
    return [opening.strip("\N{REPLACEMENT CHARACTER}") for opening in openings]
