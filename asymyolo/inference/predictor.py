"""From images to detections. val, detect, the API and training's validation all go through here."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from asymyolo.flags import AUTO, InferenceOptions
from asymyolo.inference import tiling
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.runtime.runner import InputBatch, Observer
from asymyolo.utils.augmentations import Shape, letterbox, letterbox_shape, pad_centred
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.general import NMS, Candidates, Placement, check_img_size
from asymyolo.utils.parallel import ordered_map

BATCH = 32  # the most images of a list that a GPU gets at once
DETECTION_NMS = NMS(max_det=1000)


class Stopwatch:
    """Seconds spent in each stage, summed over threads."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("pre-process", "inference", "NMS"), 0.0)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start

    def milliseconds(self, images: int) -> tuple[float, ...]:
        return tuple(1000 * seconds / max(images, 1) for seconds in self.seconds.values())


def speed_line(milliseconds: Sequence[float], shape: Sequence[int]) -> str:
    stages = "{:.1f}ms pre-process, {:.1f}ms inference, {:.1f}ms NMS".format(*milliseconds)
    return f"Speed: {stages} per image at shape {tuple(shape)}"


def count_line(found: Detections, names: Mapping[int, str]) -> str:
    """Such as "4 persons, 1 bus"."""
    classes, counts = (column.tolist() for column in np.unique(found.classes, return_counts=True))
    return counted({names[label]: count for label, count in zip(classes, counts)})


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items()) or "(no detections)"


class Predictor:
    """One model or an ensemble, with its settings. Several threads may call it at once."""

    def __init__(
        self, models: Ensemble, settings: Settings, usual: NMS = DETECTION_NMS, names: Mapping[int, str] | None = None
    ) -> None:
        """`usual` is the job's NMS, for whatever the settings and the models leave open. `names` replace theirs."""
        if any(runner.channels not in (1, 3) for runner in models.runners):
            raise UserError(
                "this model takes neither one nor three channels, so it can be given tensors but not images"
            )
        self.models, self.settings, self.names = models, settings, names or models.names
        self.nms = settings.nms(models, usual, self.names)
        self.clock = Stopwatch()
        self.tiles_at_once = 8  # for a runner that batches well
        self.reached_cap = 0  # the most detections, if an image may have had more
        size = models.fixed_shape or settings.size or [max(models.sizes)]
        sides = check_img_size(size, models.stride, models.min_side)
        self.shape: Shape = (sides[0], sides[-1])
        tile = settings.tile_for(models)
        self.tile = max(self.shape) if tile == AUTO else tile

    @classmethod
    def from_options(
        cls,
        options: InferenceOptions,
        settings: Settings,
        usual: NMS = DETECTION_NMS,
        alone: bool = False,
        named_by: str | None = None,
    ) -> "Predictor":
        """`named_by` is a dataset, whose classes an export that has no names takes."""
        runners = [
            open_runner(path, options.device, options.half, options.dnn, options.cfg, alone, not options.no_cuda_graphs)
            for path in options.weights
        ]
        models, size = Ensemble(runners), settings.size
        if size and models.fixed_shape and models.fixed_shape != (size[0], size[-1]):
            log.warning(
                "the export's input is fixed at {}x{}, which is used in place of --imgsz".format(*models.fixed_shape)
            )
        if settings.is_finished_by(models) and options.given & {"conf_thres", "iou_thres"}:
            log.warning("this export has its own NMS, so --conf-thres and --iou-thres can only drop more boxes")
        return cls(models, settings, usual, models.class_names(named_by))

    def detect(
        self,
        inputs: InputBatch,
        observe: Observer | None = None,
        added: Sequence[Detections] = (),
        models: Ensemble | None = None,
    ) -> list[Detections]:
        """For inputs of one size, each one's detections in its own pixels. Any `added` to each take part in NMS."""
        models, augment = models or self.models, self.settings.augment
        turn = models.runners[0].turn  # waiting for it is not this batch's time
        if models.suppressor and not (augment or added):
            with self.clock("pre-process"):
                inputs = models.suppressor.upload(inputs)
            with turn, self.clock("inference"):
                found = models.suppressor.detections(inputs, self.nms, observe)
        else:
            assert isinstance(inputs, Sequence)
            with turn, self.clock("inference"):
                candidates = models.candidates(inputs, self.nms.conf, augment, self.settings.size is None, observe)
            for at, more in enumerate(added):
                extra = Candidates.from_detections(more, candidates[at].scores.shape[1])
                candidates[at] = Candidates.merge([candidates[at], extra])
            with self.clock("NMS"):
                found = list(map(self.nms, candidates))
        for own in found:
            self._note_cap(own, self.nms.max_det)
        return found

    def _note_cap(self, found: Detections, most: int) -> None:
        built_in = [runner.info.max_det or most for runner in self.models.runners]
        # In validation every list fills up with guesses, so there only one that is full of sure boxes counts.
        sure = DETECTION_NMS.conf if self.nms.multi_label else 0
        if len(found) >= (cap := min(most, *built_in)) and found.scores[-1] > sure:
            self.reached_cap = cap

    def report_cap(self) -> None:
        if self.reached_cap:
            flag = "--max-det" if self.reached_cap >= self.nms.max_det else "export.py's --topk-all"
            log.warning(f"an image reached the cap of {self.reached_cap:,} detections; to get more, raise {flag}")

    def input_shape(self, image_shapes: Iterable[Sequence[int]]) -> Shape:
        """The models' fixed one, or else the least that holds all these images when they are letterboxed."""
        models = self.models
        each = [letterbox_shape(shape, self.shape, models.stride) for shape in image_shapes]
        height, width = (max(models.min_side, *sides) for sides in zip(*each))
        return models.fixed_shape or (height, width)

    def fit(self, image: np.ndarray, shape: Shape) -> np.ndarray:
        with self.clock("pre-process"):
            boxed = letterbox(image, self.shape, auto=not self.models.fixed_shape, stride=self.models.stride)[0]
            return boxed if boxed.shape[:2] == shape else pad_centred(boxed, shape)

    def whole(self, images: Sequence[np.ndarray], at_once: int = BATCH) -> tuple[list[Detections], Shape]:
        """Each image's detections with no tiling, and the shape of the input."""
        shape, runner = self.input_shape(image.shape for image in images), self.models.runners[0]
        size = runner.group_size(at_once)
        groups = [images[start : start + size] for start in range(0, len(images), size)]
        # A caller that has the cores to itself is served sooner by an image on each than by all of them on one.
        threads = self.models.workers if runner.alone and len(groups) > 1 and self.models.workers > 1 else 0
        models = self.models.shared() if threads else self.models

        def detect(group: Sequence[np.ndarray]) -> list[Detections]:
            results = []
            for image, found in zip(group, self.detect([self.fit(image, shape) for image in group], models=models)):
                gain = min(self.shape[0] / image.shape[0], self.shape[1] / image.shape[1])
                results.append(Placement.centred(image.shape, shape, gain).detections_to_original(found, image.shape))
            return results

        return list(chain.from_iterable(ordered_map(detect, groups, threads))), shape

    def __call__(self, images: Sequence[np.ndarray]) -> tuple[list[Detections], Shape]:
        """The detections in each BGR image, and the shape of the input."""
        results, shape = self.whole(images)
        for index, image in enumerate(images if self.tile else []):
            windows = tiling.windows(image.shape, self.tile or 0)
            if len(windows) > 1:
                tiles = [image[top:bottom, left:right] for left, top, right, bottom in windows]
                parts = self.whole(tiles, self.tiles_at_once)[0]
                # Unless the user set it, the cap is that of each tile.
                nms = replace(self.nms, max_det=self.settings.max_det or self.nms.max_det * len(windows))
                with self.clock("NMS"):
                    results[index] = tiling.merge(results[index], parts, windows, image.shape, nms)
                self._note_cap(results[index], nms.max_det)
        return results, shape
