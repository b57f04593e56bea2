"""The scripts as a whole: flags, errors, val.py's outputs, no network, and the installed package."""

import json
import os
import shutil
import subprocess
import sysconfig

import pytest

import val
from asymyolo.flags import DetectOptions, TrainOptions, ValOptions
from tests.helpers import ROOT, flags, python


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.py --data gone.yaml", "not found: gone.yaml"),
        ("train.py --epochz 3", "'epochs'"),
        ("train.py --epochs 0", "whole number"),
        ("train.py --entity me", "TensorBoard"),
        ("val.py --weights gone.pt", "not found: gone.pt"),
        ("val.py --data README.md", "README.md"),
        ("detect.py", "give --source"),
        ("detect.py --source gone.jpg", "not found: gone.jpg"),
        ("detect.py --conf 25", "from 0 to 1"),
        ("export.py --keras", "onnx2tf"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    (line,) = python(*arguments.split(), ok=False).stderr.splitlines()
    assert line.startswith("error: ") and message in line


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "train.py", "--help")
    assert "--epochs" in done.stdout and not any(name in done.stderr for name in ("torch", "numpy", "cv2"))


def test_yolov5s_prefixes_keep_their_meaning():
    train = TrainOptions.from_args(["--batch", "4", "--img", "320", "--cache", "--m", "--evolve"], "train.py")
    assert (train.batch_size, train.imgsz, train.cache, train.multi_scale, train.evolve) == (4, 320, "ram", True, 300)
    val_options = ValOptions.from_args(["--conf", "0.1", "--iou=0.65", "--t", "test", "--n", "a", "--m", "9"], "val.py")
    assert (val_options.iou_thres, val_options.task, val_options.name, val_options.max_det) == (0.65, "test", "a", 9)
    assert DetectOptions.from_args(["--img-size", "320", "640", "--nos"], "detect.py").imgsz == [320, 640]


def test_val_prints_and_saves(weights, shapes, tmp_path, capsys):
    figures, by_class, _ = val.run(
        weights=weights, data=shapes, imgsz=96, project=tmp_path, save_json=True, save_txt=True
    )
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "exp/tiny_predictions.json").read_text())
    assert all(part in printed for part in (f"{figures[3]:.4f}", "triangle", "AP by size", "AP by shape"))
    assert by_class.mean() == pytest.approx(figures[3]) and list(saved[0]) == [
        "image_id",
        "category_id",
        "bbox",
        "score",
    ]
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("exp/labels/*")) == len(saved)


def test_vals_other_modes(weights, shapes, tmp_path, monkeypatch):
    def ap(**more):
        return val.run(weights=weights, data=shapes, imgsz=96, project=tmp_path, plots=False, **more).figures[3]

    monkeypatch.setattr("asymyolo.validation.workflow.STUDY_SIZES", [64, 96])
    assert ap(save_hybrid=True) == 1 and ap(shape="wide") < ap() == ap(task="study", name="study")
    assert len((tmp_path / "study/study.csv").read_text().splitlines()) == 3
    assert all(ap(**more) > 0.3 for more in ({"augment": True}, {"single_cls": True}, {"tile": 64}, {"task": "train"}))


def test_everything_works_with_no_network_and_a_read_only_dataset(dataset, weights, tmp_path):
    lock = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
    cut_off = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", lock, str(dataset)]
    if not shutil.which("unshare") or subprocess.run([*cut_off, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not let unshare make namespaces")
    common = {"data": str(dataset / "data.yaml"), "imgsz": 96, "project": str(tmp_path)}
    program = f"""
import os, train, val, export, detect
assert not os.access({str(dataset)!r}, os.W_OK)
best = train.run(weights={str(weights)!r}, epochs=1, cache="disk", **{common}).save_dir + "/weights/best.pt"
val.run(weights=best, **{common})
exported = export.run(weights=best, include="onnx", imgsz=96)
detect.run(weights=exported, source={str(dataset / "images/val")!r}, **{common})
"""
    assert "image 4/4" in python("-c", program, prefix=cut_off).stdout


def test_the_wheel_works_beside_a_users_own_modules(tmp_path, shapes, weights, photo):
    source, home, site = tmp_path / "source", tmp_path / "home", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "*.pt")
    )
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source)
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["asymyolo", "asymyolo", "bin"]
    home.mkdir()
    for name in ("utils", "models"):
        (home / f"{name}.py").write_text("mine = True")
    (home / "n.yaml").write_text("extends: yolov5n-asym9.yaml\nwidth_multiple: 0.03")
    installed = {"cwd": home, "env": {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}}
    python(
        site / "bin/asymyolo",
        "train",
        *flags(cfg="n.yaml", weights="", data=shapes, imgsz=64, epochs=1, noplots=True),
        **installed,
    )
    python(site / "bin/asymyolo", "detect", "--weights", weights, "--source", photo, **installed)
    assert (home / "runs/train/exp/weights/best.pt").exists() and (home / "runs/detect/exp/000.jpg").exists()
    assert (site / "asymyolo/comparison/page.html").exists()
    hub = f"torch.hub.load({str(ROOT)!r}, 'custom', {str(weights)!r}, source='local')({str(photo)!r}, 96)"
    program = f"import torch, utils; print({hub}); import models; assert utils.mine and models.mine"
    assert "image 1/1" in python("-c", program, cwd=home).stdout


def test_installing_keeps_the_opencv_and_onnx_runtime_that_are_there(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    python("-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    for name in ("opencv_python", "onnxruntime_gpu"):
        (packages / f"{name}-9.dist-info").mkdir()
        (packages / f"{name}-9.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9\n")
    borrowed = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}  # for setuptools alone
    subprocess.run([environment / "bin/python", "setup.py", "-q", "egg_info"], cwd=source, env=borrowed, check=True)
    wanted = (source / "asymyolo.egg-info/requires.txt").read_text()
    assert "opencv-python>" in wanted and "onnxruntime-gpu>" in wanted
    assert "headless" not in wanted and "onnxruntime>" not in wanted
