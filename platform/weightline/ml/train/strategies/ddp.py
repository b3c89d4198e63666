"""Has DDP search for parameters without a gradient only in a model that has some."""

from typing import Any

import torch
from transformers import TrainerCallback

from weightline.ml.models.parts import in_one_expert


def prepare_ddp(trainer: Any) -> None:
    """The search costs a walk of the graph and a wait for the GPU at every step."""
    settings = trainer.accelerator.ddp_handler
    if trainer.args.ddp_find_unused_parameters is None:
        with trainer.accelerator.autocast():
            settings.find_unused_parameters = may_leave_parameters_unused(trainer.model)
    if not (settings.find_unused_parameters or settings.static_graph):
        trainer.add_callback(_SettledBuckets(trainer))


def may_leave_parameters_unused(model: Any) -> bool:
    """Such as a tower's, which text never reaches, or those of an expert that gets no token."""
    trained = {path: each for path, each in model.named_parameters() if each.requires_grad}
    drops_layers = getattr(model.config, "layerdrop", None)
    if drops_layers or any(map(in_one_expert, trained)):
        return True
    waiting, reached = [_trial_pass(model, model.device).grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    used = {id(node.variable) for node in reached if hasattr(node, "variable")}
    return any(id(each) not in used for each in trained.values())


class _SettledBuckets(TrainerCallback):
    """Without the search, DDP regroups the gradients after its first backward pass.

    That changes the order of sums, so a resumed training's first step would round differently.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        _trial_pass(self._trainer.model_wrapped, args.device).backward()
        self._trainer.model.zero_grad()


def _trial_pass(model: Any, device: torch.device) -> torch.Tensor:
    was_training = model.training
    model.eval()  # So that it draws no random numbers.
    logits = model(input_ids=torch.arange(8, device=device)[None], use_cache=False).logits
    model.train(was_training)
    return logits.sum()
