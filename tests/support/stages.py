"""Builds stages in the test's own process, without a cluster."""

import random
import uuid

import yaml

from weightline.base.errors import raise_together
from weightline.engine.graph import inputs_of
from weightline.engine.project import Project
from weightline.job.build_context import Artifact, BuildContext, Output, RankInfo
from weightline.job.events import Reporter
from weightline.job.stage import PlanContext
from weightline.recipe.document import read_document
from weightline.stages import stage_named
from weightline.store.cache import FileCache
from weightline.store.manifest import (
    PROVIDES,
    Manifest,
    Provenance,
    artifact_key,
    attachment_digest,
    content_digest,
)
from weightline.store.shared import LocalFiles, SharedFiles
from weightline.store.store import Store, artifact_prefix

TINY_LLAMA = {
    "architecture": "llama",
    "config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    },
}


def prose(lines=600, seed=0):
    """Text with enough pattern for a tiny model to learn some of it."""
    choose = random.Random(seed).choice
    people = ["The miller", "A sailor", "Zoë", "The old king", "Her brother"]
    deeds = ["mends", "carries", "paints", "forgets", "sells"]
    things = ["the boat", "a red door", "the café's sign", "seven nets", "the long road"]
    return "".join(f"{choose(people)} {choose(deeds)} {choose(things)}.\n" for _ in range(lines))


class Workshop:
    """A project folder and a store. `build` makes a stage and whatever it needs."""

    def __init__(self, root, store=None, gpu=None):
        """With a `gpu`, the stages that run on GPUs are told that they have one."""
        self.root, self.gpu = root, gpu
        self.store = store or Store(str(root / "store"))
        self.events = []

    def write(self, path, content):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def recipe(self, name="tiny", **sections):
        """Write a recipe if sections are given, and load it."""
        path = f"recipes/{name}.yaml"
        if sections:
            self.write(path, yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))
        project = Project(self.root)
        project.store = self.store
        return project.parse(name, read_document(self.root / path, path))

    def artifact(self, content):
        cache = FileCache(self.store.storage, self.root / "cache")
        return Artifact(content, self.store, cache, self._new_folder() / "files")

    def build(self, recipe, stage_name):
        stage = stage_named(stage_name)
        back_end = stage.back_end(recipe)
        raise_together(back_end.problems(recipe))
        inputs = {
            role: self.build(
                recipe if ref.recipe == recipe.name else self.recipe(ref.recipe), ref.stage
            ).manifest
            for role, ref in inputs_of(recipe, stage).items()
        }
        local_files = LocalFiles(self.root / "hashes.json")
        gpu = self.gpu if self.gpu and stage.runs_on == "gpu" else None
        context = PlanContext(self.store, local_files, gpu=lambda: gpu)
        request = back_end.request(recipe, inputs, context)
        params = request.params.model_dump(mode="json")
        attached = {role: attachment_digest(files) for role, files in request.attachments.items()}
        digests = {role: manifest.digest for role, manifest in inputs.items()} | attached
        key = artifact_key(stage.name, stage.version, request.params.keyed(), digests)
        if manifest := self.store.manifest(stage.name, key):
            return self.artifact(manifest)

        back_end.preflight(recipe)
        shared = SharedFiles(self.store)
        attachments = dict(request.attachments)
        for role, files in request.attachments.items():
            if stage.pins_sources:
                attachments[role] = local_files.copy_packed(files, shared)
            else:
                for file in files:
                    local_files.copy_to_store(file, shared)
        artifacts = {role: self.artifact(c) for role, c in {**inputs, **attachments}.items()}
        out = Output(self._new_folder())
        reporter = Reporter(self.events.append)
        scratch, rank_info = self._new_folder(), RankInfo(uses_gpus=bool(gpu))
        work = BuildContext(artifacts, request.options, out, scratch, shared, reporter, rank_info)
        metrics = back_end.build(back_end.read_params(params), work)
        if stage.provides != stage.name:
            out.details[PROVIDES] = stage.provides
        folder = f"{artifact_prefix(stage.name, key)}/test"
        files = out.upload(self.store, folder)
        manifest = Manifest(
            stage=stage.name,
            version=stage.version,
            key=key,
            digest=content_digest(files),
            params=params,
            inputs={role: manifest.as_input() for role, manifest in inputs.items()},
            attachments=attached,
            folder=folder,
            files=files,
            metrics=metrics,
            details=out.details,
            made=Provenance(recipe=recipe.name),
        )
        return self.artifact(self.store.publish(manifest))

    def _new_folder(self):
        folder = self.root / "scratch" / uuid.uuid4().hex
        folder.mkdir(parents=True)
        return folder
