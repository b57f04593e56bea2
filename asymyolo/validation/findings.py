"""All that a validation's report says, worked out once for its page, its tables and its pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asymyolo.inference.output_names import mirrored
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.detections import Detections
from asymyolo.utils.metrics.mistakes import MISTAKES, Diagnosis, Mistakes, diagnose
from asymyolo.utils.metrics.precision import Scores
from asymyolo.utils.metrics.suspects import Suspect, suspect_labels
from asymyolo.validation.coco_results import AsSaved


@dataclass(frozen=True)
class Findings:
    """Whatever depends on a confidence is at `scores.threshold`."""

    split: Split
    image_names: list[str]
    detections: Sequence[Detections]  # of each image, as they were scored
    scores: Scores
    diagnosis: Diagnosis
    mistakes: Mistakes
    costs: np.ndarray  # (kinds of mistake, classes) in AP50; NaN for a class with no labels
    confusion: np.ndarray
    suspects: list[Suspect]

    @classmethod
    def of(cls, split: Split, detections: Sequence[Detections], scores: Scores) -> "Findings":
        scored = AsSaved(detections)
        diagnosis = diagnose(split, scored, scores.matches)
        return cls(
            split,
            mirrored(split.paths),
            scored,
            scores,
            diagnosis,
            diagnosis.mistakes(scores.threshold),
            diagnosis.costs(scores.metric),
            diagnosis.confusion(scores.threshold),
            suspect_labels(split, scored, scores.recall_curve[:, scores.best_step], scores.overall()[3]),
        )

    @property
    def mean_costs(self) -> np.ndarray:
        return self.costs[:, self.scores.present].sum(1) / max(len(self.scores.present), 1)

    @property
    def counts(self) -> np.ndarray:
        """(kinds of mistake, classes)."""
        counts = np.zeros((len(MISTAKES), len(self.split.names)), np.int64)
        np.add.at(counts, (self.mistakes.kinds, self.mistakes.classes), 1)
        return counts

    @property
    def worst_first(self) -> np.ndarray:
        """Every image, those with the most mistakes first."""
        return np.argsort(-np.bincount(self.mistakes.images, minlength=len(self.split)), kind="stable")
