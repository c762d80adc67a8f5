import os

import pytest
import torch
from hypothesis import settings

from tests import tiny
from tests.hub_server import serving

os.environ.setdefault("HF_HUB_OFFLINE", "1")
if not torch.cuda.is_available():  # or the scripts would stop at a card that torch cannot use
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def wan_folders(tmp_path_factory):
    """A function from a variant's name to its tiny pipeline, made once."""
    root = tmp_path_factory.mktemp("wan")
    return lambda variant: root / variant if (root / variant).exists() else tiny.wan_folder(root / variant, variant)


@pytest.fixture(scope="session")
def tiny_wan(wan_folders):
    return wan_folders("t2v")


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Four captioned clips of 9 frames at 32x32."""
    return tiny.clip_folder(tmp_path_factory.mktemp("clips"))


@pytest.fixture
def hub_server(monkeypatch):
    """A stand-in for the Hub, to which its client is pointed."""
    with serving(monkeypatch) as server:
        yield server
