import pytest

from tests import tiny
from tests.causal import helpers


@pytest.fixture(scope="session")
def three_heads(tmp_path_factory):
    return tiny.wan_folder(tmp_path_factory.mktemp("causal") / "wan", num_attention_heads=3)


@pytest.fixture
def dit(three_heads):
    return helpers.load(three_heads)
