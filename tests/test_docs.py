"""The docs' examples run, their links lead somewhere, and the flag reference is current."""

import re
import shlex
import shutil

import cv2
import numpy as np
import pytest

import asymyolo
import export
from asymyolo.cli import COMMANDS
from asymyolo.flag_reference import flag_reference
from tests.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_example(page, folder):
    return python("-c", blocks(page, "python")[0], cwd=folder, env={"PYTHONPATH": str(ROOT)}).stdout


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_reference(), "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    for script, arguments in re.findall(r"^python (\w+)\.py (.*)", page.read_text(), re.MULTILINE):
        assert COMMANDS[script][0].from_args(shlex.split(arguments, comments=True), script).given


def test_the_custom_block(tmp_path):
    (tmp_path / "gated.yaml").write_text(blocks("custom-blocks.md", "yaml")[1])
    assert run_example("custom-blocks.md", tmp_path) == "torch.Size([1, 252, 85])\n"


def test_the_api_example(tmp_path, weights, photo):
    shutil.copy(weights, tmp_path / "best.pt")
    shutil.copy(photo, tmp_path / "photo.jpg")
    assert "xmin" in run_example("inference.md", tmp_path) and (tmp_path / "runs/detect/exp/photo.jpg").exists()


def test_the_onnx_consumer(tmp_path, weights, photo):
    (path,) = export.run(weights=shutil.copy(weights, tmp_path / "best.pt"), include="onnx", nms=True, imgsz=96)
    cv2.imwrite(str(tmp_path / "photo.jpg"), cv2.resize(cv2.imread(str(photo)), (192, 160)))
    printed = [line.split() for line in run_example("export.md", tmp_path).splitlines()]
    expected = asymyolo.load(path)(tmp_path / "photo.jpg").pandas().xyxy[0]
    assert [row[0] for row in printed] == list(expected["name"]) != []
    boxes = np.array([row[2:] for row in printed], float).clip(0, (192, 160, 192, 160))
    assert np.allclose(boxes, expected.iloc[:, :4], atol=0.01)
