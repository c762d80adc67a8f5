"""Error recycling on several ranks. Without it, every stage is in the launch matrix."""

import re

from safetensors.torch import load_file

from tests.causal import scenes
from tests.launch import compare
from tests.launch.matrix import BLOCKS, CAUSAL, LAYOUTS, WAN, Bench, Recipe

FLAGS = f"{BLOCKS} --error-recycling --error-buckets 3 --error-entries 4 --error-noise 0.5 --eval-every 0"
RECYCLING = Recipe(CAUSAL, WAN, FLAGS, data=scenes.unequal)


def errors(run):
    """What each rank saved in the last checkpoint."""
    return [load_file(path) for path in sorted(compare.checkpoints(run)[-1].glob("state/kept-errors*"))]


def test_sharded_buckets_train_as_one_process_and_another_layout_refills_and_pools_them(tmp_path):
    bench, run = Bench(tmp_path), tmp_path / "run"
    bench.launch(RECYCLING, run, LAYOUTS["ddp"], sp=2).succeed()
    compare.assert_same_training(run, bench.reference(RECYCLING))
    held = [sorted(name for name in rank if re.match("latent", name)) for rank in errors(run)]
    assert held == [["latent.0", "latent.1"], ["latent.0"]]

    resumed = bench.launch(RECYCLING, run, LAYOUTS["ddp"], flags="--steps 4").succeed()
    assert "fill anew" in resumed.output
    first, second = errors(run)
    assert first["counts"].sum() > 0 and all((first[name] == second[name]).all() for name in first)
