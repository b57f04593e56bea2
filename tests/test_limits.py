"""Input past a limit is refused, in bounded memory."""

import os
import struct
import zipfile
import zlib

import pytest

from asymyolo.utils import limits
from tests.helpers import ROOT, TINY, python

MEMORY_CAP = ["prlimit", f"--data={4 << 30}"] if os.path.exists("/usr/bin/prlimit") else []


def huge_png(folder, weights):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    (folder / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))
    return ["detect.py", "--weights", weights, "--source", folder / "a.png", "--project", folder]


def validating(data, weights):
    return ["val.py", "--weights", weights, "--data", data, "--project", data.parent]


def huge_label(folder, weights):
    os.truncate(folder / "labels/val/000.txt", 8 << 30)
    return validating(folder / "data.yaml", weights)


def huge_yaml(folder, weights):
    os.truncate(folder / "data.yaml", 8 << 30)
    return validating(folder / "data.yaml", weights)


def nested_aliases(folder, weights):
    lines = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))]
    (folder / "data.yaml").write_text("\n".join(lines))
    return validating(folder / "data.yaml", weights)


def zip_bomb(folder, weights):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("a", b"")
        archive.filelist[0].file_size = 3 * limits.GIB
    return validating(folder / "a.zip", weights)


def huge_model(folder, weights):
    (folder / "model.yaml").write_text(TINY.read_text().replace("width_multiple: 1", "width_multiple: 5000"))
    return ["models/yolo.py", "--cfg", folder / "model.yaml"]


@pytest.mark.parametrize("make", [huge_png, huge_label, huge_yaml, nested_aliases, zip_bomb, huge_model])
def test_input_past_a_limit_is_refused(make, dataset, weights):
    script, *arguments = make(dataset, weights)
    assert "past the limit" in python(ROOT / script, *arguments, ok=False, cwd=dataset, prefix=MEMORY_CAP).stderr
