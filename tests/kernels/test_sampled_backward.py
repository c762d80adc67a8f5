import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.attention import Dense
from reeltune.common.attention.sampled import Sampled
from reeltune.kernels import sampled_backward, sampled_pairs
from tests.kernels import sparse_oracle as oracle
from tests.kernels.sampled_cases import CASES, check
from tests.kernels.sparse_cases import Case
from tests.kernels.test_block_sparse import CPU, HERE, SHARED_KIB, grids, python


def plain_attention(q, k, v):
    return oracle.masked_attention(q, k, v, torch.tensor(True, device=q.device))


def mean_error(grid, text, count, dtype=torch.float64, device="cpu", head_size=8, edge=2):
    """How far the mean of `count` sampled gradients lies from the exact one. The draws are the heads of one call."""
    generator, tokens = torch.Generator().manual_seed(0), math.prod(grid)
    *qkv, d_out = torch.randn(4, 1, tokens + text, 1, head_size, generator=generator).to(device, dtype)
    qkv[0] = 2 * qkv[0]
    exact = oracle.with_gradients(plain_attention, qkv, d_out, torch.float64)
    draws = torch.randint(2**16, (1, count, math.ceil(tokens / edge**3)), generator=generator).to(device, torch.int32)
    sampled = Sampled(Dense(), 0.25, draws, edge)
    out, *sums = oracle.with_gradients(
        lambda *qkv: sampled(*(x.expand(-1, -1, count, -1) for x in qkv), grid=grid),
        qkv,
        d_out.expand(-1, -1, count, -1),
    )
    assert oracle.error(out[:, :, :1], exact[0]) < 20 * torch.finfo(dtype).eps
    return max(oracle.error(total / count, expected) for total, expected in zip(sums, exact[1:], strict=True))


@pytest.mark.parametrize(("grid", "text"), [((3, 5, 5), 0), ((1, 7, 9), 3)])
def test_the_mean_of_many_draws_converges_to_the_exact_gradient(grid, text):
    few, many = mean_error(grid, text, 16), mean_error(grid, text, 1024)
    assert few > 0.1 and many < few / 6  # an eighth is expected, of an error that is all noise


def test_without_the_weights_it_does_not(monkeypatch):
    weighted = sampled_pairs.choose_reference
    monkeypatch.setattr(sampled_pairs, "choose_reference", lambda *a: weighted(*a).sign() * sampled_pairs.CERTAIN)
    assert mean_error((3, 5, 5), 0, 1024) > 0.3


@given(st.integers(2, 24), st.sampled_from([0.01, 0.125, 0.5, 1.0]), st.sampled_from([0, 1, 8]), st.integers(0, 99))
def test_a_pair_is_kept_as_often_as_its_chance_says_and_the_budget_is_met(tiles, share, sharpness, seed):
    mass = (sharpness * torch.randn(1, 1, 1, tiles, generator=torch.Generator().manual_seed(seed))).exp()
    chances = sampled_pairs.chances_reference(mass, share)
    kept = sampled_pairs.choose_reference(mass, torch.arange(0, 2**16, 16).view(1, 1, -1), share, tiles) > 0
    assert chances.min() > 0 and (16 * kept.sum(2) - chances).abs().max() <= 16
    assert (kept.sum(3) - max(share * tiles, 1)).abs().max() <= 1


@given(grids)
def test_tile_order_has_each_token_once_and_the_whole_cubes_first(grid):
    order, boxes = sampled_backward.tile_order(grid, CPU), oracle.tile_numbers(grid)
    assert sorted(order.tolist()) == list(range(math.prod(grid)))
    cubes = boxes[order][: 64 * math.prod(n // 4 for n in grid)].view(-1, 64)
    assert (cubes == cubes[:, :1]).all()


def test_the_estimate_finds_sharp_attention_that_tile_means_would_miss():
    """Each token attends to one token of the next tile, and the mean q and k of every tile are zero."""
    grid, generator = (4, 4, 16), torch.Generator().manual_seed(0)
    order = sampled_backward.tile_order(grid, CPU).long().view(4, 64)
    k = torch.empty(256, 32)
    k[order] = (
        3 * torch.randn(4, 32, 32, generator=generator).repeat(1, 2, 1) * (1 - torch.arange(64)[:, None] // 32 * 2)
    )
    q = torch.empty_like(k)
    q[order] = k[order.roll(-1, 0)]
    q, k = q.view(1, 256, 1, 32), k.view(1, 256, 1, 32)
    lse = oracle.logits(q, k, torch.tensor(True)).logsumexp(-1).transpose(1, 2)
    mass = sampled_backward.TiledReference(q, k, k, k, lse, k, grid).mass()[0, 0]
    torch.testing.assert_close(mass / sampled_backward.PROBES, torch.eye(4).roll(1, 1), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    check(False, name, 32, torch.float32, "cpu", heads=1)


@pytest.mark.parametrize("marks", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
def test_kernels_in_the_interpreter(marks):
    python("-m", "pytest", "-q", "-x", "-m", marks, HERE / "sampled_interpreted.py", interpret=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_size", [64, 128])
def test_kernels_compile_and_fit_each_gpu(head_size):
    limits = SHARED_KIB | {120: 99}
    report = json.loads(python(HERE / "block_sparse_compile.py", "sampled", head_size, *limits, interpret=False))
    for capability, limit in limits.items():
        kernels = report[str(capability)]
        assert max(kernel["shared"] for kernel in kernels.values()) <= limit * 1024, (capability, kernels)
        for name in ("mass", "backward_queries", "backward_keys"):
            assert kernels[name]["matrix"] == ["wgmma" if capability == 90 else "mma.sync"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_size", "settings", "backend"), [(128, "HOPPER", "cudnn"), (128, "OTHERS", "flash"), (64, "HOPPER", "flash")]
)
@pytest.mark.parametrize("name", CASES)
def test_bf16(name, head_size, settings, backend, monkeypatch):
    monkeypatch.setattr(sampled_backward, "HOPPER", getattr(sampled_backward, settings))
    check(True, name, head_size, torch.bfloat16, "cuda", backend=backend)


@pytest.mark.gpu
def test_long_walks():
    """More steps than any pipeline has stages, and more probes than one program holds."""
    check(True, 0, 128, torch.bfloat16, "cuda", heads=1, cases=[(Case(grid=(9, 30, 30)), 0.25, (70, 60))])


@pytest.mark.gpu
def test_long_lists():
    chances = torch.randint(2**16, (1, 2, 1100, 1100), device="cuda", dtype=torch.int32) // 2**15 * 77
    lists = sampled_pairs.walks(chances.mT)[0, 1, -1].tolist()
    assert lists[1 : 1 + lists[0]] == (chances[0, 1, :, -1].nonzero().flatten() * 2**16 + 76).tolist()


@pytest.mark.gpu
def test_the_kernels_converge_and_never_wait_for_the_gpu():
    few, many = (mean_error((7, 9, 11), 5, count, torch.bfloat16, "cuda", 128, edge=4) for count in (16, 1024))
    assert few > 0.1 and many < few / 5
    *qkv, d_out = torch.randn(4, 1, 693, 2, 128, dtype=torch.bfloat16, device="cuda")
    sampled = Sampled(Dense(), 0.25, torch.zeros(1, 2, 11, dtype=torch.int32, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        oracle.with_gradients(lambda *qkv: sampled(*qkv, grid=(7, 9, 11)), qkv, d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
