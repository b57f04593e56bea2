"""The export.py workflow. A file takes its place only after it has run and agreed with torch."""

import copy
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from asymyolo.exporting import checks
from asymyolo.exporting.int8_report import report_int8
from asymyolo.flags import ExportOptions
from asymyolo.inference.class_choices import class_confidences
from asymyolo.models.runtime.export_job import ExportJob
from asymyolo.models.runtime.formats import FORMATS, OPTIONAL, Format, Precision, format_named
from asymyolo.models.runtime.graphs import DecodedGraph, NmsGraph, RawGraph
from asymyolo.models.runtime.runner import USUAL_SIZE, Runner
from asymyolo.models.runtime.torch_runner import TorchRunner
from asymyolo.models.weights.file_lookup import data_in_run_folder, locate
from asymyolo.models.weights.history_reader import read_training_history
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.errors import UserError, first_line, log
from asymyolo.utils.general import NMS, check_img_size
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.torch_utils import select_device


def _formats(options: ExportOptions) -> list[Format]:
    formats = list(dict.fromkeys(map(format_named, options.include)))
    for flag in OPTIONAL:
        asked = getattr(options, flag) != options.flags()[flag][1]
        unable = [row for row in formats if flag not in row.takes]
        # --simplify changes no result, so it is enough that one format has a use for it.
        if asked and unable and (flag != "simplify" or unable == formats):
            able = [row.name for row in FORMATS if isinstance(row, Format) and flag in row.takes]
            advice = "; NCNN's quantiser, ncnn2int8, is not on PyPI" * ((flag, unable[0].name) == ("int8", "ncnn"))
            typed = flag.replace("_", "-")
            raise UserError(f"--{typed} is for --include {' or '.join(able)}, not {unable[0].name}{advice}")
    if options.nms and options.raw:
        raise UserError("--nms and --raw ask for different outputs; choose one")
    if options.half and options.int8:
        raise UserError("--half and --int8 ask for different precisions; choose one")
    if options.unsigned and not options.int8:
        raise UserError("--unsigned needs --int8")
    nms_settings = options.given & {"conf_thres", "iou_thres", "topk_all", "agnostic_nms", "nms_mode"}
    if nms_settings and not options.nms:
        raise UserError(f"--{min(nms_settings).replace('_', '-')} needs --nms")
    return formats


def _is_our_export(path: Path) -> bool:
    """Every export names asymyolo in its metadata. The files of a folder go by the YAML that holds it."""
    holder = path.with_suffix(".yaml") if path.suffix in (".xml", ".bin", ".param") else path
    return holder.is_file() and b"asymyolo" in holder.read_bytes()


def _place(staged: Path, folder: OutputFolder) -> None:
    files = sorted(staged.iterdir(), key=lambda file: file.suffix != ".yaml") if staged.is_dir() else [staged]
    names = [file.relative_to(staged.parent).as_posix() for file in files]
    folder.require_free(names)
    for file, name in zip(files, names):
        folder.write(name, file.read_bytes(), durable=True)


def _graph(options: ExportOptions, model: Model, nms: NMS) -> RawGraph:
    if options.nms:
        return NmsGraph(model, options.dynamic, nms)
    return RawGraph(model) if options.raw else DecodedGraph(model, options.dynamic)


def _int8_data(options: ExportOptions, weights: Path) -> list[Split]:
    """The images to calibrate on, and those to score."""
    data = options.data or data_in_run_folder(weights)
    if not data:
        raise UserError("--int8 is calibrated on images like those that the model will see; name them with --data")
    return load_splits(DataSpec(data, lambda: read_training_history([weights])), ["train", "val"])


def _precisions(options: ExportOptions, row: Format) -> list[Precision]:
    if options.int8 or options.half:
        return ["int8" if options.int8 else "fp16"]
    return ["fp32", "fp16"] if row.names_precision else ["fp32"]


def _checked(row: Format, job: ExportJob, staged: Path, reference: Runner, sample: np.ndarray) -> float:
    """Write an export, and return how far it is from torch."""
    try:
        row.write(job, staged)
        allowed = checks.tolerance(job.precision)
        if isinstance(job.graph, NmsGraph):
            return checks.compare_detections(staged, reference, sample, job.graph.nms, allowed)
        return checks.compare_predictions(row.runner(staged, "cpu", True), reference, sample, allowed)
    except UserError as error:
        raise UserError(f"{row.name} export failed: {error}") from error
    except Exception as error:  # each exporter and runtime has error types of its own
        raise UserError(f"{row.name} export failed: {first_line(error)}") from error


def _export_one(options: ExportOptions, weights: Path, formats: list[Format]) -> list[str]:
    device, model = select_device(options.device), load_model(weights).fuse()
    size = options.imgsz or [model.imgsz or USUAL_SIZE]
    height, width = check_img_size([size[0], size[-1]], model.layout.stride, model.layout.min_side)
    model.imgsz = max(height, width)  # at which a --dynamic export runs by default
    if model.channels != 3:
        raise UserError(f"{weights} takes {model.channels} channels; only models of three can be exported")
    reference = TorchRunner(copy.deepcopy(model), "cpu")  # a GPU would round to TF32
    four_pass = options.nms_mode == "auto"
    iou = options.iou_thres if "iou_thres" in options.given else model.layout.nms_iou or options.iou_thres
    nms = NMS(iou=iou, max_det=options.topk_all, agnostic=options.agnostic_nms, four_pass=four_pass)
    nms = nms.with_conf(class_confidences(options.conf_thres, model.names, model.thresholds, nms.conf))
    splits = _int8_data(options, weights) if options.int8 else []
    calibration = checks.calibration_images(splits[0], (height, width)) if splits else []
    job = ExportJob(
        graph=_graph(options, model, nms).to(device),
        example=torch.zeros(options.batch_size, 3, height, width, device=device),
        stem=weights.stem,
        opset=options.opset,
        dynamic=options.dynamic,
        simplify=options.simplify,
        unsigned=options.unsigned,
        calibration=calibration,
    )
    # Free axes are tried at another size than the one traced.
    sample = (
        calibration[0] if calibration else checks.sample_image(height + model.layout.stride * options.dynamic, width)
    )

    folder, written = OutputFolder(weights.parent, [weights], _is_our_export), []
    for row, precision in [(one, each) for one in formats for each in _precisions(options, one)]:
        name, start = row.file_name(weights.stem, precision), time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="asymyolo-export-", ignore_cleanup_errors=True) as scratch:
            staged = Path(scratch, name)
            difference = _checked(row, replace(job, precision=precision), staged, reference, sample)
            _place(staged, folder)
        target, seconds = folder.path / name, time.perf_counter() - start
        log.info(f"{row.name}: saved {target} in {seconds:.1f} s; it is within {difference:.1g} of torch")
        if splits:
            report_int8(weights, target, splits[1], sample, nms)
        written.append(str(target))
    return written


def export(options: ExportOptions) -> list[str]:
    formats = _formats(options)
    return [path for weights in options.weights for path in _export_one(options, locate(weights), formats)]
