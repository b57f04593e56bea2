"""Running a predictor over a split and scoring it: the part of validation that training and comparison share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from asymyolo.inference.predictor import Predictor
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.runner import InputBatch, Outputs
from asymyolo.utils.assign import Targets
from asymyolo.utils.augmentations import Shape, letterbox
from asymyolo.utils.datasets.class_lists import numbers_among, plain_name, renumbered_class
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.store import ImageStore, require_readable
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.general import FAMILIES, NMS, Placement, round_up, shape_family, xyxy2xywh
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.metrics.matching import COCO_CAP, match
from asymyolo.utils.metrics.precision import Scores, score
from asymyolo.utils.parallel import ordered_map
from asymyolo.validation.coco_results import AsSaved

MAX_DET = 300
LabelledObserver = Callable[[Outputs, Targets], None]  # is shown each batch's raw outputs and its labels


class Group(NamedTuple):
    """Images that are run together, and the shape to which they are padded."""

    images: list[int]
    shape: Shape


class PreparedBatch(NamedTuple):
    """The readable images of a group, letterboxed."""

    images: list[int]
    inputs: InputBatch
    placements: list[Placement]


def most_labels(split: Split) -> int:
    return int(np.bincount(split.owners[~split.labels.crowd], minlength=1).max())


def scoring_nms(split: Split, single_cls: bool = False) -> NMS:
    """Validation's NMS. An image with more labels than MAX_DET could not otherwise be fully found."""
    most = most_labels(split)
    max_det = MAX_DET if most <= MAX_DET else 2 * most
    return NMS(conf=0.001, iou=0.6, max_det=max_det, agnostic=single_cls, multi_label=not single_cls)


def scoring_cap(split: Split, max_det: int) -> int:
    """How many detections of a class in an image are scored: COCO's 100, unless the data is denser than that."""
    return COCO_CAP if most_labels(split) <= COCO_CAP else max(max_det, COCO_CAP)


def announce_cap(split: Split, max_det: int) -> None:
    if (cap := scoring_cap(split, max_det)) > COCO_CAP:
        log.info(
            f"An image has {most_labels(split)} labels, so COCO's cap of {COCO_CAP} detections is raised to {cap}."
        )


def shape_subset(split: Split, family: str) -> Split:
    """The asymmetric paper's protocol: labels whose normalised size has this shape, and the images that have one."""
    sizes = np.round(xyxy2xywh(split.labels.boxes)[:, 2:], 12)  # as the file gave them
    subset = split.with_labels((shape_family(sizes) == FAMILIES.index(family)) & ~split.labels.crowd)
    if not len(subset):
        raise UserError(f"--shape {family}: no label has that shape")
    log.info(f"{family} subset: {len(subset):,} images, {len(subset.labels):,} labels")
    return subset


def in_classes_of(models: Ensemble, split: Split) -> Split:
    """For a dataset that does not number its classes: numbered as the weights do, which may know more of them."""
    if not models.names:
        return split
    known = list(models.names.values())
    numbers = numbers_among(split.names, known)
    if unknown := [split.names[label] for label in np.unique(split.labels.classes) if numbers[label] < 0]:
        if known == list(map(str, range(len(split.names)))):  # the weights have no names to go by
            return split
        raise UserError(f"the dataset has the classes {unknown[:8]}, which the weights lack; theirs are {known[:80]}")
    return split.renumbered(known, numbers)


def require_same_classes(predictor: Predictor, split: Split) -> None:
    ours, theirs = list(predictor.models.class_names(None).values()), split.names
    if len(ours) != len(theirs):
        raise UserError(f"the weights have {len(ours)} classes and the dataset {len(theirs)}; are they for other data?")
    if moved := renumbered_class(ours, theirs):
        raise UserError(
            f"'{moved}' has another number in the weights, whose classes are {ours[:8]}, than in the dataset, whose "
            f"classes are {theirs[:8]}"
        )
    named = not any(names == list(map(str, range(len(names)))) for names in (ours, theirs))
    if named and len(ours) > 1 and not set(map(plain_name, ours)) & set(map(plain_name, theirs)):
        log.warning(f"the weights' classes {ours[:4]} and the dataset's {theirs[:4]} share no name; they go by number")


@dataclass
class Evaluator:
    store: ImageStore
    batch_size: int = 32
    metric: str = "coco"
    square: bool = False
    hybrid: bool = False  # labels are added to the predictions
    workers: int = 8
    at_once: int | None = None  # the most images on the device, if fewer than `batch_size`
    keeps_uploads: bool = False  # whether letterboxed batches stay on the device, for the next call of `detect`
    _uploads: dict[tuple[int, ...], PreparedBatch] = field(default_factory=dict)

    @property
    def split(self) -> Split:
        return self.store.split

    def groups(self, predictor: Predictor) -> list[Group]:
        """Each image gets half a stride of margin. Under YOLOv5's metric it gets its batch's shape, as there."""
        needed = self.split.shapes / self.split.shapes.max(1, keepdims=True) * self.store.side
        if self.metric == "yolov5":
            by_aspect = np.argsort(needed[:, 0] / needed[:, 1])
            for start in range(0, len(needed), self.batch_size):
                batch = by_aspect[start : start + self.batch_size]
                needed[batch] = needed[batch].max(0)
        models, by_shape = predictor.models, defaultdict(list)
        for index, sides in enumerate(needed.tolist()):
            height, width = (max(round_up(side + models.stride / 2, models.stride), models.min_side) for side in sides)
            by_shape[predictor.shape if self.square or models.fixed_shape else (height, width)].append(index)
        size = models.runners[0].group_size(self.at_once or self.batch_size)
        return [
            Group(same[at : at + size], shape) for shape, same in by_shape.items() for at in range(0, len(same), size)
        ]

    def _input(self, index: int, image: np.ndarray, shape: Shape) -> tuple[np.ndarray, Placement]:
        boxed, (gain, _), (left, top) = letterbox(image, shape, auto=False, scaleup=False)
        height, width = np.divide(image.shape[:2], self.split.shapes[index]) * gain
        # YOLOv5 maps back by the unrounded padding, which can be half a pixel off.
        return boxed, Placement((width, height), (left, top) if self.metric == "yolov5" else (int(left), int(top)))

    def _labels(self, index: int, placement: Placement) -> tuple[np.ndarray, np.ndarray]:
        objects = self.split.objects(index).without_crowds()
        return objects.classes, placement.to_input(objects.boxes)

    def _read_images(self, predictor: Predictor, group: Group) -> dict[int, np.ndarray]:
        images = {}
        with predictor.clock("pre-process"):
            for index in group.images:
                try:
                    images[index] = read_image(self.split.paths[index]) if predictor.tile else self.store[index]
                except ImageError as error:
                    log.warning(f"{error}; it is not scored")
        return images

    def _prepare_batch(self, predictor: Predictor, group: Group) -> PreparedBatch:
        if batch := self._uploads.get(tuple(group.images)):
            return batch
        images = self._read_images(predictor, group)
        with predictor.clock("pre-process"):
            boxed = [self._input(index, image, group.shape) for index, image in images.items()]
        batch = PreparedBatch(list(images), [pixels for pixels, _ in boxed], [placement for _, placement in boxed])
        if self.keeps_uploads and batch.images == group.images:
            batch = batch._replace(inputs=predictor.models.runners[0].upload(batch.inputs))
            self._uploads[tuple(group.images)] = batch
        return batch

    def _run(self, predictor: Predictor, group: Group, observe: LabelledObserver | None) -> dict[int, Detections]:
        if predictor.tile:
            return {index: predictor([image])[0][0] for index, image in self._read_images(predictor, group).items()}
        images, inputs, placements = self._prepare_batch(predictor, group)
        if not images:
            return {}
        labels = list(map(self._labels, images, placements)) if observe or self.hybrid else []
        observe_outputs = (lambda outputs: observe(outputs, Targets.of(labels))) if observe else None
        added = [Detections.certain(*image_labels) for image_labels in labels] if self.hybrid else []
        return {
            index: placement.detections_to_original(found, self.split.shapes[index])
            for index, placement, found in zip(images, placements, predictor.detect(inputs, observe_outputs, added))
        }

    def detect(
        self, predictor: Predictor, groups: Sequence[Group] | None = None, observe: LabelledObserver | None = None
    ) -> dict[int, Detections]:
        """The detections of each image that can be read, in its own pixels."""
        groups = self.groups(predictor) if groups is None else groups
        workers = min(predictor.models.workers, self.workers)
        results = ordered_map(lambda group: self._run(predictor, group, observe), groups, workers if workers > 1 else 0)
        found: dict[int, Detections] = {}
        with tqdm(desc="Validating", total=sum(len(g.images) for g in groups), leave=False, disable=None) as bar:
            for group, each in zip(groups, results):
                found.update(each)
                bar.update(len(group.images))
        if len(self.split.names) == 1:
            for own in found.values():
                own.classes[:] = 0
        return found

    def complete(self, found: Mapping[int, Detections]) -> tuple[ImageStore, list[Detections]]:
        """The images that were read, and their detections. An image that was not is no miss: it is left out."""
        require_readable(len(self.split) - len(found), len(self.split), "images to score")
        read = sorted(found)
        store = self.store if len(read) == len(self.split) else ImageStore(self.split.select(read), self.store.side)
        return store, [found[index] for index in read]


def score_detections(
    split: Split, detections: Sequence[Detections], metric: str, max_det: int, breakdown: bool = True
) -> Scores:
    matches = match(split, AsSaved(detections), metric, scoring_cap(split, max_det))
    return score(matches, len(split.names), metric, breakdown)
