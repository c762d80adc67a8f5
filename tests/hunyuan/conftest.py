import pytest

from tests import tiny_hunyuan


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp("hunyuan"))
