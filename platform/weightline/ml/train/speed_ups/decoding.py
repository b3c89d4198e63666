"""A loop for transformers' `generate` that reads equal prompts once, and drops ended rows.

`generate` still makes the logits processors and the stopping criteria, and they see every row. So
each option means what it means there, and a token has the probability that it has there.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.generation import GenerationMode
from transformers.integrations import is_deepspeed_zero3_enabled

from weightline.ml.models.context_length import rotates_by_length
from weightline.ml.models.loading import is_stock
from weightline.ml.train.speed_ups.architectures import FLATTENED
from weightline.ml.train.speed_ups.flat_batches import draws_noise
from weightline.ml.train.speed_ups.packed_weights import packed_weights

_MODES = (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH)
_LEFT_TO_TRANSFORMERS = (
    "cache_implementation",
    "guidance_scale",
    "max_time",
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "return_dict_in_generate",
)
_SPARE_POSITIONS = 64


def decode_faster(model: Any) -> None:
    """From now on, its `generate` uses the loop where it can. `model` is transformers' own."""
    model.generate = with_faster_loop(model)


def with_faster_loop(model: Any) -> Callable[..., Any]:
    """Its `generate`, for token ids that are padded on the left."""
    plain = model.generate
    is_known = is_stock(model) and model.config.model_type in FLATTENED
    if not is_known or rotates_by_length(model.config):
        return plain

    def generate(*args: Any, **kwargs: Any) -> Any:
        if not _takes_options(model, kwargs):
            return plain(*args, **kwargs)
        # transformers does not pass `synced_gpus` on to a loop that is not its own.
        is_sharded = bool(kwargs.get("synced_gpus") or is_deepspeed_zero3_enabled())
        loop = functools.partial(_decode, is_sharded=is_sharded)
        return plain(*args, **kwargs, custom_generate=loop)

    return generate


def _takes_options(model: Any, given: dict[str, Any]) -> bool:
    """The call's options count first, then those of its config, then the model's."""
    options = copy.deepcopy(given.get("generation_config") or GenerationConfig())
    for name, value in model.generation_config.to_dict().items():
        if getattr(options, name, None) is None:
            setattr(options, name, value)
    further = {name for name in given if not hasattr(options, name)}
    for name in given.keys() - further:
        setattr(options, name, given[name])
    known = {"input_ids", "attention_mask", "generation_config", "logits_processor", "synced_gpus"}
    return (
        further <= known
        and options.get_generation_mode() in _MODES
        and options.use_cache is not False
        and not any(getattr(options, name) for name in _LEFT_TO_TRANSFORMERS)
    )


def _decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    is_sharded: bool,
    **prepared: Any,
) -> torch.Tensor:
    """Each pass of a sharded model gathers its layers, so all ranks make as many passes."""
    room = generation_config.max_length - input_ids.shape[1]
    stops = generation_config.eos_token_id
    stop = next(iter(stops), None) if isinstance(stops, list) else stops
    padding = next(each for each in (generation_config.pad_token_id, stop, 0) if each is not None)
    with contextlib.nullcontext() if is_sharded else packed_weights(model, passes=room):
        rows = _OpenRows(model, prepared["cache"])
        logits = rows.read_prompts(input_ids, prepared.get("attention_mask"))
        while True:
            if logits_processor:  # Some of them keep something for each row of the batch.
                of_all = logits.new_zeros(len(input_ids), logits.shape[1])
                logits = logits_processor(input_ids, of_all.index_copy_(0, rows.places, logits))
                logits = logits[rows.places]
            tokens = _drawn(logits) if generation_config.do_sample else logits.argmax(-1)
            column = input_ids.new_full((len(input_ids),), padding)
            input_ids = torch.cat(
                [input_ids, column.index_copy(0, rows.places, tokens)[:, None]], 1
            )
            going_on = (~stopping_criteria(input_ids, None)[rows.places]).nonzero().flatten()
            if not len(going_on):
                break
            if is_sharded:
                _any_rank_goes_on(True, input_ids.device)
            logits = rows.read_next(tokens, going_on)
    while is_sharded and _any_rank_goes_on(False, input_ids.device):
        first = input_ids.new_zeros(1, 1)
        model(input_ids=input_ids[:1, -1:], position_ids=first, use_cache=False)
    return input_ids


class _OpenRows:
    """The rows that have not ended, and what the model has read of them."""

    places: torch.Tensor
    """Where they are in the batch."""
    _mask: torch.Tensor
    _is_padded: bool

    def __init__(self, model: Any, cache: Any) -> None:
        self._model, self._cache = model, cache
        # A router's balancing loss is of no use here, and fails on the mask of cached tokens.
        balances = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._without_loss = {"output_router_logits": False} if balances else {}
        # A layer with a sliding window holds little, and stays as it is.
        cache.layers = [_Roomy() if type(each) is DynamicLayer else each for each in cache.layers]

    def read_prompts(self, input_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The logits of each row's first new token."""
        self.places = sources = torch.arange(len(input_ids), device=input_ids.device)
        self._is_padded = mask is not None
        mask = torch.ones_like(input_ids) if mask is None else mask.to(input_ids.dtype)
        # A prompt's rows would share its dropout.
        if not (self._model.training and draws_noise(self._model)):
            distinct, sources = torch.cat([input_ids, mask], 1).unique(dim=0, return_inverse=True)
            input_ids, mask = distinct.chunk(2, dim=1)
        self._mask = mask
        logits = self._read(input_ids)
        self._select(sources)
        return logits[sources]

    def read_next(self, tokens: torch.Tensor, going_on: torch.Tensor) -> torch.Tensor:
        """Keep the rows `going_on`, and return the logits after their `tokens`."""
        if len(going_on) < len(tokens):
            self.places, tokens = self.places[going_on], tokens[going_on]
            self._select(going_on)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._read(tokens[:, None])

    def _select(self, rows: torch.Tensor) -> None:
        self._mask = self._mask[rows]
        self._cache.batch_select_indices(rows)

    def _read(self, input_ids: torch.Tensor) -> torch.Tensor:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)
        output = self._model(
            input_ids=input_ids,
            attention_mask=self._mask if self._is_padded else None,
            position_ids=positions[:, -input_ids.shape[1] :],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
            **self._without_loss,
        )
        return output.logits[:, -1].float()


class _Roomy(DynamicLayer):
    """A layer's cache with spare positions. transformers' own is copied whole for each token."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[torch.Tensor] = []

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        new, start = (key_states, value_states), self.get_seq_length()
        end = start + key_states.shape[2]
        if not self._held:
            self.lazy_initialization(*new)
            self._held = [each[:, :, :0] for each in new]
        if self._held[0].shape[2] < end:
            spare = (0, 0, 0, end + _SPARE_POSITIONS - start)
            self._held = [torch.nn.functional.pad(each[:, :, :start], spare) for each in self._held]
        for held, states in zip(self._held, new, strict=True):
            held[:, :, start:end] = states
        return self._up_to(end)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._held:
            self._held = [each.index_select(0, indices) for each in self._held]
            self._up_to(self.get_seq_length())

    def _up_to(self, end: int) -> tuple[Any, Any]:
        self.keys, self.values = (each[:, :, :end] for each in self._held)
        return self.keys, self.values


def _drawn(logits: torch.Tensor) -> torch.Tensor:
    """One for each row. `multinomial` draws a number for every token, which a CPU does slowly."""
    probabilities = logits.softmax(-1)
    if logits.device.type == "cpu":
        up_to = probabilities.cumsum(-1, dtype=torch.float64)
        if (total := up_to[:, -1:]).isfinite().all():  # If not, `multinomial` raises its error.
            return torch.searchsorted(up_to, torch.rand_like(total) * total, right=True)[:, 0]
    return torch.multinomial(probabilities, 1)[:, 0]


def _any_rank_goes_on(this_one_does: bool, device: torch.device) -> bool:
    count = torch.tensor(float(this_one_does), device=device)
    if dist.is_initialized():
        dist.all_reduce(count)
    return bool(count)
