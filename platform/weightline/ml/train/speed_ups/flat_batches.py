"""Has a model read a padded batch as one row: without the padding, and each shared prompt once.

The trainer still gives and gets padded tensors, so its losses stay as they are.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainerCallback

from weightline.ml.models.loading import inner_model
from weightline.ml.train.flops import Sequences
from weightline.ml.train.library_internals import attention_of
from weightline.ml.train.setup import Setup
from weightline.ml.train.speed_ups.compiling import asks_for_compiling
from weightline.ml.train.speed_ups.flat_attention import examples_apart
from weightline.ml.train.speed_ups.isolation import (
    PADDING_INSTEAD,
    can_flatten,
    examples_see_each_other,
)

_IGNORED = -100
_NOISE = ("attention_dropout", "jitter_noise")

Scorer = Callable[[Any, Any, Any], torch.Tensor]
"""From a batch's ids, mask and prompt lengths, a number for each token but its rows' last."""


class FlatBatch:
    """Rows whose first `prompt_lengths` tokens are equal share those. Padding is on any side."""

    def __init__(self, input_ids: Any, attention_mask: Any, prompt_lengths: Any = None) -> None:
        present = attention_mask.bool().cpu()
        rows = [ids[real].tolist() for ids, real in zip(input_ids.cpu(), present, strict=True)]
        lengths = [0] * len(rows) if prompt_lengths is None else prompt_lengths.tolist()
        by_prompt = defaultdict(list)
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            by_prompt[tuple(row[:length])].append(number)
        self.lengths: list[int] = []
        self.prompts: dict[int, int] = {}
        """These two are for `examples_apart`."""
        self._ids: list[int] = []
        self._positions: list[int] = []
        places = torch.zeros_like(present, dtype=torch.long)
        for prompt, numbers in by_prompt.items():
            first = len(self.lengths)
            shared = self._append(list(prompt) if len(numbers) > 1 else [], 0)
            for number in numbers:
                own = self._append(rows[number][len(shared) :], len(shared))
                if shared and own:
                    self.prompts[len(self.lengths) - 1] = first
                places[number, present[number]] = torch.tensor([*shared, *own], dtype=torch.long)
        self.places = places.to(input_ids.device)
        """For each of the batch's tokens, where it is in the row. Padding has the first place."""
        self.input_ids = input_ids.new_tensor([self._ids])
        self.position_ids = input_ids.new_tensor([self._positions])

    def _append(self, ids: list[int], position: int) -> range:
        start = len(self._ids)
        self._ids += ids
        self._positions += range(position, position + len(ids))
        if ids:
            self.lengths.append(len(ids))
        return range(start, len(self._ids))


class FlatReader(TrainerCallback):
    """For a trainer's model and for copies of it. It tries the model before the first step."""

    def __init__(
        self, model: Any, arguments: Any, setup: Setup, scorer: Scorer | None = None
    ) -> None:
        # DeepSpeed's engine, which holds a teacher, has a `config` and a `training` of its own.
        self._model = getattr(model, "module", model)
        self._scorer = scorer or functools.partial(self._last_states, model)
        self._work, self._is_compiled = setup.work, asks_for_compiling(setup.params.arguments)
        self.is_flat = can_flatten(inner_model(model), arguments)
        # FlashAttention takes each example as one stretch of the row.
        self.shares_prompts = self.is_flat and attention_of(inner_model(model)) == "sdpa"

    @contextlib.contextmanager
    def reading(
        self, model: Any, ids: Any, mask: Any, prompt_lengths: Any = None, wanted: Any = None
    ) -> Iterator[None]:
        """Call the model on this batch within it.

        If `is_flat`, and some tokens are `wanted`, its head gets one row of those alone.
        """
        with contextlib.ExitStack() as stack:
            if self.is_flat:
                backbone = inner_model(model).base_model
                flat = self._flat(ids, mask, prompt_lengths)
                flatten = functools.partial(_give_one_row, flat)
                stack.enter_context(backbone.register_forward_pre_hook(flatten, with_kwargs=True))
                restore = functools.partial(_restore, flat, wanted)
                stack.enter_context(backbone.register_forward_hook(restore))
                if len(flat.lengths) > 1:
                    apart = examples_apart(flat.lengths, self._is_compiled, flat.prompts)
                    stack.enter_context(apart)
            yield

    def sequences(self, ids: Any, mask: Any, prompt_lengths: Any, scored: int) -> Sequences:
        """What the model reads of this batch."""
        flat = self._flat(ids, mask, prompt_lengths)
        apart = Sequences.of(flat.lengths, scored)
        across = sum(flat.lengths[own] * flat.lengths[e] for own, e in flat.prompts.items())
        return dataclasses.replace(apart, pairs=apart.pairs + 2 * across)

    def _flat(self, ids: Any, mask: Any, prompt_lengths: Any) -> FlatBatch:
        return FlatBatch(ids, mask, prompt_lengths if self.shares_prompts else None)

    def _last_states(self, model: Any, ids: Any, mask: Any, prompt_lengths: Any) -> torch.Tensor:
        found, backbone = [], inner_model(model).base_model
        with (
            self.reading(model, ids, mask, prompt_lengths),
            backbone.register_forward_hook(lambda *call: found.append(call[-1].last_hidden_state)),
        ):
            model(input_ids=ids, attention_mask=mask, use_cache=False)
        return found[0][:, :-1, 0]

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        # Answers that share a prompt would share its dropout.
        self.shares_prompts &= not draws_noise(self._model)
        was_training = self._model.training
        if self.is_flat and not self._reads_right(args.device):
            self.is_flat = self.shares_prompts = False
            if self._work.rank_info.rank == 0:
                self._work.report.note(PADDING_INSTEAD)
        self._model.train(was_training)

    def _reads_right(self, device: Any) -> bool:
        def scores(rows: list[list[int]]) -> torch.Tensor:
            """Those of the last two rows' answers, as if they were two examples."""
            ids = torch.tensor(rows, device=device)
            lengths = torch.full((len(rows),), 4, device=device)
            return self._scorer(ids, torch.ones_like(ids), lengths)[-2:, 3:].flatten()[1:]

        def after_other_answers(row: list[int]) -> torch.Tensor:
            prompt = [13, 14, 15, 16]
            return scores([row, prompt + row[:4], prompt + row[4:]])

        def after_its_prompt(row: list[int]) -> torch.Tensor:
            return scores([[*row[:4], 13, 14, 15, 16], row])

        if examples_see_each_other(self._model, after_other_answers):
            return False
        if self.shares_prompts:
            self.shares_prompts = examples_see_each_other(self._model, after_its_prompt)
        return True


def compute_no_padding(trainer: Any, setup: Setup) -> FlatReader:
    """For a trainer that scores with TRL's fused head, which then sees only labelled tokens.

    A row's prompt is all before its first label.
    """

    def log_probs(ids: Any, mask: Any, prompt_lengths: Any) -> torch.Tensor:
        labels = ids.masked_fill(mask.cumsum(1) <= prompt_lengths[:, None], _IGNORED)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        # By the same path as training, which ZeRO-3 expects to repeat.
        return trainer.model(**batch, fused_lm_head=True).log_probs

    reader = FlatReader(trainer.model, trainer.args, setup, log_probs)
    if reader.is_flat:
        for model in filter(None, (trainer.model, trainer.ref_model)):
            _score_through(reader, inner_model(model))
        trainer.add_callback(reader)
    return reader


def draws_noise(model: Any, without_adapter: bool = False) -> bool:
    """Whether two passes over one sequence differ while it trains."""
    return any(
        rate
        for name, module in model.named_modules()
        if not (without_adapter and "lora_dropout" in name)
        for key in (("p",) if isinstance(module, torch.nn.Dropout) else _NOISE)
        if isinstance(rate := getattr(module, key, None), float)
    )


def _score_through(reader: FlatReader, model: Any) -> None:
    padded = model.forward

    @functools.wraps(padded)  # Trainer and `generate` read the signature.
    def forward(*args: Any, **given: Any) -> Any:
        if not (reader.is_flat and given.get("fused_lm_head")):
            return padded(*args, **given)
        ids, mask, labels = given["input_ids"], given["attention_mask"], given.pop("labels")
        prompt_lengths = (mask * ((labels != _IGNORED).cumsum(1) == 0)).sum(1)
        scored = labels[:, 1:] != _IGNORED
        scored[0, 0] |= ~scored.any()  # A batch without a label must still have gradients.
        given["shift_labels"] = labels[:, 1:][scored][None]
        for name in ("support_ids", "score_ids"):
            if given.get(name) is not None:
                given[name] = given[name][:, 1:][scored][None]
        wanted = torch.nn.functional.pad(scored, (0, 1))
        with reader.reading(model, ids, mask, prompt_lengths, wanted):
            outputs = padded(*args, **given)
        for_tokens = {name: each for name, each in outputs.items() if each.ndim > 1}
        return dataclasses.replace(
            outputs, **{name: _spread(each[0], scored) for name, each in for_tokens.items()}
        )

    model.forward = forward


def _spread(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(*places.shape, *values.shape[1:]).index_put((places,), values)


def _give_one_row(flat: FlatBatch, _backbone: Any, _ids: Any, given: dict[str, Any]) -> Any:
    row = {"input_ids": flat.input_ids, "position_ids": flat.position_ids}
    return (), given | row | {"attention_mask": None, "use_cache": False}


def _restore(flat: FlatBatch, wanted: Any, _backbone: Any, _ids: Any, outputs: Any) -> None:
    hidden = outputs.last_hidden_state
    places = flat.places if wanted is None else flat.places[wanted][None]
    # Unlike indexing, `index_select` sums a shared token's gradients in a fixed order on a CPU.
    outputs.last_hidden_state = hidden[0].index_select(0, places.flatten()).view(*places.shape, -1)
    if routed := outputs.get("router_logits"):  # The balancing loss counts by the padded mask.
        outputs.router_logits = tuple(e.index_select(0, flat.places.flatten()) for e in routed)
