"""Detections in COCO's results format, for `--save-json`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from asymyolo.inference.output_names import mirrored, output_names
from asymyolo.utils.datasets.coco import COCO_CATEGORY_IDS
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.detections import Detections


def _rounded(found: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Top-left corners, sizes and scores, to the digits that the file keeps."""
    boxes = found.boxes.astype(np.float64)
    return boxes[:, :2].round(3), (boxes[:, 2:] - boxes[:, :2]).round(3), found.scores.astype(np.float64).round(5)


class AsSaved(Sequence[Detections]):
    """Detections rounded as the file has them, so that scoring the file gives the printed figures."""

    def __init__(self, detections: Sequence[Detections]) -> None:
        self.detections = detections

    def __len__(self) -> int:
        return len(self.detections)

    def __getitem__(self, index: int) -> Detections:  # type: ignore[override]
        corners, sizes, scores = _rounded(found := self.detections[index])
        return Detections(np.hstack([corners, corners + sizes]), scores, found.classes)


def image_ids(split: Split) -> list[int | str]:
    """A COCO file's own ids, or else the files' stems, as numbers where they are. No two images share one."""
    if split.image_ids:
        return [split.image_ids[path] for path in split.paths]
    stems = [Path(path).stem for path in split.paths]
    ids: list[int | str] = [int(stem) if stem.isdecimal() else stem for stem in stems]
    return ids if len(set(ids)) == len(ids) else [name.stem for name in output_names(mirrored(split.paths))]


def _category_ids(split: Split) -> Sequence[int]:
    official = Path(split.paths[0]).parent.as_posix().endswith(("coco/images/val2017", "coco/images/test2017"))
    return split.category_ids or (COCO_CATEGORY_IDS if official and len(split.names) == 80 else range(len(split.names)))


def _results(split: Split, detections: Sequence[Detections]) -> Iterator[dict[str, Any]]:
    categories = _category_ids(split)
    for image, found in zip(image_ids(split), detections):
        columns = (column.tolist() for column in (*_rounded(found), found.classes))
        for corner, size, score, label in zip(*columns):
            if categories[label] >= 0:
                yield {"image_id": image, "category_id": categories[label], "bbox": corner + size, "score": score}


def write_coco_results(file: BinaryIO, split: Split, detections: Sequence[Detections]) -> None:
    file.write(b"[")
    for index, result in enumerate(_results(split, detections)):
        file.write(b",\n" * (index > 0) + json.dumps(result).encode())
    file.write(b"]\n")
