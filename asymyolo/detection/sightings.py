"""From sources to each frame's detections, in order, for detect.py and the API. Threads work on several at once."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np

from asymyolo.detection.sources import Frame, Source, video_frames
from asymyolo.detection.tracking import Tracker
from asymyolo.inference.predictor import Predictor
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.parallel import ordered_map

FRAMES_AT_ONCE = 8  # on a device that batches well
T = TypeVar("T")


class Sighting(NamedTuple):
    frame: Frame
    image: np.ndarray
    found: Detections
    shape: Shape  # of the network's input
    seconds: float  # that it took


def one_at_a_time(sources: Sequence[Source]) -> bool:
    return all(source.kind == "stream" for source in sources) or (len(sources), sources[0].kind) == (1, "image")


def _read(frame: Frame | UserError) -> tuple[Frame, np.ndarray] | UserError:
    if isinstance(frame, UserError):
        return frame
    try:
        return frame, read_image(frame.source.address) if frame.image is None else frame.image
    except ImageError as error:
        return error


def _look(predictor: Predictor, frames: Sequence[Frame | UserError]) -> list[Sighting | UserError]:
    """Only images with the same input shape share a batch, so that batching changes no result."""
    results: dict[int, Sighting | UserError] = {}
    by_shape = defaultdict(list)
    for at, read in enumerate(map(_read, frames)):
        if isinstance(read, UserError):
            results[at] = read
        else:
            by_shape[predictor.input_shape([read[1].shape])].append((at, *read))
    for alike in by_shape.values():
        start = time.perf_counter()
        each, shape = predictor([image for _, _, image in alike])
        seconds = (time.perf_counter() - start) / len(alike)
        results |= {at: Sighting(frame, image, found, shape, seconds) for (at, frame, image), found in zip(alike, each)}
    return [results[at] for at in range(len(frames))]


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def sightings(
    sources: Sequence[Source], predictor: Predictor, stride: int, tracker: Tracker | None, then: Callable[[Sighting], T]
) -> Generator[T | UserError, None, None]:
    """What `then` makes of each frame. A source that cannot be read gives its error as a value, and the others go on.

    Files come first, several frames at a time; then streams, one frame at a time so that none is stale.
    """

    def finish(one: Sighting | UserError) -> T | UserError:
        if isinstance(one, UserError):
            return one
        return then(one._replace(found=tracker(one.frame, one.found)) if tracker else one)

    files = [source for source in sources if source.kind != "stream"]
    frames = chain.from_iterable([Frame(one)] if one.kind == "image" else video_frames(one, stride) for one in files)
    batches = _batches(frames, predictor.models.runners[0].group_size(1 if predictor.tile else FRAMES_AT_ONCE))
    threads = 0 if one_at_a_time(sources) else predictor.models.workers
    if tracker:  # it needs the frames in order, so what follows it is not done by the threads
        for looked in ordered_map(lambda batch: _look(predictor, batch), batches, threads):
            yield from map(finish, looked)
    else:
        for finished in ordered_map(lambda batch: list(map(finish, _look(predictor, batch))), batches, threads):
            yield from finished
    if streams := [source for source in sources if source.kind == "stream"]:
        from asymyolo.detection.streams import live_frames

        yield from (finish(_look(predictor, [frame])[0]) for frame in live_frames(streams, stride))
