"""LTX-2's row-wise kernels against their float64 references. Without a GPU, `test_kernels.py` interprets them."""

import pytest
import torch

from reeltune.kernels.norm_modulate import norm_modulate, norm_modulate_reference
from reeltune.kernels.qk_norm_split_rope import qk_norm_split_rope, qk_norm_split_rope_reference
from tests.kernels.row_cases import DEVICE, GPU, check, dtypes, normal, trained


@dtypes
@trained
@pytest.mark.parametrize("heads, size", [(32, 128), (3, 24)] if GPU else [(1, 16), (3, 12)])
def test_qk_norm_split_rope(dtype, trained, heads, size):
    torch.manual_seed(0)
    angles = 7 * torch.rand(17, heads, size // 2, device=DEVICE)
    rope = torch.cat([angles.cos(), angles.sin()], -1)
    tensors = [normal(2, 17, heads, size, dtype=dtype), normal(heads * size, grad=trained), rope]
    check(qk_norm_split_rope, qk_norm_split_rope_reference, tensors, 1e-6)


@dtypes
@trained
def test_rms_norm_modulate(dtype, trained):
    torch.manual_seed(0)
    width = 4096 if GPU else 24
    tensors = [normal(2, 15, width, dtype=dtype), *(normal(2, 3, width, grad=trained) for _ in range(2))]
    check(norm_modulate, norm_modulate_reference, tensors, 1e-6, True)
