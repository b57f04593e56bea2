"""The inputs of tests/stored/release_losses.npz: every shipped head, with seeded outputs and labels."""

import numpy as np
import torch

from asymyolo.models.config import load_config
from asymyolo.models.yolo import Model
from asymyolo.utils.assign import Targets
from asymyolo.utils.hyps import load_hyp
from tests.helpers import ROOT

HEIGHT, WIDTH = 64, 128
TUNED = {"fl_gamma": 1.5, "label_smoothing": 0.1, "cls_pw": 1.3, "obj_pw": 0.7}
# The other scales of a family share their head with its smallest model.
SHIPPED = sorted(
    path.name for path in (ROOT / "models").rglob("yolo*.yaml") if path.stem[6:7] not in "smlx" or "4" in path.stem
)
CASES = {name: (name, {}, {}) for name in SHIPPED} | {
    f"{name} tuned": (name, {"box_loss": "WIoUv3"}, TUNED) for name in ("yolov5n-kr-al.yaml", "yolo11n-kr-al.yaml")
}


def create_case(case):
    """Return the head, the hyperparameters, the head's training output and the targets."""
    name, config_changes, hyp_changes = CASES[case]
    head = Model({**load_config(name), "width_multiple": 0.0625, **config_changes}, nc=3).head
    layout = head.layout
    rng = np.random.default_rng(0)
    anchor_count = len(layout.maps) // layout.blocks
    grids = [
        torch.from_numpy(rng.standard_normal((2, anchor_count, height, width, layout.values), np.float32))
        for width, height in layout.table_at(2 * HEIGHT if layout.stride > 32 else HEIGHT, WIDTH).extent[::anchor_count]
    ]
    sizes = rng.uniform(4, 60, (9, 2))
    centers = rng.uniform(sizes / 2, (WIDTH, HEIGHT) - sizes / 2)
    targets = Targets(np.arange(9) // 6, rng.integers(3, size=9), np.hstack([centers, sizes]).astype(np.float32))
    return head, load_hyp(hyp_changes), [grid.requires_grad_() for grid in grids], targets


def differentiate_terms(terms, grids):
    """Return the terms and the flat gradient of their sum."""
    stacked = torch.stack(list(terms.values()))
    gradients = torch.autograd.grad(stacked.sum(), grids)
    return stacked.detach().numpy(), torch.cat([gradient.flatten() for gradient in gradients]).numpy()
