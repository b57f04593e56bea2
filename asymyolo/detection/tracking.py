"""Following objects from frame to frame, with the `trackers` library's BoT-SORT."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from asymyolo.detection.sources import Frame
from asymyolo.utils.detections import UNTRACKED, Detections
from asymyolo.utils.errors import optional_module
from asymyolo.utils.general import box_area, intersection, iou
from asymyolo.utils.io.images import USUAL_FPS

HIDDEN_SECONDS = 1.5  # for which an object may be out of sight and keep its id
FRAMES_TO_COUNT = 3  # in a row, so that a flicker is not an object
COVERED = 0.4  # of a box, inside a surer one of its class
TWIN_IOU = 0.3  # at which that one's class no longer matters
ON_A_SERVER = ". That adds OpenCV's desktop build; docs/inference.md says how to keep the headless one"


def _clear(found: Detections) -> np.ndarray:
    """The detections that are no part or twin of a surer one. Those would start tracks, or pull one off its course."""
    inside = intersection(found.boxes[:, None], found.boxes) > COVERED * box_area(found.boxes)[:, None]
    alike = (found.classes[:, None] == found.classes) | (iou(found.boxes[:, None], found.boxes) > TWIN_IOU)
    return np.flatnonzero(~np.tril(inside & alike, -1).any(1))


class Tracker:
    """Each video or stream is followed on its own, and still images as one sequence. No two objects share an id.

    Objects are followed whatever their class, so a van that is now a car and now a truck is counted once.
    """

    def __init__(self) -> None:
        self._library = optional_module("trackers", "tracking", "track", ON_A_SERVER)
        self._supervision = optional_module("supervision", "tracking", "track")
        self._sequences: dict[Hashable, Any] = {}
        self._ids: dict[tuple[Hashable, int], int] = {}
        self._votes: dict[int, Counter[int]] = defaultdict(Counter)  # for each id, its scores summed by class

    def _start(self, fps: float) -> Any:
        return self._library.BoTSORTTracker(
            lost_track_buffer=round(30 * HIDDEN_SECONDS),  # which it states for 30 frames a second
            frame_rate=fps,
            minimum_consecutive_frames=FRAMES_TO_COUNT,
            minimum_iou_threshold_first_assoc=0.1,
            instant_first_frame_activation=False,
            enable_cmc=False,  # following the camera would cost more than the detection
        )

    def __call__(self, frame: Frame, found: Detections) -> Detections:
        """The same detections, with ids. Frames must come in order."""
        sequence = None if frame.source.kind == "image" else frame.source
        if sequence not in self._sequences:
            self._sequences[sequence] = self._start(frame.source.fps or USUAL_FPS)
        # It gets no scores: each has passed the user's threshold, and models differ in how high theirs run.
        clear = _clear(found)
        given = self._supervision.Detections(found.boxes[clear], data={"at": clear})
        followed, ids = self._sequences[sequence].update(given), np.full(len(found), UNTRACKED)
        for at, own in zip(followed.data.get("at", ()), followed.tracker_id.tolist()):
            if own >= 0:
                ids[at] = number = self._ids.setdefault((sequence, own), len(self._ids) + 1)
                self._votes[number][int(found.classes[at])] += found.scores[at]
        return replace(found, ids=ids)

    def counts(self, names: Mapping[int, str]) -> dict[str, int]:
        """The distinct objects so far, each in the class that it was mostly seen as."""
        return dict(Counter(names[votes.most_common(1)[0][0]] for votes in self._votes.values()).most_common())
