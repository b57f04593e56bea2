"""Copy the data into a work folder, since YOLOv5 writes beside its inputs, and make the larger inputs from it."""

import shutil
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from matplotlib.font_manager import findfont

from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.io.yaml_io import yaml_text


def _copy_dataset(source: Path, target: Path, copies: int = 1) -> None:
    spec = DataSpec(source / "data.yaml")
    for split in ("train", "val"):
        images = Path(str(spec.sources(split)[0].images))
        labels = Path("/labels".join(str(images).rsplit("/images", 1)))
        for kind, folder in (("images", images), ("labels", labels)):
            (target / kind / split).mkdir(parents=True)
            for path in folder.iterdir():
                for number in range(copies):
                    shutil.copyfile(path, target / kind / split / f"{number or ''}{path.name}")
    splits = {"train": "images/train", "val": "images/val"}
    (target / "data.yaml").write_text(yaml_text({"path": str(target), **splits, "names": spec.names}), encoding="utf-8")


def _many_images(folder: Path, count: int = 120_000) -> None:
    """Small images, as it is their number that is timed, with seven boxes each."""
    image, rows = (
        cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes(),
        "".join(f"0 0.{n} 0.5 0.1 0.2\n" for n in range(1, 8)),
    )
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        (folder / f"images/{number}.jpg").write_bytes(image)
        (folder / f"labels/{number}.txt").write_text(rows)
    (folder / "data.yaml").write_text("train: images\nval: images\nnames: [thing]")


def _frames(video: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(video))
    while (read := capture.read())[0]:
        yield read[1]


def _write_video(path: Path, frames: Iterator[np.ndarray], size: tuple[int, int]) -> None:
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 12.5, size)
    for frame in frames:
        writer.write(cv2.resize(frame, size))
    writer.release()


def prepare(data: Path, work: Path, groups: set[str]) -> None:
    """`groups` are the prefixes of the jobs' names."""
    shutil.copyfile(data / "yolov5n.pt", work / "yolov5n.pt")
    for path in data.glob("later_yolos/*.pt"):
        shutil.copyfile(path, work / path.name)
    (work / "peer").mkdir()
    shutil.copyfile(data / "yolov5n.pt", work / "peer/yolov5n.pt")
    for name in ("coco100", "aquarium"):
        _copy_dataset(data / name, work / name)
    if groups - {"gpu", "gpu-full"}:
        _copy_dataset(data / "bccd", work / "bccd")
        shutil.copyfile(data / "car-detection.mp4", work / "car-detection.mp4")
    for folder in (work / "config", work / "config/Ultralytics"):  # or YOLOv5 would try to download a font
        folder.mkdir()
        shutil.copyfile(findfont("DejaVu Sans"), folder / "Arial.ttf")
    if groups & {"large", "gpu"}:
        _copy_dataset(data / "coco100", work / "coco5000", 50)
    if "gpu" in groups:
        _copy_dataset(data / "coco100", work / "coco1000", 10)
        _copy_dataset(data / "aquarium", work / "aquarium-repeated", 6)
    if "large" in groups:
        _many_images(work / "many")
        (work / "4k").mkdir()
        for path in sorted(work.glob("coco100/images/val/*"))[:30]:
            cv2.imwrite(str(work / "4k" / path.name), cv2.resize(cv2.imread(str(path)), (3840, 2160)))
        _write_video(work / "1080p.mp4", islice(_frames(work / "car-detection.mp4"), 200), (1920, 1080))
        photos = [cv2.resize(cv2.imread(str(path)), (1000, 1000)) for path in sorted(work.glob("coco100/images/val/*"))]
        cv2.imwrite(str(work / "100mp.jpg"), np.vstack([np.hstack(photos[row::10]) for row in range(10)]))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), Path(sys.argv[2]), set(sys.argv[3:]))
