"""The charts of a run folder. Figures are made without pyplot, so no window system or global state is involved."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator

from asymyolo.utils.datasets.records import Split
from asymyolo.utils.general import SQUARE_RATIO, xyxy2xywh
from asymyolo.utils.io.images import save_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.metrics.mistakes import get_background_name
from asymyolo.utils.metrics.precision import GRID, Scores
from asymyolo.utils.pictures.drawing import class_colour
from asymyolo.utils.pictures.fonts import legible

MOST_NAMED = 20  # with more classes than this, curves are grey and have no legend


def _figure(width: float, height: float, **margins: float) -> Figure:
    """Margins are given, since working them out means drawing everything twice."""
    figure = Figure((width, height), dpi=110)
    figure.subplots_adjust(**margins)
    return figure


def _save(figure: Figure, folder: OutputFolder, name: str) -> None:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    save_image(folder, name, cv2.cvtColor(np.asarray(canvas.buffer_rgba()), cv2.COLOR_RGBA2BGR))


def _name(axes: Any, x: float, y: float, text: str, size: float, **style: Any) -> None:
    """Write a class name as plain text, in a font that can show it."""
    shown, path = legible(text if len(text) <= 24 else text[:23] + "…")
    axes.text(x, y, shown, fontproperties=FontProperties(fname=path, size=size), parse_math=False, **style)


def _colour(label: int) -> tuple[float, ...]:
    return tuple(channel / 255 for channel in class_colour(label)[::-1])


def plot_curves(scores: Scores, names: Sequence[str], folder: OutputFolder) -> None:
    """PR_curve.png, F1_curve.png, P_curve.png and R_curve.png."""
    step, present = scores.best_step, scores.present
    figure = _figure(8, 5.2, left=0.08, right=0.72, bottom=0.1, top=0.93)
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1.01))
    for stem, curves, x, y in (
        ("PR", scores.pr_curve, "Recall", "Precision"),
        ("F1", scores.f1_curve, "Confidence", "F1"),
        ("P", scores.precision_curve, "Confidence", "Precision"),
        ("R", scores.recall_curve, "Confidence", "Recall"),
    ):
        steps = GRID if stem == "PR" else scores.confidences
        if stem == "P":  # with no detection there is no precision
            curves = np.where(scores.recall_curve > 0, curves, np.nan)
        for artist in [*axes.lines, *axes.texts]:
            artist.remove()
        for place, label in enumerate(present):
            named = len(present) <= MOST_NAMED
            axes.plot(steps, curves[label], linewidth=1, color=_colour(label) if named else "0.75")
            if named:
                figure_of_class = scores.ap[0, label, 0] if stem == "PR" else np.nan_to_num(curves[label, step])
                _name(
                    axes,
                    1.03,
                    0.92 - 0.047 * place,
                    f"{names[label][:17]} {figure_of_class:.3f}",
                    10,
                    color=_colour(label),
                )
        mean = np.nansum(curves[present], 0) / max(len(present), 1)
        axes.plot(steps, np.where(np.isnan(curves[present]).all(0), np.nan, mean), linewidth=2.5, color="black")
        _name(axes, 1.03, 0.97, f"all classes {scores.overall()[2] if stem == 'PR' else mean[step]:.3f}", 10)
        title = "AP at IoU 0.5" if stem == "PR" else f"IoU 0.5; figures at confidence {scores.threshold:.3f}"
        axes.set(xlabel=x, ylabel=y, title=f"{y} by {x.lower()} ({title})")
        _save(figure, folder, f"{stem}_curve.png")


def plot_confusion(counts: np.ndarray, names: Sequence[str], threshold: float, folder: OutputFolder) -> None:
    """Each column sums to 1. Only classes that occur are shown, and at most the 100 most frequent."""
    activity = (counts.sum(0) + counts.sum(1))[:-1]
    shown = [*sorted(label for label in np.argsort(-activity)[:100] if activity[label]), len(names)]
    shares = (counts / np.maximum(counts.sum(0), 1))[np.ix_(shown, shown)]
    side, size = (7, 9) if len(shown) <= MOST_NAMED else (10, min(9, 500 / len(shown)))
    figure = _figure(side * 1.1, side, left=0.17, right=1, bottom=0.18, top=0.92)
    axes = figure.subplots()
    figure.colorbar(axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1))
    title = f"Predicted class (rows) of each true class (columns)\nat confidence {threshold:.3f} and IoU 0.5"
    axes.set(xticks=[], yticks=[], ylim=(len(shown), 0), title=title)
    for place, label in enumerate(shown):
        name, gap = [*names, get_background_name(names)][label], len(shown) / 100
        _name(axes, -gap, place + 0.5, name, size, ha="right", va="center")
        _name(axes, place + 0.5, len(shown) + gap, name, size, ha="center", va="top", rotation=90)
    for row, column in np.argwhere(shares >= 0.005) if len(shown) <= MOST_NAMED else []:
        share = shares[row, column]
        axes.text(
            column + 0.5, row + 0.5, f"{share:.2f}", size=8, ha="center", va="center", c="w" if share > 0.5 else "k"
        )
    _save(figure, folder, "confusion_matrix.png")


def _density(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    import seaborn  # it takes a second to import, which only training's plots pay

    # Without a range, values that differ only by rounding would give bins of no width.
    ranges = [
        (values.min(initial=1) - 0.005, max(values.max(initial=0), values.min(initial=1)) + 0.005) for values in (x, y)
    ]
    seaborn.histplot(x=x, y=y, bins=40, binrange=ranges, pmax=0.9, ax=axes)


def plot_labels(split: Split, imgsz: int, folder: OutputFolder) -> None:
    """labels.jpg and labels_correlogram.jpg."""
    labels, sizes, names = split.labels.without_crowds(), split.box_sizes(imgsz), split.names
    classes, boxes = labels.classes, xyxy2xywh(labels.boxes)
    figure = _figure(9, 8, left=0.08, right=0.98, bottom=0.07, top=0.95, hspace=0.4, wspace=0.25)
    (counts, shapes), (centres, extents) = figure.subplots(2, 2)
    counts.bar(
        range(len(names)), np.bincount(classes, minlength=len(names)), color=list(map(_colour, range(len(names))))
    )
    counts.set(title="Boxes of each class")
    if len(names) <= MOST_NAMED:
        counts.set_xticks([])
        for label, name in enumerate(names):
            style = {"rotation": 40, "ha": "right", "va": "top", "transform": counts.get_xaxis_transform()}
            _name(counts, label, -0.02, name, 8, **style)
    shapes.hist(np.log2(sizes[:, 0] / sizes[:, 1]).clip(-3, 3), bins=48, range=(-3, 3))
    shapes.axvspan(-np.log2(SQUARE_RATIO), np.log2(SQUARE_RATIO), color="0.5", alpha=0.25)
    shapes.set(title="Tall, square (shaded) and wide", xticks=[-2, -1, 0, 1, 2], xlabel="width : height")
    shapes.set_xticklabels(["1:4", "1:2", "1:1", "2:1", "4:1"])
    _density(centres, boxes[:, 0], boxes[:, 1])
    centres.set(title="Centres", xlabel="x", ylabel="y", xlim=(0, 1), ylim=(1, 0))
    _density(extents, boxes[:, 2], boxes[:, 3])
    extents.set(title="Sizes, as parts of the image", xlabel="width", ylabel="height")
    _save(figure, folder, "labels.jpg")

    figure, titles = _figure(7, 7, left=0.1, right=0.98, bottom=0.08, top=0.98), ("x", "y", "width", "height")
    for row, column in zip(*np.tril_indices(3)):
        axes = figure.add_subplot(3, 3, 3 * row + column + 1)
        _density(axes, boxes[:, column], boxes[:, row + 1])
        axes.locator_params(nbins=3)
        axes.set(xlabel=titles[column] * int(row == 2), ylabel=titles[row + 1] * int(column == 0))
    _save(figure, folder, "labels_correlogram.jpg")


def plot_panels(
    panels: Mapping[str, tuple[Sequence[float], Sequence[float]]], folder: OutputFolder, name: str, line: str = ".-"
) -> None:
    """A small chart of (x, y) for each title."""
    rows = 2 if len(panels) <= 12 else 5
    across = -(-len(panels) // rows)
    figure = _figure(2.6 * across, 2.7 * rows, left=0.06, right=0.98, bottom=0.07, top=0.94, wspace=0.38, hspace=0.35)
    for place, (title, (x, y)) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, across, place)
        axes.plot(x, y, line)
        axes.set_title(title, size=10, y=1, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(3, integer=all(isinstance(value, int) for value in x)))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    _save(figure, folder, name)
