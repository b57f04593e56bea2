"""Train a detector: python train.py --cfg yolov5n-asym9.yaml --weights yolov5n.pt --data data.yaml"""

import sys
from typing import Any

from asymyolo.cli import call, main


def run(**kwargs: Any) -> Any:
    """The flags as keywords. Returns the options, with the run folder as `save_dir`."""
    return call("train", **kwargs)


if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
