"""Labels, media and models as other tools save them."""

import csv
import io
import json
import shutil
import tarfile
from fractions import Fraction

import av
import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import asymyolo
import compare
import detect
import export
import train
import val
from asymyolo.models.runtime.onnx_format import OnnxRunner
from asymyolo.models.weights.model_loader import load_model
from asymyolo.utils import devices
from asymyolo.utils.datasets.box_lists import parse_roboflow_csv
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.downloads import unpack
from asymyolo.utils.io.video import VideoReader
from tests.helpers import FAULTS, SHARED, TINY, needs_data, read_split, save_as_yolov5
from tests.labelled_folders import YOLO, coco, images, labelme, lay_out, names_in, voc

CLEAN_WEIGHTS = FAULTS / "clean/best.pt"


def compute_ap(data, tmp_path, weights=CLEAN_WEIGHTS):
    return val.run(weights=weights, data=data, task="all", imgsz=96, project=tmp_path, plots=False).figures[3]


@needs_data
@pytest.mark.parametrize(
    "dataset",
    [
        *(
            f"{name}/data"
            for name in ("label-studio-category-order", "labelme-grouped-rectangles", "roboflow-no-valid")
        ),
        *(f"{name}/data" for name in ("cvat-track-ids", "coco-text-ids")),
        *(f"unread-catalogues/{name}" for name in ("csv", "createml", "label-studio-json", "imagefolder")),
        *(f"foreign-rows/{name}" for name in ("kitti", "visdrone", "dota", "rolabelimg")),
    ],
)
def test_each_label_format_scores_as_the_clean_labels_do(dataset, tmp_path):
    assert compute_ap(FAULTS / dataset, tmp_path) == pytest.approx(0.701, abs=0.001)


def test_roboflows_csv_on_paper(tmp_path):
    rows = "filename,width,height,class,xmin,ymin,xmax,ymax\r\na.jpg,200,160,cat,20,40,100,120\r\n\r\nb.jpg,,,,,,,\r\n"
    split = read_split(lay_out(tmp_path, images("a.jpg", "b.jpg") | {"_annotations.csv": "\ufeff" + rows}), "all")
    assert split.names == ["cat"] and len(split) == 2
    assert split.objects().boxes == pytest.approx(np.array([[10, 20, 50, 60]]))


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_csv_that_a_spreadsheet_saved_has_the_same_boxes(tmp_path, delimiter):
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax", "a.jpg ,40,20, cat ,4,2,20,10", ",,,,,,,"]
    (path := tmp_path / "_annotations.csv").write_text("\r\n".join(rows).replace(",", delimiter), "utf-8-sig")
    assert parse_roboflow_csv(path) == {"a.jpg": [("cat", (4, 2, 20, 10), ("40", "20"))]}


def test_label_studios_rotated_box_upload_prefix_and_unannotated_task_on_paper(tmp_path):
    value = {"x": 50, "y": 25, "width": 30, "height": 25, "rotation": 90, "rectanglelabels": ["cat"]}
    result = {"original_width": 100, "original_height": 80, "value": value}
    tasks = [
        {"data": {"image": "/data/upload/3/0a1b2c3d-a%20b.jpg"}, "annotations": [{"result": [result]}]},
        {"data": {"image": "/data/upload/3/0a1b2c3e-c.jpg"}, "annotations": []},
    ]
    split = read_split(lay_out(tmp_path, images("a b.jpg", "c.jpg") | {"export.json": json.dumps(tasks)}), "all")
    assert len(split) == 1 and split.objects().boxes == pytest.approx(np.array([[30, 20, 50, 50]]))


@needs_data
def test_a_roboflow_export_without_its_valid_directory_gets_a_split(tmp_path):
    data = FAULTS / "roboflow-no-valid/data/data.yaml"
    train.run(data=data, cfg=TINY, weights="", imgsz=64, epochs=1, project=tmp_path, noplots=True)
    assert (tmp_path / "exp/split.csv").read_text().count(",val,") == 1


def test_roboflows_parent_category_is_no_class(tmp_path):
    document = json.loads(coco("a.jpg"))
    document["categories"] = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 7, "name": "cat", "supercategory": "pets"},
        {"id": 8, "name": "dog", "supercategory": "pets"},
    ]
    lay_out(tmp_path, images("a.jpg") | {"_annotations.coco.json": json.dumps(document)})
    assert read_split(tmp_path, "all").names == ["cat", "dog"]


def test_a_quote_stays_in_a_class_name(tmp_path):
    assert read_split(lay_out(tmp_path, images("a.jpg") | {"a.txt": YOLO, "classes.txt": '12"'}), "all").names == [
        '12"'
    ]


def test_a_labelme_shape_without_a_label_is_reported(tmp_path):
    shapes = ({"label": label, "points": [[1, 1], [9, 9]]} for label in ("cat", None))
    with pytest.raises(UserError, match="shape 2: the shape has no label"):
        read_split(lay_out(tmp_path, images("a.jpg") | {"a.json": labelme(*shapes)}), "all")


def test_class_names_stay_distinct_text_in_csv_files(weights, dataset, tmp_path):
    names = ["background", "Größe 猫", "a;=2+2"]
    (dataset / "data.yaml").write_text(f"val: images/train\nnames: {names}", encoding="utf-8")
    val.run(weights=weights, data=dataset / "data.yaml", imgsz=96, conf_thres=0.9, project=tmp_path)
    content = (tmp_path / "exp/confusion_matrix.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf") and b'"a;=2+2"' in content
    cells = {cell for row in csv.reader(io.StringIO(content.decode("utf-8-sig"))) for cell in row[:2]}
    assert cells >= {*names, "(background)"}


@needs_data
def test_an_anamorphic_video_is_read_as_it_is_displayed():
    results = next(iter(asymyolo.load(CLEAN_WEIGHTS, size=96)(FAULTS / "anamorphic-video/anamorphic.mp4")))
    assert sorted(record["name"] for record in results.records()[0]) == ["disc", "square", "square"]


@pytest.mark.parametrize(("degrees", "mirrored"), [(0, True), (90, False), (90, True), (180, False), (270, True)])
def test_a_video_is_rotated_and_mirrored_by_its_display_matrix(tmp_path, degrees, mirrored):
    stored = cv2.resize(np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8), (96, 64))
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", Fraction(10), width=96, height=64)
        stream.set_display_rotation(degrees, hflip=mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored, "bgr24")), *stream.encode()])
    expected = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    (frame,) = VideoReader(tmp_path / "a.mp4", "a").frames()
    assert abs(frame.image.astype(int) - expected).mean() < 6


@needs_data
def test_a_directory_yields_every_file_that_decodes_and_counts_the_rest(tmp_path, capsys):
    source = shutil.copytree(FAULTS / "video-suffixes/clips", tmp_path / "clips")
    source.chmod(0o755)
    shutil.copy(FAULTS / "clean/images/s0.png", source / "photo.download")
    lay_out(source, {"notes.nfo": "some text\n" * 200, "a.txt": YOLO})
    run = detect.run(weights=CLEAN_WEIGHTS, source=source, project=tmp_path)
    assert len(list(run.glob("*.mp4"))) == 5 and len(list(run.glob("photo.*"))) == 1
    assert "neither images nor videos, left out: 2" in capsys.readouterr().out


@needs_data
def test_avif_and_heic_images_are_read(tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(Image.open(FAULTS / "clean/images/s0.png")).save(tmp_path / "s0.heic", quality=95)
    results = asymyolo.load(CLEAN_WEIGHTS, size=96)([FAULTS / "heic-avif/s0.avif", tmp_path / "s0.heic"])
    assert [sorted(rows[:, 5]) for rows in results.rows] == [[0, 0, 1]] * 2


@needs_data
@pytest.mark.parametrize("check", [False, True])
def test_boxes_of_one_size_are_plotted(tmp_path, check):
    data = FAULTS / "same-size-boxes/data"
    train.run(data=data, cfg=TINY, weights="", imgsz=64, epochs=1, project=tmp_path, check=check)
    assert (tmp_path / "exp/labels_correlogram.jpg").exists()


def test_no_plot_or_report_can_end_a_run(weights, shapes, tmp_path, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise ValueError("no figure")

    monkeypatch.setattr("matplotlib.figure.Figure.__init__", fail)
    train.run(weights=weights, data=shapes, epochs=2, project=tmp_path)
    assert torch.load(tmp_path / "exp/weights/last.pt")["training"] is None
    assert capsys.readouterr().err.count("could not be written") == 3


@needs_data
def test_a_checkpoint_pickled_with_dill_loads(tmp_path):
    ap = compute_ap(FAULTS / "clean/data.yaml", tmp_path, FAULTS / "dill-checkpoint/best.pt")
    assert ap == pytest.approx(0.377, abs=0.001)


@needs_data
@pytest.mark.parametrize(
    ("weights_name", "image_name", "count", "best"),
    [
        ("ultralytics-torchscript/tiny.torchscript", "wide.png", 4, [12, 15, 44, 49]),
        ("litert-channels-first/tiny.tflite", "s0.png", 8, [63, 51, 96, 85]),
        ("tflite-label-map/labelled.tflite", "s0.png", None, [63, 51, 96, 85]),
        ("grey-model/grey.pt", "s0.png", 5, [70, 11, 96, 36]),
    ],
)
def test_foreign_models_give_their_own_boxes(weights_name, image_name, count, best):
    path = FAULTS / weights_name
    (rows,) = asymyolo.load(path)(path.with_name(image_name)).rows
    assert rows[0, :4] == pytest.approx(best, abs=1) and count in (len(rows), None)


@needs_data
def test_an_end_to_end_export_is_recognized_without_its_flag():
    directory = FAULTS / "end-to-end-onnx-unflagged"
    assert len(asymyolo.load(directory / "tiny10.onnx", conf=0.00001)(directory / "s0.png").rows[0]) == 300


def test_an_nms_export_with_a_symbolic_row_count_runs(weights, photo):
    (path,) = export.run(weights=weights, include="onnx", nms=True, imgsz=96)
    expected = asymyolo.load(path)(photo).rows[0]
    model = onnx.load(path)
    model.graph.node.append(onnx.helper.make_node("Compress", ["output0", "keep"], ["rows"], axis=1))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(100, bool), "keep"))
    del model.graph.output[:]
    model.graph.output.append(onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, [1, "anchors", 6]))
    onnx.save(model, path)
    assert len(expected) and np.array_equal(asymyolo.load(path)(photo).rows[0], expected)


@needs_data
def test_the_saved_modules_decide_the_head_of_a_checkpoint_whose_yaml_lists_anchors(tmp_path):
    model = load_model(SHARED / "later_yolos/yolov5nu-bccd.pt")
    model.model[9].m = torch.nn.MaxPool2d(5, 1, 2)  # as in ultralytics' SPPF
    model.yaml["anchors"] = [[10, 13, 16, 30, 33, 23]] * 3
    model.yaml["head"][-1][2:] = ["Detect", ["nc", "anchors"]]
    assert load_model(save_as_yolov5(model, tmp_path / "v5u.pt", "ultralytics.nn.modules")).layout == model.layout


def test_compared_weights_may_know_more_classes_than_a_voc_directory_has(weights, tmp_path):
    labels = voc(["cat"]).replace("cat", "oval")
    data = lay_out(tmp_path / "ovals", images("a.jpg", "b.jpg", "c.jpg") | {f"{stem}.xml": labels for stem in "abc"})
    directory = compare.run(data=data, runs=[weights, weights], imgsz=96, project=tmp_path)
    assert [row["class"] for row in csv.DictReader((directory / "classes.csv").open())] == ["oval"]


def test_a_tar_unpacks_without_the_filters_that_python_3_11_4_added(tmp_path, monkeypatch):
    def extract_without_filter(self, member, path="", set_attrs=True, *, numeric_owner=False):
        raise AssertionError("without a filter this would apply the archive's owners and modes")

    archive = shutil.make_archive(tmp_path / "set", "gztar", lay_out(tmp_path / "source", {"a/b.txt": "text"}))
    monkeypatch.setattr(tarfile.TarFile, "extract", extract_without_filter)
    unpack(tmp_path / archive, tmp_path / "target")
    assert (tmp_path / "target/a/b.txt").read_text() == "text"


def test_an_nms_export_keeps_its_boxes_under_tensorrts_default_score_threshold(weights, photo):
    (path,) = export.run(weights=weights, include="onnx", nms=True, imgsz=96)
    expected = asymyolo.load(path)(photo).rows[0]
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.float32), "score_threshold"))
    for node in (node for node in model.graph.node if node.op_type == "NonMaxSuppression"):
        node.input.append("score_threshold")
    onnx.save(model, path)
    assert len(expected) and np.array_equal(asymyolo.load(path)(photo).rows[0], expected)


def test_onnx_runtime_reports_the_cpu_when_its_cuda_provider_does_not_load(weights, tmp_path, monkeypatch, capsys):
    def create_cpu_session(graph, options, providers):
        return session_class(graph, options, ["CPUExecutionProvider"])

    (path,) = export.run(weights=weights, include="onnx", imgsz=96)
    session_class = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    runner = OnnxRunner(tmp_path / path, "cuda:0")
    assert (runner.device, runner.workers) == ("cpu", OnnxRunner(tmp_path / path).workers)
    assert "onnxruntime-gpu[cuda,cudnn]" in capsys.readouterr().out


@pytest.mark.parametrize(("device", "rank", "expected"), [("1", 0, 1), ("", 2, 2), ("2,3", 1, 3)])
def test_a_process_creates_a_context_only_on_its_own_gpu(monkeypatch, device, rank, expected):
    probed = []
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(devices.shutil, "which", lambda _: "nvidia-smi")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch, "ones", lambda size, device: probed.append(device) or torch.zeros(size))
    devices.device_names(device)
    assert probed == [f"cuda:{expected}"]


def test_list_files_tell_apart_images_of_one_name_in_many_directories(tmp_path):
    names = [f"clip{clip}/{frame:04d}.jpg" for clip in range(100) for frame in range(4)]
    files = images(*names) | {name.replace(".jpg", ".txt"): YOLO for name in names}
    lists = {"train.txt": "\n".join(names[:320]), "val.txt": "\n".join(names[320:])}
    directory = lay_out(tmp_path / "clips", files | lists)
    listed = [names_in(read_split(directory, name), directory) for name in ("train", "val")]
    assert listed == [sorted(names[:320]), sorted(names[320:])]
