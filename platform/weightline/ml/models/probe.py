"""A few logits of the live, trained model, which its export must reproduce.

Under bfloat16 the check catches untrained or foreign weights, but not a few small steps. The metric
`max_logit_error` includes rounding, which alone gives 1.9 for SmolLM2-135M-Instruct in bfloat16.
The allowance for TF32 is derived from the number format, and has not been measured.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from weightline.base.progress import working
from weightline.ml.models.context_length import context_of
from weightline.ml.models.heads import has_score_head
from weightline.ml.models.parts import in_experts

if TYPE_CHECKING:
    from torch import Tensor

PROBE_FILE = "probe.safetensors"

_CHOICES = "choices."
_ROWS, _LENGTH, _COLUMNS = 4, 16, 512
_SCORED_ROWS = 16
_USUAL_LAYERS = 32
_TF32_EPSILON = 2.0**-10
# Allowed error, as a share of the logits' spread. Unrelated weights are off by about 1.4.
_FLOAT32_TOLERANCE = 1e-3
# Rounding errors add up like a random walk. Under bf16, models of 2 to 30 layers, random and
# pretrained, used at most a quarter of the resulting tolerance.
_EPSILONS_PER_LAYER = 3


class Comparison(NamedTuple):
    max_error: float
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def record_probe(model: Any, vocab_size: int) -> dict[str, "Tensor"]:
    """Call it on every rank, in eval mode. It uses none of the global random state."""
    import torch

    length = min(_LENGTH, context_of(_config_of(model))["max_length"] or _LENGTH)
    generator = torch.Generator().manual_seed(0)
    rows = _SCORED_ROWS if has_score_head(_config_of(model)) else _ROWS
    input_ids = torch.randint(vocab_size, (rows, length), generator=generator)
    columns = torch.randperm(vocab_size, generator=generator)[:_COLUMNS].clone()
    asked = {"input_ids": input_ids, "columns": columns}
    logits, epsilon, choices = _run(model, asked)
    routed = {f"{_CHOICES}{number:05}": each for number, each in enumerate(choices)}
    return asked | routed | {"logits": logits, "epsilon": torch.tensor(epsilon)}


def compare_with_probe(model: Any, probe: Mapping[str, "Tensor"]) -> Comparison:
    """Allow for the rounding of the coarser of the two runs, and for nothing else."""
    logits, epsilon, _ = _run(model, probe)
    expected = probe["logits"]
    difference = logits - expected
    # Deviations ignore an offset that a position's logits share, as softmax does. Such an offset
    # (GPT-2's is near -100) widens the tolerance only by the rounding of the logits themselves.
    spread, size = float(expected.std(dim=-1).mean()), float(expected.abs().mean())
    return Comparison(
        max_error=float(difference.abs().max()),
        error=float(difference.std(dim=-1).mean()),
        tolerance=_share_of_rounding(model, epsilon) * spread + epsilon * size,
    )


def _share_of_rounding(model: Any, epsilon: float) -> float:
    layers = getattr(_config_of(model).get_text_config(), "num_hidden_layers", _USUAL_LAYERS)
    return max(_FLOAT32_TOLERANCE, _EPSILONS_PER_LAYER * math.sqrt(layers) * epsilon)


def _config_of(model: Any) -> Any:
    configs = (getattr(module, "config", None) for module in model.modules())
    return next(config for config in configs if hasattr(config, "get_text_config"))


@working("checking the logits")
def _run(model: Any, probe: Mapping[str, "Tensor"]) -> tuple["Tensor", float, list["Tensor"]]:
    """The chosen logits, the machine epsilon of the coarsest arithmetic, and the experts chosen.

    Both of the latter take account of the run that `probe` holds, if it holds one.
    """
    import torch

    from weightline.ml.models.routing import Routing

    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    epsilons = {_TF32_EPSILON if device.type == "cuda" else 0.0, float(probe.get("epsilon", 0))}

    # Wrappers hide autocast and hand back float32, so only the layers' own outputs tell.
    def note_precision(_module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            epsilons.add(torch.finfo(output.dtype).eps)

    earlier = [probe[name] for name in sorted(probe) if name.startswith(_CHOICES)]
    routing = Routing(earlier, lambda: _share_of_rounding(model, max(epsilons)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.nn.modules.module.register_module_forward_hook(note_precision))
        if any(in_experts(path) for path, _ in model.named_parameters()):
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # It would hide `topk`.
            stack.enter_context(routing)
        logits = model(input_ids=probe["input_ids"].to(device), use_cache=False).logits
    if has_score_head(_config_of(model)):  # Beside their negatives, an offset counts as an error.
        logits = torch.cat([logits, -logits]).T
    else:
        logits = logits[..., probe["columns"].to(logits.device)]
    return logits.float().cpu().contiguous(), max(epsilons), routing.choices
