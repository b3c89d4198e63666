"""A recipe's `train` section: weightline's own keys, and the trainer's by their names."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from weightline.base.errors import suggest
from weightline.recipe.command import Command, Words, is_unset, placeholders_in
from weightline.recipe.library_names import dataclass_fields, enum_values
from weightline.recipe.objective import DEFAULT_OBJECTIVE, ObjectiveSpec
from weightline.recipe.rewards import Rewards, Sandbox
from weightline.recipe.section import KeyProblems, Section, should_be_one_of


@dataclass(frozen=True)
class TrainSchemas:
    """What the engine tells the parser of the trainers that exist, as pydantic's context."""

    objectives: Mapping[str, ObjectiveSpec]
    adapters: Collection[str]


class Lora(Section):
    model_config = ConfigDict(extra="allow")

    r: PositiveInt = 16
    """The adapter's rank. A higher one can learn more, and takes more memory."""
    lora_alpha: PositiveFloat | None = None
    """Scales the adapter's output, by `lora_alpha` / `r`. Default: twice `r`."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout on the adapter's input. It does not apply to experts that transformers fuses into
    one parameter."""
    target_modules: str | list[str] = "all-linear"
    """The layers to adapt: a list of names, or a regular expression for their whole paths.
    `all-linear` means the language model's linear layers and routed experts, without its routers
    and output head. Vision and audio towers are never adapted. A name that the model does not have
    is refused when the training starts."""
    modules_to_save: list[str] | None = None
    """Modules that are trained whole beside the adapter, such as `[lm_head]`."""

    @property
    def settings(self) -> dict[str, Any]:
        """For PEFT's `LoraConfig`, in one spelling."""
        given = self.model_dump(mode="json", exclude_none=True)
        names = ("target_modules", "modules_to_save")
        ordered = {key: sorted(set(given[key])) for key in names if type(given.get(key)) is list}
        return given | ordered | {"lora_alpha": float(self.lora_alpha or 2 * self.r)}

    @field_validator("target_modules")
    @classmethod
    def _is_a_pattern_or_names(cls, value: str | list[str]) -> str | list[str]:
        if value == ["all-linear"]:
            return value[0]
        try:
            re.compile(value if isinstance(value, str) else "")
        except re.error as error:
            raise ValueError(f"is no regular expression ({error}). Use a list of names.") from None
        return value

    @model_validator(mode="before")
    @classmethod
    def _keys_are_pefts(cls, values: Any) -> Any:
        known = dataclass_fields("peft.tuners.lora.config", "LoraConfig")
        if isinstance(values, dict) and (unknown := sorted(values.keys() - known.keys())):
            raise KeyProblems(
                {key: f"is not a known key. {suggest(key, known)}" for key in unknown}
            )
        # The other ways need data, or change the base weights, which checkpoints don't hold.
        start = values.get("init_lora_weights") if isinstance(values, dict) else None
        if start not in (None, True, False, "gaussian", "orthogonal"):
            problem = f"is {start}, which is not supported. Use true, gaussian or orthogonal."
            raise KeyProblems({"init_lora_weights": problem})
        return values


MUON = "muon"
"""Our own value of `optim`."""

_INSTEAD = {
    "Use the model section": "model_init_kwargs trust_remote_code",
    "Use data.chat_template": "chat_template_path",
    "Use data.chat_template_kwargs": "chat_template_kwargs",
    "Use data.columns": "dataset_text_field",
    "Use train.assistant_only_loss": "completion_only_loss",
    "Use train.packing": "packing_strategy eval_packing padding_free",
    "Use train.rewards": "reward_weights",
    "Use compute.vllm": (
        "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_group_port "
        "vllm_tensor_parallel_size"
    ),
    "Rows are prepared by the dataset stage. Remove it": (
        "dataset_kwargs dataset_num_proc pad_token truncation_mode shuffle_dataset"
    ),
    "The reference is always the model that training starts from. Remove it": (
        "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps precompute_ref_log_probs "
        "precompute_ref_batch_size"
    ),
    "Use compute.micro_batch_size": "per_device_train_batch_size auto_find_batch_size",
    "Use train.global_batch_size": "gradient_accumulation_steps average_tokens_across_devices",
    "Use checkpoints.every_steps": "save_steps save_strategy save_only_model save_on_each_node",
    "Use checkpoints.keep_last": "save_total_limit",
    "Use checkpoints.keep_best": "load_best_model_at_end metric_for_best_model greater_is_better",
    "Use compute.strategy": "deepspeed fsdp ddp_backend parallelism_config accelerator_config",
    "Use compute.gpus_per_node": "use_cpu local_rank",
    "Use store, in weightline.yaml": "output_dir",
    "Use tracking or also_track, in weightline.yaml": (
        "report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id"
    ),
    "Use train.seed": "data_seed train_sampling_strategy dataloader_in_order dataloader_drop_last",
    "Use train.eval_steps": "eval_strategy do_eval",
    "Use train.logging_steps": "logging_strategy",
    "Resuming is automatic; to start from other weights, use model.from": (
        "resume_from_checkpoint ignore_data_skip enable_jit_checkpoint"
    ),
    "Remove it": (
        "logging_nan_inf_filter disable_tqdm do_train do_predict remove_unused_columns push_to_hub "
        "log_completions_hub_repo hub_token hub_private_repo "
        "hub_model_id hub_strategy hub_always_push hub_revision"
    ),
}
OWNED_KEYS = {key: advice for advice, keys in _INSTEAD.items() for key in keys.split()}

RENAMED_KEYS = {
    "warmup_ratio": "warmup_steps, where a value below 1 is a ratio",
    "max_seq_length": "max_length",
    "batch_size": "global_batch_size",
    "epochs": "num_train_epochs",
    "lr": "learning_rate",
}

_CHOICES = {
    "lr_scheduler_type": ("transformers.trainer_utils", "SchedulerType"),
    "optim": ("transformers.training_args", "OptimizerNames"),
}
OBJECTIVES_KEYS = (
    "packing",
    "assistant_only_loss",
    "eos_token",
    "rewards",
    "sandbox",
    "teacher",
    "teacher_revision",
)
"""The keys that only some objectives take."""
_ONLY_WITH_COMMAND = ("adapter", "source", "inputs", "arguments", "launch")
_PLAIN_TYPES = {"bool": bool, "int": int, "float": float}


def trainer_keys(objective: ObjectiveSpec | None = None) -> dict[str, str]:
    """The trainer's keys that a recipe may set, with their annotations. By default, everyone's."""
    fields = dataclass_fields("transformers.training_args", "TrainingArguments")
    for config in (*objective.config_bases, objective.config_class) if objective else ():
        fields = fields | dataclass_fields(*config.rsplit(".", 1))
    return {key: annotation for key, annotation in fields.items() if key not in OWNED_KEYS}


def trainer_choices(key: str) -> frozenset[str] | None:
    choices = enum_values(*_CHOICES[key]) if key in _CHOICES else None
    return choices | {MUON} if choices and key == "optim" else choices


def plain_type(annotation: str) -> type | None:
    return _PLAIN_TYPES.get(annotation.removesuffix(" | None"))


class Train(Section):
    model_config = ConfigDict(extra="allow")

    objective: str = DEFAULT_OBJECTIVE
    """What the model learns from, and how. The brackets give the default learning rate with
    `model.from`, first without `lora` and then with it."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in a sequence. A model with learned positions, such as `gpt2`, refuses more
    than it has. A longer row is cut or dropped, as `data.long_rows` says. In `grpo` this limits the
    prompt alone, and a prompt that fills it is dropped. If this key is unset and more than
    `data.max_dropped` of a source's rows would be cut, the `dataset` stage fails and names a length
    that fits. Default: `2048`, or what the model has room for if that is less."""
    global_batch_size: PositiveInt | None = None
    """The sequences in one optimizer step, on any number of GPUs. It must be a multiple of the
    number of processes. If the objective learns from pairs, it counts pairs. If the model writes
    its own answers, it counts those. Default: `32`, or 524,288 tokens' worth in pretraining with
    `model.depth`."""
    max_steps: PositiveInt | None = None
    """How many optimizer steps to train for. It wins over `num_train_epochs`.

    If you change only the number of steps, the new training can go on from a kept checkpoint of the
    old one. The learning rate must have been the same up to that checkpoint, so give `warmup_steps`
    as a number of steps and not as a share. Any checkpoint will then do if `lr_scheduler_type` is
    `constant`, `constant_with_warmup` or `inverse_sqrt`. With `warmup_stable_decay`, it must be
    from before the decay.

    Default: one epoch, or 20 tokens for each parameter in pretraining with `model.depth`.
    """
    num_train_epochs: PositiveFloat | None = None
    """How many passes to make over the data, where `max_steps` is not given. It may be a fraction.
    A batch that reaches the end of one pass is filled from the next."""
    learning_rate: float | None = Field(None, ge=0)
    """The learning rate at the peak of its schedule. Default: with `model.from`, as listed under
    `objective`. Otherwise `1e-3`, or 0.1 / √width where pretraining with `model.depth` uses Muon.
    """
    seed: int = Field(42, ge=0, lt=2**32)
    """Seeds the initial weights, the adapter, the order of samples and dropout."""
    eval_steps: PositiveInt | None = None
    """Measures the validation loss at each multiple of this step, on up to 256 held-out sequences
    in pretraining and 512 rows otherwise. It does not change the weights."""
    lora: Lora | None = None
    """Trains a small LoRA adapter and leaves the model's own weights frozen. `lora: {}` takes the
    defaults.

    It works with every objective and strategy. The export is the merged model, with the adapter
    beside it.

    It also takes the other keys of PEFT's `LoraConfig`. `init_lora_weights` may only be `true`,
    `false`, `gaussian` or `orthogonal`, because the other methods need data or change the frozen
    weights.

    In a mixture of experts, every routed expert gets an adapter, so the whole is far larger than a
    dense model's. `target_parameters: []` leaves the experts frozen. If transformers fuses the
    experts into one parameter, you must freeze them to use `use_dora` or `lora_bias`.

    The embeddings of new tokens are trained with the adapter. So are those of chat tokens that the
    data uses and the model has never learnt. Set `trainable_token_indices` to choose them yourself.
    If tokens were added, call `resize_token_embeddings` with the export's `vocab_size` before you
    load the adapter on the original model.
    """
    packing: bool = False
    """Fills each sequence with several whole rows, which don't see each other. It is refused for a
    model that can't keep them apart, such as one with recurrent or convolutional layers."""
    assistant_only_loss: bool = True
    """Trains only on the assistant's turns, or on the completion of a plain prompt. With `false`,
    the prompts and the other turns are trained too."""
    eos_token: str | None = None
    """The token that ends an answer. It must be one token, and is refused if the chat template
    writes another. If the tokenizer lacks it and it is in angle or square brackets, it is added.
    Default: the one that the template writes, else EOS."""
    rewards: Rewards = {}
    """The rewards whose weighted sum the model learns to raise.

    Give each its weight, as in `accuracy: 1.0`. To change a reward's settings, write a section, as
    in `cosine: {weight: 0.5, cosine_max_len: 2000}`. There, `weight` is 1 unless you set it. `null`
    drops a reward of the recipe that you extend. A reward that gives no value for a completion is
    left out of its sum.

    The built-in rewards have open-r1's names and settings. Unlike there, `length` and `cosine`
    reward no answer that they can't check, and `cosine` does not rise again for very long ones.
    """
    sandbox: Sandbox | None = None
    """Where the rewards `code`, `binary_code`, `ioi_code` and `cf_code` run the programs that the
    model writes.

    Changing it rebuilds nothing. Its credentials come from the variable `PISTON_API_KEY` or
    `E2B_API_KEY`, so name that in the cluster's `secrets`. Piston gets its key as the
    `Authorization` header. A failed request is tried again for a minute, and then the training
    fails. An outage is never scored as a wrong answer.

    A program gets only a test's input. It must print exactly the expected lines, apart from spaces
    at their ends. If the problem has a checker, that runs separately and gets three files as
    arguments: the input, the expected output and the program's output. The tests must be in the
    rows. A problem gives no value if it has no tests, is interactive, or reads and writes files.

    Piston needs its standard `python` and `gcc` packages, and not open-r1's `cms_ioi` or
    `codeforces`. Set `PISTON_RUN_TIMEOUT` and `PISTON_RUN_CPU_TIME` to your longest time limit in
    milliseconds, and to at least 10000. Set `PISTON_OUTPUT_MAX_SIZE` above your longest output.
    Piston takes 100 kB a request, unless you raise the limit of `body_parser.json()` in its
    `api/src/index.js`. A program that is too large fails its test, and a problem whose test is too
    large gives no value.
    """
    teacher: str | None = Field(None, exclude_if=is_unset)
    """The frozen model to learn from: a name on the hub, a folder or `recipe:NAME`. It is required.
    Each of the student's token ids must mean the same to the teacher, so give a student with random
    weights the teacher's tokenizer, as `tokenizer.from`. `model.trust_remote_code` applies to the
    teacher too."""
    teacher_revision: str | None = Field(None, exclude_if=is_unset)
    """The branch, tag or commit of `teacher` on the hub. Default: the main branch."""
    command: Command | None = Field(None, exclude_if=is_unset)
    """Runs a trainer of your own in place of weightline's. Give a line of text or a list of words,
    with placeholders such as `{data}`, `{init}` and `{output}`. Every key of `train` is a
    placeholder too, including any that you add. What it leaves in `{output}` is kept as the
    weights. It can't be used with `lora`, `rewards`, `sandbox` or `teacher`.

    A shell runs it if it has pipes, redirections, `&&`, `;` or several commands on lines of their
    own. A line that begins with a flag continues the one before. The first program that fails ends
    the command, so write `|| true` after one that may fail. Pipes need bash on the workers. Begin a
    script file with `set -e`.

    `--data-fraction` shortens `{max_steps}` and caps `{warmup_steps}`. The trainer may leave
    numbers in `{output}/metrics.json`.
    """
    adapter: str | None = Field(None, exclude_if=is_unset)
    """Tells weightline how to read the checkpoints and the log of `command`, which gives curves,
    stored checkpoints and recovery. Without one, a restart begins from nothing.

    With an adapter, a trainer that stalls or exits before its last step is restarted, and one whose
    loss is not finite is stopped. `checkpoints.keep_every` and `recipe:NAME@STEP` work only for
    steps at which the trainer saves.
    """
    source: str | None = Field(None, exclude_if=is_unset)
    """The folder that `command` runs in. It travels to the workers through the store, without its
    hidden files. An edit in it starts a new training.

    The folder is on `PYTHONPATH`. If the project lies inside it, weightline leaves out the recipes,
    `weightline.yaml` and the store.
    """
    inputs: dict[str, str] = Field({}, exclude_if=is_unset)
    """Further files for `command`, as paths, globs or URLs by name. Each name becomes a
    placeholder. A change in the files starts a new training.

    A path may hold `{partition}`, which means one partition even if `partitions.window` is set.
    Hidden files are left out. Don't write to an input of over 1 GiB, because it may be a link into
    the store.
    """
    arguments: Words = Field([], exclude_if=is_unset)
    """The last words of `command`. What follows `--` on weightline's command line is added to them.

    In a command of several programs, they go where you write `"$@"`, or else to the last program
    other than a closing `tee`.
    """
    launch: Literal["process", "node"] | None = Field(None, exclude_if=is_unset)
    """Whether `command` is started once for each process, with the variables that torchrun would
    set, or once on each node. A shell script that calls a launcher needs `node`.

    Prefer `process`, because torchrun gives its workers only 30 seconds to save when they are
    stopped. Default: `node` for `torchrun`, `accelerate`, `deepspeed` and `mpirun`, else `process`.
    """

    @field_validator("objective")
    @classmethod
    def _is_an_objective(cls, name: str, info: ValidationInfo) -> str:
        if info.context and name not in info.context.objectives:
            raise ValueError(should_be_one_of(info.context.objectives))
        return name

    @model_validator(mode="after")
    def _keys_suit_the_trainer(self, info: ValidationInfo) -> Self:
        unfit = ("lora", "rewards", "sandbox", "teacher") if self.command else _ONLY_WITH_COMMAND
        text = (
            "is for weightline's own trainer. Remove it, or remove train.command."
            if self.command
            else "is only for an outside trainer. Add train.command."
        )
        problems = {key: text for key in unfit if getattr(self, key)}
        if self.adapter and info.context and self.adapter not in info.context.adapters:
            hint = suggest(self.adapter, info.context.adapters)
            problems["adapter"] = f"is {self.adapter}, which is unknown. {hint}"
        if problems:
            raise KeyProblems(problems)
        return self

    @model_validator(mode="after")
    def _keys_suit_the_objective(self, info: ValidationInfo) -> Self:
        if not info.context:
            return self
        objectives = info.context.objectives
        objective = objectives[self.objective]
        problems = {
            key: _only_for(name for name, each in objectives.items() if key in each.own_keys)
            for key in OBJECTIVES_KEYS
            if key in self.model_fields_set and key not in objective.own_keys
        }
        if not (problems or self.command):
            needed = objective.needed_keys.items()
            problems = {key: f"is missing. {fix}" for key, fix in needed if not getattr(self, key)}
        if problems:
            raise KeyProblems(problems)
        return self

    @model_validator(mode="before")
    @classmethod
    def _check_trainer_keys(cls, values: Any, info: ValidationInfo) -> Any:
        # An outside trainer's keys are its adapter's to check.
        if not isinstance(values, dict) or values.get("command") is not None:
            return values
        objectives = info.context.objectives if info.context else {}
        objective = objectives.get(str(values.get("objective")))
        checked, problems = dict(values), {}
        for key, value in values.items():
            if key not in cls.model_fields:
                try:
                    checked[key] = cls._trainer_value(key, value, objective, objectives)
                except ValueError as problem:
                    problems[key] = str(problem)
        if problems:
            raise KeyProblems(problems)
        return checked

    @classmethod
    def _trainer_value(
        cls,
        key: str,
        value: Any,
        objective: ObjectiveSpec | None,
        objectives: Mapping[str, ObjectiveSpec],
    ) -> Any:
        known = trainer_keys(objective)
        if key in OWNED_KEYS:
            raise ValueError(f"is set by weightline. {OWNED_KEYS[key]}.")
        if key in RENAMED_KEYS:
            raise ValueError(f"is not a known key. Use {RENAMED_KEYS[key]}.")
        if key not in known:
            if others := [name for name, each in objectives.items() if key in trainer_keys(each)]:
                raise ValueError(_only_for(others))
            raise ValueError(f"is not a known key. {suggest(key, [*known, *cls.known_keys()])}")
        if value is None:
            return None
        if (choices := trainer_choices(key)) and str(value) not in choices:
            raise ValueError(f"is {value}, which is unknown. {suggest(str(value), choices)}")
        if kind := plain_type(known[key]):
            try:
                return _adapter(kind).validate_python(value)
            except ValidationError:
                wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
                raise ValueError(f"is {value!r}, but should be {wanted}.") from None
        return value

    @property
    def trainer_arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def words(self) -> list[str]:
        """All that the user wrote of an outside trainer's command."""
        return [*(self.command or []), *self.arguments]

    def names(self, placeholder: str) -> bool:
        """Whether the outside trainer's command has this placeholder."""
        return placeholder in placeholders_in(self.words)


def _only_for(objectives: Iterable[str]) -> str:
    return f"is only for objective {' or '.join(objectives)}. Set train.objective."


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))
