"""detect.py: its sources and its files."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import pytest
from PIL import ImageGrab

import detect
from asymyolo.detection import streams
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.utils.errors import UserError
from asymyolo.utils.pictures.drawing import class_colour
from asymyolo.utils.secrets import redact
from tests.helpers import ROOT, STORED, TINY, QuietHandler, files, flags, python, serve


@pytest.fixture
def settings(weights, tmp_path):
    return {"weights": weights, "imgsz": 96, "project": tmp_path / "runs"}


def seconds(path):
    capture = cv2.VideoCapture(str(path))
    return capture.get(cv2.CAP_PROP_FRAME_COUNT) / capture.get(cv2.CAP_PROP_FPS)


def test_folder_glob_list_and_url_give_the_same(settings, photo, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(photo, folder / name)
    with serve(folder) as address:
        (tmp_path / "list.txt").write_text(f"\ufeffin\\a.jpg\r\n\r\n{address}/b.jpg?token=1\r\n")
        sources = (folder, folder / "*.jpg", tmp_path / "list.txt")
        first, *others = (files(detect.run(source=source, save_txt=True, **settings)) for source in sources)
    assert sorted(first) == ["a.jpg", "b.jpg", "labels/a.txt", "labels/b.txt"] and others == [first] * 2


def test_label_rows_are_yolov5s(settings, photo):
    def rows(**more):
        return np.loadtxt(detect.run(source=photo, save_txt=True, **settings, **more) / "labels/000.txt", ndmin=2)

    centres, corners = rows(save_conf=True), rows(save_format=1)
    assert centres.shape[1] == 6 and corners.shape[1] == 5 and (np.diff(centres[:, 5]) >= 0).all()
    assert np.allclose(corners[:, 1:] * 96, (corners[:, 1:] * 96).round(), atol=1e-3)
    assert np.allclose(centres[:, 3:5], corners[:, 3:] - corners[:, 1:3], atol=1e-5)
    assert set(rows(classes=[int(centres[0, 0])])[:, 0]) == {centres[0, 0]}


def test_a_second_run_replaces_the_first(settings, photo):
    everything = {"source": photo, "save_txt": True, "save_csv": True, "save_crop": True, **settings}
    once = files(detect.run(**everything, name="once"))
    assert len(files(detect.run(**everything, conf_thres=0.001))) > len(once)
    assert files(detect.run(**everything, exist_ok=True)) == once


def test_no_result_replaces_another_or_its_source(settings, photo, tmp_path):
    for name in ("x", "y"):
        (tmp_path / name).mkdir()
        shutil.copy(photo, tmp_path / name)
    assert sorted(files(detect.run(source=tmp_path / "[xy]/*.jpg", **settings))) == ["x/000.jpg", "y/000.jpg"]
    with pytest.raises(UserError, match="overwritten"):
        detect.run(source=tmp_path / "x", **{**settings, "project": tmp_path}, name="x", exist_ok=True)


def test_class_names_stay_text(settings, weights, shapes, tmp_path):
    checkpoint = read_checkpoint(weights)
    checkpoint.names = ["=1+1", "../../x", "<b>"]
    checkpoint.save(weights)
    folder = detect.run(source=shapes.parent / "images/val", save_csv=True, save_crop=True, nosave=True, **settings)
    header, *rows = csv.reader((folder / "predictions.csv").read_text().splitlines())
    assert header[:3] == ["Image Name", "Prediction", "Confidence"] and {row[1] for row in rows} == {
        "'=1+1",
        "../../x",
        "<b>",
    }
    assert len(list(folder.glob("crops/*/*.jpg"))) == len(rows) == len(list(tmp_path.rglob("*.jpg")))


def test_keypoints_are_drawn(settings, photo, tmp_path):
    (cfg := tmp_path / "kr.yaml").write_text(f"extends: {TINY}\ndetector: KRDetect")
    plain, marked = (
        files(detect.run(source=photo, cfg=cfg, show_keypoints=show, **settings)) for show in (False, True)
    )
    assert plain != marked
    with pytest.raises(UserError, match="keypoint head"):
        detect.run(source=photo, show_keypoints=True, **settings)


def test_update_drops_the_training_state(settings, photo, weights):
    shutil.copy(STORED / "format1-unfinished.pt", weights)
    detect.run(source=photo, update=True, **settings)
    assert read_checkpoint(weights).training is None


@pytest.mark.parametrize("stride", [1, 3])
def test_a_saved_video_lasts_as_long_as_its_source(settings, photo, tmp_path, stride):
    writer = cv2.VideoWriter(str(tmp_path / "clip é.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 20, (96, 96))
    for _ in range(30):
        writer.write(cv2.imread(str(photo)))
    writer.release()
    folder = detect.run(source=tmp_path / "clip é.avi", vid_stride=stride, save_txt=True, **settings)
    assert seconds(folder / "clip é.mp4") == pytest.approx(1.5, abs=0.01)
    assert set(os.listdir(folder / "labels")) == {f"clip é_{n}.txt" for n in range(1, 30 // stride + 1)}


def camera(jpeg, live):
    """A 20 fps MJPEG camera. `live(t)` says whether it is on, t seconds after its first frame."""

    class Camera(QuietHandler):
        sent: list = []  # noqa: RUF012

        def do_GET(self):
            def on():
                return not self.sent or live(time.monotonic() - self.sent[0])

            if not on() or "Authorization" not in self.headers:
                self.send_response(401 if on() else 503)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                return self.end_headers()
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
            try:
                while on():
                    self.wfile.write(head + jpeg + b"\r\n")
                    self.sent.append(time.monotonic())
                    time.sleep(0.05)
            except ConnectionError:
                pass

    return Camera


def test_a_stream_reconnects_and_keeps_its_password(settings, photo, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(streams, "RECONNECT_SECONDS", 6.5)
    handler = camera(photo.read_bytes(), lambda t: t < 2 or 7 < t < 10)
    with serve(tmp_path, handler) as address:
        (tmp_path / "all.streams").write_text(address.replace("//", "//me:s3cret@") + "/live")
        folder = detect.run(source=tmp_path / "all.streams", save_txt=True, save_csv=True, **settings)
    (video,) = folder.glob("*.mp4")
    assert 7.5 < seconds(video) < 10.5 and 0 < len(os.listdir(folder / "labels")) <= len(handler.sent)
    assert "s3cret" not in str(capfd.readouterr()) + str(files(folder))


def test_stopping_a_stream_leaves_a_whole_video(settings, photo, tmp_path):
    with serve(tmp_path, camera(photo.read_bytes(), lambda _: True)) as address:
        command = [sys.executable, "detect.py", *flags(source=address.replace("//", "//a:b@") + "/live", **settings)]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if "(10)" in line)
            process.send_signal(signal.SIGTERM)
            assert "Results saved" in process.communicate()[0]
    assert seconds(next(tmp_path.glob("runs/exp/*.mp4"))) > 0.2


def test_sources_that_cannot_be_opened_are_refused(settings, tmp_path):
    with serve(tmp_path) as address:
        for source, message in (("99", "camera 99"), (f"{address}/gone", "stream"), ("https://youtu.be/x", "yt-dlp")):
            with pytest.raises(UserError, match=message):
                detect.run(source=source, **settings)


def test_view_img_says_when_there_is_no_display(settings, photo):
    assert (
        "no window" in python("detect.py", *flags(source=photo, view_img=True, **settings), env={"DISPLAY": ""}).stderr
    )


@pytest.fixture
def display():
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    pytest.importorskip("tkinter")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", "320x240x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def test_view_img_opens_a_window_and_the_screen_is_a_source(settings, display):
    arguments = flags(source="screen 100 100 96 96", view_img=True, conf_thres=0, hide_labels=True, **settings)
    environment, colours = {**os.environ, "DISPLAY": display}, [class_colour(label)[::-1] for label in range(3)]
    with subprocess.Popen(
        [sys.executable, "detect.py", *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        timer = threading.Timer(60, process.kill)
        timer.start()
        next(line for line in process.stdout if "(5)" in line)
        shown = np.asarray(ImageGrab.grab(xdisplay=display))
        process.terminate()
        process.communicate()
        timer.cancel()
    assert any((shown == colour).all(2).sum() > 20 for colour in colours)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://host/a@2x.jpg?key=a@b", "http://host/a@2x.jpg"),
        ("rtsp://me:p@ss@host:554/live", "rtsp://host:554/live"),
        ("rtsp://me:p/s?s@host/live", "rtsp://host/live"),
        ("rtsp://me:12/ab@host/live", "rtsp://host/live"),
        ("http://me:/ab@host/live", "http://host/live"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert redact(url) == shown


def test_a_recording_with_no_suffix_is_read_once(settings, photo, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 119.863, (96, 96))
    for _ in range(12):
        writer.write(cv2.imread(str(photo)))
    writer.release()
    (tmp_path / "clip.avi").rename(tmp_path / "clip")
    with serve(tmp_path) as address:
        assert seconds(detect.run(source=f"{address}/clip", **settings) / "clip.mp4") == pytest.approx(0.1, abs=0.01)
