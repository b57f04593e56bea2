"""Limits on what is read, set well above real use. docs/limits.md lists them for users."""

from asymyolo.utils.errors import UserError

MIB = 1 << 20
GIB = 1 << 30

IMAGE_PIXELS = 160_000_000
IMAGE_BYTES = GIB
INPUT_SIDE = 8192
LABEL_BYTES = 16 * MIB  # one YOLO or VOC label file
LABELME_BYTES = 256 * MIB  # such a file may hold its image
CVAT_XML_BYTES = 256 * MIB  # reading one takes up to ten times its size in memory
LIST_BYTES = 512 * MIB
COCO_JSON_BYTES = GIB  # reading one takes up to five times its size in memory
YAML_BYTES = MIB
YAML_ALIASES = 100
YAML_VALUES = 200_000  # with aliases written out
YAML_DEPTH = 32
ARCHIVE_BYTES = 200 * GIB  # downloaded, and again unpacked
ARCHIVE_RATIO = 200  # unpacked to packed size, past the first GiB
ARCHIVE_FILES = 5_000_000
WEIGHTS_BYTES = 8 * GIB
MODEL_PARAMETERS = 500_000_000
MODEL_ROWS = 1000
MODEL_REPEATS = 100
MODEL_FEATURES = 1 << 26  # values in one row's output for a 256 px input
CLASSES = 10_000


def require_within(amount: float, limit: int, what: str) -> None:
    """Refuse `amount` of `what` (such as "a.png: pixels") if it is past `limit`."""
    if amount > limit:
        raise UserError(f"{what}: {amount:,.0f} is past the limit of {limit:,}")
