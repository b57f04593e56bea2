"""`--save-labels`: detections as a dataset, laid out as the labelling tools import it."""

import contextlib
import json
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from asymyolo import __version__
from asymyolo.detection.sources import Frame, Source
from asymyolo.inference.label_files import label_text
from asymyolo.utils.datasets.model_labels import DATASET_PREFIX, MARKER
from asymyolo.utils.datasets.voc import CORNERS
from asymyolo.utils.detections import Detections
from asymyolo.utils.general import box_area
from asymyolo.utils.io.cache import digest
from asymyolo.utils.io.images import encode_image
from asymyolo.utils.io.output_folder import OutputFolder

Files = Iterator[tuple[str, str]]  # names below the dataset's folder, with their text


class Labelled(NamedTuple):
    stem: str  # may start with folders
    file: str  # the same, with the image's suffix
    height: int
    width: int
    found: Detections


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


class Writer(ABC):
    images: str  # the folder that holds them

    def __init__(self, names: Sequence[str], origin: str) -> None:
        """`origin` says that a model made the labels."""
        self.names, self.origin = names, origin

    def of_image(self, image: Labelled) -> Files:
        yield from ()

    @abstractmethod
    def of_all(self, images: Sequence[Labelled]) -> Files: ...


class Coco(Writer):
    images = "images/default"

    def of_all(self, images: Sequence[Labelled]) -> Files:
        entries, annotations = [], list[dict[str, object]]()
        for number, image in enumerate(images, start=1):
            entries.append({"id": number, "file_name": image.file, "width": image.width, "height": image.height})
            for (left, top, right, bottom), score, label in image.found:
                box = [round(value, 3) for value in (left, top, right - left, bottom - top)]
                place = {"bbox": box, "area": round(box[2] * box[3], 3), "segmentation": [], "iscrowd": 0}
                whose = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                annotations.append(whose | place | {"score": round(score, 5)})
        categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(self.names, 1)]
        document = {"info": {"description": self.origin}, "licenses": [], "categories": categories}
        yield (
            "annotations/instances_default.json",
            json.dumps(document | {"images": entries, "annotations": annotations}),
        )


class Voc(Writer):
    images = "JPEGImages"

    def of_image(self, image: Labelled) -> Files:
        def element(tag: str, content: object) -> ElementTree.Element:
            node = ElementTree.Element(tag)
            if isinstance(content, dict):
                node.extend(element(*child) for child in content.items())
            else:
                node.text = re.sub("[\0-\x08\x0b-\x1f\ud800-\udfff]", "_", str(content))  # which XML cannot hold
            return node

        size = {"width": image.width, "height": image.height, "depth": 3}
        heading = {"filename": image.file, "source": {"annotation": self.origin}, "size": size, "segmented": 0}
        document = element("annotation", heading)
        for box, _, label in image.found:
            corners = {corner: round(value, 3) for corner, value in zip(CORNERS, box)}
            flags = dict.fromkeys(("truncated", "occluded", "difficult"), 0)
            document.append(element("object", {"name": self.names[label], **flags, "bndbox": corners}))
        ElementTree.indent(document)
        yield f"Annotations/{image.stem}.xml", ElementTree.tostring(document, "unicode") + "\n"

    def of_all(self, images: Sequence[Labelled]) -> Files:
        yield "ImageSets/Main/default.txt", _lines([image.stem for image in images])
        yield "labelmap.txt", _lines(["# label:color_rgb:parts:actions", *(f"{name}:::" for name in self.names)])


class Yolo(Writer):
    """As Label Studio has it."""

    images, labels = "images", "labels"

    def of_image(self, image: Labelled) -> Files:
        yield f"{self.labels}/{image.stem}.txt", label_text(image.found, (image.height, image.width), scores=False)

    def of_all(self, images: Sequence[Labelled]) -> Files:
        yield "classes.txt", _lines(self.names)
        categories = [{"id": number, "name": name} for number, name in enumerate(self.names)]
        yield "notes.json", json.dumps({"categories": categories, "info": {"contributor": self.origin}})


class Darknet(Yolo):
    """As CVAT's "YOLO 1.1" has it."""

    images = labels = "obj_train_data"

    def of_all(self, images: Sequence[Labelled]) -> Files:
        yield "obj.names", _lines(self.names)
        yield (
            "obj.data",
            _lines([f"# {self.origin}", f"classes = {len(self.names)}", "names = obj.names", "train = train.txt"]),
        )
        yield "train.txt", _lines([f"{self.images}/{image.file}" for image in images])


WRITERS: dict[str, type[Writer]] = {"coco": Coco, "voc": Voc, "yolo": Yolo, "darknet": Darknet}


def _identify_file(source: Source) -> tuple[str, int]:
    return source.output.file, os.path.getsize(source.address) if os.path.isfile(source.address) else 0


def _open_dataset_directory(run_directory: OutputFolder, kind: str, sources_digest: str) -> OutputFolder:
    """Return the first of dataset-KIND, dataset-KIND2, ... that does not exist or was made from the same sources."""

    def is_reusable(path: Path) -> bool:
        return not path.exists() or ((path / MARKER).is_file() and (path / MARKER).read_text() == sources_digest)

    names = (f"{DATASET_PREFIX}{kind}{number if number > 1 else ''}" for number in count(1))
    return run_directory.open_subdirectory(next(name for name in names if is_reusable(run_directory.path / name)))


class Prelabels(contextlib.AbstractContextManager):
    """One dataset in a run's folder. It replaces one from the same sources, unless that has been corrected since."""

    def __init__(
        self, run_directory: OutputFolder, kind: str, names: Mapping[int, str], weights: str, sources: Sequence[Source]
    ) -> None:
        # Two recordings of one stream have different frames, so a stream is never the same source twice.
        identities = [uuid.uuid4() if source.kind == "stream" else _identify_file(source) for source in sources]
        sources_digest = digest(identities)
        self.folder = folder = _open_dataset_directory(run_directory, kind, sources_digest)
        one_line = [" ".join(name.split()) or str(number) for number, name in sorted(names.items())]
        self.writer = WRITERS[kind](
            one_line, " ".join(f"model-labelled by asymyolo {__version__} with {weights}".split())
        )
        self.images: list[Labelled] = []
        folder.require_free(earlier := folder.names())
        folder.remove(earlier)
        folder.write(MARKER, sources_digest)

    def _write(self, files: Files) -> None:
        for name, text in files:
            self.folder.write(name, text)

    def add(self, frame: Frame, image: np.ndarray, found: Detections) -> None:
        """A still image is copied as it is. Any thread may call this."""
        file = frame.stem + (".jpg" if frame.number else PurePosixPath(frame.source.output.file).suffix)
        content = encode_image(file, image) if frame.number else Path(frame.source.address).read_bytes()
        self.folder.write(f"{self.writer.images}/{file}", content)
        has_area = box_area(found.boxes) > 0  # a box in the padding is clipped to nothing
        self.images.append(
            labelled := Labelled(frame.stem, file, image.shape[0], image.shape[1], replace(found[has_area], ids=None))
        )
        self._write(self.writer.of_image(labelled))

    def __exit__(self, *_: object) -> None:
        """Also after Ctrl-C, which is how a stream ends."""
        self._write(self.writer.of_all(sorted(self.images, key=lambda image: image.stem)))
