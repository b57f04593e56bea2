"""A comparison's tables, as the terminal, the CSV files and the page all show them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asymyolo.comparison.measuring import Measured
from asymyolo.comparison.statistics import Difference, difference
from asymyolo.utils.metrics.matching import RANGES

FIGURES = ("AP", *(f"AP {name}" for name in RANGES[1:]))
UNEQUAL_START = 0.05  # in the share of a model that was pretrained
Table = list[list[object]]  # the first row is the header


class Contrast(NamedTuple):
    model: str
    figure: str
    difference: Difference


def contrasts(models: Sequence[Measured]) -> list[Contrast]:
    """Each model against the first. The APs are one family of comparisons, and all the breakdowns another."""
    baseline, *others = models
    breakdowns = sum(np.isfinite(ap).all() for ap in baseline.ap[1:])
    return [
        Contrast(model.name, figure, found)
        for index, figure in enumerate(FIGURES)
        for model in others
        if (found := difference(baseline.ap[index], model.ap[index], len(others) * int(breakdowns if index else 1)))
    ]


def _spread(runs: np.ndarray) -> float:
    return float(runs.std(ddof=1)) if len(runs) > 1 else np.nan


def model_table(models: Sequence[Measured], spreads: bool = False) -> Table:
    """Means over the runs. With `spreads`, each figure's standard deviation follows at the end."""
    first, later = ("AP", "AP50", *RANGES[1:]), ("P", "R")
    header = ["model", "runs", *first, "parameters", "GFLOPs", "ms", *later, "pretrained"]
    table: Table = [[*header, *(f"{name} sd" for name in first + later if spreads)]]
    for model in models:
        runs = model.by_run()
        costs = [model.parameters, f"{model.gflops:.2f}".replace("nan", ""), f"{model.milliseconds:.1f}"]
        row = [model.name, len(runs["AP"]), *(float(runs[name].mean()) for name in first), *costs]
        row += [*(float(runs[name].mean()) for name in later), model.pretrained]
        table.append([*row, *(_spread(runs[name]) for name in first + later if spreads)])
    return table


def paper_table(models: Sequence[Measured], found: Sequence[Contrast]) -> list[list[str]]:
    """As a paper shows it: percentages, with their standard deviation over the runs."""

    def figure(runs: np.ndarray) -> str:
        spread = "" if len(runs) < 2 else f" ± {100 * _spread(runs):.1f}"
        return "" if np.isnan(runs).any() else f"{100 * runs.mean():.1f}{spread}"

    def number(value: float, form: str) -> str:
        return "" if np.isnan(value) else format(value, form)

    gaps = {contrast.model: contrast.difference for contrast in found if contrast.figure == "AP"}
    names = ["P", "R", "AP50", "AP", "small", "medium", "large"]
    table = [
        [
            "Model",
            *names[:4],
            "AP small",
            "AP medium",
            "AP large",
            "AP gain (95% interval)",
            "Parameters (M)",
            "GFLOPs",
            "ms",
            "Pretrained",
        ]
    ]
    for model in models:
        gap = gaps.get(model.name)
        gain = f"{100 * gap.value:+.1f} ({100 * gap.low:+.1f} to {100 * gap.high:+.1f})" if gap else ""
        if gap and gap.needs_more_seeds:
            gain = f"{100 * gap.value:+.1f} (more seeds needed)"
        costs = [number(model.parameters / 1e6, ".2f"), number(model.gflops, ".1f"), number(model.milliseconds, ".1f")]
        table.append(
            [
                model.name,
                *(figure(model.by_run()[name]) for name in names),
                gain,
                *costs,
                number(model.pretrained, ".0%"),
            ]
        )
    return table


def class_table(models: Sequence[Measured], names: Sequence[str]) -> Table:
    rows = np.array([model.by_class for model in models]).T.tolist()
    return [["class", *(model.name for model in models)], *([n, *r] for n, r in zip(names, rows) if np.isfinite(r[0]))]


def contrast_table(found: Sequence[Contrast]) -> Table:
    header: list[object] = ["model", "figure", "difference", "95% low", "95% high", "detectable", "verdict"]
    return [header, *([c.model, c.figure, *c.difference[:4], c.difference.verdict] for c in found)]


def conclusions(models: Sequence[Measured], found: Sequence[Contrast]) -> list[str]:
    """The verdicts on AP, in words."""
    baseline, shares, lines = models[0].name, {model.name: model.pretrained for model in models}, []
    for model, _, gap in (contrast for contrast in found if contrast.figure == "AP"):
        amount = f"{gap.value:+.4f} AP, 95% interval {gap.low:+.4f} to {gap.high:+.4f}"
        line = f"{model} is {gap.verdict} than {baseline} ({amount})."
        if gap.verdict == "cannot tell":
            line = f"Cannot tell {model} from {baseline} ({amount})."
            line += f" The smallest difference that this experiment would usually find is {gap.detectable:.4f}."
        if gap.needs_more_seeds:
            line = f"Cannot tell {model} from {baseline} ({gap.value:+.4f} AP): more seeds are needed for an interval."
        if abs(shares[model] - shares[baseline]) >= UNEQUAL_START:
            line += f" They did not start alike: {shares[model]:.0%} of {model} was pretrained, against "
            line += f"{shares[baseline]:.0%}, which favours the one with more, most of all in a short run."
        lines.append(
            line + ("" if gap.covers_seeds else " With one run each, that is of these weights, not their YAMLs.")
        )
    return lines


def cell_text(value: object) -> str:
    return ("" if np.isnan(value) else f"{value:.4f}") if isinstance(value, float) else str(value)


def table_text(table: Table) -> str:
    cells = [list(map(cell_text, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        row[0].ljust(widths[0]) + "".join(c.rjust(w + 2) for c, w in zip(row[1:], widths[1:])) for row in cells
    )
