"""An error message names the cause, and suggests only what helps."""

import numpy as np
import pytest

import train
import val
from asymyolo.comparison import tables
from asymyolo.comparison.statistics import difference
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError
from asymyolo.utils.hyps import load_hyp
from tests.helpers import FAULTS, flags, needs_data, python, read_split

LIMIT_FILE_SIZE = """
import resource, runpy, signal, sys
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@needs_data
@pytest.mark.parametrize(
    ("name", "family"), [("obb", "rotated boxes"), ("pose", "pose"), ("seg", "segmentation"), ("v12", "YOLO12")]
)
def test_another_model_family_is_named_as_unsupported(name, family):
    with pytest.raises(UserError, match=f"{family}.*does not support"):
        Model(FAULTS / f"other-family-messages/{name}.yaml")


@needs_data
def test_an_ultralytics_args_file_is_named():
    with pytest.raises(UserError, match=r"ultralytics args\.yaml"):
        load_hyp(FAULTS / "ultralytics-args/args.yaml")


@pytest.mark.parametrize(
    ("keyword", "message"),
    [("callbacks", "not supported"), ("kfold", "not supported"), ("zebra", "none of"), ("epocs", "is 'epochs'")],
)
def test_a_name_is_suggested_only_if_it_is_similar(keyword, message):
    with pytest.raises(UserError, match=message):
        train.run(**{keyword: 5})


@needs_data
@pytest.mark.parametrize(("name", "cause"), [("label-names-differ", "1a2b3c00-s0.txt"), ("cvat-cuboids", "a cuboid")])
def test_labels_that_cannot_be_used_are_named(name, cause):
    with pytest.raises(UserError, match=cause):
        read_split(FAULTS / name / "data", "all")


def test_a_failed_write_gives_one_message_with_the_path(weights, shapes, tmp_path):
    source = shapes.parent / "images/train"
    arguments = flags(weights=weights, source=source, save_csv=True, nosave=True, project=tmp_path)
    assert "predictions.csv" in python("-c", LIMIT_FILE_SIZE, "detect.py", *arguments, ok=False).stderr


def test_a_full_temporary_directory_is_named(shapes, tmp_path):
    code = "from asymyolo.utils.datasets.buffers import DiskBuffer; import numpy\n"
    code += "try: DiskBuffer(0, False).put(0, numpy.zeros(999, 'u1'))\nexcept OSError as error: print(error)"
    (script := tmp_path / "script.py").write_text(code)
    assert str(tmp_path) in python("-c", LIMIT_FILE_SIZE, script, env={"TMPDIR": str(tmp_path)}).stdout


def test_val_asks_for_data_unless_the_classes_are_cocos(weights, tmp_path, monkeypatch):
    monkeypatch.setattr("asymyolo.utils.io.downloads.download", None)
    with pytest.raises(UserError, match="give --data"):
        val.run(weights=weights, project=tmp_path)


def test_two_seeds_that_disagree_ask_for_more_seeds():
    models = [type("Measured", (), {"name": name, "pretrained": 1}) for name in "ab"]
    gap = difference(np.array([[0.3] * 9, [0.301] * 9]), np.array([[0.3] * 9, [0.44] * 9]))
    (line,) = tables.conclusions(models, [tables.Contrast("b", "AP", gap)])
    assert "more seeds are needed" in line and "95%" not in line
