"""The Triton kernels against their twins. test_kernels.py runs this on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from reeltune.kernels import fp8, nvfp4
from reeltune.kernels.launch import uses_triton
from reeltune.kernels.scale_update import scale_update_, scale_update_reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float32]  # the interpreter truncates
RELEASED_WIDTHS = [(13824,), (3072, 3072, 3072, 12288)] if DEVICE.type == "cuda" else []


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def wild(height, width, dtype):
    """Sizes over many binades, so that some block scales are subnormal and some are zero."""
    x = normal(height, width // 16, 16) * (4 * normal(height, width // 16, 1, seed=1)).exp()
    x[0, 0] = 0
    return x.view(height, width).to(dtype)


def test_triton_runs():
    assert uses_triton(normal(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(48,), (80, 80, 80), (32, 48), *RELEASED_WIDTHS])
def test_fp8_rows(widths, dtype):
    parts = [normal(5, width, dtype=dtype, seed=i) * 10**i for i, width in enumerate(widths)]
    for part in parts:
        part[1] = 0
    for columns in (None, normal(sum(widths)).abs()):
        codes, scales = fp8.quantise_rows(parts, columns)
        wanted_codes, wanted_scales = fp8.quantise_rows_reference(parts, columns)
        torch.testing.assert_close(scales, wanted_scales, rtol=1e-6, atol=0)
        same = codes.float() == wanted_codes.float()
        assert same.float().mean() > (0.98 if DEVICE.type == "cuda" else 0.9)  # the interpreter loses rounding's carry
        if DEVICE.type == "cuda":  # the rest are ties, which a reciprocal may tip
            torch.testing.assert_close(codes.float(), wanted_codes.float(), rtol=1 / 8, atol=2**-9)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs fp8 tensor cores")
def test_fast_accumulation_errs_far_less_than_rounding_to_fp8():
    """Over the longest sum in Wan 14B: the input gradient of q, k and v."""
    x, weight = normal(256, 15360), normal(256, 15360, seed=1)
    (a, rows), (b, columns) = fp8.quantise_rows([x]), fp8.quantise_rows([weight])
    exact, found = a.double() @ b.double().T, fp8.matmul(a, b, x.new_ones(()), torch.float32)
    rounding = (exact * rows[:, None] * columns).dist(x.double() @ weight.double().T)
    assert ((found - exact) * rows[:, None] * columns).norm() < rounding / 3


def test_transposed():
    weights = [normal(height, 144, seed=height).to(fp8.E4M3) for height in (16, 160)]
    assert torch.equal(fp8.transposed(weights).float(), torch.cat([weight.float() for weight in weights]).T)
    assert torch.equal(fp8.transposed(weights).float(), fp8.transposed_reference(weights).float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rank", "single", "turned"), [(0, False, False), (3, True, False), (40, False, True)])
def test_scale_update(rank, single, turned, dtype):
    y, bias = normal(70, 144, dtype=dtype), None if turned else normal(144, dtype=dtype, seed=1)
    rows, columns = normal(1 if single else 70, seed=2), None if turned else normal(1 if single else 144, seed=3)
    low = normal(70, rank + 5, dtype=dtype, seed=4)[:, 5:] if rank else None
    up = None if not rank else normal(rank, 144, dtype=dtype).T if turned else normal(144, rank, dtype=dtype)
    wanted = scale_update_reference(y, rows, columns, low, up, bias)
    torch.testing.assert_close(scale_update_(y, rows, columns, low, up, bias), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvfp4_weights(dtype):
    for weight in (wild(32, 144, dtype), normal(48, 16, dtype=dtype)):
        rounded, scale = nvfp4.round_weight(weight)
        assert torch.equal(rounded.cpu(), nvfp4.round_weight_reference(weight.cpu(), scale.cpu()))
        assert torch.equal(nvfp4.unpack(*nvfp4.pack(weight)[:2], dtype), rounded)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvfp4_rows(dtype):
    for x in (wild(21, 144, dtype), normal(1, 16, dtype=dtype)):
        rounded, scale = nvfp4.round_rows(x)
        assert torch.equal(rounded.cpu(), nvfp4.round_rows_reference(x.cpu(), scale.cpu()))


def test_nvfp4_stochastic_rounding_is_keyed_and_unbiased():
    block = torch.tensor([6, 6, 6, -5.5, 4.4, 3.3, -2.6, 1.8, 1.1, -0.7, 0.1, 0, 0.5, 1, 3, -0.3], device=DEVICE)
    x = block.repeat(4096, 1)
    rounded, scale = nvfp4.round_rows(x, seed=1)
    torch.testing.assert_close((rounded * scale).mean(0), block, atol=0.06, rtol=0)
    assert torch.equal(rounded, nvfp4.round_rows(x, seed=1)[0])
    assert not torch.equal(rounded, nvfp4.round_rows(x, seed=2)[0])
