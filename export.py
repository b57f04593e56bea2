"""Export a detector: python export.py --weights best.pt --include onnx"""

import sys
from typing import Any

from asymyolo.cli import call, main


def run(**kwargs: Any) -> Any:
    """The flags as keywords. Returns the paths written."""
    return call("export", **{"opset": 12, **kwargs})


if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
