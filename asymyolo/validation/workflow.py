"""The val.py workflow."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asymyolo.flags import ValOptions
from asymyolo.inference.label_files import label_text
from asymyolo.inference.output_names import distinct_stems, mirrored, output_names
from asymyolo.inference.predictor import DETECTION_NMS, Predictor, speed_line
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.weights.file_lookup import data_in_run_folder, locate
from asymyolo.models.weights.history_reader import read_training_history
from asymyolo.utils.datasets.class_lists import plain_name
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.io.files import csv_text
from asymyolo.utils.metrics.precision import Scores
from asymyolo.utils.secrets import redact
from asymyolo.validation.coco_results import write_coco_results
from asymyolo.validation.console import print_scores
from asymyolo.validation.evaluator import (
    Evaluator,
    announce_cap,
    in_classes_of,
    require_same_classes,
    score_detections,
    scoring_nms,
    shape_subset,
)
from asymyolo.validation.report import REPORT_NAMES, save_report

COCO_DATA = "coco128.yaml"
STUDY_SIZES = range(256, 1537, 128)


class Result(NamedTuple):
    """What YOLOv5's `val.run` returns."""

    figures: tuple[float, ...]  # P, R, mAP50, mAP50-95, and three losses that are 0 outside training
    by_class: np.ndarray  # mAP50-95; a class with no labels has the mean
    milliseconds: tuple[float, ...]  # an image: pre-process, inference, NMS


class _Outputs:
    """The files of a val run. They are claimed first, so that a refusal does not wait for the detections."""

    def __init__(self, options: ValOptions, spec: DataSpec, split: Split) -> None:
        self.options, self.folder = options, options.new_folder([spec.path, *split.files])
        self.subject = f"{', '.join(Path(redact(w)).name for w in options.weights)} on {spec.title}, {options.task}"
        self.labels: dict[str, str] = {}  # by image
        if options.save_txt or options.save_hybrid:
            names = output_names(mirrored(split.paths))
            self.labels = {path: f"labels/{name.stem}.txt" for path, name in zip(split.paths, names)}
        wants_json = options.save_json or spec.path.name.endswith("coco.yaml")
        self.json = f"{Path(redact(options.weights[0])).stem}_predictions.json" if wants_json else None
        planned = [*self.labels.values(), *filter(None, [self.json]), *(() if options.noplots else REPORT_NAMES)]
        self.folder.require_free(planned)

    def save(self, store: ImageStore, detections: Sequence[Detections], scores: Scores) -> None:
        folder, split = self.folder, store.split
        if self.labels:
            folder.remove(self.labels.values())
            for path, found, shape in zip(split.paths, detections, split.shapes):
                if len(found):
                    folder.write(self.labels[path], label_text(found, shape, self.options.save_conf))
        if self.json:
            with folder.stream(self.json) as file:
                write_coco_results(file, split, detections)
            log.info(f"Detections saved to {folder.path / self.json}")
        if not self.options.noplots:
            save_report(store, detections, scores, folder, self.subject)
        log.info(f"Results saved to {folder.path}")


def _validate_once(options: ValOptions, settings: Settings, spec: DataSpec, split: Split) -> Result:
    usual = scoring_nms(split, options.single_cls)
    if options.task == "speed":
        usual = replace(usual, conf=DETECTION_NMS.conf, iou=DETECTION_NMS.iou)
    settings = replace(settings, max_det=settings.max_det or usual.max_det)  # it suits the labels, tiled or not
    predictor = Predictor.from_options(options, settings, usual, alone=options.workers < 2)
    if predictor.tile and options.save_hybrid:
        raise UserError("--save-hybrid cannot be combined with tiles; --tile 0 turns them off")
    if not options.single_cls:
        split = split if spec.numbered else in_classes_of(predictor.models, split)
        require_same_classes(predictor, split)
    if any(runner.info.kind == "nms" for runner in predictor.models.runners):
        log.warning("this export's NMS drops low scores, so its mAP is lower than its checkpoint's")
    outputs = None if options.task in ("speed", "study") else _Outputs(options, spec, split)
    store, square = ImageStore(split, max(predictor.shape)), options.square or options.task == "speed"
    evaluator = Evaluator(store, options.batch_size, options.metric, square, options.save_hybrid, options.workers)
    start = time.perf_counter()
    store, detections = evaluator.complete(evaluator.detect(predictor))
    split, rate = store.split, len(split) / (time.perf_counter() - start)
    predictor.report_cap()

    scores = score_detections(split, detections, options.metric, predictor.nms.max_det)
    if options.metric == "coco":
        announce_cap(split, predictor.nms.max_det)
    if len(split.labels):
        print_scores(scores, split, options.verbose or len(split.names) < 50)
    milliseconds = predictor.clock.milliseconds(len(split))
    log.info(f"{speed_line(milliseconds, (options.batch_size, 3, *predictor.shape))}; {rate:.0f} images/s in all")
    if outputs:
        outputs.save(store, detections, scores)
    by_class = np.nan_to_num(scores.by_class()[:, 3], nan=scores.overall()[3])
    return Result((*scores.overall(), 0.0, 0.0, 0.0), by_class, milliseconds)


def _study(options: ValOptions, settings: Settings, spec: DataSpec, split: Split) -> Result:
    """Accuracy and time over a range of sizes, for each of the weights."""
    from asymyolo.utils.pictures.plots import plot_panels

    folder = options.new_folder([spec.path, *split.files])
    folder.require_free(["study.csv", "study.png"])
    table: list[list[Any]] = []
    panels = {}
    for weights, stem in zip(options.weights, distinct_stems(map(redact, options.weights))):
        alone = replace(options, weights=[weights])
        results = [_validate_once(alone, replace(settings, size=[size]), spec, split) for size in STUDY_SIZES]
        table += [[stem, size, *r.figures[:4], *r.milliseconds] for size, r in zip(STUDY_SIZES, results)]
        accuracy = [result.figures[3] for result in results]
        panels[f"{stem}: mAP50-95 by size"] = (list(map(float, STUDY_SIZES)), accuracy)
        panels[f"{stem}: mAP50-95 by ms"] = ([sum(result.milliseconds) for result in results], accuracy)
    header = ["weights", "imgsz", "P", "R", "mAP50", "mAP50-95", "pre-process ms", "inference ms", "NMS ms"]
    folder.write("study.csv", csv_text([header, *table]))
    plot_panels(panels, folder, "study.png")
    log.info(f"Results saved to {folder.path}")
    return results[-1]


def _find_default_data(options: ValOptions) -> str:
    if data := data_in_run_folder(locate(options.weights[0])):
        return data
    names = open_runner(options.weights[0], options.device, cfg=options.cfg).info.names
    if list(map(plain_name, names.values())) != list(map(plain_name, DataSpec(COCO_DATA).names or [])):
        raise UserError(
            f"give --data: {options.weights[0]} has no run that names its data, and its classes are not COCO's"
        )
    return COCO_DATA


def validate(options: ValOptions) -> Result:
    saving = sorted(options.given & {"save_txt", "save_json", "save_hybrid"})
    if options.task in ("speed", "study") and any(getattr(options, name) for name in saving):
        raise UserError(f"--task {options.task} saves no detections; leave out --{saving[0].replace('_', '-')}")
    data = options.data or _find_default_data(options)
    spec = DataSpec(data, lambda: read_training_history(options.weights))
    (split,) = load_splits(spec, ["val" if options.task in ("speed", "study") else options.task], options.single_cls)
    split = split.without_repeats()
    if options.shape:
        split = shape_subset(split, options.shape)
    if options.save_hybrid:
        log.warning("--save-hybrid adds the labels to the detections, so the figures below say nothing of the model")
    if not len(split.labels):
        log.warning("this split has no labels, so nothing is scored")
    settings = Settings.from_options(options)
    if options.task == "study":
        return _study(options, settings, spec, split)
    if options.task == "speed":
        return [_validate_once(replace(options, weights=[one]), settings, spec, split) for one in options.weights][-1]
    return _validate_once(options, settings, spec, split)
