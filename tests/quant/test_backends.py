"""Quantised models on several processes."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.launch import compare
from tests.launch.matrix import LAYOUTS, RECIPES, Bench

SLOW = pytest.mark.exhaustive
ZERO = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
LORA = replace(RECIPES["wan_lora"], flags="")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.mark.parametrize(
    ("layout", "sp"), [("fsdp2", 2), pytest.param("ddp", 1, marks=SLOW), pytest.param("hsdp", 1, marks=SLOW)]
)
def test_an_fp8_base_trains_the_same_as_one_process(bench, tmp_path, layout, sp):
    flags = "--base-precision fp8"
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], sp, flags).succeed()
    compare.assert_layout(launch.held, LAYOUTS[layout], sp, full=False)
    compare.assert_same_training(tmp_path, bench.reference(LORA, flags))


@SLOW
@pytest.mark.parametrize(
    ("layout", "more"),
    [("fsdp2", ""), ("fsdp2", "--full"), ("fsdp1", "--full"), pytest.param("zero3", "--full", marks=ZERO)],
)
def test_nvfp4_draws_the_same_gradient_as_one_process(bench, tmp_path, layout, more):
    """One step only: after it, a last bit that differs in a weight can tip a 4-bit code."""
    flags = f"--base-precision nvfp4 --steps 1 {more}"
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], 1, flags).succeed()
    compare.assert_layout(launch.held, LAYOUTS[layout], 1, full=bool(more))
    found, wanted = (compare.state(compare.checkpoints(run)[-1]) for run in (tmp_path, bench.reference(LORA, flags)))
    key = "transformer", "exp_avg"
    assert wanted[key].any() and compare.distance(found[key], wanted[key], wanted[key]) < 1e-5


@pytest.mark.parametrize("layout", ["fsdp1", pytest.param("zero3", marks=[SLOW, ZERO])])
def test_backends_with_one_dtype_refuse_a_packed_base(bench, tmp_path, layout):
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], 1, "--base-precision fp8")
    assert all(launch.wait())
    assert "fsdp2.yaml" in launch.output and "Traceback" not in launch.output
