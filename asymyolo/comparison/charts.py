"""A comparison's charts, each as SVG for the page and as PDF for a paper."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from asymyolo.comparison.measuring import Measured
from asymyolo.comparison.tables import Contrast

# A browser draws an SVG's text, in any script; a PDF's fonts are of the kind that publishers take; a $ is no formula.
STYLE: Any = {
    **{"svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False},
    **{"axes.spines.top": False, "axes.spines.right": False},
}


class Chart(NamedTuple):
    description: str
    svg: bytes
    pdf: bytes


def _chart(figure: Figure, description: str) -> Chart:
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Chart(description, svg.getvalue(), pdf.getvalue())


def _keys(axes: Any, models: int) -> list[Any]:
    return [axes.plot([], [], "o", color=f"C{place}")[0] for place in range(models)]


def _intervals(models: Sequence[Measured], found: Sequence[Contrast]) -> Chart:
    names, figures = [model.name for model in models], list(dict.fromkeys(contrast.figure for contrast in found))
    figure = Figure((9, 1.2 + len(figures) * (0.15 + 0.15 * len(names))), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.4", linewidth=1)
    for model, name, gap in found:
        place, errors = names.index(model), [[gap.value - gap.low], [gap.high - gap.value]]
        y = figures.index(name) + 0.8 * (place / len(names) - 0.5)
        axes.errorbar(gap.value, y, xerr=errors, fmt="o", color=f"C{place}")
    axes.set_yticks(range(len(figures)), figures)
    axes.set(xlabel=f"difference from {names[0]}", ylim=(len(figures) - 0.4, -0.6))
    figure.legend(_keys(axes, len(names))[1:], names[1:], loc="outside right upper", frameon=False)
    return _chart(figure, "Each difference with its 95% interval")


def _small_chart(models: Sequence[Measured], x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure((3.7, 3.2 + 0.2 * len(models)), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    figure.legend(_keys(axes, len(models)), [model.name for model in models], loc="outside lower center", frameon=False)
    return figure, axes


def _learning_curves(models: Sequence[Measured], key: str, title: str) -> Chart:
    figure, axes = _small_chart(models, "epoch", title)
    for place, model in enumerate(models):
        for history in model.histories:
            rows = [row for row in history if row.get(key)]
            axes.plot(
                [row["epoch"] for row in rows], [row[key] for row in rows], ".-", color=f"C{place}", linewidth=0.8
            )
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _chart(figure, f"{title} by epoch")


def _latency(models: Sequence[Measured]) -> Chart:
    figure, axes = _small_chart(models, "ms an image", "AP")
    for place, model in enumerate(models):
        runs = model.by_run()["AP"]
        axes.plot([model.milliseconds] * len(runs), runs, ".", color=f"C{place}", alpha=0.4)
        axes.plot(model.milliseconds, runs.mean(), "o", color=f"C{place}")
    axes.set(xlim=(0, 1.15 * max(model.milliseconds for model in models)))
    return _chart(figure, "AP against latency")


def draw_charts(models: Sequence[Measured], found: Sequence[Contrast]) -> dict[str, Chart]:
    """By the stems of their files."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {
            **({"differences": _intervals(models, found)} if found else {}),
            "accuracy": _learning_curves(models, "metrics/mAP_0.5:0.95", "validation mAP50-95"),
            "box_loss": _learning_curves(models, "train/box_loss", "training box loss"),
            "latency": _latency(models),
        }
