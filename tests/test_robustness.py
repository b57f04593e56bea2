"""Dense data, forks, interrupts, broken companions, and networks that fail."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest

import detect
import train
import val
from asymyolo.models.runtime.runner import Runner
from asymyolo.utils.errors import UserError
from asymyolo.utils.io import downloads
from tests.helpers import ONE_THREAD, ROOT, TINY, QuietHandler, flags, python, read_split, serve

DENSE = """
import numpy as np, resource
from tests.helpers import detections, pixel_split
from asymyolo.validation.findings import Findings
from asymyolo.validation.evaluator import score_detections
corners = np.random.default_rng(0).uniform(0, 4000, (5000, 2))
boxes = np.c_[corners, corners + 30]
split = pixel_split([np.c_[np.zeros(5000), boxes, np.zeros(5000)]], 1, 4096)
found = detections(np.c_[np.r_[boxes, boxes + 3], np.linspace(1, 0.5, 10000), np.zeros(10000)])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
scores = score_detections(split, found, "coco", 10000)
print(scores.overall()[3], Findings.of(split, found, scores).confusion[0, 0])
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


def test_five_thousand_boxes_in_an_image_are_scored_in_little_memory():
    ap, right, megabytes = map(float, python("-c", DENSE).stdout.split())
    assert (ap, right) == (1, 5000) and megabytes < 200


FORKING = """
import os, sys, asymyolo
model = asymyolo.load(sys.argv[1])
before = model(sys.argv[2], 96).rows[0]
for uses_it in (False, True):
    if not (child := os.fork()):
        sys.exit(uses_it and len(model(sys.argv[2], 96).rows[0]) != len(before))
    print(os.waitpid(child, 0)[1], flush=True)
"""


def test_a_forked_child_can_use_the_model_and_ends(weights, photo):
    assert python("-c", FORKING, weights, photo, prefix=["timeout", "-s", "KILL", "60"]).stdout.split() == ["0", "0"]


def test_ctrl_c_stops_a_comparison_on_several_devices(weights, shapes, tmp_path):
    (tmp_path / "kr.yaml").write_text(f"extends: {TINY}\ndetector: KRDetect")
    settings = {"data": shapes, "weights": weights, "cfg": [TINY, tmp_path / "kr.yaml"], "epochs": 60, "imgsz": 96}
    command = [sys.executable, "compare.py", *flags(**settings, noplots=True, device="cpu,cpu", project=tmp_path)]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **ONE_THREAD},
        start_new_session=True,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job has it ignored
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("exp/*/seed0/results.csv")):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1] and process.returncode == 130
    assert not list(tmp_path.glob("exp/*/seed[12]"))


def test_a_broken_tensorboard_does_not_stop_training(weights, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    train.run(weights=weights, data=shapes, imgsz=96, epochs=2, project=tmp_path, noplots=True)
    assert (
        capsys.readouterr().err.count("TensorBoard does not work") == 1 and (tmp_path / "exp/weights/best.pt").exists()
    )


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")])
def test_running_out_of_memory_says_what_to_lower(weights, shapes, photo, tmp_path, monkeypatch, error):
    def exhausted(*_):
        raise error

    monkeypatch.setattr(Runner, "forward", exhausted)
    with pytest.raises(UserError, match="out of memory; lower --batch-size or --imgsz"):
        val.run(weights=weights, data=shapes, project=tmp_path)
    with pytest.raises(UserError, match="out of memory; lower --imgsz"):
        detect.run(weights=weights, source=photo, project=tmp_path)


@pytest.mark.parametrize("honours_ranges", [False, True])
def test_a_download_that_breaks_off_is_tried_again(tmp_path, monkeypatch, honours_ranges):
    class Flaky(QuietHandler):
        def do_GET(self):
            asked.append(self.headers["Range"])
            if len(asked) == 2:
                return self.send_error(503)
            start = int(asked[-1][6:-1]) if asked[-1] and honours_ranges else 0
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(content[start : 1000 if len(asked) == 1 else None])

    asked, content = [], np.random.default_rng(0).bytes(5000)
    monkeypatch.setattr(downloads, "FIRST_PAUSE", 0, raising=False)
    with serve(tmp_path, Flaky) as address:
        assert downloads.download(f"{address}/a", tmp_path / "a", 10**6).read_bytes() == content
    assert asked == [None, "bytes=1000-", "bytes=1000-"]


def test_one_failed_download_keeps_the_others(dataset, tmp_path):
    def pack(kind):
        with zipfile.ZipFile(tmp_path / f"{kind}.zip", "w") as archive:
            for path in dataset.glob(f"{kind}/val/*"):
                archive.write(path, path.relative_to(dataset))

    pack("images")
    with serve(tmp_path) as address:
        (data := tmp_path / "data.yaml").write_text(
            f"path: {tmp_path / 'fetched'}\nval: images/val\nnc: 3\n"
            f"download: [{address}/images.zip, {address}/labels.zip]"
        )
        with pytest.raises(UserError, match="404"):
            read_split(data)
        (tmp_path / "images.zip").unlink()
        pack("labels")
        assert len(read_split(data)) == 4 and not list(tmp_path.glob(".*"))
