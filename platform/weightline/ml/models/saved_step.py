"""Makes an ordinary model of a sharded checkpoint, tensor by tensor."""

from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig

from weightline.job.build_context import Artifact, BuildContext
from weightline.ml.models.files import MODEL_SHARDS, link_into
from weightline.ml.models.loading import auto_class, quietly
from weightline.ml.models.sharded_files import zero_weights
from weightline.ml.models.shards import Shards
from weightline.ml.models.writing import write_model
from weightline.ml.models.zero_shards import weights_reader


def join_shards(saved: Artifact, trust_remote_code: bool, work: BuildContext) -> Path:
    """Return the model's folder."""
    # ZeRO's shards also hold the optimizer's state, so they are fetched one by one.
    in_zero = zero_weights(saved.files)
    checkpoint = saved.beside([f for f in saved.files.values() if f.path not in in_zero]).folder()
    folder = work.scratch / "joined"
    with quietly(), torch.device("meta"):
        trust = {"trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(checkpoint, **trust)
        model = auto_class(config.model_type).from_config(config, **trust)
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
