"""A run replaces only what asymyolo wrote, never its own inputs, and gives every input outputs of its own."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path, PurePosixPath

import cv2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asymyolo
import detect
import export
import train
import val
from asymyolo.training.trainer import Trainer
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import atomic
from asymyolo.utils.io.images import read_image
from tests.helpers import ROOT, STORED, files, write_video

TINY_WEIGHTS = STORED / "format1.pt"


@pytest.fixture(scope="module")
def media(tmp_path_factory, shapes):
    """The content of a file for each suffix, each with something to detect."""
    folder, image = tmp_path_factory.mktemp("media"), read_image(shapes.parent / "images/val/000.jpg")
    content = {suffix: cv2.imencode(suffix, image)[1].tobytes() for suffix in (".jpg", ".png")}
    return content | {
        suffix: write_video(folder / f"a{suffix}", [image] * 2).read_bytes() for suffix in (".mp4", ".avi")
    }


def lay(folder, names, media):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(media.get(PurePosixPath(name).suffix, b"0 0.5 0.5 0.1 0.1\n"))


def run_detect(source, folder, **flags):
    return detect.run(weights=TINY_WEIGHTS, imgsz=96, source=source, project=folder.parent, name=folder.name, **flags)


STEMS = ["a", "A", "a_1", "a~2", "a-2", "a.jpg", "a.mp4", "b"]
FOLDERS = ["", "x/", "x/y/", "crops/box/", "labels/"]


def names_of(*suffixes):
    name = st.builds("{}{}{}".format, *map(st.sampled_from, (FOLDERS, STEMS, suffixes)))
    return st.lists(name, unique=True, max_size=6)


@settings(max_examples=60)
@given(
    inputs=names_of(".jpg", ".png", ".mp4", ".avi").filter(bool),
    others=names_of(".txt", ".jpg", ".mp4") | st.just(["predictions.csv", "sources.csv"]),
    output=st.sampled_from(["in", "in/x", "out", "out"]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(("exist_ok", "save_txt", "save_crop", "save_csv", "nosave"), st.booleans())
    ),
)
def test_no_foreign_file_changes_and_every_input_has_its_own_outputs(
    tmp_path_factory, media, inputs, others, output, flags
):
    root = tmp_path_factory.mktemp("tree")
    lay(root / "in", inputs, media)
    lay(root / "out", others, media)
    (listing := root / "list.txt").write_text("\n".join(f"in/{name}" for name in inputs))
    before = files(root)
    try:
        folder = run_detect(listing, root / output, **flags)
    except UserError as refusal:
        assert "would be overwritten" in str(refusal) and flags["exist_ok"] and files(root) == before
        return
    after = files(root)
    assert before.items() <= after.items()
    new = [PurePosixPath(name).relative_to(folder.relative_to(root)) for name in after.keys() - before.keys()]
    assert len({str(name).casefold() for name in new}) == len(new)
    frames = sum(2 if name.endswith((".mp4", ".avi")) else 1 for name in inputs)
    crops = [name for name in new if name.parts[0] == "crops"]
    assert sum(name.suffix == ".txt" for name in new) == frames * flags["save_txt"]
    assert sum(name.suffix not in (".txt", ".csv") for name in new) - len(crops) == len(inputs) * (not flags["nosave"])
    if flags["save_csv"]:
        rows = list(csv.reader((folder / "predictions.csv").read_text().splitlines()))[1:]
        assert len({row[0] for row in rows}) == len(inputs) and len(crops) == len(rows) * flags["save_crop"]
    run_detect(listing, folder, **{**flags, "exist_ok": True})
    assert files(root).keys() == after.keys() and before.items() <= files(root).items()


def test_a_result_never_replaces_another_input(tmp_path, media):
    lay(tmp_path / "in", ["trip.avi", "trip.mp4"], media)
    with pytest.raises(UserError, match=r"trip.mp4 is an input"):
        run_detect(tmp_path / "in", tmp_path / "in", exist_ok=True)
    assert files(tmp_path / "in") == {f"trip{suffix}": media[suffix] for suffix in (".avi", ".mp4")}


@pytest.mark.parametrize("conf", [0.25, 1])
def test_labels_that_a_person_made_or_corrected_are_kept(tmp_path, media, conf):
    lay(tmp_path, ["in/a.jpg", "made/labels/a.txt"], media)
    corrected = run_detect(tmp_path / "in", tmp_path / "corrected", save_txt=True) / "labels/a.txt"
    corrected.write_text(corrected.read_text().replace("0.", "0.0", 1))
    before = files(tmp_path)
    for name in ("made", "corrected"):
        with pytest.raises(UserError, match=r"labels/a.txt would be overwritten"):
            run_detect(tmp_path / "in", tmp_path / name, save_txt=True, exist_ok=True, conf_thres=conf)
    assert files(tmp_path) == before


def test_val_keeps_the_labels_of_its_dataset(weights, dataset):
    shutil.copytree(dataset / "images/val", dataset / "flat/images")
    shutil.copytree(dataset / "labels/val", dataset / "flat/labels")
    (dataset / "data.yaml").write_text("val: flat/images\nnames: [box, oval, triangle]")
    before = files(dataset)
    with pytest.raises(UserError, match="would be overwritten"):
        val.run(weights=weights, data=dataset / "data.yaml", save_txt=True, project=dataset, name="flat", exist_ok=True)
    assert files(dataset) == before


def test_the_api_keeps_every_picture_and_crop_of_a_loop(weights, shapes, tmp_path):
    model, crops = asymyolo.load(weights), 0
    for path in sorted(shapes.parent.glob("images/val/*"))[:5]:
        results = model(read_image(path)[..., ::-1], 96)
        crops += len(results.crop(save_dir=tmp_path / "loop", exist_ok=True))
        results.save(save_dir=tmp_path / "loop", exist_ok=True)
    assert len(list(tmp_path.glob("loop/crops/*/*"))) == crops > 5 == len(list(tmp_path.glob("loop/*.jpg")))


def test_a_videos_frames_and_an_image_never_share_a_label_file(tmp_path, media):
    lay(tmp_path / "in", ["cam.mp4", "cam_1.jpg"], media)
    labels = files(run_detect(tmp_path / "in", tmp_path / "out", save_txt=True) / "labels")
    assert sorted(labels) == ["cam.mp4_1.txt", "cam.mp4_2.txt", "cam_1.txt"]


def test_folders_are_mirrored(tmp_path, media):
    lay(tmp_path / "new", ["a/1.jpg", "b/1.jpg"], media)
    folder = run_detect(tmp_path / "new/**/*", tmp_path / "out", save_txt=True, save_csv=True)
    assert sorted(files(folder)) == ["a/1.jpg", "b/1.jpg", "labels/a/1.txt", "labels/b/1.txt", "predictions.csv"]
    assert {line.partition(",")[0] for line in (folder / "predictions.csv").read_text().splitlines()[1:]} == {
        "a/1.jpg",
        "b/1.jpg",
    }


def test_a_numbered_output_can_be_traced(tmp_path, media):
    lay(tmp_path / "in", ["A.jpg", "a.jpg"], media)
    table = dict(csv.reader((run_detect(tmp_path / "in", tmp_path / "out") / "sources.csv").read_text().splitlines()))
    assert table == {"Name": "Source", "A.jpg": str(tmp_path / "in/A.jpg"), "a-2.jpg": str(tmp_path / "in/a.jpg")}


@pytest.mark.parametrize(
    ("names", "ids"), [(["a/1", "b/1"], {"a/1", "b/1"}), (["01", "1"], {"01", "1"}), (["a/01", "b/2"], {1, 2})]
)
def test_val_gives_each_image_an_id_and_a_label_file_of_its_own(weights, tmp_path, media, names, ids):
    lay(tmp_path / "set", [name + suffix for name in names for suffix in (".jpg", ".txt")], media)
    (tmp_path / "data.yaml").write_text("val: set\nnames: [box, oval, triangle]")
    val.run(weights=weights, data=tmp_path / "data.yaml", save_json=True, save_txt=True, plots=False, project=tmp_path)
    assert {row["image_id"] for row in json.loads((tmp_path / "exp/tiny_predictions.json").read_text())} == ids
    assert sorted(files(tmp_path / "exp/labels")) == [f"{name}.txt" for name in names]


def test_a_run_over_a_finished_one_loses_nothing_when_stopped_and_resumes(weights, shapes, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    common = {"weights": weights, "data": shapes, "imgsz": 96, "project": tmp_path, "noplots": True, "exist_ok": True}
    train.run(**common, epochs=1, save_period=1)
    finished = files(tmp_path / "exp/weights")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_epoch", stop)
        train.run(**common, epochs=2)
    assert files(tmp_path / "exp/replaced/weights") == finished and list(files(tmp_path / "exp/weights")) == ["last.pt"]
    train.run(resume=tmp_path / "exp")
    assert (
        len((tmp_path / "exp/results.csv").read_text().splitlines()) == 3 and not (tmp_path / "exp/replaced").exists()
    )
    with pytest.raises(UserError, match=r"best.pt is an input"):
        train.run(**{**common, "weights": tmp_path / "exp/weights/best.pt"}, epochs=1)


def test_a_run_keeps_what_a_person_put_in_its_folder(weights, shapes, tmp_path):
    common = {"weights": weights, "data": shapes, "epochs": 1, "project": tmp_path, "noplots": True, "exist_ok": True}
    train.run(**common)
    shutil.copy(tmp_path / "exp/weights/last.pt", tmp_path / "exp/weights/epoch50.pt")
    with pytest.raises(UserError, match=r"epoch50.pt would be overwritten"):
        train.run(**common)


def test_val_keeps_labels_that_detect_wrote_if_it_scores_by_them(weights, shapes, tmp_path):
    shutil.copytree(shapes.parent / "images/val", tmp_path / "set/images")
    run_detect(tmp_path / "set/images", tmp_path / "set", save_txt=True, nosave=True, exist_ok=True)
    (tmp_path / "data.yaml").write_text("val: set/images\nnames: [box, oval, triangle]")
    with pytest.raises(UserError, match="is an input"):
        val.run(
            weights=weights, data=tmp_path / "data.yaml", save_txt=True, project=tmp_path, name="set", exist_ok=True
        )


def test_an_export_that_was_edited_is_kept(weights):
    (path,) = export.run(weights=weights, include="onnx")
    Path(path).write_bytes(Path(path).read_bytes().replace(b"output0", b"outputs"))
    with pytest.raises(UserError, match="would be overwritten"):
        export.run(weights=weights, include="onnx")


def test_an_export_never_replaces_a_file_from_elsewhere(weights):
    weights.with_suffix(".onnx").write_text("made by YOLOv5")
    with pytest.raises(UserError, match=r"tiny.onnx would be overwritten"):
        export.run(weights=weights, include="onnx")
    assert weights.with_suffix(".onnx").read_text() == "made by YOLOv5"


def test_an_export_that_is_stopped_leaves_nothing(weights, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "export.py", "--weights", weights, "--include", "openvino"]
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        while process.poll() is None and not [*tmp_path.glob("**/*export*")]:
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)
    assert process.returncode and not [*tmp_path.glob("**/*export*")] and not [*tmp_path.glob(".*")]


@pytest.mark.parametrize("locked_for", [3, 10**6])
def test_a_save_survives_a_reader_that_holds_the_file_as_on_windows(weights, shapes, tmp_path, monkeypatch, locked_for):
    real, refusals = os.replace, iter(range(locked_for))

    def as_on_windows(source, target):
        if Path(target).name == "results.csv" and Path(target).exists() and next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        real(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(atomic, "PATIENCE", 0.5)
    train.run(weights=weights, data=shapes, imgsz=96, epochs=2, project=tmp_path, noplots=True)
    assert (
        len((tmp_path / "exp" / ("results.csv" if locked_for == 3 else "results.new.csv")).read_text().splitlines())
        == 3
    )
