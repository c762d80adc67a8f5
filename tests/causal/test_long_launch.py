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


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["fsdp2", "zero3"])
def test_a_teacher_may_share_the_critics_copy_of_another_model(tmp_path, layout):
    """The default for a LoRA on a student that was trained with --full."""
    bench, recipe = Bench(tmp_path), RECIPES["causal_long"]
    flags = "--critic {model}/teacher --steps 2 --generator-every 2 --grad-accum 1"
    bench.launch(recipe, tmp_path / "run", LAYOUTS[layout], flags=flags).succeed()
    alone = bench.reference(recipe, f"{flags} --grad-accum 2")
    losses = ([line["loss"] for line in compare.metrics(run)] for run in (tmp_path / "run", alone))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)
    ours, theirs = (compare.metrics(run)[-1]["generator_grad_norm"] for run in (tmp_path / "run", alone))
    assert ours == pytest.approx(theirs, rel=1e-2)  # teacher and critic nearly cancel
