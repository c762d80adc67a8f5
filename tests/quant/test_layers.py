"""Quantised layers against float64 arithmetic on operands rounded by the formats' definitions."""

import pytest
import torch
from torch import nn

from reeltune.common import quant
from reeltune.common.quant.formats import Fp8
from reeltune.kernels import nvfp4
from tests.oracles import error

CPU = torch.device("cpu")
PLACES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def make(precision, heights, width=64, masters=False, device="cpu", dtype=torch.float32):
    """Loaded layers, the weights that they were made from, and their seeds."""
    with torch.device("meta"):
        layers = nn.ModuleList(nn.Linear(width, height) for height in heights)
    seeds = quant.RoundingSeeds()
    quant.convert([layers], precision, masters, torch.device(device), seeds)
    weights = [normal(height, width, seed=i).to(device) / 4**i for i, height in enumerate(heights)]
    for layer, weight in zip(layers, weights, strict=True):
        layer.bias = nn.Parameter(normal(len(weight), seed=9).to(device))
        if masters:
            layer.weight = nn.Parameter(weight.clone())
        else:
            layer.load(weight, dtype, device)
    return list(layers), weights, seeds


def in_fp8(x):
    scale = x.float().abs().amax(1, keepdim=True) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn).double() * scale


def in_nvfp4(rounded):
    return rounded[0].double() * rounded[1]


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("matmuls", [False, True])
@pytest.mark.parametrize("ranks", [(4,), (0,), (3, 0, 5)])
def test_fp8_output_and_gradients(ranks, matmuls, device, dtype):
    if matmuls and device == "cuda" and not quant.formats.has_fp8_matmuls(torch.device(device)):
        pytest.skip("this GPU has no fp8 matmuls")
    layers, weights, _ = make("fp8", [48] * len(ranks), device=device)
    for layer in layers:
        layer.format = Fp8(matmuls)
    x = normal(2, 7, 64, seed=1).to(device, dtype).requires_grad_()
    down = normal(sum(ranks), 64, seed=2).to(device).div(8).requires_grad_() if any(ranks) else None
    ups = [normal(48, rank, seed=3).to(device).requires_grad_() if rank else None for rank in ranks]
    dys = [normal(2, 7, 48, seed=4 + i).to(device, dtype) for i in range(len(ranks))]
    small = [t for t in (down, *ups, *(layer.bias for layer in layers)) if t is not None]
    ys = quant.linears(x, layers, down, ups)
    dx, *d_small = torch.autograd.grad(ys, [x, *small], dys)

    rows, dy = x.detach().flatten(0, 1).double().requires_grad_(), torch.cat(dys, 2).flatten(0, 1).double()
    weight, scale = in_fp8(torch.cat(weights)), torch.cat(weights).abs().amax(1) / 448
    rest = torch.cat([layer.bias for layer in layers]) + 0 * rows[:, :1]
    if down is not None:
        up = torch.block_diag(*(x.new_zeros(48, 0).float() if up is None else up for up in ups))
        rest = rest + rows @ (up.double() @ down.double()).T
    d_rest, *wanted_small = torch.autograd.grad(rest, [rows, *small], dy)
    seen_x, seen_dy = (in_fp8(rows.detach()), in_fp8(dy * scale) / scale) if matmuls else (rows, dy)

    tolerance = 1e-5 if dtype == torch.float32 else 8e-3  # rounding to fp8 errs by 2.6e-2
    assert error(torch.cat(ys, 2).flatten(0, 1), seen_x @ weight.T + rest) < tolerance
    assert error(dx.flatten(0, 1), seen_dy @ weight + d_rest) < tolerance
    assert all(error(found, wanted) < tolerance for found, wanted in zip(d_small, wanted_small, strict=True))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("heights", [(48,), (48, 32)])
def test_nvfp4_output_is_exact_and_gradients_are_right_on_average(heights, device, dtype):
    layers, weights, seeds = make("nvfp4", heights, masters=True, device=device)
    x = normal(75, 64, seed=1).to(device, dtype).requires_grad_()
    dys = [normal(75, height, seed=4 + height).to(device, dtype) for height in heights]
    seen_x = in_nvfp4(nvfp4.round_rows(x.detach()))
    seen = [in_nvfp4(nvfp4.round_weight(weight.to(dtype))) for weight in weights]
    ys = quant.linears(x, layers, None, [None] * len(layers))
    for y, weight, layer in zip(ys, seen, layers, strict=True):
        assert error(y, seen_x @ weight.T + layer.bias) < (1e-6 if dtype == torch.float32 else 5e-3)

    def gradients(seed, step):
        seeds.start(seed, step)
        return torch.autograd.grad(ys, [x, *(layer.weight for layer in layers)], dys, retain_graph=True)

    wanted = [sum(dy.double() @ w for dy, w in zip(dys, seen, strict=True)), *(dy.double().T @ seen_x for dy in dys)]
    samples = [gradients(seed, 1) for seed in range(64)]
    for found, right in zip(zip(*samples, strict=True), wanted, strict=True):
        assert 0.08 < error(found[0], right) < 0.2  # FP4 operands...
        assert error(torch.stack(found).double().mean(0), right) < 0.035  # ...whose noise averages out

    state = torch.get_rng_state()
    assert all(map(torch.equal, gradients(0, 1), samples[0]))
    assert not any(map(torch.equal, gradients(0, 2), samples[0]))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_a_packed_layer_computes_what_its_master_would(device, dtype):
    results = []
    for masters in (False, True):
        (layer,), _, _ = make("nvfp4", [48], masters=masters, device=device, dtype=dtype)
        x = normal(9, 64, seed=1).to(device, dtype).requires_grad_()
        y = layer(x)
        results.append((y, *torch.autograd.grad(y, x, y.detach())))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_zeros_stay_finite_and_faults_stay_visible(precision, device, dtype):
    (layer,), _, _ = make(precision, [48], device=device, dtype=dtype)
    layer.format = Fp8(True) if precision == "fp8" and device == "cpu" else layer.format
    x = torch.zeros(3, 64, device=device, dtype=dtype, requires_grad=True)
    y = layer(x)
    assert torch.equal(y, layer.bias.to(dtype).expand_as(y))
    assert not torch.autograd.grad(y, x, torch.zeros_like(y))[0].any()
    for fault in (torch.nan, torch.inf):
        bad = torch.ones_like(x)
        bad[1, 5] = fault
        assert not layer(bad)[1].isfinite().any()


def test_awkward_sizes_and_modulation_layers_are_reported():
    with torch.device("meta"):
        block = nn.ModuleDict({"a": nn.Linear(32, 32), "b": nn.Linear(32, 24), "norm1": nn.Linear(32, 64)})
    quant.convert([block], "nvfp4", False, CPU, quant.RoundingSeeds())
    assert [layer.weight.dtype for layer in block.values()] == [torch.uint8, torch.float32, torch.float8_e4m3fn]
    said = quant.describe([block])
    assert all(part in said for part in ("emulated", "1 linear layers not quantised", "without fp8 matmuls"))
