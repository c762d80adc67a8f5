"""Every layout draws the same tiles, and measures the same variance, as one process."""

from importlib.util import find_spec

import pytest

from tests.launch import compare
from tests.launch.matrix import HERE, HUNYUAN, LAYOUTS, WAN, Recipe

SCRIPT, AUTO = HERE / "small_tiles.py", "--edge 1 --attention-backward auto --steps 4"
RECIPES = {
    "wan_lora": Recipe(SCRIPT, WAN, f"--recipe wan_lora {AUTO}"),
    "hunyuan_full": Recipe(SCRIPT, HUNYUAN, f"--recipe hunyuan_lora --full {AUTO}"),
    "dmd": Recipe(SCRIPT, WAN, f"--recipe dmd_distill --generator-every 1 --eval-every 0 {AUTO}"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "layout", "sp"),
    [
        *(("wan_lora", "ddp", 2), ("wan_lora", "fsdp1", 1), ("wan_lora", "zero3_offload", 2), ("wan_lora", "hsdp", 2)),
        *(("hunyuan_full", "fsdp2", 2), ("hunyuan_full", "fsdp1", 1), ("hunyuan_full", "zero2", 2)),
        *(("dmd", "fsdp2", 2), ("dmd", "zero3", 1)),
    ],
)
def test_trains_the_same_model_as_one_process(bench, tmp_path, name, layout, sp):
    if layout.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    reference = bench.reference(RECIPES[name])
    assert [line["attention_share"] for line in compare.metrics(reference)] == [1, 1, 0.25, 0.25]
    bench.launch(RECIPES[name], tmp_path, LAYOUTS[layout], sp).succeed()
    compare.assert_same_training(tmp_path, reference)
