"""Puts an export together, and checks it before it is published.

Weights that are like their source's already keep their bytes. The models that the checks run stay
on disk, so the memory that this takes depends on the largest tensor, and not on the whole.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from safetensors.torch import load_file
from transformers import AutoTokenizer

from weightline.base.errors import StageFailed
from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.data.chat.example import Message
from weightline.ml.data.chat.renderer import render_as_served
from weightline.ml.data.chat.template_forms import Endings, form_of
from weightline.ml.export.card import CARD_FILE, Title, model_card
from weightline.ml.export.source import Source, original_of, processor_folder
from weightline.ml.models.context_length import context_of
from weightline.ml.models.files import (
    ADAPTER_FILES,
    CHAT_FILE,
    ONLY_SAFETENSORS,
    PROCESSOR_FILES,
    TEMPLATE_FILE,
    WEIGHTS,
    WEIGHTS_INDEX,
    has_vocabulary,
    link_into,
    needed_files,
    pass_on,
)
from weightline.ml.models.heads import has_score_head
from weightline.ml.models.loading import WrongWeights, is_stock, quietly, some_of
from weightline.ml.models.on_disk import ProductsInFloat32, load_on_disk
from weightline.ml.models.parts import in_tower
from weightline.ml.models.probe import PROBE_FILE, compare_with_probe, record_probe
from weightline.ml.models.restore import restore
from weightline.ml.models.stored_tensor import Scratch, rows_of
from weightline.ml.models.tensor_file import in_pieces
from weightline.store.manifest import Metrics, StoredFile

# At the top, transformers would find the adapter and apply it a second time.
_ADAPTER_FOLDER = "adapter"
_REWRITTEN = {"config.json", "generation_config.json", CARD_FILE}
_MUCH_ROUNDING = 0.5
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


def export(work: BuildContext, trust_remote_code: bool, source: Source | None) -> Metrics:
    weights, tokenizer = work.inputs["weights"], work.inputs["tokenizer"]
    trained, staged = weights.folder(), work.scratch / "export"
    staged.mkdir()
    if start := work.inputs.get("init_checkpoint"):
        from weightline.ml.models.adapters import merge_trained  # PEFT is slow to import.

        link_into(staged / _ADAPTER_FOLDER, trained, ADAPTER_FILES)
        trained = work.scratch / "merged"
        with _refusing_wrong_weights():
            merge_trained(start, weights, trained, work.report.advance)
    unrounded = None
    if source:
        is_trained = weights.manifest.role == "weights"
        began = weights.upstream("init_checkpoint") if is_trained and not start else start
        original = original_of(began or weights)
        _link_processor(staged, processor_folder(original, work))
        if original is not weights and (restored := _restored(trained, original, source, work)):
            unrounded, trained = trained, restored
    model_files = set(needed_files(trained, "model", trust_remote_code)) - _REWRITTEN
    link_into(staged, trained, model_files)
    chat_files = weights.files.keys() & {CHAT_FILE, TEMPLATE_FILE}
    link_into(staged, weights.folder(), chat_files)
    link_into(staged, tokenizer.folder(), _tokenizer_files(tokenizer, chat_files) - model_files)

    if PROBE_FILE in weights.files:
        probe = load_file(weights.fetch(PROBE_FILE))
    else:  # A checkpoint has none, and `verify --repair` drops a damaged one.
        if "checkpoint" not in work.options:
            work.report.note("The probe was lost, so the export is checked against the weights.")
        probe = _probe_of(unrounded or trained, work, trust_remote_code)
    stored = {name: weights.files[name] for name in model_files if not (start or unrounded)}
    return _finish(staged, trained, probe, stored, work, trust_remote_code, unrounded)


def export_foreign(trained: Path, work: BuildContext, trust_remote_code: bool) -> Metrics:
    """Of a model that a user's command wrote. It is checked against that folder, as loaded."""
    staged, ours = work.scratch / "export", work.inputs.get("tokenizer")
    staged.mkdir()
    model_files = set(needed_files(trained, "model", trust_remote_code)) - _REWRITTEN
    if not model_files & {WEIGHTS, WEIGHTS_INDEX}:
        raise _refusal(f"the command's model {ONLY_SAFETENSORS}")
    link_into(staged, trained, model_files)
    _link_processor(staged, trained)
    # The trainer may have added tokens or a chat template, so its own tokenizer comes first.
    if has_vocabulary(trained):
        own = set(needed_files(trained, "tokenizer", trust_remote_code))
        link_into(staged, trained, own - _REWRITTEN - model_files)
        if ours and not cut_text_alike(ours.folder(), trained, trust_remote_code):
            work.out.details["own_tokenizer"] = True  # The dataset's tokens mean nothing to it.
    elif ours:
        link_into(staged, ours.folder(), _tokenizer_files(ours, set()) - model_files)
    else:
        raise _refusal("it has no tokenizer. Save one beside the model, or set tokenizer.from.")
    try:
        probe = _probe_of(trained, work, trust_remote_code)
    except (ValueError, OSError) as error:
        raise _refusal(f"transformers can't load it as a causal language model: {error}") from None
    work.report.advance()
    return _finish(staged, trained, probe, {}, work, trust_remote_code)


def _restored(trained: Path, original: Artifact, source: Source, work: BuildContext) -> Path | None:
    """The trained model in its source's form, unless it has that already."""
    folder = work.scratch / "restored"
    with _refusing_wrong_weights():
        rounding = restore(trained, original.folder(), source.dtype, folder, work.report.advance)
    if rounding and rounding > _MUCH_ROUNDING:
        work.report.warn(
            f"Rounding to the base's precision moved the weights {rounding:.0%} as far as training "
            "did. The evaluation scores the rounded model. To export it unrounded, set "
            "model.dtype: float32; nothing is trained again."
        )
    return None if rounding is None else folder


def _link_processor(staged: Path, folder: Path) -> None:
    link_into(staged, folder, [name for name in PROCESSOR_FILES if (folder / name).is_file()])


def _probe_of(trained: Path, work: BuildContext, trust_remote_code: bool) -> dict[str, Any]:
    return _recorded(_load_checked(trained, work, trust_remote_code))


def _recorded(model: Any) -> dict[str, Any]:
    with ProductsInFloat32():
        return record_probe(model, model.get_input_embeddings().weight.shape[0])


def _finish(
    staged: Path,
    trained: Path,
    probe: Mapping[str, Any],
    stored: Mapping[str, StoredFile],
    work: BuildContext,
    trust_remote_code: bool,
    unrounded: Path | None = None,
) -> Metrics:
    weights = work.inputs["weights"]
    config = _for_inference(
        _read(trained / "config.json"), weights.manifest.params.get("max_length")
    )
    _write(staged / "config.json", config)
    with quietly():
        loaded = AutoTokenizer.from_pretrained(staged, trust_remote_code=trust_remote_code)
    if has_score_head(config):
        _pad_as_scored(staged, loaded.convert_ids_to_tokens(config["pad_token_id"]))
    else:
        stops = _read(staged / CHAT_FILE).get("stop_token_ids", [])
        generation = generation_config(_read(trained / "generation_config.json"), loaded, stops)
        _write(staged / "generation_config.json", generation)
    work.report.advance()

    model = _load_checked(staged, work, trust_remote_code)
    work.report.advance()
    rows = model.get_input_embeddings().weight.shape[0]
    if "command" in weights.manifest.params and (tokens := len(loaded)) > rows:
        raise _refusal(f"the tokenizer has {tokens:,} tokens, but the model embeds only {rows:,}.")
    if unrounded:
        exact = _check_rounded(model, _load_checked(unrounded, work, trust_remote_code), probe)
        work.report.note(
            f"Before rounding to the export's precision, its logits differ by up to {exact:.2g}."
        )
    max_logit_error = _check_logits(model, probe)  # Equal weights may still have a wrong config.
    model = _as_own_class(model, staged, work)

    title = Title(work.options["name"], work.options.get("description"))
    chat = _read(staged / CHAT_FILE)
    card = model_card(
        weights.records, weights.manifest, config, chat, model.num_parameters(), title
    )
    (staged / CARD_FILE).write_text(card, "utf-8")
    names = [path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()]
    pass_on(staged, names, stored, work.out)
    work.out.outside_digest.add(CARD_FILE)
    work.out.details.update(context_of(model.config), model_type=model.config.model_type)
    return {"max_logit_error": max_logit_error, "parameters": model.num_parameters()}


def _pad_as_scored(staged: Path, pad_token: str) -> None:
    """The model finds a text's end by this token, and padding on the left would move positions."""
    settings = _read(file := staged / "tokenizer_config.json")
    file.unlink(missing_ok=True)  # It is a link to the tokenizer's.
    _write(file, settings | {"pad_token": pad_token, "padding_side": "right"})


def generation_config(
    inherited: dict[str, Any], tokenizer: Any, trained_stops: Sequence[int] = ()
) -> dict[str, Any]:
    """Keep a pretrained model's own settings and stop tokens, and add ours."""
    own = inherited.get("eos_token_id")
    candidates = [tokenizer.eos_token_id, *trained_stops, *_ends_of_turns(tokenizer)]
    candidates += own if isinstance(own, list) else [own]
    stops = [token for token in dict.fromkeys(candidates) if token is not None]
    pad = tokenizer.pad_token_id
    settings = inherited | {
        "_from_model_config": None,  # It would let config.json's ids win over these.
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": next(iter(stops), None) if pad is None else pad,
        "use_cache": True,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _ends_of_turns(tokenizer: Any) -> list[int]:
    """The special tokens that end an answer and a tool call under the chat template."""
    if not tokenizer.chat_template:
        return []

    def attempt(messages: Sequence[Message]) -> str:
        try:
            return render_as_served(tokenizer, messages, "The model's chat template", False)
        except TemplateError:
            return ""

    added = tokenizer.added_tokens_decoder
    special = {token.content: number for number, token in added.items() if token.special}
    form = form_of(tokenizer.get_chat_template(), attempt)
    endings = Endings(lambda messages: attempt(form.written(messages)), special, special)
    return [special[token] for token in (endings.answer, endings.call) if token in special]


def cut_text_alike(given: Path, saved: Path, trust_remote_code: bool) -> bool:
    """Whether a trainer saved the tokenizer that it was given, but for special tokens."""
    with quietly():
        ours, theirs = (
            AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            for folder in (given, saved)
        )
    before, after = set(ours.get_vocab().items()), set(theirs.get_vocab().items())
    return before <= after and after - before <= set(theirs.get_added_vocab().items())


def _tokenizer_files(tokenizer: Artifact, chat_files: set[str]) -> set[str]:
    """The template that was trained with replaces all of the tokenizer's own."""
    names = tokenizer.files.keys() - _REWRITTEN
    return {
        name for name in names if TEMPLATE_FILE not in chat_files or "chat_template" not in name
    }


def _for_inference(config: dict[str, Any], trained_length: int | None) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key != "_name_or_path"}
    config["use_cache"] = True  # Trainers turn it off.
    if (config.get("text_config") or {}).get("use_cache") is False:
        config["text_config"] = config["text_config"] | {"use_cache": True}
    # Servers refuse prompts beyond this limit. Scaled rotary positions depend on it, so those stay.
    is_plain_rotary = (config.get("rope_parameters") or {}).get("rope_type") == "default"
    if is_plain_rotary and trained_length and (limit := config.get("max_position_embeddings")):
        config["max_position_embeddings"] = max(limit, trained_length)
    return config


def _load_checked(
    folder: Path, work: BuildContext, trust_remote_code: bool, model_class: Any = None
) -> Any:
    """Load it as its users will: every tensor is there, with its shape and finite values."""
    disk = Scratch(work.scratch, work.report.advance)
    with _refusing_wrong_weights():
        model = load_on_disk(
            folder, disk, dtype="auto", trust_remote_code=trust_remote_code, model_class=model_class
        )
    broken = [name for name, each in model.named_parameters() if not _is_finite(rows_of(each))]
    if broken:
        raise _refusal(f"there are NaN or infinite values in {some_of(broken)}.")
    return model


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.dtype in _PRECISIONS and tensor.numel():  # A NaN anywhere is both of its extremes.
        return all(extreme.isfinite() for extreme in tensor.aminmax())
    return all(piece.isfinite().all() for piece in in_pieces(tensor))


def _check_logits(model: Any, probe: Mapping[str, torch.Tensor]) -> float:
    """Return the largest difference from the trained model's logits."""
    with ProductsInFloat32():
        found = compare_with_probe(model, probe)
    if not found.agrees:
        raise _refusal(
            f"its logits differ from the trained model's by {found.error:.3g}, where rounding "
            f"explains {found.tolerance:.3g}. The saved weights are not those that were trained."
        )
    return found.max_error


def _check_rounded(model: Any, trained: Any, probe: Mapping[str, torch.Tensor]) -> float:
    """Of an export that was written anew: each weight is the trained one, or its nearest number.

    Logits in 16 bits could not tell a small training from none, so `trained` answers to the probe
    in its own precision. Return its largest difference from the probe.
    """
    before_rounding = _check_logits(trained, probe)
    ours = model.state_dict()
    wrong = [
        name
        for name, exact in trained.state_dict().items()
        if not in_tower(name)
        if name not in ours or not _is_rounded(rows_of(ours[name]), rows_of(exact))
    ]
    if wrong:
        raise _refusal(f"{some_of(wrong)} differ from the trained weights by more than rounding.")
    return before_rounding


def _is_rounded(ours: torch.Tensor, exact: torch.Tensor) -> bool:
    return any(torch.equal(ours, exact.to(each).to(ours.dtype)) for each in _PRECISIONS)


def _as_own_class(model: Any, folder: Path, work: BuildContext) -> Any:
    """The model as the class that its config names, which servers load. It must answer alike."""
    names = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    if names[0] == type(model).__name__ or not is_stock(model):
        return model
    own = getattr(transformers, names[0], None)
    if own is None or own.config_class is type(model.config):
        return model
    whole = _load_checked(folder, work, trust_remote_code=False, model_class=own)
    _check_logits(whole, _recorded(model))
    return whole


def _refusal(reason: str) -> StageFailed:
    return StageFailed(f"The export was not published: {reason}")


@contextlib.contextmanager
def _refusing_wrong_weights() -> Iterator[None]:
    try:
        yield
    except WrongWeights as error:
        raise _refusal(str(error)) from None


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
