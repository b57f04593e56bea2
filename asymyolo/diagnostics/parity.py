"""Checks that a device computes what the host does."""

import copy
from pathlib import Path

import numpy as np
import torch

from asymyolo.demo import NAMES, scene
from asymyolo.models.runtime.device_detections import device_detections
from asymyolo.models.yolo import Model
from asymyolo.utils.arrays import to_float32
from asymyolo.utils.assign import Targets
from asymyolo.utils.batching.device_batches import ResidentBatches
from asymyolo.utils.batching.host_batches import HostBatches
from asymyolo.utils.batching.order import order_epoch
from asymyolo.utils.datasets.samples import WholeImages
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import NMS
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.step_inputs import upload_inputs
from asymyolo.utils.torch_utils import images_to_tensor, to_device

IMAGE_SIZE = 128
TOLERANCE = 0.02  # relative to the largest value
MAX_GREY_LEVELS = 2  # the mean difference between the renderers
STRONG_AUGMENTATION = {"degrees": 20, "shear": 5, "perspective": 0.0005, "flipud": 0.5, "mixup": 0.5, "mosaic": 0.8}


def _compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(abs(to_float32(actual) - to_float32(expected)).max() / abs(to_float32(expected)).max())


@torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)  # TF32 has ten mantissa bits
def check_model(name: str, device: torch.device) -> str:
    """Compare outputs, loss and gradients with the CPU's, and the device's NMS with the host's on the same outputs."""
    torch.manual_seed(0)
    images, objects = zip(*(scene(np.random.default_rng(seed), IMAGE_SIZE) for seed in range(4)))
    model = Model(f"{name}.yaml", nc=len(NAMES))
    targets = Targets.of([(labels.classes, labels.boxes) for labels in objects])
    layout = model.layout
    loss = model.head.loss_class.from_nominal_gains(layout, load_hyp(), IMAGE_SIZE)
    results = []
    for location in (torch.device("cpu"), device):
        replica = to_device(copy.deepcopy(model), location).train()
        outputs = replica.blocks(images_to_tensor(torch.from_numpy(np.stack(images)), location))
        terms = torch.stack(list(loss(layout.grids(outputs), targets).values()))
        terms.sum().backward()
        gradient_norms = [p.grad.norm() for p in replica.parameters() if p.grad is not None]
        results.append((torch.cat([output.flatten() for output in outputs]), terms, torch.stack(gradient_norms)))
    errors = [_compute_relative_error(actual, expected) for expected, actual in zip(*results)]

    outputs = [output.detach() for output in outputs]
    nms = NMS(0.001, 0.6, multi_label=True)
    on_host = map(nms, layout.candidates(list(map(to_float32, outputs)), nms.conf))
    pairs = zip(device_detections(layout, outputs, nms)[0], on_host)
    distances = np.concatenate(
        [abs(actual.to_rows()[:, None] - expected.to_rows()).max(2).min(0, initial=1) for actual, expected in pairs]
    )
    match_count = (distances < 0.01).sum()
    line = (
        "outputs {:.0e}, loss {:.0e}, gradients {:.0e}; ".format(*errors) + f"{match_count} of {len(distances)} boxes"
    )
    if not (max(errors[:2]) < TOLERANCE and errors[2] < 5 * TOLERANCE and match_count >= 0.98 * len(distances)):
        raise UserError(line)
    return line


def check_renderer(data: Path, imgsz: int, device: torch.device) -> str:
    """Compare the device's rendering of a strongly augmented batch with OpenCV's."""
    (split,) = load_splits(DataSpec(data), ["train"])
    source = WholeImages(ImageStore(split.select(range(8)), imgsz, "ram"))
    hyp = load_hyp(STRONG_AUGMENTATION)
    (spec,) = order_epoch(source, seed=0, epoch=0, batch_size=len(source))
    expected = images_to_tensor(HostBatches(source, hyp, seed=0).render_batch(spec).images, device)
    batches = ResidentBatches(source, hyp, seed=0, device=device)
    actual = batches.renderer.render(upload_inputs(next(batches.load_batches([spec])).inputs, device), spec.shape)
    grey_levels = 255 * float((actual - expected).abs().mean())
    line = f"{grey_levels:.2f} grey levels from OpenCV's, on average"
    if not grey_levels <= MAX_GREY_LEVELS:
        raise UserError(line)
    return line
