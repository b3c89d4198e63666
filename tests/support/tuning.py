"""Rows that a tiny model can learn from, and trainings in the test's own process."""

import dataclasses
import itertools
import json
import os
import random
from unittest import mock

from weightline.stages.weights import Weights

_PEOPLE = ["the miller", "a sailor", "Zoë", "the old king", "her brother", "a baker", "the judge"]
_DEEDS = ["mends", "carries", "paints", "forgets", "sells", "finds"]
_THINGS = ["the boat", "a red door", "the sign", "seven nets", "the long road"]


def _lines(row):
    facts = list(itertools.product(_PEOPLE, _DEEDS, _THINGS))
    random.Random(0).shuffle(facts)
    return [json.dumps(row(*fact)) + "\n" for fact in facts]


ANSWERS = _lines(lambda who, does, what: {"prompt": f"Who {does} {what}?", "completion": f" {who}"})
# The preferred answers are the longer ones, which an untrained model finds less likely.
PAIRS = _lines(
    lambda who, does, what: {
        "prompt": f"Who {does} {what}?",
        "chosen": f" {who}, please",
        "rejected": f" {who}!",
    }
)
LABELLED = [
    json.dumps({"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"})
    + "\n"
    for pair in map(json.loads, PAIRS[:100])
    for side in ("chosen", "rejected")
]


def train_here(workshop, recipe, stage="weights"):
    """Build a stage and the training before it, with the options that a cluster would add."""
    request = Weights.request

    def fitted(self, recipe, *arguments):
        made = request(self, recipe, *arguments)
        micro = recipe.compute.micro_batch_size or made.params.global_batch_size
        added = {"micro_batch_size": micro, "eval_steps": recipe.train.eval_steps}
        return dataclasses.replace(made, options={**made.options, **added})

    with (
        mock.patch.object(Weights, "request", fitted),
        mock.patch.dict(os.environ),
        mock.patch("weightline.base.heap.keep_freed_memory"),  # It would outlast the test.
    ):
        return workshop.build(recipe, stage)
