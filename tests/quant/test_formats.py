"""The quantisers against the Four Over Six authors' library, and against the formats' definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.quant import formats
from reeltune.kernels import nvfp4
from tests.oracles import error

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MATRICES = st.tuples(st.integers(1, 3), st.integers(1, 5), st.floats(0, 4), st.integers(-60, 30), st.integers(0, 999))


def matrix(tall, wide, spread, exponent, seed):
    """A larger `spread` gives heavier tails, down to blocks whose scale is subnormal or zero."""
    generator = torch.Generator().manual_seed(seed)
    x, sizes = torch.randn(2, 16 * tall, 16 * wide, generator=generator)
    return x * (spread * sizes).exp() * 2.0**exponent


@pytest.fixture(scope="module")
def theirs():
    library = pytest.importorskip("fouroversix")

    def rounded(x, **options):
        backend = library.QuantizeBackend.pytorch
        packed = library.quantize_to_fp4(x, library.QuantizationConfig(backend=backend, **options))
        return library.dequantize(packed, torch.float32, backend=backend, intermediate_dtype=torch.float32), packed

    return rounded


@given(MATRICES)
def test_four_over_six_equals_the_library(theirs, recipe):
    """Under a subnormal block scale a value can pass 7. The library then wraps it to 0, where we saturate at 6."""
    x = matrix(*recipe)
    rounded, scale = nvfp4.round_rows(x)
    blocks, found, wanted = (y.reshape(-1, 16) for y in (x, rounded * scale, theirs(x, scale_rule="mse")[0]))
    normal = blocks.abs().amax(1) / scale >= 6 * 2**-6
    torch.testing.assert_close(found[normal], wanted[normal], rtol=1e-6, atol=0)
    assert ((found - blocks).double().norm(dim=1) <= 1.0001 * (wanted - blocks).double().norm(dim=1)).all()


@given(MATRICES)
def test_weights_equal_the_library_to_the_byte(theirs, recipe):
    weight = matrix(*recipe)
    wanted, stored = theirs(weight, scale_rule="static_6", block_scale_2d=True)
    rounded, scale = nvfp4.round_weight(weight)
    torch.testing.assert_close(rounded * scale, wanted, rtol=1e-6, atol=0)
    packed = nvfp4.pack(weight)[0]
    assert torch.equal(packed, stored.values[: len(packed), : packed.shape[1]])


@given(MATRICES)
def test_weights_pack_without_loss_and_round_alike_when_turned(recipe):
    weight = matrix(*recipe)
    rounded, scale = nvfp4.round_weight(weight)
    packed, tiles, packed_scale = nvfp4.pack(weight)
    assert torch.equal(nvfp4.unpack(packed, tiles, torch.bfloat16).float(), rounded) and scale == packed_scale
    assert torch.equal(nvfp4.round_weight(weight.T.contiguous())[0].T, rounded)
    assert packed.nbytes + tiles.nbytes == weight.numel() * (1 / 2 + 1 / 256)


def test_ties_go_to_the_even_code():
    weight = torch.zeros(16, 16)
    weight[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]) * 448
    assert (nvfp4.round_weight(-weight)[0][0, :8] / -448).tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


def test_a_block_goes_to_four_when_that_errs_less():
    x = torch.zeros(2, 16)
    x[0, :8], x[1, :4] = GRID, torch.tensor([6, 4.5, 4.5, 2.25])  # at 6, nothing lies between 4 and 6
    rounded, scale = nvfp4.round_rows(x)
    torch.testing.assert_close(rounded * scale, x)


def test_the_references_stochastic_rounding_takes_neighbours_without_bias():
    block = torch.tensor([6, 6, 6, -5.5, 4.4, 3.3, -2.6, 1.8, 1.1, -0.7, 0.1, 0, 0.5, 1, 3, -0.3])
    rounded, scale = nvfp4.round_rows(block.repeat(4096, 1), seed=1)
    torch.testing.assert_close((rounded * scale).mean(0), block, atol=0.06, rtol=0)
    assert max(len(column.unique()) for column in rounded.T) == 2


def test_the_rotation_is_orthogonal_and_keyed():
    first, second = (formats._rotation(seed, torch.device("cpu"), torch.float32) for seed in (0, 1))
    assert torch.equal(first @ first.T, torch.eye(16)) and (first.abs() == 0.25).all()
    assert not torch.equal(first, second)


@given(MATRICES, st.booleans())
def test_fp8_weights_err_by_half_a_step_and_only_once(recipe, zero_row):
    weight = matrix(*recipe)
    weight[0] *= not zero_row
    before = weight.clone()
    codes, scale = formats.Fp8(True).store(weight, torch.float32)
    stored = codes.float() * scale[:, None]
    assert torch.equal(weight, before)  # it may be a view of the model's file
    assert ((stored - weight).abs() <= 1.001 * (weight.abs() / 16).maximum(scale[:, None] * 2**-10)).all()
    codes, scale = formats.Fp8(True).store(stored, torch.float32)
    assert error(codes.float() * scale[:, None], stored) < 1e-6
