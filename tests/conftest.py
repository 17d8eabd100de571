import gc
import os
import signal
import sys
from functools import cache

import pytest
import torch

pytest_plugins = ["browser", "mock_hub"]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure():
    # A shell's background job inherits an order to ignore Ctrl-C, which some tests press.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is still frozen at exit as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # Each full collection would otherwise walk all that torch, transformers and pandas hold.
    gc.freeze()


@pytest.fixture(autouse=True)
def stepscope_home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("STEPSCOPE_HOME", str(home))
    return home


@pytest.fixture(autouse=True)
def main_module():
    """Streamlit's AppTest leaves its script as __main__, which later processes would then run."""
    module = sys.modules["__main__"]
    yield
    sys.modules["__main__"] = module


@pytest.fixture(autouse=True)
def no_search_for_components(monkeypatch):
    """Each AppTest would read every installed package's metadata, and none has a component."""
    if "streamlit.testing.v1" in sys.modules:
        scan = "streamlit.components.v2.manifest_scanner.scan_component_manifests"
        monkeypatch.setattr(scan, list)


@pytest.fixture(autouse=True)
def same_examples_every_time(request, monkeypatch):
    """Even when derandomised, Hypothesis mixes in constants from whatever modules are imported."""
    if request.node.get_closest_marker("hypothesis"):
        from hypothesis.internal.conjecture import providers

        monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    # Imported here: transformers takes seconds to load, and many tests never need it.
    from tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def saved_family(tmp_path_factory):
    """From a name in `tiny_families` to its checkpoint, which no test may change."""
    from tiny_families import save_family

    return cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))
