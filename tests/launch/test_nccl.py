"""The matrix in bf16 with the fused kernels, over real NCCL: two ranks share one GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from tests.launch import compare
from tests.launch.harness import Layout, gpu_context
from tests.launch.matrix import HERE, LAYOUTS, RECIPES, WAN, Bench

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]

WIDE = partial(WAN, attention_head_dim=128, ffn_dim=384)  # the released head size; each layer is above 100,000 values
OWN = {"size_based": Layout(HERE / "size_based_wrap.yaml", 2, "FullyShardedDataParallel", 2, 2)}
CASES = {
    "wan_lora": [("ddp", 1), ("ddp", 2), ("fsdp2", 2), ("fsdp1", 1), ("zero2", 1), ("zero3", 2), ("size_based", 1)],
    "wan_full": [("ddp", 1), ("fsdp2", 1), ("fsdp1", 2), ("zero3", 1), ("zero3_offload", 2), ("size_based", 1)],
    "two_adapters": [("fsdp2", 1), ("fsdp1", 2), ("zero3", 1)],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every launch, several at a time: each spends most of its time starting up."""
    bench = Bench(tmp_path_factory.mktemp("nccl"), gpu=True)

    def run(name, layout, sp, precision="bf16"):
        recipe, output = replace(RECIPES[name], model=WIDE), bench.root / f"{name}-{layout}-{sp}-{precision}"
        flags = f"--precision {precision} --memory-gb 6 --rank 8"
        launch = bench.launch(recipe, output, (LAYOUTS | OWN)[layout], sp, flags)
        return output, launch.succeed(timeout=150)

    gpu_context()
    bench.argv(replace(RECIPES["wan_lora"], model=WIDE), "")  # makes the model and the clips, before the threads
    keys = [(name, "single_gpu", 1, precision) for name in CASES for precision in ("fp32", "bf16")]
    keys += [(name, layout, sp, "bf16") for name, cases in CASES.items() for layout, sp in cases]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 8)) as pool:
        yield {key: pool.submit(run, *key) for key in keys}


@pytest.mark.parametrize(("name", "layout", "sp"), [(name, *case) for name in CASES for case in CASES[name]])
def test_is_as_close_to_fp32_as_one_process(runs, name, layout, sp):
    output, launch = runs[name, layout, sp, "bf16"].result()
    compare.assert_layout(launch.held, (LAYOUTS | OWN)[layout], sp, full=name == "wan_full")
    assert "2 x NVIDIA" in launch.output and "; bf16;" in launch.output
    plain, exact = (runs[name, "single_gpu", 1, precision].result()[0] for precision in ("bf16", "fp32"))
    compare.assert_as_close_as_one_process(output, plain, exact)
