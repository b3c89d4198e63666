"""A checkpoint in the place of a training's weights, so that later stages can be built from it.

It is an artifact whose one small file names the checkpoint. The training need not have finished.
"""

import hashlib
import json

from weightline.job.task import Task
from weightline.store.checkpoints import Checkpoint
from weightline.store.manifest import (
    Manifest,
    StoredFile,
    artifact_key,
    attachment_digest,
    content_digest,
)
from weightline.store.store import Store, artifact_prefix

CHECKPOINT = "checkpoint"
"""Among its details: the training's `key`, the `step`, and the `digest` of the checkpoint."""

_FILE = "checkpoint.json"


def saved_weights(task: Task, checkpoint: Checkpoint) -> Manifest:
    """It writes nothing."""
    named = {"key": task.key, "step": checkpoint.step, "digest": content_digest(checkpoint.files)}
    key, content = artifact_key(task.stage, task.version, named, {}), _encoded(named)
    folder = f"{artifact_prefix(task.stage, key)}/step-{checkpoint.step}"
    sha256 = hashlib.sha256(content).hexdigest()
    file = StoredFile(path=_FILE, size=len(content), sha256=sha256, stored_at=f"{folder}/{_FILE}")
    totals = checkpoint.metrics
    metrics = {name: totals[name] for name in totals if name in ("train_loss", "validation_loss")}
    if "tokens" in totals:
        metrics["tokens"] = int(totals["tokens"])
    return Manifest(
        stage=task.stage,
        version=task.version,
        key=key,
        digest=content_digest([file]),
        params=task.params,
        inputs=task.inputs,
        attachments={role: attachment_digest(files) for role, files in task.attachments.items()},
        folder=folder,
        files=[file],
        metrics={"steps": checkpoint.step, **metrics},
        details={CHECKPOINT: named},
        made=task.made.model_copy(update={"at": checkpoint.at}),
    )


def publish_saved_weights(store: Store, weights: Manifest) -> Manifest:
    store.storage.write(f"{weights.folder}/{_FILE}", _encoded(weights.details[CHECKPOINT]))
    return store.publish(weights)


def training_key_of(weights: Manifest) -> str:
    """Under which its checkpoints and attempts lie."""
    return str(weights.details.get(CHECKPOINT, {}).get("key", weights.key))


def _encoded(named: object) -> bytes:
    return json.dumps(named, sort_keys=True).encode()
