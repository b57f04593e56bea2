"""Find objects: python detect.py --weights best.pt --source video.mp4"""

import sys
from typing import Any

from asymyolo.cli import call, main


def run(**kwargs: Any) -> Any:
    """The flags as keywords. Returns the run folder."""
    return call("detect", **kwargs)


if __name__ == "__main__":
    main(["detect", *sys.argv[1:]])
