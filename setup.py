"""The dependencies: those of requirements.txt, less the overwriting of a build that the environment already has.

OpenCV and ONNX Runtime each come as several distributions that install the same files, and pip does not know that
they clash. Everything else about the package is in pyproject.toml.
"""

import re
import site
from importlib import metadata
from pathlib import Path

from setuptools import setup

BUILDS = (
    ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless"),
    ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino"),
)


def requirements() -> list[str]:
    # pip hides the environment's packages from a build, so its folders are asked directly.
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    installed = {(found.name or "").lower().replace("_", "-") for found in metadata.distributions(path=folders)}
    text = Path("requirements-run.txt").read_text() + Path("requirements.txt").read_text()
    lines = (line.partition("#")[0].strip() for line in text.splitlines() if not line.startswith("-r"))
    wanted = []
    for line in filter(None, lines):
        name = re.split(r"[^\w-]", line)[0]
        present = [other for builds in BUILDS if name in builds for other in builds if other in installed]
        wanted.append(line.replace(name, present[0]) if present else line)
    return wanted


setup(install_requires=requirements())
