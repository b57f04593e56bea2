"""Video that is damaged, oddly named or oddly shaped, and saved video that must play whatever happens."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import detect
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import read_image
from tests.browser import browser_page
from tests.helpers import ROOT, SHARED, QuietHandler, files, flags, needs_data, python, serve, write_video

PLAY_TO_THE_END = """async () => {
    const video = document.querySelector("video");
    video.playbackRate = 16;
    await new Promise((done, fail) => { video.onended = done; video.onerror = fail; video.play().catch(fail); });
    return [video.videoWidth, video.currentTime];
}"""


@pytest.fixture
def settings(weights, tmp_path):
    return {"weights": weights, "imgsz": 96, "project": tmp_path / "runs"}


def played_in_chromium(path):
    """Its width, and for how many seconds it played."""
    (path.parent / "index.html").write_text(f'<video muted src="{path.name}"></video>')
    with serve(path.parent) as address, browser_page() as page:
        page.goto(address)
        return page.evaluate(PLAY_TO_THE_END)


def read_back(path):
    capture = cv2.VideoCapture(str(path))
    return list(iter(lambda: (lambda ok, frame: [frame] if ok else None)(*capture.read()), None))


def test_a_saved_video_plays_in_chromium_with_its_colours(settings, tmp_path):
    frame = np.full((71, 97, 3), (200, 60, 20), np.uint8)
    folder = detect.run(source=write_video(tmp_path / "a.avi", [frame] * 20), conf_thres=1, **settings)
    width, seconds = played_in_chromium(folder / "a.mp4")
    assert abs(width - 97) <= 1 and seconds == pytest.approx(2, abs=0.05)
    assert abs(read_back(folder / "a.mp4")[-1][0].astype(int) - (200, 60, 20)).max() <= 6


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_all_but_the_last_seconds_play_after_a_kill(settings, photo, tmp_path, ending):
    source = write_video(tmp_path / "a.avi", [read_image(photo)] * 3000)
    command = [sys.executable, "detect.py", *flags(source=source, **settings)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "(60/" in line)
        process.send_signal(ending)
        seen = 60 + process.communicate()[0].count("video 1/1")
    frames = len(read_back(tmp_path / "runs/exp/a.mp4"))
    assert seen < 3000 and frames >= seen - 12
    assert played_in_chromium(tmp_path / "runs/exp/a.mp4")[1] == pytest.approx(frames / 10, abs=0.2)


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit to stand in for a full disk")
def test_a_full_disk_is_an_error_and_the_start_still_plays(settings, photo, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (150, 96, 96, 3), np.uint8)
    arguments = flags(source=write_video(tmp_path / "a.avi", noise), **settings)
    done = python("detect.py", *arguments, ok=False, prefix=["prlimit", "--fsize=300000"])
    assert "cannot write" in done.stderr and "a.mp4" in done.stderr and "Results saved" not in done.stdout
    assert 10 <= len(read_back(tmp_path / "runs/exp/a.mp4")) < 150


@needs_data
def test_damage_is_read_past_and_named(settings, tmp_path):
    content = bytearray((SHARED / "car-detection.mp4").read_bytes())
    content[len(content) // 5 : len(content) // 5 + 30_000] = bytes(30_000)
    (tmp_path / "cars.mp4").write_bytes(content)
    done = python("detect.py", *flags(source=tmp_path / "cars.mp4", **settings), ok=False)
    read = done.stdout.count("video 1/1")
    assert 360 <= read < 377 and f"{read} of its 377 frames" in done.stderr
    assert "(377/377)" in done.stdout  # the frames after the damage keep their numbers
    with av.open(tmp_path / "runs/exp/cars.mp4") as saved:
        assert saved.duration / av.time_base == pytest.approx(377 / 12.5, abs=0.1)


def write_h264(path, frames, times, rotation=0, sound=False):
    """Frames at these hundredths of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.codec_context.time_base = Fraction(1, 100)
        if rotation:
            stream.set_display_rotation(rotation)
        track = container.add_stream("mp2", 16000, layout="mono") if sound else None
        for image, when in zip(frames, times):
            if track:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 1600), np.int16), "s16", "mono")
                silence.rate, silence.pts = 16000, 160 * when
                container.mux(track.encode(silence))
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            frame.pts = when
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_a_truncated_video_is_named_and_a_whole_one_is_not(settings, tmp_path, suffix):
    frames, path = np.random.default_rng(0).integers(0, 256, (60, 48, 48, 3), np.uint8), tmp_path / f"a{suffix}"
    write_video(path, frames) if suffix == ".avi" else write_h264(path, frames, range(0, 600, 10))
    detect.run(source=path, nosave=True, **settings)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(UserError, match="could not be read whole"):
        detect.run(source=path, nosave=True, **settings)


@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
@pytest.mark.parametrize("harm", ["none", "zeroed", "cut"])
def test_containers_with_no_frame_count_are_judged_rightly(settings, tmp_path, suffix, harm):
    frames = np.random.default_rng(0).integers(0, 256, (300, 48, 48, 3), np.uint8)
    path = write_h264(tmp_path / f"a{suffix}", frames, range(1000, 4000, 10), sound=True)  # it starts at 10 s
    content, fifth = path.read_bytes(), path.stat().st_size // 5
    changed = {
        "none": content,
        "zeroed": content[: 2 * fifth] + bytes(fifth) + content[3 * fifth :],
        "cut": content[: 3 * fifth],
    }
    path.write_bytes(changed[harm])
    if harm == "none":
        assert len(read_back(detect.run(source=path, **settings) / "a.mp4")) == 300
    elif (suffix, harm) != (".ts", "cut"):  # a transport stream does not say how long it is
        with pytest.raises(UserError, match="could not be read whole"):
            detect.run(source=path, nosave=True, **settings)


def test_reordered_frames_in_an_avi_keep_their_length(settings, photo, tmp_path):
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("libx264", 25, width=96, height=96)
        for shift in range(50):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(read_image(photo), shift, 1), "bgr24")))
        container.mux(stream.encode())
    with av.open(detect.run(source=tmp_path / "a.avi", **settings) / "a.mp4") as saved:
        assert saved.duration / av.time_base == pytest.approx(2, abs=0.13)


def test_uneven_frame_times_are_kept(settings, photo, tmp_path):
    times = [0, 4, 8, 100, 104, 300]
    folder = detect.run(source=write_h264(tmp_path / "a.mp4", [read_image(photo)] * 6, times), **settings)
    with av.open(folder / "a.mp4") as saved:
        assert [round(100 * frame.time) for frame in saved.decode(video=0)] == times


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_phones_video_is_turned_upright(settings, photo, tmp_path, rotation):
    source = write_h264(tmp_path / "a.mp4", [read_image(photo)[:64]] * 2, [0, 10], rotation)
    ((ours,), _), ((theirs,), _) = (
        read_back(detect.run(source=source, conf_thres=1, **settings) / "a.mp4"),
        read_back(source),
    )
    assert ours.shape == theirs.shape and abs(ours.astype(int) - theirs).mean() < 8


def test_any_file_name_works(settings, photo, tmp_path):
    (source := tmp_path / "in").mkdir()
    names = [os.fsdecode(b"caf\xe9"), "http:a", "100%d"]
    for name in names:
        write_video(tmp_path / "a.avi", [read_image(photo)] * 2).rename(source / f"{name}.avi")
    python("detect.py", *flags(source=source, save_csv=True, **settings))
    assert sorted(files(tmp_path / "runs/exp")) == sorted([*(f"{name}.mp4" for name in names), "predictions.csv"])


def test_a_stream_that_changes_size_is_detected_as_it_comes(settings, photo, tmp_path, monkeypatch, capsys):
    class Camera(QuietHandler):
        def do_GET(self):
            self.send_response(404 if finished.is_set() else 200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for image in [] if finished.is_set() else [read_image(photo)] * 25 + [read_image(photo)[:48]] * 15:
                jpeg = cv2.imencode(".jpg", image)[1].tobytes()
                self.wfile.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
                )
                time.sleep(0.04)
            finished.set()

        def handle_error(self, *_):
            pass

    finished = threading.Event()
    monkeypatch.setattr("asymyolo.detection.streams.RECONNECT_SECONDS", 0.2)
    monkeypatch.setattr("asymyolo.utils.io.downloads.media_suffix", lambda _: None)
    with serve(tmp_path, Camera) as address:
        (video,) = detect.run(source=f"{address}/live", **settings).glob("*.mp4")
    printed, (last,) = capsys.readouterr().out, read_back(video)[-1]
    assert ": 96x96 " in printed and ": 48x96 " in printed and last[:20].max() < 20 < last[30:60].mean()


def test_a_camera_is_opened_on_the_main_thread(settings, photo, monkeypatch):
    class Camera:
        def __init__(self, *_):
            opened_by.append(threading.current_thread())
            self.frames = iter([(True, read_image(photo))] * 2)

        def read(self):
            return next(self.frames, (False, None))

        def __getattr__(self, _):
            return lambda *_: 1

    opened_by = []
    monkeypatch.setattr("asymyolo.detection.streams.RECONNECT_SECONDS", 0)
    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    assert list(files(detect.run(source="0", **settings))) == ["0.mp4"] and opened_by[0] is threading.main_thread()
