import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.attention.sparse import Sparse
from reeltune.kernels import block_sparse
from reeltune.kernels.block_sparse_tiles import cut
from tests.kernels import sparse_oracle as oracle
from tests.kernels.sparse_cases import CASES, Case, check, operator_errors

HERE = Path(__file__).parent
CPU = torch.device("cpu")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 113}  # Hopper has 227, but its speed needs room for two programs
grids = st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))


def python(*arguments, interpret):
    """In a process of its own, because Triton decides at import whether it compiles or interprets."""
    env = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@given(grids)
def test_tiles_hold_each_token_once_in_raster_order(grid):
    tiles, numbers = cut(grid, CPU), oracle.tile_numbers(grid)
    assert tiles.tile_of.tolist() == numbers.tolist()
    for tile, (row, size) in enumerate(zip(tiles.tokens.tolist(), tiles.sizes.tolist(), strict=True)):
        assert row[:size] == (numbers == tile).nonzero().flatten().tolist()
    walked = [slot for piece in tiles.pieces.tolist() for slot in range(piece // 128, piece // 128 + piece % 128)]
    assert sorted(walked) == sorted(tiles.slot_of.tolist())


def test_the_480p_grid():
    tiles = cut((21, 30, 52), CPU)
    assert (len(tiles), set(tiles.sizes.tolist())) == (624, {64, 32, 16, 8})
    assert [Sparse(s).kept(624) for s in (0, 0.8, 0.9, 0.9999)] == [624, 125, 63, 1]
    assert Sparse(0.7).kept(10) == 3


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    check(block_sparse.attention_reference, CASES[name], 64, torch.float32, "cpu")


@given(grids, st.sampled_from([0, 0.5, 0.75, 0.9]))
def test_operator_follows_its_definition(grid, sparsity):
    assert max(operator_errors(grid, sparsity, 8, torch.float64, "cpu", batch=1)) < 1e-10


@pytest.mark.parametrize("marks", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
def test_kernels_in_the_interpreter(marks):
    python("-m", "pytest", "-q", "-x", "-m", marks, HERE / "block_sparse_interpreted.py", interpret=True)


@pytest.mark.parametrize(
    ("head_size", "capabilities"),
    [
        (128, [86]),
        pytest.param(128, [80, 89, 90], marks=pytest.mark.exhaustive),
        pytest.param(64, list(SHARED_KIB), marks=pytest.mark.exhaustive),
    ],
)
def test_kernels_compile_and_fit_each_gpu(head_size, capabilities):
    report = json.loads(python(HERE / "block_sparse_compile.py", "sparse", head_size, *capabilities, interpret=False))
    for capability in capabilities:
        kernels, limit = report[str(capability)], SHARED_KIB[capability]
        assert max(kernel["shared"] for kernel in kernels.values()) <= limit * 1024, (capability, kernels)
        for name in ("forward", "backward_queries", "backward_keys"):
            assert kernels[name]["matrix"] == ["wgmma" if capability == 90 else "mma.sync"]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["this GPU's", "older GPUs'"])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("name", CASES)
def test_bf16(name, head_size, settings, monkeypatch):
    if settings == "older GPUs'":
        monkeypatch.setattr(block_sparse, "HOPPER", block_sparse.OTHERS)
    check(block_sparse.attention, CASES[name], head_size, torch.bfloat16, "cuda")


@pytest.mark.gpu
def test_long_walks():
    """More pieces than one pass of the listing kernel takes, and more steps than any pipeline has stages."""
    check(block_sparse.attention, Case(grid=(9, 30, 30), kept=40), 128, torch.bfloat16, "cuda", heads=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "dtype"), [(32, torch.bfloat16), (64, torch.float16), (128, torch.bfloat16)])
def test_operator_on_the_gpu(head_size, dtype):
    assert max(operator_errors((5, 7, 9), 0.75, head_size, dtype, "cuda")) < torch.finfo(dtype).eps


@pytest.mark.gpu
def test_operator_never_waits_for_the_gpu():
    *inputs, dout = torch.randn(5, 1, 315, 2, 128, dtype=torch.bfloat16, device="cuda")
    cut((5, 7, 9), dout.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = oracle.with_gradients(lambda *inputs: Sparse(0.75)(*inputs, grid=(5, 7, 9)), inputs, dout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)
