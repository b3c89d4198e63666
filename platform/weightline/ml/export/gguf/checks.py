"""Compares what llama.cpp makes of a GGUF file with what transformers makes of the export."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from weightline.base.errors import StageFailed
from weightline.ml.export.gguf.llama_cpp import Ask, LlamaCpp
from weightline.ml.export.gguf.sample import CONVERSATION, TEXT


class WrongConversion(StageFailed):
    """The message is a clause, which the caller puts into a sentence."""


class Quality(NamedTuple):
    logit_error: float
    """As a share of the logits' spread, at the median position. Unrelated weights give 1.4."""
    kl_divergence: float
    """Of the file's next-token distribution from the export's, in nats for each token."""
    same_top_token: float
    """The share of positions at which both choose the same token."""
    perplexity_ratio: float
    """The file's over the export's. On so short a text, about 1% is noise."""


def quality(expected: np.ndarray, found: np.ndarray, tokens: Sequence[int]) -> Quality:
    if expected.shape != found.shape:
        raise WrongConversion(f"it gives logits of shape {found.shape}, not {expected.shape}")
    if not np.isfinite(found).all():
        raise WrongConversion("its logits are not finite")
    errors, divergences, losses = [], [], []
    for position, pair in enumerate(zip(expected, found, strict=True)):
        ours, theirs = (torch.from_numpy(row).double().log_softmax(0) for row in pair)
        errors.append(float((theirs - ours).std() / ours.std()))
        divergences.append(float(ours.exp() @ (ours - theirs)))
        losses += [float(ours[each] - theirs[each]) for each in tokens[position + 1 : position + 2]]
    return Quality(
        # At a few positions, rounding alone sends a mixture's token to another expert.
        logit_error=float(np.median(errors)),
        kl_divergence=float(np.mean(divergences)),
        same_top_token=float(np.mean(expected.argmax(1) == found.argmax(1))),
        perplexity_ratio=float(np.exp(np.mean(losses))),
    )


def check_tokens(tools: LlamaCpp, file: Path, tokenizer: Any) -> None:
    """Of the sample text, and of the chat template's markers."""
    for text in filter(None, [TEXT, _prompt(tokenizer)]):
        require_same_tokens(tokenizer.encode(text), tools.tokens(file, text), tokenizer)


def require_same_tokens(expected: Sequence[int], found: Sequence[int], tokenizer: Any) -> None:
    for at, (ours, theirs) in enumerate(itertools.zip_longest(expected, found)):
        if ours != theirs:
            right, wrong = (
                tokenizer.convert_ids_to_tokens(list(ids[at : at + 3])) for ids in (expected, found)
            )
            raise WrongConversion(f"it has the tokens {wrong} where transformers has {right}")


def check_template(ask: Ask, tokenizer: Any) -> None:
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if template and ask("/props", None)["chat_template"].strip() != template.strip():
        raise WrongConversion("it lacks the export's chat template")


def serving_differences(ask: Ask, tokenizer: Any, end_tokens: Sequence[int]) -> Iterator[str]:
    """How llama-server would differ from transformers, although the file is right."""
    if (prompt := _prompt(tokenizer)) is None:
        return
    rendered = ask("/apply-template", {"messages": CONVERSATION})
    if rendered is None:
        yield "llama-server can't render the chat template. Give it one with --chat-template-file."
    else:
        found = ask("/tokenize", {"content": rendered["prompt"], "add_special": True})["tokens"]
        try:
            expected = tokenizer.encode(prompt, add_special_tokens=False)
            require_same_tokens(expected, found, tokenizer)
        except WrongConversion as error:
            yield (
                f"llama-server renders a conversation otherwise: {error}. Pass the template's "
                "settings as chat_template_kwargs, or render prompts yourself."
            )
    for token in end_tokens:
        forced = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[token, 1e4]]}
        if (ask("/completion", forced) or {}).get("stop_type") != "eos":
            spelt = tokenizer.convert_ids_to_tokens(token)
            yield f"llama-server does not stop at {spelt}. Start it with --special -r '{spelt}'."


def _prompt(tokenizer: Any) -> str | None:
    """None without a template, or with one that refuses a plain conversation."""
    import jinja2

    if not tokenizer.chat_template:
        return None
    try:
        return tokenizer.apply_chat_template(
            CONVERSATION, tokenize=False, add_generation_prompt=True
        )
    except jinja2.TemplateError:
        return None
