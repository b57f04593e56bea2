"""Every script's options. docs/flags.md is generated from this file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from asymyolo.options import Options, as_given, confidence, number, one_of, option, or_word
from asymyolo.utils.io.files import root
from asymyolo.utils.limits import INPUT_SIDE

if TYPE_CHECKING:
    from asymyolo.utils.io.output_folder import OutputFolder

SIDE, COUNT, INDEX, FRACTION = number(1, INPUT_SIDE), number(1, 1_000_000), number(0), number(0, 1, whole=False)
SIZE_ALIASES = ("img", "img-size")
OWN_SIZE = "by default the one that the weights were trained at, or else 640"
MANY = 10_000
AUTO = -1
TILE: dict[str, Any] = {"kind": or_word(number(32, INPUT_SIDE), 0, 0), "bare": AUTO, "off": 0, "ours": True}
OWN_TILE = "bare, as many as --imgsz; 0 for none; by default as the weights were trained"
CONFIDENCE: dict[str, Any] = {"kind": as_given(confidence), "many": MANY}
CONFIDENCES = "or auto, for each class's best in training; then any of your own, such as cat=0.4"
DATA = "data YAML, or a folder or archive as a labelling tool saved it"
NO_GRAPHS = "on a GPU, run every operation eagerly instead of replaying CUDA graphs"
OWN_IOU = "0.7 for a head with no anchors"


@dataclass
class CommonOptions(Options):
    imports: list[str] | None = option(
        None, "your own .py files or modules, which register blocks or losses", many=100, aliases=("import",), ours=True
    )


@dataclass
class DeviceOptions(CommonOptions):
    device: str = option("", "cpu, mps, or CUDA numbers such as 0 or 0,1; by default CUDA if present")


@dataclass
class RunOptions(DeviceOptions):
    job: ClassVar[str]
    project: str | None = option(None, "where run folders go; by default runs/<script>")
    name: str = option("exp", "the run folder, numbered if it is taken")
    exist_ok: bool = option(False, "reuse the run folder")

    def wanted_folder(self, job: str = "") -> Path:
        parent = Path(self.project).expanduser() if self.project else root() / "runs" / (job or self.job)
        return parent / self.name

    def new_folder(self, inputs: Iterable[str | Path] = (), job: str = "") -> "OutputFolder":
        """The run's folder. The files that the options name count among its `inputs`."""
        from asymyolo.utils.io.output_folder import OutputFolder  # not for --help

        values = [self.values().get(name) or [] for name in ("weights", "data", "cfg", "hyp", "source")]
        named = [
            os.path.expanduser(path) for value in values for path in ([value] if isinstance(value, str) else value)
        ]
        return OutputFolder.numbered(self.wanted_folder(job), lambda _: self.exist_ok, [*named, *inputs])


@dataclass
class RecipeOptions(RunOptions):
    """What train.py and compare.py share."""

    data: str = option("coco128.yaml", DATA)
    epochs: int = option(100, "passes over the training images", COUNT)
    batch_size: int | None = option(
        None,
        "images a step, over all devices; by default 16, or 8 in a short run on a CPU; -1 fills a GPU",
        number(-1, 65536),
    )
    imgsz: int | None = option(
        None,
        f"input side in pixels, or auto to suit the objects; {OWN_SIZE}",
        or_word(SIDE, "auto", AUTO),
        aliases=SIZE_ALIASES,
    )
    tile: int | None = option(None, f"train on windows of this many image pixels; {OWN_TILE}", **TILE)
    optimizer: str | None = option(None, "SGD, Adam or AdamW, with YOLOv5's recipe", one_of("SGD", "Adam", "AdamW"))
    freeze: list[int] | None = option(
        None, "N freezes layers 0 to N-1; several numbers, those layers", INDEX, many=MANY
    )
    cos_lr: bool = option(False, "cosine schedule in place of the linear one")
    label_smoothing: float | None = option(None, "soften the class targets by this much", FRACTION)
    single_cls: bool = option(False, "treat all classes as one")
    rect: bool = option(False, "batches of similar aspect, with no mosaic or shuffling")
    multi_scale: bool = option(False, "resize each batch by 0.5 to 1.5")
    image_weights: bool = option(False, "sample images with rare and poorly found classes more often")
    quad: bool = option(False, "merge four samples into one of twice the side")
    noautoanchor: bool = option(False, "never refit the anchors")
    cache: str | None = option(
        None,
        "keep decoded images: ram, disk, val or none; by default ram for a split of up to 2 GiB",
        one_of("ram", "disk", "val", "none"),
        bare="ram",
    )
    workers: int = option(8, "the most loader processes a device", INDEX)
    no_cuda_graphs: bool = option(False, NO_GRAPHS, ours=True)
    noplots: bool = option(False, "write no pictures and no report")
    noval: bool = option(False, "validate only after the last epoch")


@dataclass
class TrainOptions(RecipeOptions):
    """Train a detector."""

    job = "train"
    refused: ClassVar[Mapping[str, str]] = {
        "lr0": "put it in a YAML file, as lr0: 0.001, and give that as --hyp",
        "callbacks": "read results.csv, or TensorBoard's events, during the run",
        "kfold": "train once for each fold, with a data YAML that lists its images",
        "bucket": "evolution is saved in the run folder; copy that to your storage",
        "entity": "there are no hosted loggers; use results.csv or TensorBoard",
        "upload_dataset": "there are no hosted loggers; use their own tools to upload",
        "bbox_interval": "there are no hosted loggers; see the val_batch pictures in the run folder",
        "artifact_alias": "there are no hosted loggers; give the dataset's path with --data",
    }
    weights: str = option("yolov5s.pt", "starting weights: .pt or Darknet .weights; '' for none")
    cfg: str = option("", "model YAML; by default the one in the weights")
    hyp: str | None = option(None, "hyperparameter YAML; by default a recipe is chosen for the run")
    seed: int = option(0, "seed of everything random", number(0, 2**32 - 1))
    resume: str | None = option(None, "continue from this last.pt; bare, from the newest below this folder", bare="")
    patience: int = option(100, "stop after this many epochs with no gain; 0 never stops", INDEX)
    nosave: bool = option(False, "save only after the last epoch")
    save_period: int = option(-1, "also keep a checkpoint every this many epochs", number(-1))
    sync_bn: bool = option(False, "share batch norm statistics between GPUs, under torchrun")
    local_rank: int = option(-1, "this process's device, as set by a launcher", number(-1))
    evolve: int | None = option(None, "search for hyperparameters over this many trainings; bare, 300", COUNT, bare=300)
    evolve_population: str | None = option(None, "a folder of hyp YAMLs with which the search starts")
    resume_evolve: str | None = option(None, "continue the search in this folder or evolve.csv")
    metric: str = option("coco", "coco, or yolov5 for mAP as YOLOv5 computes it", one_of("coco", "yolov5"), ours=True)
    check: bool = option(False, "report on the dataset instead of training", ours=True)


@dataclass
class InferenceOptions(RunOptions):
    """What val.py and detect.py share."""

    weights: list[str] = option(["yolov5s.pt"], "checkpoint or export; several make an ensemble", many=100)
    cfg: str | None = option(None, "run this model YAML, started from the weights with no training", ours=True)
    half: bool = option(False, "float16 on a GPU")
    no_cuda_graphs: bool = option(False, NO_GRAPHS, ours=True)
    dnn: bool = option(False, "run an ONNX file with OpenCV")
    augment: bool = option(False, "also look at two smaller views, one mirrored")
    tile: int | None = option(None, f"also look at overlapping tiles of this many image pixels; {OWN_TILE}", **TILE)
    nms_mode: str = option(
        "auto", "auto is four-pass for a head with families; or single", one_of("auto", "single"), ours=True
    )
    save_txt: bool = option(False, "write labels/<image>.txt")
    save_conf: bool = option(False, "add the score to each row of --save-txt")


@dataclass
class ValOptions(InferenceOptions):
    """Score a detector on labelled images."""

    job = "val"
    data: str | None = option(None, f"{DATA}; by default that of the weights' run, or coco128.yaml for COCO's classes")
    task: str = option(
        "val", "val, train, test or all; speed; study of sizes", one_of("val", "train", "test", "all", "speed", "study")
    )
    imgsz: int | None = option(None, f"the images' long side in pixels; {OWN_SIZE}", SIDE, aliases=SIZE_ALIASES)
    batch_size: int = option(32, "images at a time on a GPU", COUNT)
    conf_thres: list[Any] = option([0.001], f"least score, {CONFIDENCES}", **CONFIDENCE)
    iou_thres: float = option(0.6, f"overlap above which NMS drops a box; {OWN_IOU}", FRACTION)
    max_det: int = option(300, "most detections an image; raised by default for denser data", COUNT)
    workers: int = option(8, "the most threads that read and score images", INDEX)
    single_cls: bool = option(False, "treat all classes as one")
    verbose: bool = option(False, "a row for each class, however many")
    save_json: bool = option(False, "write the detections as COCO results")
    save_hybrid: bool = option(False, "add the labels to the detections and save them; inflates mAP")
    metric: str = option("coco", "coco, or yolov5 for mAP as YOLOv5 computes it", one_of("coco", "yolov5"), ours=True)
    shape: str | None = option(
        None, "the asymmetric paper's subset: wide, tall or square", one_of("wide", "tall", "square"), ours=True
    )
    square: bool = option(False, "pad to a square, as a fixed-size export must", ours=True)
    noplots: bool = option(False, "write no pictures and no report", ours=True)


@dataclass
class DetectOptions(InferenceOptions):
    """Find objects in images, videos and streams."""

    job = "detect"
    refused: ClassVar[Mapping[str, str]] = {"visualize": "for feature maps, put forward hooks on models.yolo.Model"}
    source: str | None = option(
        None, "file, folder, glob, URL, camera number, stream, .txt or .streams list, or screen"
    )
    data: str | None = option(None, "class names for an export that has none")
    imgsz: list[int] | None = option(
        None, f"input side, or height and width; {OWN_SIZE}", SIDE, many=2, aliases=SIZE_ALIASES
    )
    conf_thres: list[Any] = option([0.25], f"least score, {CONFIDENCES}", **CONFIDENCE)
    iou_thres: float = option(0.45, f"overlap above which NMS drops a box; {OWN_IOU}", FRACTION)
    max_det: int = option(1000, "most detections an image; the default is for each tile", COUNT)
    classes: list[str] | None = option(None, "keep only these classes, by name or number", many=MANY)
    agnostic_nms: bool = option(False, "let boxes of different classes suppress each other")
    vid_stride: int = option(1, "look at every Nth frame", COUNT)
    track: bool = option(False, "give each object an id from frame to frame, and count them", ours=True)
    view_img: bool = option(False, "show the results in a window")
    nosave: bool = option(False, "write no pictures or video")
    save_format: int = option(0, "--save-txt rows: 0 centre and size, 1 corners", one_of(0, 1))
    save_csv: bool = option(False, "write predictions.csv")
    save_labels: list[str] | None = option(
        None,
        "write a dataset, to be corrected in a labelling tool: any of coco, voc, yolo and darknet",
        one_of("coco", "voc", "yolo", "darknet"),
        many=4,
        ours=True,
    )
    save_crop: bool = option(False, "write each detection as crops/<class>/<image>.jpg")
    line_thickness: int = option(3, "of the boxes, in pixels", number(1, 100))
    hide_labels: bool = option(False, "draw boxes with no text")
    hide_conf: bool = option(False, "draw no scores")
    show_keypoints: bool = option(False, "draw a keypoint head's keypoints and their two vectors", ours=True)
    update: bool = option(False, "afterwards, drop the training state from the weights file")


_TF = "it is for TensorFlow's own converter; use --include tflite, or convert the ONNX file with onnx2tf"
_TRT = "it is for TensorRT engines; build one from the ONNX file with trtexec"


@dataclass
class ExportOptions(CommonOptions):
    """Export a detector to ONNX, TorchScript, OpenVINO, NCNN or TFLite."""

    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("keras", "per_tensor"), _TF),
        **dict.fromkeys(("workspace", "verbose", "cache"), _TRT),
        "topk_per_class": "limit the detections of --nms with --topk-all",
        "mlmodel": "it is for CoreML exports; convert the TorchScript file with coremltools",
        "optimize": "PyTorch has retired mobile TorchScript; use --include ncnn or tflite",
    }
    weights: list[str] = option(["yolov5s.pt"], "checkpoints", many=100)
    include: list[str] = option(["torchscript"], "any of onnx, torchscript, openvino, ncnn and tflite", many=20)
    imgsz: list[int] | None = option(
        None, f"input side, or height and width; {OWN_SIZE}", SIDE, many=2, aliases=SIZE_ALIASES
    )
    batch_size: int = option(1, "images in the input", number(1, 1024))
    device: str = option("cpu", "where the model is traced")
    opset: int = option(17, "ONNX operator set", number(11, 20))
    dynamic: bool = option(False, "leave the batch, height and width free")
    simplify: bool = option(False, "tidy the ONNX graph with onnxslim")
    half: bool = option(False, "float16")
    int8: bool = option(False, "quantise ONNX, OpenVINO and TFLite exports, calibrated on --data")
    unsigned: bool = option(False, "with --int8: an ONNX file for ONNX Runtime on x86, and not for TensorRT", ours=True)
    data: str | None = option(None, "data whose training images calibrate --int8; by default that of the weights' run")
    inplace: bool = option(False, "accepted; the decode has one form, so the export is the same")
    raw: bool = option(False, "output the undecoded maps", ours=True)
    nms: bool = option(False, "put NMS in the ONNX graph")
    conf_thres: list[Any] = option([0.25], f"with --nms: least score, {CONFIDENCES}", **CONFIDENCE)
    iou_thres: float = option(0.45, f"with --nms: overlap above which a box is dropped; {OWN_IOU}", FRACTION)
    topk_all: int = option(100, "with --nms: rows in the output", number(1, 30_000))
    agnostic_nms: bool = option(False, "with --nms: let different classes suppress each other")
    nms_mode: str = option("auto", "with --nms: auto or single", one_of("auto", "single"), ours=True)


@dataclass
class CompareOptions(RecipeOptions):
    """Train several model YAMLs with several seeds, and say which differences are real."""

    job = "compare"
    name: str = option("exp", "the comparison's folder; one with the same recipe and data is continued")
    weights: str = option("yolov5s.pt", "starting weights of every run; '' for none")
    cfg: list[str] | None = option(None, "model YAMLs to train; the first model is the baseline", many=100)
    hyp: list[str] | None = option(
        None, "hyperparameter YAMLs, with each of which every model is trained; '' is the default recipe", many=100
    )
    seeds: int = option(3, "runs of each model", number(1, 100))
    runs: list[str] | None = option(
        None, "finished runs or weights to score, after any --cfg; a quoted glob is one model's seeds", many=100
    )
    task: str = option("val", "the split that is scored: val or test", one_of("val", "test"))
    shape: str | None = option(
        None, "score the asymmetric paper's subset: wide, tall or square", one_of("wide", "tall", "square")
    )


@dataclass
class SummaryOptions(DeviceOptions):
    """Print a model's layers, prediction maps, parameters and GFLOPs."""

    cfg: str = option("yolov5s.yaml", "model YAML")
    imgsz: int = option(640, "input side in pixels", SIDE, aliases=SIZE_ALIASES)
    batch_size: int = option(1, "images timed by --profile", number(1, 1024))
    profile: bool = option(False, "time each layer")


@dataclass
class CheckOptions(DeviceOptions):
    """Check a GPU against the CPU, train briefly on it, and time it."""

    imgsz: int = option(640, "input side in pixels, for the timings", number(64, INPUT_SIDE), aliases=SIZE_ALIASES)
    images: int = option(256, "that are drawn to train on", number(8, 100_000))
    epochs: int = option(25, "of the short training, whose mAP is judged only at the default", COUNT)
