"""YOLOv5's `attempt_load`."""

from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.torch_runner import ModuleRunner
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model


class EnsembleModule(nn.Module):
    """An ensemble as a torch module, which its owner can move and convert."""

    def __init__(self, members: list[Model]) -> None:
        super().__init__()
        Ensemble([ModuleRunner(member) for member in members])  # refuses models that do not go together
        self.members = nn.ModuleList(members)
        self.names, self.nc = members[0].names, members[0].nc
        self.stride = max((member.stride for member in members), key=lambda stride: float(stride.max()))

    def forward(self, images: Tensor, augment: bool = False, profile: bool = False, visualize: bool = False) -> Any:
        runners = [ModuleRunner(cast(Model, member)) for member in self.members]
        return Ensemble(runners).decoded(images, augment), None


def attempt_load(weights: Any, device: Any = None, inplace: bool = True, fuse: bool = True) -> Model | EnsembleModule:
    """Load one checkpoint, or a list as an ensemble, for evaluation. `inplace` has no effect on results."""
    models = [load_model(path) for path in ([weights] if isinstance(weights, str | Path) else weights)]
    models = [(model.fuse() if fuse else model).to(device or "cpu") for model in models]
    return models[0] if len(models) == 1 else EnsembleModule(models).eval()
