"""A validation's figures on the console."""

from collections.abc import Sequence

import numpy as np

from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import log
from asymyolo.utils.metrics.precision import Scores


def print_scores(scores: Scores, split: Split, by_class: bool) -> None:
    def row(name: str, labels: int, figures: Sequence[float]) -> None:
        log.info(f"{name:>22}{len(split):>11}{labels:>11}" + "".join(f"{figure:>11.4f}" for figure in figures))

    log.info(f"{'Class':>22}" + "".join(f"{t:>11}" for t in ("Images", "Instances", "P", "R", "mAP50", "mAP50-95")))
    row("all", scores.labels.sum(), scores.overall())
    figures = scores.by_class()
    for label in scores.present if by_class and len(split.names) > 1 else []:
        row(split.names[label], scores.labels[label], figures[label])
    how = "" if scores.metric == "coco" else "; they are interpolated, as YOLOv5's are"
    log.info(f"P and R are at IoU 0.5 and confidence {scores.threshold:.3f}, where the mean F1 is best{how}")
    if len(scores.ap) > 1:
        shown = {name: "no labels" if np.isnan(ap) else f"{ap:.4f}" for name, ap in scores.by_range().items()}
        log.info("AP by size:  small {small}, medium {medium}, large {large}".format(**shown))
        log.info("AP by shape: wide {wide}, square {square}, tall {tall}".format(**shown))
