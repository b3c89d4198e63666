"""Makes an ordinary model of a checkpoint, which may be sharded or hold only an adapter."""

from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig

from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.models.files import (
    CHAT_FILE,
    MODEL_SHARDS,
    TEMPLATE_FILE,
    link_code,
    link_into,
)
from weightline.ml.models.loading import auto_class, quietly
from weightline.ml.models.sharded_files import files_of_the_model, sharded_weights, zero_weights
from weightline.ml.models.shards import Shards
from weightline.ml.models.writing import write_model
from weightline.ml.models.zero_shards import weights_reader


def as_finished(
    weights: Artifact, saved: Artifact, trust_remote_code: bool, work: BuildContext
) -> Artifact:
    """A training's `weights` as they would be had it ended at the checkpoint `saved`."""
    saved = saved.beside([saved.files[path] for path in files_of_the_model(saved.files)])
    start, folder = weights.upstream("init_checkpoint"), work.scratch / "saved-step"
    if not sharded_weights(saved.files):
        link_into(folder, saved.folder(), saved.files)
    elif weights.manifest.params.get("lora"):
        from weightline.ml.models.adapters import join_adapter  # PEFT is slow to import.

        join_adapter(start, weights, saved.folder(), folder, work.report.advance)
    else:
        folder = join_shards(saved, trust_remote_code, work)
    link_code(start, folder)
    dataset = weights.upstream("dataset")
    for name in dataset.files.keys() & {CHAT_FILE, TEMPLATE_FILE}:
        (folder / name).write_bytes(dataset.fetch(name).read_bytes())
    return weights.laid_out(folder)


def whole_model(
    weights: Artifact, saved: Artifact, trust_remote_code: bool, work: BuildContext
) -> Path | None:
    """The model of a checkpoint with its shards joined and its adapter merged, if it has either."""
    if not weights.manifest.params.get("lora"):
        return join_shards(saved, trust_remote_code, work) if sharded_weights(saved.files) else None
    from weightline.ml.models.adapters import merge_trained

    adapter, folder = as_finished(weights, saved, trust_remote_code, work), work.scratch / "merged"
    merge_trained(weights.upstream("init_checkpoint"), adapter, folder, work.report.advance)
    return folder


def join_shards(saved: Artifact, trust_remote_code: bool, work: BuildContext) -> Path:
    """Return the model's folder."""
    # ZeRO's shards also hold the optimizer's state, so they are fetched one by one.
    in_zero = zero_weights(saved.files)
    checkpoint = saved.beside([f for f in saved.files.values() if f.path not in in_zero]).folder()
    folder = work.scratch / "joined"
    with quietly(), torch.device("meta"):
        trust = {"trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(checkpoint, **trust)
        model = auto_class(config).from_config(config, **trust)
    if (checkpoint / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint)
    if in_zero:
        read = weights_reader(in_zero, saved.fetch, work.scratch / "zero-weights")
        write_model(model, read, folder, work.report.advance)
    else:
        shards = Shards(checkpoint / MODEL_SHARDS)
        write_model(model, lambda name, _: shards.whole(name), folder, work.report.advance)
    code = [path.name for path in checkpoint.glob("*.py") if not (folder / path.name).exists()]
    link_into(folder, checkpoint, code)
    return folder
