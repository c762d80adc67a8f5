import pytest

from tests.ltx2 import models
from tests.run.conftest import exact_unless_marked  # noqa: F401


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A function from a version to its tiny pipeline, made once."""
    root = tmp_path_factory.mktemp("ltx2")
    return lambda name: root / name if (root / name).exists() else models.pipeline_folder(root / name, name)


@pytest.fixture(scope="session")
def sound_clips(tmp_path_factory):
    return models.clip_folder(tmp_path_factory.mktemp("sound") / "clips")
