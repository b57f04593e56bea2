"""NMS on the device, run here on the CPU, against the host's, whose kernel is ONNX Runtime's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asymyolo.models.config import load_config
from asymyolo.models.runtime import device_detections as on_device
from asymyolo.models.yolo import Model
from asymyolo.utils import device_nms
from asymyolo.utils.general import NMS
from tests.helpers import TINY, TOWERS, assert_same_rows

LAYOUTS = [
    Model({**load_config(base), **more}, nc=3).layout
    for base, more in ((TINY, {}), (TINY, {"detector": "KRDetect"}), (TOWERS, {}))
]
SETTINGS = st.builds(
    NMS,
    conf=st.sampled_from([0.001, 0.25, 0.99]),
    iou=st.sampled_from([0.1, 0.6]),
    max_det=st.sampled_from([1, 20, 300]),
    classes=st.sampled_from([None, [2, 0]]),
    agnostic=st.booleans(),
    multi_label=st.booleans(),
    four_pass=st.booleans(),
)


def blocks_for(layout, side, fill):
    table = layout.table_at(side, side)
    each = len(layout.maps) // layout.blocks
    return [fill((2, each * layout.values, int(height), int(width))) for width, height in table.extent[::each]]


def assert_same(layout, blocks, nms):
    found, finite = on_device.device_detections(layout, blocks, nms)
    for got, candidates in zip(found, layout.candidates([block.numpy() for block in blocks], nms.conf), strict=True):
        assert_same_rows(got.to_rows(keypoints=True), nms(candidates).to_rows(keypoints=True), 1e-3)
    assert finite


@given(st.sampled_from(LAYOUTS), SETTINGS, st.integers(0, 1000), st.booleans())
def test_the_device_finds_what_the_host_does(layout, nms, seed, by_class):
    torch.manual_seed(seed)
    nms = nms.with_conf(np.array([nms.conf, 0.5, 0.1])) if by_class else nms
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_nms, "BLOCK", 100)  # so that a small input has several
        assert_same(layout, blocks_for(layout, 96, torch.randn), nms)


def test_a_long_chain_of_equal_boxes_is_settled_by_more_effort(monkeypatch):
    attempts, real = [], on_device.suppress_batch
    monkeypatch.setattr(on_device, "suppress_batch", lambda *arguments: (attempts.append(1), real(*arguments))[1])
    assert_same(LAYOUTS[0], blocks_for(LAYOUTS[0], 256, torch.zeros), NMS(0.001, 0.3, 1000))
    assert len(attempts) == 2
