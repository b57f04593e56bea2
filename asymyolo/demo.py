"""A small dataset of drawn shapes, for `make demo` and the tests: python -m asymyolo.demo FOLDER"""

import sys
from pathlib import Path

import cv2
import numpy as np

from asymyolo.inference.label_files import label_text
from asymyolo.utils.augmentations import resize
from asymyolo.utils.detections import Detections
from asymyolo.utils.general import intersection
from asymyolo.utils.io.images import save_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.io.yaml_io import yaml_text

NAMES = ["box", "oval", "triangle"]
ASPECTS = [(1, 1), (1.4, 0.7), (0.7, 1.4)]  # square, wide and tall, for the asymmetric head


def _draw(image: np.ndarray, label: int, box: list[int], colour: list[int]) -> None:
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    if label == 0:
        cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
    elif label == 1:
        outline = (((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), 0)
        cv2.ellipse(image, outline, colour, cv2.FILLED, cv2.LINE_AA)
    else:
        cv2.fillPoly(
            image, [np.array([(left, bottom), (right, bottom), ((left + right) // 2, top)])], colour, cv2.LINE_AA
        )


def scene(random: np.random.Generator, side: int) -> tuple[np.ndarray, Detections]:
    """An image and its objects."""
    image = resize(random.integers(0, 110, (5, 5, 3), np.uint8), (side, side))
    classes, boxes = np.zeros(0, int), np.zeros((0, 4), int)
    for _ in range(5):
        size = (random.uniform(0.16, 0.36) * side * random.choice(np.array(ASPECTS))).astype(int)
        corner, label = random.integers(0, side - size), int(random.integers(len(NAMES)))
        box = np.r_[corner, corner + size]
        if not intersection(boxes, box).any():
            _draw(image, label, box.tolist(), random.permutation([255, *random.integers(60, 256, 2)]).tolist())
            classes, boxes = np.append(classes, label), np.vstack([boxes, box])
    return image, Detections.certain(classes, boxes)


def make_dataset(folder: Path, train: int = 256, val: int = 48, side: int = 320) -> Path:
    """Write the images, their labels and a data YAML, and return its path."""
    output = OutputFolder(folder)
    for seed, (split, count) in enumerate((("train", train), ("val", val))):
        random = np.random.default_rng(seed)
        for index in range(count):
            image, objects = scene(random, side)
            save_image(output, f"images/{split}/{index:03}.jpg", image)
            output.write(f"labels/{split}/{index:03}.txt", label_text(objects, image.shape, scores=False))
    content = {"train": "images/train", "val": "images/val", "names": NAMES}
    return output.write("data.yaml", yaml_text(content, compact=True))


if __name__ == "__main__":
    print(make_dataset(Path(sys.argv[1] if len(sys.argv) > 1 else "shapes")))
