"""--verify in every kind of recipe and on sharded launches: one rank checks, and the run trains as it would without."""

import pytest

from tests.launch import compare
from tests.launch.matrix import LAYOUTS, RECIPES

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("name", "layout", "sp"),
    [
        ("wan_lora", "zero3", 2),
        ("dmd_lora", "single_gpu", 1),
        ("causal_full_on_the_fly", "single_gpu", 1),
        ("hunyuan_full", "fsdp2", 2),
    ],
)
def test_a_verified_launch_trains_the_same_model(bench, tmp_path, name, layout, sp):
    launch = bench.launch(RECIPES[name], tmp_path, LAYOUTS[layout], sp, "--verify").succeed()
    assert launch.output.count("Verified on") == 1
    compare.assert_same_training(tmp_path, bench.reference(RECIPES[name]))
