"""Score a detector: python val.py --weights best.pt --data data.yaml"""

import sys
from typing import Any

from asymyolo.cli import call, main


def run(**kwargs: Any) -> Any:
    """The flags as keywords. Returns ((P, R, mAP50, mAP50-95, three losses), mAP by class, ms)."""
    return call("val", **{"half": True, "noplots": not kwargs.pop("plots", True), **kwargs})


if __name__ == "__main__":
    main(["val", *sys.argv[1:]])
