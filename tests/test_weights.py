"""Checkpoints: ours, YOLOv5's and Darknet's; the graph cache; downloads."""

import os
import pathlib
import shutil
import sys

import numpy as np
import pytest
import torch

import asymyolo
import train
import val
from asymyolo.demo import make_dataset
from asymyolo.models import registry
from asymyolo.models.common import BiFPN
from asymyolo.models.weights.checkpoint_format import Checkpoint, read_checkpoint
from asymyolo.models.weights.file_lookup import locate
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import cache
from asymyolo.utils.io.yaml_io import read_yaml
from tests.helpers import ROOT, SHARED, STORED, TINY, needs_data, python, save_as_yolov5, serve


def test_the_stored_checkpoint_opens_whole(shapes):
    assert read_checkpoint(STORED / "format1.pt").names == ["box", "oval", "triangle"]
    assert val.run(weights=STORED / "format1.pt", data=shapes, imgsz=96, task="speed").figures[2] > 0.8


def test_the_stored_unfinished_run_resumes(tmp_path):
    (tmp_path / "run/weights").mkdir(parents=True)
    last = shutil.copy(STORED / "format1-unfinished.pt", tmp_path / "run/weights/last.pt")
    train.run(resume=last, data=make_dataset(tmp_path / "set", 24, 12, 96), noplots=True)
    assert len((tmp_path / "run/results.csv").read_text().splitlines()) == 3


def test_yolov5_checkpoints_with_paths_and_numpy_scalars_load(tmp_path):
    model = Model(TINY).half()
    model.names = dict(enumerate("abc"))
    extras = {"best_fitness": np.array([0.5]), "x": np.float64(1), "opt": [pathlib.PureWindowsPath("c:/a"), tmp_path]}
    loaded = load_model(save_as_yolov5(model, tmp_path / "old.pt", **extras))
    assert loaded.names == {0: "a", 1: "b", 2: "c"}
    assert all(
        torch.equal(loaded.state_dict()[key], t.to(loaded.state_dict()[key])) for key, t in model.state_dict().items()
    )


def test_a_pickle_that_names_a_callable_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(UserError, match="mkdir"):
        load_model(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_unusable_weights_are_refused_saying_why(tmp_path, weights, dataset, monkeypatch):
    (tmp_path / "cut.pt").write_bytes(weights.read_bytes()[:20_000])
    torch.save({"model": torch.zeros(1)}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4062133\n")
    (tmp_path / "page.pt").write_text("\n<!DOCTYPE html><title>Sign in</title>")
    torch.save({"format": "asymyolo", "version": 99}, tmp_path / "future.pt")
    (dataset / "data.yaml").write_text("val: images/val\nnames: [a, b, c, d]")
    for arguments, message in (
        ({"weights": tmp_path / "cut.pt"}, "truncated"),
        ({"weights": tmp_path / "legacy.pt"}, "torch before 1.6"),
        ({"weights": tmp_path / "lfs.pt"}, "git lfs pull"),
        ({"weights": tmp_path / "page.pt"}, "a web page"),
        ({"weights": tmp_path / "future.pt"}, "upgrade"),
        ({"weights": weights, "cfg": "yolov5n.yaml"}, "barely fit"),
        ({"weights": weights}, "3 classes and the dataset 4"),
    ):
        with pytest.raises(UserError, match=message):
            val.run(data=dataset / "data.yaml", project=tmp_path, **arguments)


def test_a_full_disk_leaves_the_old_checkpoint(weights, monkeypatch):
    def fill_up(path, content):
        with open(path, "wb") as file:
            file.write(content[:100])
        raise OSError(28, "No space left on device")

    before = weights.read_bytes()
    monkeypatch.setattr(pathlib.Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        Checkpoint.of(Model(TINY)).save(weights)
    assert weights.read_bytes() == before and list(weights.parent.iterdir()) == [weights]


@needs_data
def test_a_bifpn_starts_where_the_panet_was():
    images, path = torch.rand(1, 3, 96, 128), SHARED / "yolov5n.pt"
    bifpn = load_model(path, "yolov5n-bifpn.yaml")
    assert any(isinstance(layer, BiFPN) for layer in bifpn.model)
    assert torch.allclose(bifpn(images)[0], load_model(path)(images)[0], rtol=1e-2, atol=1e-2)


OPENCV_READER = """
import sys, cv2, numpy as np
net = cv2.dnn.readNetFromDarknet(sys.argv[1], sys.argv[2])
net.setInput(np.load(sys.argv[3]))
np.savez(sys.argv[4], *net.forward(["conv_138", "conv_149", "conv_160"]))
"""


def write_darknet_file(path, random):
    """Random values, laid out by the cfg alone."""
    channels, parts = [], [np.array([0, 2, 5, 0, 0], "<i4").tobytes()]
    text = "\n".join(
        line.partition("#")[0].replace(" ", "") for line in (SHARED / "yolov4.cfg").read_text().splitlines()
    )
    for kind, *lines in (section.split() for section in text.split("[")[2:]):
        settings, width = dict(line.split("=") for line in lines), channels[-1] if channels else 3
        if kind == "convolutional]":
            filters, fan_in = int(settings["filters"]), width * int(settings["size"]) ** 2
            ranges = [(-0.2, 0.2), *([(0.5, 1), (-0.2, 0.2), (0.5, 1)] if "batch_normalize" in settings else [])]
            parts += [random.uniform(*bounds, filters).astype("<f4").tobytes() for bounds in ranges]
            parts.append(((random.random(filters * fan_in, np.float32) - 0.5) * (4.2 / fan_in**0.5)).tobytes())
            width = filters
        elif kind == "route]":
            width = sum(channels[int(index)] for index in settings["layers"].split(","))
        channels.append(width)
    path.write_bytes(b"".join(parts))


@needs_data
def test_darknet_weights_give_what_opencv_4_gives(tmp_path):
    if not (opencv4 := pathlib.Path(sys.prefix, "opencv4")).is_dir():
        pytest.skip("OpenCV 4 is not in the environment's opencv4 folder; `make test` puts it there")
    random, path = np.random.default_rng(0), tmp_path / "yolov4.weights"
    write_darknet_file(path, random)
    np.save(tmp_path / "in.npy", images := random.random((1, 3, 96, 96), np.float32))
    files = (SHARED / "yolov4.cfg", path, tmp_path / "in.npy", tmp_path / "out.npz")
    python("-c", OPENCV_READER, *files, env={"PYTHONPATH": str(opencv4)})
    with torch.no_grad():
        ours = load_model(path).blocks(torch.from_numpy(images))
        for block, expected in zip(ours, np.load(files[3]).values(), strict=True):
            assert (
                expected.std((2, 3)).mean() > 1e-3 and abs(block.numpy() - expected).max() < 1e-3 * abs(expected).max()
            )
        keypoint = load_model(path, "yolov4-kr.yaml").blocks(torch.from_numpy(images))
    assert torch.allclose(keypoint[0][:, 6:87], ours[0][:, 4:85], atol=1e-3)
    path.unlink()


def test_official_weights_are_downloaded_by_name(tmp_path, weights, monkeypatch):
    shutil.copy(weights, tmp_path / "yolov5x6.pt")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with serve(tmp_path) as address:
        monkeypatch.setenv("ASYMYOLO_WEIGHTS_URL", address)
        assert locate("yolov5x6.pt").read_bytes() == weights.read_bytes()
        with pytest.raises(UserError, match="404"):
            locate("yolov5l6.pt")
    assert os.listdir() == ["yolov5x6.pt"]


def test_the_cache_changes_only_the_time(tmp_path, weights, photo, monkeypatch):
    def boxes():
        return asymyolo.load(weights)(photo, 96).rows[0]

    monkeypatch.setenv("ASYMYOLO_CACHE", str(tmp_path / "cache"))
    first = boxes()
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-50])
    assert len(first) and np.array_equal(boxes(), first)
    monkeypatch.setenv("ASYMYOLO_CACHE", str(weights / "not a folder"))
    assert np.array_equal(boxes(), first)
    monkeypatch.setenv("ASYMYOLO_CACHE", str(tmp_path / "cache"))
    Checkpoint.of(Model(TINY)).save(weights)
    assert not len(boxes())


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYMYOLO_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.store(key, bytes(1000))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    assert [bool(cache.fetch(key)) for key in "abc"] == [False, True, True]


def test_a_model_that_will_not_convert_still_runs_and_says_so_once(tmp_path, photo, monkeypatch, capsys):
    class Spectral(torch.nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).real

    monkeypatch.setitem(registry.BLOCKS, "Spectral", registry.Block(Spectral, "none", False))
    config = read_yaml(TINY)
    config["backbone"][3] = [-1, 1, "Spectral", []]
    Checkpoint.of(Model(config)).save(tmp_path / "odd.pt")
    for _ in range(2):
        assert len(asymyolo.load(tmp_path / "odd.pt", conf=0, max_det=5)(photo, 96).rows[0]) == 5
    assert capsys.readouterr().err.count("will not convert") == 1


def test_weights_replaced_while_they_are_loaded_leave_no_wrong_graph(tmp_path, weights, photo, monkeypatch):
    def replace_then_fetch(key):
        Checkpoint.of(Model(TINY)).save(weights)
        return None

    monkeypatch.setenv("ASYMYOLO_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "fetch", replace_then_fetch)
        asymyolo.load(weights)
    assert len(asymyolo.load(STORED / "format1.pt")(photo, 96).rows[0])


def test_an_edit_to_a_helper_of_a_users_block_is_seen(tmp_path, weights, photo):
    (tmp_path / "helper.py").write_text("GAIN = 1")
    (tmp_path / "mine.py").write_text(
        "import helper\nfrom asymyolo.models.common import C3\nfrom asymyolo.models.registry import register\n"
        "@register(repeats=True, name='C3')\nclass Mine(C3):\n"
        "    def forward(self, x):\n        return super().forward(x) * helper.GAIN\n"
    )
    code = f"import mine, asymyolo; print(len(asymyolo.load({str(weights)!r})({str(photo)!r}, 96).rows[0]))"
    where = {"cwd": tmp_path, "env": {"PYTHONPATH": str(ROOT)}}
    assert int(python("-c", code, **where).stdout) > 0
    (tmp_path / "helper.py").write_text("GAIN = 0.0")
    assert int(python("-c", code, **where).stdout) == 0


def test_a_repeat_run_skips_torch_until_a_block_is_edited(tmp_path, weights, photo):
    for name in ("asymyolo", "models", "utils", "data"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    found = f"len(asymyolo.load({str(weights)!r})({str(photo)!r}, 96).rows[0])"
    code = f"import sys, asymyolo; print({found}, 'torch' in sys.modules)"
    count = len(asymyolo.load(weights)(photo, 96).rows[0])
    for imports_torch in ("True", "False"):
        assert python("-c", code, cwd=tmp_path).stdout.split() == [str(count), imports_torch]
    common = tmp_path / "models/common.py"
    common.write_text(common.read_text().replace("return self.act(features)", "return 0 * features"))
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["0", "True"]
