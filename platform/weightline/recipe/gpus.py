"""The kinds of GPU, with their makers' figures as tables such as torchtitan's quote them."""

import re
from dataclasses import dataclass, replace

from pydantic import Field, PositiveFloat

from weightline.recipe.section import Bytes, Section

DEFAULT_UTILIZATION = 0.3

# Of the memory on the label, in GiB, drivers keep a little, and ECC on GDDR a sixteenth.
_HBM, _GDDR_WITH_ECC = 0.985 * 2**30, 0.925 * 2**30


class GpuSpecs(Section):
    memory: Bytes | None = None
    """How much of one GPU's memory a program can use, such as `48GB`. Default: that of `gpu`."""
    tflops: PositiveFloat | None = None
    """The GPU's peak speed for dense bf16, in TFLOP/s. If the maker's figure is "with sparsity",
    halve it. Default: that of `gpu`."""
    utilization: float = Field(DEFAULT_UTILIZATION, gt=0, le=1)
    """The share of that peak that `plan` assumes until a training has been measured."""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float | None
    """Usable bytes."""
    tflops: float | None
    """Dense, in 16 bits with 32-bit sums."""
    fp32_tflops: float | None = None
    """Only for those without bf16, which train in 32 bits unless told to use fp16."""
    utilization: float = DEFAULT_UTILIZATION

    @property
    def has_bf16(self) -> bool:
        return self.fp32_tflops is None

    @property
    def has_fast_links(self) -> bool:
        """Whether all of a node's GPUs usually talk over NVLink or its like, and not over PCIe."""
        return self.name in _WITH_FAST_LINKS


# The first of a family is what its bare name means.
GPUS = (
    Gpu("B200", 180 * _HBM, 2250),
    Gpu("H200", 141 * _HBM, 989),
    Gpu("H200-NVL", 141 * _HBM, 835),
    Gpu("H100", 80 * _HBM, 989),
    Gpu("H100-PCIe", 80 * _HBM, 756),
    Gpu("H100-NVL", 94 * _HBM, 835),
    Gpu("H20", 96 * _HBM, 148),
    Gpu("A100-80GB", 80 * _HBM, 312),
    Gpu("A100-40GB", 40 * _HBM, 312),
    Gpu("A40", 48 * _GDDR_WITH_ECC, 149.7),
    Gpu("A30", 24 * _HBM, 165),
    Gpu("A10G", 24 * _GDDR_WITH_ECC, 70),
    Gpu("A10", 24 * _GDDR_WITH_ECC, 125),
    Gpu("L40S", 48 * _GDDR_WITH_ECC, 362),
    Gpu("L40", 48 * _GDDR_WITH_ECC, 181),
    Gpu("L4", 24 * _GDDR_WITH_ECC, 121),
    Gpu("RTX-A6000", 48 * _HBM, 154.8),
    Gpu("RTX-5090", 32 * _HBM, 209.5),
    Gpu("RTX-4090", 24 * _HBM, 165.2),
    Gpu("RTX-3090", 24 * _HBM, 71),
    Gpu("V100-16GB", 16 * _HBM, 125, fp32_tflops=15.7),
    Gpu("V100-32GB", 32 * _HBM, 125, fp32_tflops=15.7),
    Gpu("T4", 16 * _GDDR_WITH_ECC, 65, fp32_tflops=8.1),
    Gpu("MI300X", 192 * _HBM, 1300),
)

_WITH_FAST_LINKS = frozenset(
    {"B200", "H200", "H100", "H20", "A100-80GB", "A100-40GB", "V100-16GB", "V100-32GB", "MI300X"}
)

_MAKERS_WORDS = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|mega|sxm\d?|hbm\d?e?")
_SIZE = re.compile(r"(?<=[ ])(\d+) ?(?:gi?b?)?(?= |$)")


def find_gpu(name: str) -> Gpu | None:
    """By its name here, in nvidia-smi, or at a cloud: NVIDIA A100-SXM4-40GB, nvidia-l4, h100."""
    family, *rest = _words(name) or [""]
    kin = [gpu for gpu in GPUS if _words(gpu.name)[0] == family]
    if not kin or "mig" in rest or "laptop" in rest:
        return None
    if family == "a100" and "tesla" in name.lower() and not rest:
        rest = ["40"]  # Google's name for the first A100.
    by_form = [gpu for gpu in kin if set(_words(gpu.name)[1:]) & set(rest) & {"pcie", "nvl"}]
    kin = by_form or kin
    if size := _SIZE.search(" ".join([family, *rest])):
        kin = [gpu for gpu in kin if 0.9 < (gpu.memory or 0) / 2**30 / (int(size[1]) or 1) <= 1]
    return next(iter(kin), None)


def gpu_of(name: str | None, specs: GpuSpecs) -> Gpu:
    """A cluster's GPU. Its memory and speed are None where neither the table nor the user says."""
    known = find_gpu(name or "") or Gpu(name or "GPU", None, None)
    memory, tflops = specs.memory or known.memory, specs.tflops or known.tflops
    return replace(known, memory=memory, tflops=tflops, utilization=specs.utilization)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", _MAKERS_WORDS.sub(" ", name.lower()))
