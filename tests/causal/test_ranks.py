"""Error recycling and the rarer layouts of blocks on several ranks. Every stage is also in the launch matrix."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.causal import scenes
from tests.launch import compare
from tests.launch.matrix import BLOCKS, CAUSAL, LAYOUTS, STUDENT, WAN, Bench, Recipe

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


def with_teacher(path):
    """A teacher equal to the critic leaves a generator gradient that fp32 resolves only to about 1e-5."""
    WAN(path)
    WAN(path / "teacher", seed=1)
    shutil.copytree(path / "vae", path / "teacher" / "vae", dirs_exist_ok=True)
    return path


FIRST_FRAME = "--frames 25 --block-frames 2 --independent-first-frame"
RARER = {
    "diffusion": (f"{FIRST_FRAME} --forcing diffusion --start-image --sink 1 --shot-sink", "ddp_4", 4),
    "positions": (
        f"{FIRST_FRAME} --error-recycling --error-positions --error-buckets 2 --encode-on-the-fly",
        "fsdp1",
        2,
    ),
    "dmd": (
        f"{STUDENT} --stage dmd --generator-every 1 --frames 17 --window 3 --start-image --full"
        " --teacher {model}/teacher",
        "fsdp2",
        2,
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("flags", "layout", "sp"), RARER.values(), ids=RARER)
def test_rarer_settings_train_as_one_process(tmp_path, flags, layout, sp):
    bench, recipe = (
        Bench(tmp_path),
        Recipe(CAUSAL, with_teacher, f"{flags} --sample-every 3 --sample-latents", data=scenes.unequal),
    )
    bench.launch(recipe, tmp_path / "run", LAYOUTS[layout], sp).succeed()
    compare.assert_same_training(tmp_path / "run", bench.reference(recipe))
    ours, theirs = (
        [load_file(path) for path in sorted(run.glob("samples/*/*.safetensors"))]
        for run in (tmp_path / "run", bench.reference(recipe))
    )
    assert len(theirs) == 9
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
