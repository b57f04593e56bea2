"""The files of a detect run."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from asymyolo.detection.prelabels import Prelabels
from asymyolo.detection.sources import Frame, Source
from asymyolo.flags import DetectOptions
from asymyolo.inference.label_files import label_text
from asymyolo.inference.predictor import counted
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import log
from asymyolo.utils.io.atomic import name_file_in_errors
from asymyolo.utils.io.files import csv_text, format_csv_rows, get_csv_prefix, safe_name
from asymyolo.utils.io.images import save_image
from asymyolo.utils.io.output_folder import numbered_name
from asymyolo.utils.pictures.drawing import crop
from asymyolo.utils.secrets import redact, scrub

if TYPE_CHECKING:
    from asymyolo.utils.io.video import VideoWriter

TABLE, SOURCE_LIST, COUNTS = "predictions.csv", "sources.csv", "counts.csv"
COLUMNS = ("Image Name", "Prediction", "Confidence", "Frame", "Time", "xmin", "ymin", "xmax", "ymax", "ID")


class Seen(NamedTuple):
    """A frame that has been looked at."""

    frame: Frame
    image: np.ndarray
    found: Detections  # in whole pixels, as YOLOv5 saves them
    exact: Detections
    picture: np.ndarray  # the image with its boxes, if anything needs them
    summary: str


def _picture_name(source: Source) -> str:
    return source.output.file if source.kind == "image" else source.output.video


def _label_name(frame: Frame) -> str:
    return f"labels/{frame.stem}.txt"


class DetectOutputs(contextlib.ExitStack):
    """Whatever an earlier run left in the folder for the same sources is replaced."""

    def __init__(self, options: DetectOptions, sources: Sequence[Source], names: Mapping[int, str]) -> None:
        super().__init__()
        self.options, self.names = options, names
        self.folder = options.new_folder(source.address for source in sources)
        self.videos: dict[Source, VideoWriter] = {}
        self.open_videos = self.enter_context(contextlib.ExitStack())
        self.crop_counts: Counter[str] = Counter()
        renamed = any(PurePosixPath(source.output.file).name != source.name for source in sources)

        earlier = self._earlier_files(sources)
        pictures = [] if options.nosave else map(_picture_name, sources)
        tables = [*[TABLE] * options.save_csv, *[SOURCE_LIST] * renamed, *[COUNTS] * options.track]
        self.folder.require_free([*pictures, *earlier, *tables])
        self.folder.remove(earlier)
        title = ", ".join(Path(redact(weights)).name for weights in options.weights)
        self.datasets = [
            self.enter_context(Prelabels(self.folder, name, names, title, sources))
            for name in dict.fromkeys(options.save_labels or [])
        ]
        if renamed:
            self.folder.write(
                SOURCE_LIST, csv_text([("Name", "Source"), *((scrub(s.output.file), s.shown) for s in sources)])
            )
        if options.save_txt:
            (self.folder.path / "labels").mkdir(exist_ok=True)
        if options.save_csv:
            self.table = self.enter_context(self.folder.stream(TABLE))
            self.table.write(get_csv_prefix("".join([*names.values(), *(s.output.file for s in sources)])).encode())
            self._add_rows([COLUMNS])

    def _earlier_files(self, sources: Sequence[Source]) -> list[str]:
        """The labels and crops in the folder that this run could write too, or that would pass for its results."""
        still = {source.output.stem for source in sources if source.kind == "image"}
        moving = {source.output.stem for source in sources if source.kind != "image"}
        found = []
        for name in self.folder.names("labels/**/*.txt") if self.options.save_txt else []:
            stem = name.removeprefix("labels/").removesuffix(".txt")
            video, _, frame = stem.rpartition("_")
            if stem in still or (video in moving and frame.isdecimal()):
                found.append(name)
        for name in self.folder.names("crops/*/**/*.jpg") if self.options.save_crop else []:
            stem = name.split("/", 2)[2].removesuffix(".jpg")
            if any(own in still or own in moving for own in (stem, re.sub(r"~\d+$", "", stem))):
                found.append(name)
        return found

    def _add_rows(self, rows: Iterable[Sequence[object]]) -> None:
        with name_file_in_errors(self.folder.path / TABLE):
            self.table.write(format_csv_rows(rows).encode(errors="backslashreplace"))
            self.table.flush()

    def _save_crop(self, image: np.ndarray, name: str, source: Source) -> None:
        first = f"crops/{safe_name(name)}/{source.output.stem}.jpg"
        self.crop_counts[first.casefold()] += 1
        save_image(self.folder, numbered_name(first, self.crop_counts[first.casefold()]), image)

    def save_unordered(self, seen: Seen) -> None:
        """The files that belong to one frame alone. Any thread may write them."""
        options, source = self.options, seen.frame.source
        if options.save_txt and len(seen.found):
            text = label_text(seen.found[::-1], seen.image.shape, options.save_conf, corners=options.save_format == 1)
            self.folder.write(_label_name(seen.frame), text)
        for dataset in self.datasets:
            dataset.add(seen.frame, seen.image, seen.exact)
        if not options.nosave and source.kind == "image":
            save_image(self.folder, _picture_name(source), seen.picture)

    def save_in_order(self, seen: Seen) -> None:
        options, source, worst_first = self.options, seen.frame.source, seen.found[::-1]
        if options.save_csv:
            when = (seen.frame.number, round(seen.frame.seconds, 3)) if seen.frame.number else ("", "")
            self._add_rows(
                (source.output.file, self.names[label], f"{score:.2f}", *when, *map(int, box), number)
                for (box, score, label), number in zip(worst_first, worst_first.known_ids())
            )
        if options.save_crop:
            for box, _, label in worst_first:
                self._save_crop(crop(seen.image, np.array(box)), self.names[label], source)
        if not options.nosave and source.kind != "image":
            video = self.videos.get(source) or self._start_video(source, seen.picture.shape)
            video.add(seen.picture, seen.frame.seconds)

    def save_counts(self, counts: Mapping[str, int]) -> None:
        self.folder.write(COUNTS, csv_text([("Class", "Objects"), *counts.items()]))
        with contextlib.suppress(OSError):  # the terminal may be gone
            log.info(f"Distinct objects: {counted(counts)}")

    def _start_video(self, source: Source, shape: tuple[int, ...]) -> "VideoWriter":
        from asymyolo.utils.io.video import VideoWriter

        if source.kind == "video":  # files come one after another, so the last one is done
            self.open_videos.close()
            self.videos.clear()
        file = self.open_videos.enter_context(self.folder.stream(_picture_name(source)))
        self.videos[source] = self.open_videos.enter_context(contextlib.closing(VideoWriter(file, source.fps, shape)))
        return self.videos[source]
