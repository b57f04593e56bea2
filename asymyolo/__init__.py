"""A drop-in for YOLOv5 detection, with an asymmetric 9-map head and KR-AL-YOLO."""

import os
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asymyolo.api import Detector

__version__ = "0.3.0"
IMPORTED_AT = time.time()  # a source file that is newer may differ from the code that is running

# A wheel holds models/, utils/ and data/ inside this package. A checkout keeps them beside it, as YOLOv5 does, and
# links to them. Where git could not make the links, as on Windows, the package's path reaches out instead.
if not os.path.isdir(os.path.join(__path__[0], "models")):
    __path__.append(os.path.dirname(__path__[0]))


def load(weights: Any, **settings: Any) -> "Detector":
    """Load weights or an exported model for use on images. See `asymyolo.api.Detector` for the settings."""
    from asymyolo.api import Detector

    return Detector(weights, **settings)
