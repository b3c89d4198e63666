"""A recipe: everything that says what one model is."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, get_args

from pydantic import PrivateAttr, create_model, field_validator, model_validator

from weightline.base.errors import InputError
from weightline.recipe.checkpoints import CheckpointPolicy
from weightline.recipe.command import Export
from weightline.recipe.compute import Compute
from weightline.recipe.data import Data, Tokenizer
from weightline.recipe.document import Document
from weightline.recipe.evaluate import Evaluate
from weightline.recipe.model import Model, recipe_reference
from weightline.recipe.objective import FurtherModel, ObjectiveSpec
from weightline.recipe.partitions import Partitions
from weightline.recipe.release import Release
from weightline.recipe.schedule import Schedule
from weightline.recipe.section import KeyProblems, S, Section, validate
from weightline.recipe.train import Train, TrainSchemas
from weightline.store.store import Store

SETTINGS_FILE = "weightline.yaml"


class ProjectView(Protocol):
    """What code beneath the engine may ask of the project that loaded a recipe."""

    root: Path
    home: Path

    @property
    def store(self) -> Store: ...

    @property
    def tracking_uri(self) -> str: ...

    @property
    def experiment(self) -> str: ...

    def registered_name(self, recipe: str) -> str: ...

    @property
    def secret_names(self) -> set[str]: ...

    @property
    def prices(self) -> dict[str, float]: ...

    def recipe_names(self) -> list[str]: ...

    def recipe(self, name: str) -> "Recipe": ...

    def on_cluster(self, name: str, cluster: str | None) -> "Recipe": ...

    def cluster_name(self, recipe: "Recipe", stage: str) -> str: ...


@dataclass(frozen=True)
class Origin:
    """Where a recipe came from, and what the command line did to it."""

    name: str
    project: ProjectView = field(compare=False, repr=False)
    document: Document
    train_schemas: TrainSchemas = field(compare=False, repr=False)
    data_fraction: float = 1.0
    partition: str | None = None
    sweep: str | None = None
    cluster: str | None = None
    partition_files: Mapping[str, str] = field(default_factory=dict)
    written_as: Mapping[str, str] = field(default_factory=dict)
    """For messages: the keys that the user wrote, by those that now hold their values."""


class Recipe(Section):
    description: str | None = None
    """What the model is for, in your words. It is shown in Dagster and on the model card."""
    extends: str | None = None
    """The name of another recipe, whose keys are taken first. Sections merge, lists are replaced,
    and `null` removes an inherited key. A `sweep` is inherited only from a recipe whose name starts
    with `_`. A chain may have 64 recipes."""
    data: Data | None = None
    """What to train on, and what to hold out for validation.

    Give exactly one of `files`, `hub`, `indexed` and `mixture`. A recipe that has `model.from`, and
    neither `data` nor `train`, only evaluates that model. With `train.command`, `data` is optional.
    """
    tokenizer: Tokenizer = Tokenizer()
    """Which tokenizer to use, or how large a one to train.

    Without this section, a recipe takes the tokenizer of `model.from`. If it starts from random
    weights, it trains one on its data.
    """
    model: Model
    """The model to start from: trained weights, or a shape with random ones.

    Give `from` for trained weights. For random ones, give `depth`, `architecture` or both. With
    `train.command`, this section is optional.
    """
    train: Train = Train()
    """How to train: the objective, the length and the optimizer's settings.

    Besides weightline's own keys, it takes those of the objective's trainer by their usual names,
    such as `weight_decay`, `lr_scheduler_type` or `beta`. Those that weightline sets itself, such
    as `per_device_train_batch_size`, `save_steps` and `output_dir`, are refused with the name of
    their replacement.

    Some of the trainer's keys have other defaults here:

    - From random weights, they are `lr_scheduler_type: cosine`, `warmup_steps: 0.05`,
      `weight_decay: 0.1` and `adam_beta2: 0.95`. A `warmup_steps` below 1 is a share of all steps.
    - Pretraining with `model.depth` and without `lora` has `lr_scheduler_type: warmup_stable_decay`
      instead, which decays linearly over the last 80% of the steps. It also has `optim: muon`,
      except under DeepSpeed, which can't run Muon.
    - `activation_checkpointing` is off until you set it, also where TRL has it on.
    """
    checkpoints: CheckpointPolicy = CheckpointPolicy()
    """When a training saves checkpoints, and which of them are kept.

    The last step is always saved. A checkpoint that no key here keeps is deleted, unless it is
    still needed, as when another recipe starts from it. Changing this section trains nothing again.

    Recipes that share a training share its checkpoints. If you edit this section, the checkpoints
    that it kept before stay until you run `weightline prune --superseded`. So does a step that
    another recipe started from.
    """
    compute: Compute = Compute()
    """Where the recipe's jobs run, on how many machines, and for how long.

    The stages `weights` and `evaluation` get the nodes and GPUs. Every other job has one node and
    no GPU, with any `cpus`, `memory` and `disk` that you set.
    """
    export: Export | bool | None = None
    """Whether and how the weights become a Hugging Face model.

    `export: false` ends the recipe at its weights. With `train.command`, `export: true` says that
    the command leaves a transformers model in `{output}`. A section adds GGUF files, or names a
    converter.

    The export is a folder for `from_pretrained`, with the weights, tokenizer, generation config and
    model card. It has its base's class, tensor names, precision and processor files, so whatever
    serves the base serves it. A quantized base that was unpacked for training is exported
    unquantized. An export is refused if a tensor is missing or not finite, or if its logits differ
    from the trained model's by more than rounding. The metric `max_logit_error` is the largest
    difference, rounding included.

    After LoRA, the adapter is merged in, and also kept in `adapter/`. To use that copy, load it
    onto the model that `weightline get RECIPE/init_checkpoint` gives. With `model.load_in_4bit`,
    the adapter is merged into the rounded weights that it was trained on.
    """
    evaluate: Evaluate = Evaluate()
    """What the exported model is scored on, and which samples it writes.

    Held-out data is scored even without this section. Changing it trains nothing again.
    """
    release: Release | None = None
    """The gates that a model must pass, and the alias that it then gets in MLflow.

    A model that passes becomes a version of the MLflow model with the recipe's name. `release: {}`
    releases every model. Without this section nothing is released, and trials and the points of a
    sweep never are.
    """
    partitions: Partitions | None = None
    """Makes one model for each day, week, month or name.

    Give `every` and `start`, or `names`. Write `{partition}` where a partition's key belongs in a
    path, as in `files: data/{partition}/*.txt`. It must appear in the training data or in
    `model.from`, unless the recipe starts from another partitioned recipe. Then each partition
    starts from the same partition of that recipe, so both need the same partitions.

    `{partition}` may stand in the paths and hub names of `data`, in `model.from`, `train.inputs`, a
    task's `files` and `evaluate.bundle`. Anywhere else it is plain text. Put the path in quotes if
    it starts with `{partition}`, or stands inside YAML's `{…}` or `[…]`.
    """
    schedule: Schedule | None = None
    """When the recipe runs by itself.

    Write a cron line in quotes, or `on_change`, or a section with one of `cron` and `on_change`.
    Schedules need Dagster's daemon, which `weightline ui` or a deployment runs.
    """
    sweep: dict[str, list[Any]] = {}
    """Lists of values to try, by dotted key, as in `train.learning_rate: [1e-3, 3e-4]`. Each
    combination becomes a recipe of its own, and none of them is released. There may be 256
    combinations, of up to 32 keys.

    You can vary any key under `data`, `tokenizer`, `model`, `train` and `evaluate`, and also
    `compute.strategy`, `partitions.window` and `partitions.continue_from`. A value that is a
    section merges into the recipe's, and `null` removes the key.

    A combination's name holds each key's last word and its value, with `p` for a decimal point and
    `m` for a minus, as in `demo__lr_0p001`. Another recipe can extend it. `plan`, `run`,
    `backfill`, `status`, `logs`, `cancel` and `prune` of the sweep's name cover all combinations.
    `run` trains at most eight at once.
    """

    _origin: Origin = PrivateAttr()

    @classmethod
    def load(cls, origin: Origin) -> Self:
        recipe = validate(cls, origin.document, origin.train_schemas)
        recipe._origin = origin  # noqa: SLF001
        return recipe

    @classmethod
    def _sections(cls) -> Iterator[tuple[str, type[Section]]]:
        for name, declared in cls.model_fields.items():
            kind = next(iter(get_args(declared.annotation)), declared.annotation)
            # Their keys, such as `command` and `timezone`, are more often meant for others.
            if name not in ("export", "schedule") and isinstance(kind, type):
                yield from [(name, kind)] if issubclass(kind, Section) else []

    @model_validator(mode="before")
    @classmethod
    def _a_command_needs_no_model(cls, values: Any) -> Any:
        train = values.get("train") if isinstance(values, dict) else None
        has_command = isinstance(train, dict) and train.get("command") is not None
        return values | {"model": values.get("model") or {}} if has_command else values

    @model_validator(mode="before")
    @classmethod
    def _keys_are_in_their_sections(cls, values: Any) -> Any:
        """A line that lost its indent, a `--set` without its section, or a bare value."""
        if not isinstance(values, dict):
            return values
        problems = {
            section: f"should hold keys and values. Write {section}: {{{key}: …}}."
            for section, key in {"data": "files", "model": "from"}.items()
            if isinstance(values.get(section), str)
        }
        for key in sorted(values.keys() - cls.known_keys()):
            if homes := [name for name, kind in cls._sections() if key in kind.known_keys()]:
                keys = " or ".join(f"{home}.{key}" for home in homes)
                problems[key] = f"is not a known key here. Did you mean {keys}?"
        if problems:
            raise KeyProblems(problems)
        return values

    @field_validator("export", mode="before")
    @classmethod
    def _section_or_switch(cls, value: Any) -> Export | bool | None:
        """A union would report each fault once for each of its members."""
        return value if isinstance(value, bool | None) else Export.model_validate(value)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.train.command:
            self._suit_our_own_trainer()
        is_ours = self.data and not (self.train.command or self.evaluate.command)
        if self.evaluate.every_steps and not is_ours:
            problem = "needs a training and an evaluation that are weightline's own. Remove it."
            raise KeyProblems({"evaluate.every_steps": problem})
        if self.schedule:
            inputs = self.train.inputs.values()
            self.schedule.check_sources(self.data, inputs, self.model.parent is not None)
        return self

    def _suit_our_own_trainer(self) -> None:
        commands = {"model.command": self.model.command, "export.command": self.converter.command}
        if misplaced := [key for key, command in commands.items() if command]:
            problem = "is only for an outside trainer. Add train.command."
            raise KeyProblems(dict.fromkeys(misplaced, problem))
        if not self.model.is_given:
            raise KeyProblems({"model.depth": "is missing. Give depth, architecture or from."})
        if self.data is None and (not self.model.source or "train" in self.model_fields_set):
            raise KeyProblems({"data": "is missing. Add what to train on, as data.files."})
        if self.model.source and self.tokenizer.vocab_size:
            problem = (
                "trains a new tokenizer, but the weights of model.from bring theirs. Remove it."
            )
            raise KeyProblems({"tokenizer.vocab_size": problem})

    @property
    def objective(self) -> ObjectiveSpec:
        return self._origin.train_schemas.objectives[self.train.objective]

    @property
    def converter(self) -> Export:
        return self.export if isinstance(self.export, Export) else Export()

    @property
    def name(self) -> str:
        return self._origin.name

    @property
    def project(self) -> ProjectView:
        return self._origin.project

    @property
    def root(self) -> Path:
        """The project's folder, where relative paths start."""
        return self.project.root

    @property
    def data_fraction(self) -> float:
        return self._origin.data_fraction

    @property
    def partition(self) -> str | None:
        """The key that `{partition}` was filled in with."""
        return self._origin.partition

    @property
    def partition_files(self) -> Mapping[str, str]:
        """The training paths that held `{partition}`, each with the key that it got."""
        return self._origin.partition_files

    @property
    def further_models(self) -> Mapping[str, FurtherModel]:
        """Those that its training reads beside its own, by the names of their inputs."""
        return {} if self.train.command else self.objective.further_models(self.train)

    @property
    def parents(self) -> dict[str, str]:
        """The recipes that it starts or learns from, by the key that names each."""
        sources = {"model.from": self.model.source, "tokenizer.from": self.tokenizer.source}
        sources |= {each.key: each.source for each in self.further_models.values()}
        return {key: link.name for key, text in sources.items() if (link := recipe_reference(text))}

    @property
    def parent(self) -> "Recipe | None":
        """The recipe that `model.from` names."""
        return self.other(link.name) if (link := self.model.parent) else None

    @property
    def schedule_zone(self) -> str:
        """Unless it names one, a cron line is read in the zone of the partitions that it builds."""
        assert self.schedule
        if self.partitions and "timezone" not in self.schedule.model_fields_set:
            return self.partitions.timezone
        return self.schedule.timezone

    @property
    def point_of(self) -> str | None:
        """The recipe whose sweep this is a point of."""
        return self._origin.sweep

    @property
    def trains(self) -> bool:
        """False for a recipe that only evaluates an existing model."""
        return self.data is not None or self.train.command is not None

    def other(self, name: str) -> "Recipe":
        """One that it starts from, which `--cluster` moves too: its own cluster may be gone."""
        return self.project.on_cluster(name, self._origin.cluster)

    def section_of(self, kind: type[S]) -> S:
        """The section that a stage has added to recipes."""
        return next(value for _, value in self if isinstance(value, kind))

    def written(self, section: str) -> Any:
        """A section as JSON, without defaults, so that a new key changes no hash of it."""
        return self.model_dump(mode="json", include={section}, exclude_defaults=True).get(section)

    def written_by_name(self, section: str) -> dict[str, Any]:
        """The same under its name, and even if all in it is a default. Empty if it is absent."""
        return {} if getattr(self, section) is None else {section: self.written(section) or {}}

    def written_keys(self, section: str, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in (self.written(section) or {}).items() if key in keys}

    def as_its_sweep(self) -> Self:
        """A point under its sweep's name, for looking up what is recorded of that."""
        recipe = self.model_copy()
        recipe._origin = replace(self._origin, name=self.point_of or self.name, sweep=None)  # noqa: SLF001
        return recipe

    def starting_from(self, other: FurtherModel) -> Self:
        """As if `model.from` named that model, so that it is found and checked in the same way."""
        shared = self.model.model_dump(include={"dtype", "trust_remote_code", "copy_files"})
        model = Model.model_construct(source=other.source, revision=other.revision, **shared)
        recipe = self.model_copy(update={"model": model, "tokenizer": Tokenizer()})
        recipe._origin = replace(self._origin, written_as={"model.from": other.key})  # noqa: SLF001
        return recipe

    def place(self, key: str) -> str:
        """The file and line of a dotted key, such as `data.mixture.0.files`."""
        path = tuple(int(part) if part.isdigit() else part for part in key.split("."))
        return self._origin.document.place(path)

    def is_varied(self, key: str) -> bool:
        """Whether the command line or a sweep has set a dotted key."""
        return self.place(key).startswith("--") or ("sweep", key) in self._origin.document.places

    def problem(self, key: str, text: str) -> str:
        """A message about a key. `text` goes on from the key's name, and ends with the fix."""
        key = self._origin.written_as.get(key, key)
        return f"{self.place(key)}: {key} {text}"

    def error(self, key: str, text: str) -> InputError:
        return InputError(self.problem(key, text))


@functools.cache
def recipe_with(*sections: tuple[str, type[Section]]) -> type[Recipe]:
    """The class of recipes that may also have these sections, each under its name."""
    added: dict[str, Any] = {name: (kind | None, None) for name, kind in sections}
    return create_model("Recipe", __base__=Recipe, **added) if added else Recipe
