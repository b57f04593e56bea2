"""What the Python API returns, with YOLOv5's attributes and methods. Torch is imported only if a tensor is read."""

import base64
import copy
import html
import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np
from PIL import Image

from asymyolo.inference.label_files import label_text
from asymyolo.inference.predictor import count_line, speed_line
from asymyolo.utils.augmentations import resize
from asymyolo.utils.detections import UNTRACKED, Detections
from asymyolo.utils.errors import UserError, install_advice, log, nearest
from asymyolo.utils.general import xyxy2xywh
from asymyolo.utils.io.files import safe_name
from asymyolo.utils.io.images import encode_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.pictures.drawing import crop, draw_detections

FORMS = ("xyxy", "xywh", "xyxyn", "xywhn")
CORNERS, CENTRES = ["xmin", "ymin", "xmax", "ymax"], ["xcenter", "ycenter", "width", "height"]


NOTEBOOK_IMAGES, NOTEBOOK_SIDE = 16, 960  # the most that a notebook shows unasked, and how large


class _HostArray(np.ndarray):
    """In a tensor's place where torch is not installed, with the two methods that scripts call to leave torch."""

    def cpu(self) -> "_HostArray":
        return self

    def numpy(self) -> np.ndarray:
        return np.asarray(self)


def _tensor(values: np.ndarray) -> Any:
    if not find_spec("torch"):
        return values.view(_HostArray)
    import torch

    return torch.from_numpy(values)


class Results:
    """What was found in each of a call's images."""

    # In a stream's results:
    source: str | None = None
    frame = 0  # from 1; 0 for a still image
    time = 0.0  # seconds from the first frame

    def __init__(
        self,
        images: list[np.ndarray],
        found: list[Detections],
        files: list[str],
        names: Mapping[int, str],
        t: tuple[float, ...],
        s: tuple[int, ...],
    ) -> None:
        self._images, self._found, self.files, self.names, self.t, self.s = images, found, files, names, t, s
        self.n = len(images)

    @cached_property
    def rows(self) -> list[np.ndarray]:
        """For each image, an array of x1, y1, x2, y2, score, class, then any keypoint's x and y."""
        return [found.to_rows(keypoints=True) for found in self._found]

    @cached_property
    def ims(self) -> list[np.ndarray]:
        """RGB."""
        return [cv2.cvtColor(image, cv2.COLOR_BGR2RGB) for image in self._images]

    @cached_property
    def pred(self) -> Any:
        return self._tensors("xyxy")

    @cached_property
    def xyxy(self) -> Any:
        return self.pred

    @cached_property
    def xywh(self) -> Any:
        return self._tensors("xywh")

    @cached_property
    def xyxyn(self) -> Any:
        return self._tensors("xyxyn")

    @cached_property
    def xywhn(self) -> Any:
        return self._tensors("xywhn")

    def _current(self) -> list[Detections]:
        """Scripts filter `pred` or `xyxy` in place, and expect pictures and tables to follow."""
        if "pred" not in vars(self):
            return self._found
        current = [Detections.from_rows(np.asarray(rows)) for rows in self.pred]
        for at, (now, before) in enumerate(zip(current, self._found)):
            if before.ids is not None:
                ids = dict(zip(map(tuple, before.to_rows().tolist()), before.ids.tolist()))
                current[at] = replace(
                    now, ids=np.array([ids.get(tuple(row), UNTRACKED) for row in now.to_rows().tolist()], int)
                )
        return current

    @property
    def ids(self) -> list[list[int | None]]:
        """For each image, each detection's id from the tracker, or None."""
        return [found.known_ids() for found in self._current()]

    def _in_form(self, form: str) -> list[Detections]:
        """With boxes as one of FORMS has them."""
        converted = []
        for found, image in zip(self._current(), self._images):
            boxes = xyxy2xywh(found.boxes) if "wh" in form else found.boxes
            sides = np.array(image.shape[1::-1] * 2, np.float32)
            converted.append(replace(found, boxes=boxes / sides if form.endswith("n") else boxes))
        return converted

    def _tensors(self, form: str) -> list[Any]:
        return [_tensor(found.to_rows()) for found in self._in_form(form)]

    def _columns(self, found: Detections, form: str) -> dict[str, Any]:
        edges = dict(zip(CENTRES if "wh" in form else CORNERS, found.boxes.astype(float).T))
        names = [self.names[label] for label in found.classes.tolist()]
        ids = {} if found.ids is None else {"id": found.known_ids()}
        return edges | {"confidence": found.scores.astype(float), "class": found.classes, "name": names} | ids

    def records(self, form: str = "xyxy") -> list[list[dict[str, Any]]]:
        """For each image, each detection as plain values, under the names that `pandas()` gives them."""
        if form not in FORMS:
            raise UserError(f"unknown form '{form}'; {nearest(form, FORMS)}")
        each = (self._columns(found, form) for found in self._in_form(form))
        plain = (
            {key: own if isinstance(own, list) else own.tolist() for key, own in columns.items()} for columns in each
        )
        return [[dict(zip(columns, row)) for row in zip(*columns.values())] for columns in plain]

    def to_json(self, form: str = "xyxy") -> str:
        """A list with an entry for each image: its file, width, height and detections, and in a video its frame."""
        when = {"frame": self.frame, "time": self.time} if self.frame else {}
        return json.dumps(
            [
                {"file": file, "width": image.shape[1], "height": image.shape[0], **when, "detections": records}
                for file, image, records in zip(self.files, self._images, self.records(form))
            ]
        )

    def save_txt(
        self, save_conf: bool = False, save_dir: str | Path = "runs/detect/exp", exist_ok: bool = False
    ) -> Path:
        """Save YOLO label files under labels/; an empty one for an image with nothing in it. They replace nothing."""
        folder = OutputFolder.numbered(Path(save_dir), lambda _: exist_ok)
        for image, found, file in zip(self._images, self._current(), self.files):
            folder.add(f"labels/{PurePosixPath(file).with_suffix('.txt')}", label_text(found, image.shape, save_conf))
        return folder.path

    def pandas(self) -> "Results":
        """A copy in which `xyxy` and the other forms are data frames."""
        with install_advice():
            import pandas

        def table(found: Detections, form: str) -> Any:
            return pandas.DataFrame(self._columns(found, form))

        tables = copy.copy(self)
        vars(tables).update({form: [table(found, form) for found in self._in_form(form)] for form in FORMS})
        return tables

    def tolist(self) -> list["Results"]:
        """One result for each image."""
        each = zip(self._images, self._current(), self.files)
        return [Results([image], [found], [file], self.names, self.t, self.s) for image, found, file in each]

    def _pictures(self, labels: bool) -> list[np.ndarray]:
        return [
            draw_detections(image.copy(), found, self.names, max(2, round(sum(image.shape[:2]) / 700)), labels)
            for image, found in zip(self._images, self._current())
        ]

    def render(self, labels: bool = True) -> list[np.ndarray]:
        """Draw the boxes on `ims`, and return them."""
        self.ims = [cv2.cvtColor(picture, cv2.COLOR_BGR2RGB) for picture in self._pictures(labels)]
        return self.ims

    def _html(self, labels: bool, most: int | None = None) -> str:
        figures = []
        for one in self.tolist()[:most]:
            (picture,), caption = (
                one._pictures(labels),
                html.escape(f"{one.files[0]}: {count_line(one._found[0], self.names)}"),
            )
            gain = min(NOTEBOOK_SIDE / max(picture.shape), 1)
            small = resize(picture, [max(round(side * gain), 1) for side in picture.shape[:2]], cv2.INTER_AREA)
            source = f"data:image/jpeg;base64,{base64.b64encode(encode_image('.jpg', small)).decode()}"
            figures.append(f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>')
        return "".join(figures) + f"<p>and {self.n - len(figures)} more; show() has them all</p>" * (
            len(figures) < self.n
        )

    def _repr_html_(self) -> str:
        return self._html(True, NOTEBOOK_IMAGES)

    def show(self, labels: bool = True) -> None:
        """In the notebook, if this is one, or else in the system's viewer."""
        if (ipython := sys.modules.get("IPython")) and hasattr(ipython.get_ipython(), "kernel"):
            return ipython.display.display({"text/html": self._html(labels)}, raw=True)
        for picture, file in zip(self._pictures(labels), self.files):
            Image.fromarray(picture[..., ::-1]).show(file)

    def save(self, labels: bool = True, save_dir: str | Path = "runs/detect/exp", exist_ok: bool = False) -> Path:
        """Save the pictures. In a folder that is reused, they are numbered on, and replace nothing."""
        folder = OutputFolder.numbered(Path(save_dir), lambda _: exist_ok)
        for picture, file in zip(self._pictures(labels), self.files):
            folder.add(file, encode_image(file, picture))
        log.info(f"Saved {self.n} image{'s' * (self.n > 1)} to {folder.path}")
        return folder.path

    def crop(
        self, save: bool = True, save_dir: str | Path = "runs/detect/exp", exist_ok: bool = False
    ) -> list[dict[str, Any]]:
        """Each detection's box, conf, cls, label and im, its part of the image in RGB."""
        folder = OutputFolder.numbered(Path(save_dir), lambda _: exist_ok) if save else None
        crops = []
        for image, found, file in zip(self._images, self._current(), self.files):
            for box, score, label in found[::-1]:
                part, name = crop(image, np.array(box)), self.names[label]
                *corners, conf, cls = _tensor(np.array([*box, score, label], np.float32))
                rgb = part[..., ::-1].copy()
                crops.append({"box": corners, "conf": conf, "cls": cls, "label": f"{name} {score:.2f}", "im": rgb})
                if folder:
                    folder.add(f"crops/{safe_name(name)}/{file}", encode_image(file, part))
        return crops

    def print(self) -> None:
        log.info(str(self))

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        lines = [
            f"image {index}/{self.n}: {image.shape[0]}x{image.shape[1]} {count_line(found, self.names)}"
            for index, (image, found) in enumerate(zip(self._images, self._current()), start=1)
        ]
        return "\n".join([*lines, speed_line(self.t, self.s)])
