"""The Python API: a model that takes images as people have them."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from asymyolo.detection.results_stream import Stream
from asymyolo.detection.sources import detect_media_kind
from asymyolo.flags import AUTO
from asymyolo.inference.class_choices import on_top_of
from asymyolo.inference.given_images import given_image
from asymyolo.inference.predictor import DETECTION_NMS, Predictor
from asymyolo.inference.results import Results
from asymyolo.inference.settings import Settings
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.opening import open_runner
from asymyolo.utils import limits
from asymyolo.utils.arrays import is_tensor
from asymyolo.utils.errors import UserError, memory_advice, nearest
from asymyolo.utils.io.images import VIDEO_SUFFIXES
from asymyolo.utils.parallel import cores, ordered_map
from asymyolo.utils.secrets import is_url, note_secrets, redact

SETTINGS = ("size", "conf", "iou", "classes", "agnostic", "multi_label", "max_det", "tile", "nms_mode", "augment")
DEPENDENT = {"conf", "iou", "max_det"}  # unless the user sets these, they follow from `tile` and `augment`


def _is_many(source: Any) -> bool:
    """A folder, a glob or a video. A GIF is an image here, as it is to YOLOv5's API."""
    if not isinstance(source, str | Path):
        return False
    text = os.path.expanduser(source)
    is_video = redact(text).partition("?")[0].lower().endswith(tuple(set(VIDEO_SUFFIXES) - {".gif"}))
    if is_url(text):
        return is_video or text.lower().startswith(("rtsp", "rtmp"))
    is_video = is_video or (not text.lower().endswith(".gif") and detect_media_kind(text) == "video")
    return is_video or os.path.isdir(text) or (glob.has_magic(text) and not os.path.exists(text))


class Detector:
    """Call it on images. The settings below may be given to `load`, set at any time, or given for one call."""

    size: int | Sequence[int] | None = None  # by default the one that it was trained at
    classes: Sequence[int | str] | None = None
    agnostic = False
    multi_label = False
    max_det = 1000
    augment = False
    amp = False  # float16, on a GPU; not for one call
    cuda_graphs = True  # replay CUDA graphs for input shapes that recur; only for `load`
    tile: int | bool | None = None  # a tile's side in image pixels; True for the input size, False for no tiles
    nms_mode = "auto"
    _names: dict[int, str]

    def __init__(self, weights: Any, device: object = "", cfg: str | Path | None = None, **settings: Any) -> None:
        _require_known(settings, (*SETTINGS, "amp", "cuda_graphs"))
        vars(self).update(settings)
        self._weights, self._cfg = [weights] if isinstance(weights, str | Path) else list(weights), cfg
        self.to(device)
        self.names, self.stride = self._models.class_names(None), self._models.stride
        self._usual = Settings(tile=_tile(self.tile)).nms(self._models, DETECTION_NMS, self.names)
        self._settings({}).nms(self._models, DETECTION_NMS, self.names)  # refuses a bad one now
        self._cap_reported = False

    @property
    def conf(self) -> Any:
        """A number, "auto", or {class: number}. Until they are set, this and `iou` are the model's own."""
        return vars(self).get("conf", self._usual.conf)

    @conf.setter
    def conf(self, conf: Any) -> None:
        vars(self)["conf"] = conf

    @property
    def iou(self) -> Any:
        return vars(self).get("iou", self._usual.iou)

    @iou.setter
    def iou(self, iou: Any) -> None:
        vars(self)["iou"] = iou

    @property
    def names(self) -> dict[int, str]:
        return self._names

    @names.setter
    def names(self, names: Mapping[int, str] | Sequence[str]) -> None:
        renamed = dict(names) if isinstance(names, Mapping) else dict(enumerate(names))
        if missing := getattr(self, "_names", {}).keys() - renamed.keys():
            raise UserError(f"names has none for class {min(missing)}; this model has {len(self._names)} classes")
        self._names = renamed

    def to(self, device: object) -> Self:
        self._device, self._half = device, self.amp
        runners = [
            open_runner(path, device, self.amp, cfg=self._cfg, alone=True, cuda_graphs=self.cuda_graphs)
            for path in self._weights
        ]
        self._models = Ensemble(runners)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int = 0) -> Self:
        return self.to(device)

    def half(self) -> Self:
        self.amp = True
        return self

    def float(self) -> Self:
        self.amp = False
        return self

    def eval(self) -> Self:
        """A detector is always in evaluation mode. Scripts written for a torch module call this."""
        return self

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        """Those of one call. The detector is not changed, so calls from several threads do not disturb each other."""
        _require_known(given, SETTINGS)
        given = {name: value for name, value in given.items() if value is not None or name in ("classes", "tile")}
        own = SimpleNamespace(**{name: given.get(name, getattr(self, name)) for name in SETTINGS})
        own.conf = on_top_of(self.conf, given["conf"]) if "conf" in given else self.conf
        sides = [] if own.size is None else [int(side) for side in np.atleast_1d(own.size)]
        if not (0 <= own.iou <= 1 and min([own.max_det, *sides]) >= 1):
            raise UserError(f"iou ({own.iou}) must be from 0 to 1, and max_det and size above 0")
        if own.nms_mode not in ("auto", "single") or not (own.tile in (None, False, True) or own.tile >= 32):
            raise UserError(f"nms_mode ({own.nms_mode}) must be auto or single, and tile ({own.tile}) 32 or more")
        limits.require_within(max(sides, default=0), limits.INPUT_SIDE, "size")
        unset: dict[str, Any] = dict.fromkeys(DEPENDENT - given.keys() - vars(self).keys())
        return replace(Settings(**vars(own) | unset), size=sides or None, tile=_tile(own.tile))

    def _in_precision(self) -> Ensemble:
        if self.amp != self._half:
            self.to(self._device)
        return self._models

    def stream(self, source: str | Path | int, track: bool = False, vid_stride: int = 1, **settings: Any) -> Stream:
        """Results for anything that detect.py's --source takes, lazily. With `track` they have ids."""
        models, own, names = self._in_precision(), self._settings(settings), self.names
        if not (isinstance(vid_stride, int) and vid_stride >= 1):
            raise UserError(f"vid_stride ({vid_stride}) must be a whole number of 1 or more")
        note_secrets(str(source))
        return Stream(
            str(source),
            lambda alone: Predictor(models if alone else models.shared(), own, names=names),
            vid_stride,
            track,
        )

    def __call__(
        self, ims: Any, size: int | Sequence[int] | None = None, augment: bool | None = None, **settings: Any
    ) -> Any:
        """`Results` for an image or a list of them, and a `Stream` for a folder, a glob or a video.

        A tensor is taken as the network's input, and gives its output.
        """
        settings |= {"size": size, "augment": augment}
        if _is_many(ims):
            return self.stream(ims, **settings)
        if settings.pop("track", False):
            raise UserError("tracking is for a video, a stream or a folder of frames")
        models, own = self._in_precision(), self._settings(settings)
        if is_tensor(ims):
            return models.decoded(ims, own.augment)
        items = ims if isinstance(ims, list | tuple) else [ims]
        if not items:
            raise UserError("no images were given")
        if many := next(filter(_is_many, items), None):
            raise UserError(f"{many} is a folder or a video; give it alone, and not in a list")
        # A PIL image or an open file that is in the list twice must not be read by two threads.
        threads = cores() if len(items) > 1 and len(set(map(id, items))) == len(items) else 0
        images, files = zip(*ordered_map(lambda at: given_image(items[at], at), range(len(items)), threads))
        predictor = Predictor(models, own, names=self.names)
        with memory_advice("size, or the number of images in a call"):
            found, shape = predictor(images)
        if predictor.reached_cap and not self._cap_reported:
            predictor.report_cap()
            self._cap_reported = True
        times = predictor.clock.milliseconds(len(images))
        return Results(list(images), found, list(files), self.names, times, (len(images), 3, *shape))


def _require_known(settings: Iterable[str], known: Sequence[str]) -> None:
    for name in settings:
        if name not in known:
            raise UserError(f"unknown setting '{name}'; {nearest(name, known)}")


def _tile(given: int | bool | None) -> int | None:
    return None if given is None else AUTO if given is True else int(given)
