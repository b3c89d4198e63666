"""Draws a training's curves, as PNGs small enough to embed in a page and in Dagster's UI."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Literal

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from weightline.base.units import format_count
from weightline.job.curve_summary import Span
from weightline.ml.objectives.base import Objective, Plots
from weightline.stages.reporting.page import Plot
from weightline.stages.reporting.training import Curves, thinned

_MOST_POINTS = 300
_FEW_POINTS = 25
_FEW_RESUMES = 20
_COLOURS = ["#2563c9", "#e08a1e", "#3aa6a0", "#9a6fd0", "#c9486b", "#5d6778"]
_QUIET, _LINE = "#5d6778", "#e1e5ec"
_STYLE = {
    "font.size": 8.5,
    "text.color": "#1c2330",
    "text.parse_math": False,  # A reward's name is the user's text.
    "axes.edgecolor": "#b9c0cc",
    "axes.labelcolor": _QUIET,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "xtick.color": _QUIET,
    "ytick.color": _QUIET,
    "ytick.left": False,
    "legend.frameon": False,
}


def plots_of(curves: Curves, objective: Objective) -> list[Plot]:
    drawn = []
    # From the defaults, so that a matplotlibrc on this machine does not change the report.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE):  # type: ignore[arg-type]
        for title, names in _wanted(curves, objective).items():
            lines = {
                label: curve for label, name in names.items() if (curve := curves.spans.get(name))
            }
            if lines:
                drawn.append(Plot(title, _draw(title, lines, curves.resumed_at)))
    return drawn


def _wanted(curves: Curves, objective: Objective) -> Plots:
    return objective.plots(curves.by_name) | {
        "Learning rate": {"training": "learning_rate"},
        "Tokens per second": {"training": "tokens_per_second"},
        "Gradient norm": {"training": "grad_norm"},
    }


def _draw(title: str, lines: Mapping[str, Sequence[Span]], resumed_at: Sequence[int]) -> bytes:
    figure = Figure(figsize=(4.4, 2.4), dpi=180)
    # Fixed margins line the plots up, and spare a layout pass that would double the time.
    axes = figure.add_axes((0.125, 0.17, 0.85, 0.69))
    figure.text(0.005, 0.93, title, fontsize=10, fontweight="bold")
    handles = []
    for number, curve in enumerate(lines.values()):
        colour = _COLOURS[number % len(_COLOURS)]
        steps, means, least, greatest = zip(*thinned(curve, _MOST_POINTS), strict=True)
        marker = "o" if len(steps) <= _FEW_POINTS else ""
        handles += axes.plot(steps, means, color=colour, lw=1.2, marker=marker, markersize=2.8)
        if len(steps) < sum(span.values for span in curve):  # The edge shows a lone spike.
            axes.fill_between(steps, least, greatest, color=colour, alpha=0.25, lw=0.8)
    height = 1 if len(resumed_at) <= _FEW_RESUMES else 0.05  # Hundreds would hide the curve.
    for step in resumed_at:
        axes.axvline(step, ymax=height, color=_QUIET, lw=0.8, linestyle=":")
    if list(lines) != ["training"]:
        axes.legend(handles, list(lines), loc="best" if len(lines) > 2 else _free_corner(lines))
    if title in ("Learning rate", "Tokens per second"):
        axes.set_ylim(0, axes.get_ylim()[1] * 1.03 or 1)
    axes.set_xlim(left=0)
    axes.set_xlabel("step", labelpad=2)
    axes.grid(axis="y", color=_LINE)
    axes.set_axisbelow(True)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: _tick(value))
    return _png(figure)


def _free_corner(lines: Mapping[str, Sequence[Span]]) -> Literal["upper right", "lower right"]:
    curve = next(iter(lines.values()))
    return "lower right" if curve[-1].least > curve[0].least else "upper right"


def _tick(value: float) -> str:
    if abs(value) >= 1000:
        return format_count(value)
    if 1e-15 < abs(value) < 0.001:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}")
    return f"{round(value, 6) + 0.0:.4g}"


def _png(figure: Figure) -> bytes:
    """With a palette it is a third of the size."""
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    # This method keeps the background pure white.
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(file := io.BytesIO(), "png")
    return file.getvalue()
