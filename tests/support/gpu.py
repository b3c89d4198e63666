"""Tests marked `gpu` run on the CPU as any other, and with `--gpu` on one GPU: `make test-gpu`."""

import contextlib
import os
from dataclasses import dataclass

import pytest

_FIGURES = "figures"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu on one GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: `make test-gpu` also runs it, on a GPU")
    if not config.getoption("gpu"):
        return
    from weightline.runtime.clusters.local import visible_gpus

    if not (gpus := visible_gpus({})):
        raise pytest.UsageError(
            "These tests need a GPU, and nvidia-smi shows none that CUDA_VISIBLE_DEVICES allows. "
            "`pytest -m gpu` runs them on the CPU."
        )
    os.environ.update(CUDA_VISIBLE_DEVICES=gpus[0], HF_HUB_OFFLINE="1")
    config.option.cold = True  # The warm processes see no GPU, and CUDA does not survive a fork.
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(
            f"These tests need a GPU, and torch {torch.__version__} can't use this machine's. "
            "`weightline doctor` says why."
        )


def pytest_terminal_summary(terminalreporter):
    reports = [
        each for kind in ("passed", "failed") for each in terminalreporter.stats.get(kind, ())
    ]
    for report in reports:
        for name, text in getattr(report, "user_properties", ()):
            if name == _FIGURES:
                terminalreporter.write_line(text)


@dataclass(frozen=True)
class Device:
    is_gpu: bool

    @property
    def compute(self):
        """A recipe's keys. Asked for by number, a missing GPU is an error."""
        return {"gpus_per_node": int(self.is_gpu)}

    @property
    def gpu(self):
        import torch

        from weightline.recipe.gpus import GpuSpecs, gpu_of

        return gpu_of(torch.cuda.get_device_name(), GpuSpecs()) if self.is_gpu else None

    def assert_trained_here(self, lab, key):
        """Of a training that ran as a job."""
        weights = lab.project.store.manifest("weights", key)
        assert weights.details["ran_as"]["on_gpu"] == self.is_gpu
        assert [len(each.gpus) for each in weights.made.machines] == [int(self.is_gpu)]

    @contextlib.contextmanager
    def computing_here(self):
        """Around a stage in this process. It yields the types of what its linear layers gave."""
        import torch

        devices, dtypes = set(), set()

        def note(module, _, output):
            if isinstance(module, torch.nn.Linear):
                devices.add(output.device.type)
                dtypes.add(output.dtype)

        with torch.nn.modules.module.register_module_forward_hook(note):
            yield dtypes
        assert devices == {"cuda" if self.is_gpu else "cpu"}


@pytest.fixture
def device(request):
    return Device(request.config.getoption("gpu"))


@pytest.fixture
def show_figures(request):
    """Prints a line after the run, which survives pytest's capture and its workers."""
    return lambda text: request.node.user_properties.append((_FIGURES, text))
