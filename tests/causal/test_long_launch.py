"""The long stage's streams move with a checkpoint to another launch layout."""

import pytest

from tests.launch import compare
from tests.launch.matrix import LAYOUTS, RECIPES, Bench


@pytest.mark.exhaustive
def test_streams_go_on_under_another_layout(tmp_path):
    bench, recipe, run = Bench(tmp_path), RECIPES["causal_long"], tmp_path / "run"
    flags = "--lr-schedule constant"
    bench.launch(recipe, run, LAYOUTS["ddp"], flags=f"{flags} --steps 1").succeed()
    bench.launch(recipe, run, LAYOUTS["fsdp2"], 2, flags).succeed()
    assert [line["stream_blocks"] for line in compare.metrics(run)] == [3, 5, 7]
    compare.assert_same_training(run, bench.reference(recipe, flags))
