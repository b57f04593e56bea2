"""Cameras, network streams and the screen. Each is read by its own thread, and only its newest frame is kept."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import cv2
import numpy as np

from asymyolo.detection.sources import Frame, Source, is_screen
from asymyolo.utils.errors import UserError, first_line, log
from asymyolo.utils.io.images import USUAL_FPS, from_pillow
from asymyolo.utils.io.video import VideoError, VideoReader
from asymyolo.utils.secrets import split_login

RECONNECT_SECONDS = 30.0  # a stream that is silent for longer has ended
TIMEOUT_SECONDS = 10.0


def _screen_images(text: str) -> Iterator[np.ndarray]:
    from PIL import ImageGrab

    numbers = text.split()[1:]
    if len(numbers) % 4 == 1 and numbers[0] == "0":  # YOLOv5's number for the whole desktop
        numbers = numbers[1:]
    if len(numbers) not in (0, 4) or not all(number.isdecimal() for number in numbers):
        raise UserError(f"--source '{text}': expected 'screen' or 'screen LEFT TOP WIDTH HEIGHT'")
    left, top, width, height = map(int, numbers or "0000")
    while True:
        try:
            yield from_pillow(
                ImageGrab.grab((left, top, left + width, top + height) if numbers else None, all_screens=True)
            )
        except OSError as error:
            raise UserError(f"cannot capture the screen: {first_line(error)}") from error
        time.sleep(1 / 30)


class _Reader(threading.Thread):
    def __init__(self, source: Source, stride: int, changed: threading.Condition) -> None:
        super().__init__(daemon=True)
        self.source, self.stride, self.changed = source, stride, changed
        self.newest: tuple[np.ndarray, float] | None = None
        self.given, self.done = 0, False
        self.error: Exception | None = None
        self.stop = threading.Event()
        source.fps = USUAL_FPS / stride
        # Opened by the thread that makes the reader: macOS asks for leave to use a camera only on the main thread.
        self.camera = cv2.VideoCapture(int(source.address)) if source.address.isdecimal() else None

    def _camera_images(self, camera: cv2.VideoCapture) -> Iterator[np.ndarray]:
        if not camera.isOpened():
            camera.open(int(self.source.address))
        fps = camera.get(cv2.CAP_PROP_FPS)
        self.source.fps = (fps if 0 < fps <= 1000 else USUAL_FPS) / self.stride
        try:
            while (read := camera.read())[0]:
                yield read[1]
        finally:
            camera.release()

    def _network_images(self) -> Iterator[np.ndarray]:
        login, address = split_login(self.source.address)
        if login:  # FFmpeg takes a / ? or # in a password only when it is escaped
            address = address.replace("://", f"://{quote(login, safe=':%')}@", 1)
        with contextlib.suppress(VideoError), contextlib.closing(VideoReader(address, "", TIMEOUT_SECONDS)) as video:
            self.source.fps = video.fps / self.stride
            yield from (frame.image for frame in video.frames())
            if video.is_recording:
                self.stop.set()

    def _connection(self) -> Iterator[np.ndarray]:
        if self.camera is not None:
            return self._camera_images(self.camera)
        return _screen_images(self.source.address) if is_screen(self.source.address) else self._network_images()

    def _follow(self) -> None:
        count, first, last = 0, 0.0, 0.0
        while not self.stop.is_set():
            before = count
            for image in self._connection():
                last = time.monotonic()
                first = first or last
                if count % self.stride == 0:
                    with self.changed:
                        self.newest = image, last - first
                        self.changed.notify()
                count += 1
                if self.stop.is_set():
                    return
            if not count:
                kind = "camera" if self.source.address.isdecimal() else "stream"
                raise UserError(f"cannot read {kind} {self.source.shown}")
            if self.stop.is_set():
                return
            if count > before:
                log.warning(f"{self.source.shown} dropped; reconnecting for up to {RECONNECT_SECONDS:.0f} s")
            if time.monotonic() - last > RECONNECT_SECONDS:
                return
            self.stop.wait(0.5)

    def run(self) -> None:
        try:
            self._follow()
        except Exception as error:  # raised again by the thread that takes the frames
            self.error = error
        with self.changed:
            self.done = True
            self.changed.notify()


def live_frames(sources: Sequence[Source], stride: int) -> Iterator[Frame]:
    """The streams' frames in turn, each at most once, until all have ended."""
    changed = threading.Condition()
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # it is noisy about a camera that is not there
    readers = [_Reader(source, stride, changed) for source in sources]
    for reader in readers:
        reader.start()
    try:
        while not all(reader.done and not reader.newest and not reader.error for reader in readers):
            with changed:
                changed.wait_for(lambda: any(reader.newest for reader in readers), timeout=0.2)
            for reader in readers:
                with changed:
                    newest, reader.newest = reader.newest, None
                if reader.error:
                    raise reader.error
                if newest:
                    reader.given += 1
                    yield Frame(reader.source, reader.given, *newest)
    finally:
        for reader in readers:
            reader.stop.set()
        for reader in readers:
            reader.join(TIMEOUT_SECONDS)  # a thread left inside the decoder would crash the interpreter's exit
