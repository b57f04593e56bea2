"""What weights were trained on: the fingerprints that they carry, and the split.csv of their run."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asymyolo.utils import limits
from asymyolo.utils.datasets.fingerprints import (
    compute_file_digests,
    decode_fingerprints,
    format_relative_path,
    match_fingerprints,
)
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import csv_text, read_text


class SplitAssignment(NamedTuple):
    """A row of split.csv."""

    image: str
    split: str
    sha256: str


def format_assignments(assignments: Sequence[SplitAssignment]) -> str:
    return csv_text([SplitAssignment._fields, *assignments])


def read_assignments(path: Path) -> list[SplitAssignment]:
    rows = list(csv.DictReader(io.StringIO(read_text(path, limits.LIST_BYTES))))
    columns = SplitAssignment._fields
    if not rows or any(row.get("split") not in ("train", "val") or not all(map(row.get, columns)) for row in rows):
        raise UserError(f"{path} no longer has the columns {', '.join(columns)}, with commas; restore it, or delete it")
    return [SplitAssignment(row["image"].removeprefix("'"), row["split"], row["sha256"]) for row in rows]


@dataclass(frozen=True)
class TrainingHistory:
    """Of any number of weights. It is false if nothing is known."""

    fingerprints: np.ndarray = field(default_factory=lambda: decode_fingerprints(None))
    assignments: Sequence[SplitAssignment] = ()
    # Checkpoints before format version 4 have no fingerprints, so a re-encoded image is known only by its name.
    named_images: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(len(self.fingerprints) or self.assignments)

    def _find_digests(self, split: Split, side: str) -> np.ndarray:
        digests = {row.sha256 for row in self.assignments if row.split == side}
        return np.array([digest in digests for digest in compute_file_digests(split)])

    def find_held_out(self, split: Split) -> np.ndarray:
        """Return which images a split.csv lists as val."""
        return self._find_digests(split, "val")

    def find_trained(self, split: Split, fingerprints: np.ndarray, home: Path) -> np.ndarray:
        """Return which images of `split`, whose `fingerprints` are given, any of the weights were trained on."""
        is_trained = match_fingerprints(fingerprints, self.fingerprints) | self._find_digests(split, "train")
        if self.named_images:
            stems = {name.rpartition(".")[0] for name in self.named_images}
            is_named = [format_relative_path(path, home).rpartition(".")[0] in stems for path in split.paths]
            is_trained |= np.array(is_named) & ~self.find_held_out(split)
        return is_trained
