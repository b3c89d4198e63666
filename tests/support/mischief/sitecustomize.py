"""Makes a real training misbehave at a chosen moment. See tests/support/faults.py."""

import contextlib
import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path


def install(folder):
    import torch

    from weightline.job.events import Reporter

    faults = json.loads((folder / "faults.json").read_text())
    rank, state = int(os.environ.get("RANK", "0")), {"step": 0, "nan": False}

    def reach(moment):
        for number, fault in enumerate(faults):
            done = folder / f"reached-{number}"
            here = (fault["moment"], fault["step"], fault["rank"]) == (moment, state["step"], rank)
            if here and not done.exists():
                (folder / "pid").write_text(str(os.getpid()))
                (folder / "pid").rename(done)
                act(fault["action"], folder / f"released-{number}")

    def act(action, released):
        if action == "raise":
            raise ZeroDivisionError("a bug of the user's")
        if action == "exit":
            os._exit(0)
        state["nan"] = action == "nan"
        while action == "hold" and not released.exists():
            time.sleep(0.02)

    def before_forward(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            reach("forward" if module.training else "validation")
            if (
                any(f["action"] == "oom" and len(inputs[0]) > f["step"] for f in faults)
                and module.training
            ):
                torch.empty(2**55)

    def after_forward(module, inputs, output):
        return (
            output * float("nan")
            if state["nan"] and isinstance(module, torch.nn.Embedding)
            else None
        )

    def progress(self, done, total, unit, real=Reporter.progress):
        state["step"] = done if unit == "steps" else 0
        real(self, done, total, unit)

    def save(value, path, *args, real=torch.save, **options):
        real(value, path, *args, **options)
        reach("save")

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    torch.nn.modules.module.register_module_forward_hook(after_forward)
    Reporter.progress, torch.save = progress, save


if "WEIGHTLINE_TEST_WARM" in os.environ:  # This file hides the `sitecustomize` that would do it.
    with contextlib.suppress(ImportError):
        importlib.import_module("warm_start").hand_over()


def install_in_a_rank():
    if "weightline.engine.rank_main" in sys.orig_argv[:4]:
        from weightline.base.processes import collect_garbage_rarely

        collect_garbage_rarely()
        install(Path(os.environ["WEIGHTLINE_TEST_FAULTS"]))


def run_module(*arguments, real=runpy.run_module, **options):
    install_in_a_rank()
    return real(*arguments, **options)


if "WEIGHTLINE_TEST_FAULTS" in os.environ:
    install_in_a_rank()
    if "weightline.runtime.warm.server" in sys.orig_argv[:4]:  # Its forks become ranks later.
        runpy.run_module = run_module
