"""The row-wise kernels against their float64 references. Without a GPU, `test_rows.py` interprets them."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from reeltune.kernels import launch
from reeltune.kernels.gate_residual import gate_residual, gate_residual_reference
from reeltune.kernels.norm_modulate import norm_modulate, norm_modulate_reference
from reeltune.kernels.qk_norm_rope import qk_norm_rope, qk_norm_rope_reference
from tests.oracles import error

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 4e-3} if GPU else {torch.float32: 1e-5, torch.float16: 1e-3}
WIDTHS = [1536, 5120] if GPU else [6, 64, 200]
HEADS = [(12, 128), (3, 64)] if GPU else [(1, 16), (3, 12), (4, 8)]

dtypes = pytest.mark.parametrize(
    "dtype",
    [pytest.param(dtype, marks=pytest.mark.exhaustive if dtype == torch.float16 else ()) for dtype in TOLERANCE],
)
trained = pytest.mark.parametrize("trained", [False, True])
few = settings(max_examples=8, phases=[Phase.generate])
sizes = {"batch": st.integers(1, 2), "span": st.sampled_from([1, 5, 33]), "scale": st.sampled_from([1.0, 30.0])}


def normal(*shape, dtype=torch.float32, grad=True, scale=1.0):
    return (scale * (torch.randn(shape) + 0.5)).to(DEVICE, dtype).requires_grad_(grad)


def check(kernel, reference, tensors, *rest):
    assert launch.uses_triton(tensors[0])
    exact = [None if x is None else x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    found, expected = kernel(*tensors, *rest), reference(*exact, *rest)
    upstream = torch.randn_like(found.transpose(0, 1).contiguous()).transpose(0, 1)  # need not be contiguous
    found.backward(upstream)
    expected.backward(upstream.double())
    assert found.dtype == tensors[0].dtype
    assert error(found, expected) < TOLERANCE[found.dtype]
    for tensor, reference in zip(tensors, exact, strict=True):
        if tensor is not None and tensor.requires_grad:
            assert error(tensor.grad, reference.grad) < TOLERANCE[found.dtype]


@dtypes
@trained
@few
@given(**sizes, width=st.sampled_from(WIDTHS), frames=st.sampled_from([0, 1, 3]))
def test_norm_modulate(dtype, trained, batch, span, scale, width, frames):
    torch.manual_seed(0)
    x = normal(batch, span * max(frames, 1), width, dtype=dtype, scale=scale)
    shape = (batch, frames, width) if frames else (width,)
    check(norm_modulate, norm_modulate_reference, [x, normal(*shape, grad=trained), normal(*shape, grad=trained)], 1e-6)


@dtypes
@trained
@few
@given(**sizes, width=st.sampled_from(WIDTHS), frames=st.sampled_from([1, 3]))
def test_gate_residual(dtype, trained, batch, span, scale, width, frames):
    torch.manual_seed(0)
    x, branch = (normal(batch, span * frames, width, dtype=dtype, scale=scale) for _ in range(2))
    check(gate_residual, gate_residual_reference, [x, branch, normal(batch, frames, width, grad=trained)])


@dtypes
@trained
@pytest.mark.parametrize("per_head, rotate", [(False, True), (False, False), (True, True)])
@few
@given(**sizes, heads=st.sampled_from(HEADS))
def test_qk_norm_rope(dtype, trained, per_head, rotate, batch, span, scale, heads):
    torch.manual_seed(0)
    angles = 7 * torch.rand(span, heads[1] // 2, device=DEVICE)
    rope = torch.stack([angles.cos(), angles.sin()], -1).flatten(1) if rotate else None
    weight = normal(heads[1] if per_head else heads[0] * heads[1], grad=trained)
    check(
        qk_norm_rope,
        qk_norm_rope_reference,
        [normal(batch, span, *heads, dtype=dtype, scale=scale), weight, rope],
        1e-6,
    )
