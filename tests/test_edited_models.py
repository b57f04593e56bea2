"""Warm starts of edited YAMLs, new blocks, box losses, and users' own modules."""

import copy
import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import train
from asymyolo.comparison import plan
from asymyolo.comparison.plan import freeze_alike
from asymyolo.flags import CompareOptions
from asymyolo.models.config import load_config
from asymyolo.models.insertion import apply_insertions
from asymyolo.models.registry import BLOCKS, register
from asymyolo.models.runtime.graphs import DecodedGraph, to_onnx
from asymyolo.models.runtime.onnx_format import OnnxRunner
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.weights.warm_start import warm_start
from asymyolo.models.yolo import Model
from asymyolo.utils.box_losses import box_loss_named
from asymyolo.utils.errors import UserError
from tests.helpers import ROOT, TINY, flags, python, read_split, score

OWN = '''
from torch import nn

from asymyolo.models.registry import register
from asymyolo.utils.box_losses import register_box_loss


def width(channels):
    return channels


@register("in")
class Plain(nn.Sequential):
    """Two convolutions."""

    def __init__(self, c):
        super().__init__(nn.Conv2d(c, width(c), 3, padding=1), nn.SiLU(), nn.Conv2d(width(c), c, 1))


@register_box_loss()
def relative(predicted, true):
    return ((predicted - true).abs() / true[:, 2:].repeat(1, 2)).mean(1)
'''
IMAGE = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@functools.cache
def stock(name):
    """With statistics from an image, so that every row's weights show in the output."""
    model = Model(name)
    with torch.no_grad():
        for module in model.modules():
            module.momentum = 1.0
        model(torch.rand(4, 3, 64, 64))
    return model.eval()


def with_rows(name, insertions):
    config = {**copy.deepcopy(load_config(name)), "insert": insertions}
    apply_insertions(config, name)
    return Model(config).eval()


@settings(max_examples=16)
@given(st.sampled_from(["yolov5n.yaml", "yolo11n.yaml"]), st.lists(st.integers(0, 22), min_size=1, max_size=8))
def test_rows_that_do_nothing_change_nothing(name, rows):
    model = with_rows(name, [[row, "nn.Identity"] for row in rows])
    assert warm_start(stock(name), model).share == 1
    assert torch.equal(model(IMAGE)[0], stock(name)(IMAGE)[0])


def test_a_removed_row_and_a_deeper_one_cost_only_their_own_weights():
    longer = with_rows("yolov5n.yaml", [[4, "C3", [256]]])
    shorter = Model("yolov5n.yaml")
    assert warm_start(longer, shorter).share == 1
    assert torch.equal(shorter.model[9].cv1.conv.weight, longer.model[10].cv1.conv.weight)
    deeper = Model({**load_config("yolov5n.yaml"), "depth_multiple": 0.67})
    assert all(".m." in name for name in warm_start(shorter, deeper).fresh)


def test_a_level_that_is_added_leaves_the_others_their_weights():
    source, model = stock("yolov5n.yaml"), Model("yolov5n6.yaml")
    warm_start(source, model)
    assert torch.equal(model.model[23].cv1.conv.weight, source.model[17].cv1.conv.weight)  # the finest level's last


@pytest.mark.parametrize("line", ["[[99, SE]]", "[8, SE]", "[[8, Nonsense]]"])
def test_a_mistaken_insert_is_refused(line, tmp_path):
    (tmp_path / "a.yaml").write_text(f"extends: yolov5n.yaml\ninsert: {line}")
    with pytest.raises(UserError, match=r"insert|Nonsense"):
        Model(tmp_path / "a.yaml")


@pytest.mark.parametrize("block", ["SE", "CBAM", "ECA", "CoordAtt"])
def test_an_attention_block_does_not_wreck_a_trained_model(block, weights, shapes, tmp_path):
    (tmp_path / "a.yaml").write_text(f"extends: {TINY}\ninsert: [[3, {block}]]")
    train.run(cfg=tmp_path / "a.yaml", weights=weights, data=shapes, epochs=4, noplots=True, project=tmp_path)
    last = tmp_path / "exp/weights/last.pt"
    assert load_model(last).state_dict().keys() == Model(tmp_path / "a.yaml").state_dict().keys()
    assert score(last, shapes, tmp_path) > 0.7 * score(weights, shapes, tmp_path)


# A 4 x 2 box at the origin, against a 2 x 4 one at (1, 1): they share 2 x 2 of 12, and their hull is 4 x 4.
IOU, DISTANCE, ASPECT = 1 / 3, 2 / 32, 4 / math.pi**2 * (math.atan(2) - math.atan(0.5)) ** 2
ANGLE = 1 - 2 * math.sin(math.asin(1 / math.sqrt(2)) - math.pi / 4) ** 2
ON_PAPER = {
    "GIoU": 1 - IOU + (16 - 12) / 16,
    "DIoU": 1 - IOU + DISTANCE,
    "CIoU": 1 - IOU + DISTANCE + ASPECT**2 / (1 - IOU + ASPECT),
    "EIoU": 1 - IOU + DISTANCE + 4 / 16 + 4 / 16,
    "SIoU": 1 - IOU + (2 * (1 - math.exp(-(2 - ANGLE) / 16)) + 2 * (1 - math.exp(-0.5)) ** 4) / 2,
    "Wise-IoU": math.exp(DISTANCE) * (1 - IOU),
    "Wise-IoUv3": 1 / (3 * 1.9 ** (1 - 3)) * math.exp(DISTANCE) * (1 - IOU),
    "NWD": 1 - math.exp(-math.sqrt(1 + 1 + 1 + 1) / 12.8),
}


@pytest.mark.parametrize("name", ON_PAPER)
def test_box_losses_on_paper(name):
    true = torch.tensor([[1.0, 1, 2, 4]])
    assert float(box_loss_named(name)(torch.tensor([[0.0, 0, 4, 2]]), true)) == pytest.approx(ON_PAPER[name], abs=1e-5)
    perfect = true.clone().requires_grad_()
    (loss := box_loss_named(name)(perfect, true).sum()).backward()
    assert loss.item() == pytest.approx(0, abs=1e-3) and perfect.grad.isfinite().all()


def test_an_own_block_and_loss_are_compared_and_trained_again_only_when_their_code_changes(weights, shapes, tmp_path):
    def compare(code):
        (tmp_path / "own.py").write_text(code)
        models = flags(cfg=[TINY, "own.yaml"], weights=weights, data=shapes, seeds=1, epochs=2, device="cpu,cpu")
        done = python(
            ROOT / "compare.py", *models, "--noplots", "--import", "own.py", "--project", tmp_path, cwd=tmp_path
        )
        return done.stdout + done.stderr

    (tmp_path / "own.yaml").write_text(f"extends: {TINY}\ninsert: [[3, Plain]]\nbox_loss: relative")
    assert "They did not start alike" in compare(OWN)
    folder = tmp_path / "exp"
    assert "| own" in (folder / "table.md").read_text() and "\\begin{tabular}" in (folder / "table.tex").read_text()
    assert (folder / "charts/differences.pdf").read_bytes().startswith(b"%PDF")
    assert "2 finished, 0 to train" in compare(OWN.replace("Two convolutions.", "Other words."))
    said = compare(OWN.replace("return channels", "return 2 * channels"))
    assert "0 finished, 2 to train" in said and f"own is trained again, as {tmp_path}/own.py changed" in said
    first, _ = sorted(folder.glob("own-*/seed0/weights/last.pt"))
    refused = python(ROOT / "val.py", *flags(weights=first, data=shapes), cwd=tmp_path, ok=False)
    assert "--import" in refused.stderr  # the checkpoint did not import it


def test_hyp_files_are_compared_like_yamls(weights, shapes, tmp_path):
    (tmp_path / "slow.yaml").write_text("lr0: 0.0001")
    more = flags(weights=weights, data=shapes, seeds=1, epochs=1, noplots=True, project=tmp_path)
    python("compare.py", "--hyp", "", tmp_path / "slow.yaml", *more)
    assert "lr0: 0.0001" in next(tmp_path.glob("exp/slow-*/seed0/hyp.yaml")).read_text()
    assert "AdamW" in next(tmp_path.glob("exp/default-*/seed0/hyp.yaml")).read_text()


def test_an_edit_to_the_first_layers_does_not_change_what_is_frozen_in_one_model_alone(weights, shapes):
    def frozen(row):
        (edit := weights.with_name("edit.yaml")).write_text(f"extends: {TINY}\ninsert: [[{row}, SE]]")
        options = CompareOptions.from_values({"cfg": [TINY, edit], "weights": weights, "epochs": 5})
        return freeze_alike(options, load_model(weights), read_split(shapes)).freeze

    assert (frozen(1), frozen(5)) == ([0], None)


def test_a_block_of_torchs_own_attention_exports(monkeypatch):
    class Attend(torch.nn.MultiheadAttention):
        def __init__(self, channels):
            super().__init__(channels, 2, batch_first=True)

        def forward(self, x):
            cells = x.flatten(2).transpose(1, 2)
            return super().forward(cells, cells, cells)[0].transpose(1, 2).reshape(x.shape)

    monkeypatch.setitem(BLOCKS, "Attend", None)  # so that it is forgotten afterwards
    register("in")(Attend)
    model = with_rows(str(TINY), [[5, "Attend"]])
    runner = OnnxRunner(to_onnx(DecodedGraph(model), IMAGE).SerializeToString())
    assert runner.run(IMAGE.numpy())[0] == pytest.approx(model(IMAGE)[0].detach().numpy(), abs=1e-3)


@pytest.mark.parametrize("recipe", ["finetune", "finetune-long", "scratch-short", "scratch-low"])
def test_an_edit_to_a_default_recipe_counts_as_one_to_the_code(recipe, monkeypatch, shapes):
    split, real = read_split(shapes), plan.load_hyp
    before = plan.compute_input_digests(split, [])
    monkeypatch.setattr(plan, "load_hyp", lambda name: real({"lr0": 0.5} if name == f"hyp.{recipe}.yaml" else name))
    assert plan.compute_input_digests(split, []) != before
