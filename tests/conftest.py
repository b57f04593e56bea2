import os
import shutil

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests run side by side, and spinning threads starve each other
os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import pytest
import torch
from hypothesis import settings

from asymyolo.demo import make_dataset
from tests.helpers import STORED

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ASYMYOLO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The data YAML of a small dataset that no test may change."""
    return make_dataset(tmp_path_factory.mktemp("shapes"), 24, 12, 96)


@pytest.fixture
def dataset(tmp_path):
    """A dataset to spoil."""
    return make_dataset(tmp_path / "set", 4, 4, 96).parent


@pytest.fixture
def weights(tmp_path):
    """A copy of a tiny model that has learned the shapes at 96 px."""
    return shutil.copy(STORED / "format1.pt", tmp_path / "tiny.pt")


@pytest.fixture
def photo(shapes):
    return shapes.parent / "images" / "val" / "000.jpg"
