"""A training from start to finish, the same for every objective and strategy."""

import contextlib
from functools import partial
from typing import Any

from transformers.trainer_callback import PrinterCallback

from weightline.base.errors import Diverged, InputError
from weightline.base.progress import working
from weightline.job.build_context import BuildContext
from weightline.job.node import StoppedEarly
from weightline.ml.models.loading import is_stock
from weightline.ml.train.callbacks.checkpoint import (
    CheckpointHandover,
    ResumedFiles,
    SaveSchedule,
    fetch_checkpoint,
    keep_model,
)
from weightline.ml.train.callbacks.divergence import DivergenceCheck
from weightline.ml.train.callbacks.going_on import EarlierCurves, EndingAtOnce, NoStepLeft
from weightline.ml.train.callbacks.metrics import TrainingMetrics
from weightline.ml.train.callbacks.validation import Validation
from weightline.ml.train.device import MasterWeights, warn_of_slow_bf16, without_gpu_kernels
from weightline.ml.train.earlier_release import MASTER_WEIGHTS_MARK
from weightline.ml.train.lora import add_dropout, expose_head_bias, train_only_token_rows
from weightline.ml.train.muon import make_muon
from weightline.ml.train.random_state import NewRandomState
from weightline.ml.train.rank_agreement import Peers, measure_all_reduce
from weightline.ml.train.resumed_weights import restore_weights
from weightline.ml.train.settings import TrainingOptions, TrainingParams
from weightline.ml.train.setup import Setup, Trainable, dimensions_of_start
from weightline.ml.train.speed_ups.compiling import keep_from_trainer
from weightline.ml.train.speed_ups.layers import speed_up_layers
from weightline.ml.train.speed_ups.liger import has_liger
from weightline.ml.train.strategies.launch import start_strategy, verify_strategy
from weightline.ml.train.strategies.zero_resharding import reshard_when_loading
from weightline.ml.train.strategies.zero_saves import ZeroSaves
from weightline.ml.train.trainer_internals import look_for_lomo_once, take_over_loading
from weightline.ml.train.workload import RanAs, recomputes
from weightline.recipe.train import MUON
from weightline.store.checkpoints import COPIED
from weightline.store.manifest import Metrics


def train(
    params: TrainingParams, options: TrainingOptions, work: BuildContext, objective: Trainable
) -> Metrics:
    """Every rank runs this."""
    params = without_gpu_kernels(params, work)
    warn_of_slow_bf16(params, work)
    arguments = start_strategy(params, options, work) | _trainer_arguments(params, options, work)
    setup = Setup(objective, params, options, arguments, work)
    trainer = _prepared_trainer(setup)
    resume_folder, step_to_keep = work.scratch / "resume", setup.step_to_keep(trainer)
    master_weights = MasterWeights(trainer, options, resume_folder, step_to_keep)
    verify_strategy(trainer, options, work)

    peers = Peers()
    bandwidth = measure_all_reduce(work)
    resumed = fetch_checkpoint(work, peers, resume_folder)

    divergence = DivergenceCheck(trainer, peers)
    metrics = TrainingMetrics(trainer, setup, peers, resumed)
    schedule = SaveSchedule(trainer, setup, peers, metrics)
    validation = Validation(trainer, setup, peers, metrics, schedule)
    handover = CheckpointHandover(trainer, setup, metrics, schedule)
    # After each step and each save they run in this order, and rely on it.
    for callback in (peers, divergence, metrics, schedule, master_weights, validation, handover):
        trainer.add_callback(callback)
    trainer.add_callback(NewRandomState(resumed, work))
    if resumed and work.rank_info.local_rank == 0:
        trainer.add_callback(ResumedFiles(resume_folder))
    if options.deepspeed:
        trainer.add_callback(ZeroSaves(trainer, bool(params.lora), work, step_to_keep))
        if resumed:
            reshard_when_loading(resumed, work)
    trainer.add_callback(EarlierCurves(resume_folder, work.report))
    trainer.remove_callback(PrinterCallback)

    is_done = resumed is not None and resumed.step == params.max_steps
    if is_done and resumed and resumed.attempt == COPIED:  # A longer training saved it on its way.
        endings = master_weights.on_step_end, validation.on_step_end, handover.keep_loaded_model
        trainer.add_callback(EndingAtOnce(*endings))
        with contextlib.suppress(NoStepLeft):
            trainer.train(resume_from_checkpoint=str(resume_folder))
    elif not is_done:
        try:
            trainer.train(resume_from_checkpoint=str(resume_folder) if resumed else None)
        except Diverged:  # All ranks raise it, so the last good save can still be finished.
            handover.wait()
            raise
        except Exception:
            handover.finish_own_write()
            raise
        if trainer.state.global_step < params.max_steps:
            raise StoppedEarly(f"saved at step {trainer.state.global_step}")
    elif work.rank_info.rank == 0:  # From the final checkpoint, Trainer would take a step too many.
        keep_model(resume_folder, work)

    totals = metrics.totals
    work.out.details["step_seconds"] = totals["step_seconds"]
    if "inherited_seconds" in totals:
        work.out.details["inherited_seconds"] = totals["inherited_seconds"]
    work.out.details[MASTER_WEIGHTS_MARK] = True
    work.out.details["liger_kernels"] = has_liger(trainer.model)
    work.out.details["ran_as"] = _ran_as(setup).model_dump()
    return {
        "steps": params.max_steps,
        "tokens": int(totals["tokens"]),
        "train_loss": totals["train_loss"],
        "tokens_per_second": round(totals["tokens"] / totals["step_seconds"], 1),
        **metrics.overall_utilization(),
        "resumed_from_step": resumed.step if resumed else 0,
        **{name: totals[name] for name in objective.results if name in totals},
        **bandwidth,
    }


def _trainer_arguments(
    params: TrainingParams, options: TrainingOptions, work: BuildContext
) -> dict[str, Any]:
    """Our defaults, then the recipe's keys, then those that the loop depends on."""
    share = params.global_batch_size // work.rank_info.world_size
    given = params.arguments | options.arguments
    if not work.rank_info.uses_gpus:  # It has no bearing on a CPU, but the trainer would refuse it.
        given.pop("tf32", None)
    # TRL would turn it on, which trades a third of the speed for memory that may not be needed.
    recompute = {} if "gradient_checkpointing" in given else {"activation_checkpointing": False}
    return {
        **recompute,
        "logging_steps": min(max(1, params.max_steps // 500), 20),
        "per_device_eval_batch_size": options.micro_batch_size,
        "prediction_loss_only": True,
        **given,
        "output_dir": str(work.scratch / "trainer"),
        "max_steps": params.max_steps,
        "per_device_train_batch_size": options.micro_batch_size,
        "gradient_accumulation_steps": share // options.micro_batch_size,
        "save_strategy": "no",  # SaveSchedule decides.
        "logging_nan_inf_filter": False,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
    }


@working("preparing to train")
def _prepared_trainer(setup: Setup) -> Any:
    """The objective's trainer, with what LoRA, the strategy and Muon need of any trainer."""
    params = setup.params
    if uses_muon := setup.arguments.get("optim") == MUON:  # The trainer doesn't know the name.
        del setup.arguments["optim"]
    keep_from_trainer(setup)
    look_for_lomo_once()
    try:
        trainer = setup.objective.make_trainer(setup)
        add_dropout(trainer, params.lora)
    except (ValueError, ImportError) as error:
        if isinstance(error, ImportError) and "FlashAttention" in str(error):
            raise InputError(
                f"model.attn_implementation is {params.loading.attn_implementation}, which the "
                f"workers can't run. Install it there, or remove the key. {error}"
            ) from error
        raise InputError(
            f"{setup.options.place}: train is refused by the trainer: {error}"
        ) from error
    if params.lora:
        expose_head_bias(trainer.model)
    if params.lora and params.token_rows:
        train_only_token_rows(trainer, params.lora, params.token_rows)
    speed_up_layers(trainer, setup)
    setup.apply_strategy(trainer)
    if setup.options.strategy == "ddp" and is_stock(trainer.model):  # An adapter's is PEFT's.
        take_over_loading(trainer, partial(restore_weights, trainer.model, params.loading))
    if uses_muon:
        trainer.optimizer = make_muon(trainer)
    return trainer


def _ran_as(setup: Setup) -> RanAs:
    options, rank_info = setup.options, setup.work.rank_info
    return RanAs(
        shape=dimensions_of_start(setup.work),
        strategy=options.strategy,
        processes=rank_info.world_size,
        on_gpu=rank_info.uses_gpus,
        recomputes=recomputes(options.arguments),
        uses_vllm=bool(options.arguments.get("use_vllm")),
    )
