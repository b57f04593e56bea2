"""Did the new head help? python compare.py --data data.yaml --weights yolov5n.pt --cfg A.yaml B.yaml"""

import sys
from typing import Any

from asymyolo.cli import call, main


def run(**kwargs: Any) -> Any:
    """The flags as keywords. Returns the comparison's folder."""
    return call("compare", **kwargs)


if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
