"""Masks and --preserve, whose second term has a backward pass of its own, train the same on every backend."""

from importlib.util import find_spec

import pytest
from PIL import Image

from tests.launch import compare
from tests.launch.matrix import CLIPS, LAYOUTS, WAN, WAN_LORA, Recipe


def one_clip_masked(path):
    Image.linear_gradient("L").save(CLIPS(path) / "clip1.mask.png")
    return path


RECIPE = Recipe(WAN_LORA, WAN, "--trigger ball --class-word square --preserve 100 --lr 1e-2", data=one_clip_masked)
ONE_MICRO_BATCH = "--batch-size 2 --grad-accum 1"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "sp", "flags"),
    [
        ("zero2", 1, ONE_MICRO_BATCH),
        ("zero3_offload", 1, ONE_MICRO_BATCH),
        ("zero3", 2, ""),
        ("fsdp1", 1, ""),
        ("fsdp2", 2, ""),
        ("ddp", 1, ""),
    ],
)
def test_trains_the_same_model_as_one_process(bench, tmp_path, layout, sp, flags):
    if layout.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    reference = bench.reference(RECIPE)
    launch = bench.launch(RECIPE, tmp_path, LAYOUTS[layout], sp, flags).succeed()
    assert "1 of 3 clips have a mask" in launch.output
    compare.assert_same_training(tmp_path, reference)
