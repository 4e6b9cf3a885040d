"""`--device cuda` runs the same tests on a GPU, and adds those marked `gpu`."""

import os
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where the tests' tensors live")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is deselected without --device cuda")
    cache = tempfile.TemporaryDirectory(prefix="braze-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["BRAZE_CACHE_DIR"] = cache.name


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture
def device(request):
    """The device's name. A test that takes it also starts from a fixed seed."""
    import torch

    torch.manual_seed(0)
    return request.config.getoption("--device")
