"""A model YAML's rows."""

from collections.abc import Mapping
from typing import Any


def all_rows(config: Mapping[str, Any]) -> list[Any]:
    """The backbone's and then the head's, which is how rows are numbered."""
    return [*config["backbone"], *config["head"]]
