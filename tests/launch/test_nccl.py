"""The matrix in bf16 with the fused kernels, over real NCCL: the ranks share one GPU."""

from dataclasses import replace
from functools import partial

import pytest

from tests.launch import compare, test_hunyuan_sp4
from tests.launch.harness import Layout
from tests.launch.matrix import HERE, HUNYUAN, LAYOUTS, RECIPES, WAN, Bench

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]

# The released head size; each of Wan's layers is above DeepSpeed's threshold of 100,000 values.
WIDE = partial(WAN, attention_head_dim=128, ffn_dim=384)
WIDE_HUNYUAN = partial(HUNYUAN, attention_head_dim=128, rope_axes_dim=(16, 56, 56))
WAN_RECIPES = {
    name: replace(RECIPES[name], model=WIDE, flags=f"{RECIPES[name].flags} --memory-gb 6 --rank 8")
    for name in ("wan_lora", "wan_full", "two_adapters")
}
ALL_RECIPES = WAN_RECIPES | {"hunyuan_sp4": replace(test_hunyuan_sp4.RECIPE, model=WIDE_HUNYUAN)}
ALL_LAYOUTS = LAYOUTS | {
    "size_based": Layout(HERE / "size_based_wrap.yaml", 2, "FullyShardedDataParallel", 2, 2),
    "fsdp2_offload": replace(LAYOUTS["fsdp2"], launcher=("--fsdp_offload_params", "true")),
    "fsdp2_4": test_hunyuan_sp4.LAYOUT,
}
CASES = {
    "hunyuan_sp4": [("fsdp2_4", 4)],
    "wan_lora": [("ddp", 1), ("ddp", 2), ("fsdp2", 2), ("fsdp1", 1), ("zero2", 1), ("zero3", 2), ("size_based", 1)],
    "wan_full": [
        *(("ddp", 1), ("fsdp2", 1), ("fsdp2_offload", 1), ("fsdp1", 2), ("size_based", 1)),
        *(("zero2", 1), ("zero3", 1), ("zero3_offload", 2)),
    ],
    "two_adapters": [("fsdp2", 1), ("fsdp1", 2), ("zero3", 1)],
}


@pytest.fixture(scope="module")
def gpu_bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("nccl"), gpu=True)


def train(bench, folder, name, layout, sp, flags=""):
    recipe, layout = ALL_RECIPES[name], ALL_LAYOUTS[layout]
    launch = bench.launch(recipe, folder, layout, sp, f"--precision bf16 {flags}").succeed(timeout=150)
    compare.assert_layout(launch.held, layout, sp, full=name == "wan_full")
    plain, exact = (bench.reference(recipe, f"--precision {precision}") for precision in ("bf16", "fp32"))
    compare.assert_as_close_as_one_process(folder, plain, exact)
    return launch.output


@pytest.mark.parametrize(("name", "layout", "sp"), [(name, *case) for name in CASES for case in CASES[name]])
def test_is_as_close_to_fp32_as_one_process(gpu_bench, tmp_path, name, layout, sp):
    output = train(gpu_bench, tmp_path, name, layout, sp)
    assert f"{ALL_LAYOUTS[layout].processes} x NVIDIA" in output and "; bf16;" in output
    assert ("offloaded to the CPU" in output) == (layout == "fsdp2_offload")


def test_so_are_cuda_graphs_under_ddp(gpu_bench, tmp_path):
    assert "run as CUDA graphs" in train(gpu_bench, tmp_path, "wan_lora", "ddp", 1, "--memory-plan auto")
