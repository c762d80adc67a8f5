"""--attention flash, against a stand-in with flash-attn 2's interface. The library itself needs a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from reeltune.common import attention, rng
from reeltune.common.errors import UserError


@pytest.fixture
def calls(monkeypatch):
    def flash_attn_func(q, k, v):
        """[batch, tokens, heads, head size] in and out, scaled by the head size's root, not causal."""
        seen.append(q.shape)
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    seen = []
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=flash_attn_func))
    return seen


@pytest.mark.parametrize("biased", [False, True])
def test_equals_torchs_attention_and_is_never_handed_a_bias(calls, biased):
    generator = rng.generator(0)
    q, k, v = (torch.randn(2, tokens, 3, 8, generator=generator, dtype=torch.float64) for tokens in (5, 7, 7))
    bias = torch.randn(7, generator=generator, dtype=torch.float64) if biased else None
    wanted = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), bias[None] if biased else None)
    torch.testing.assert_close(attention.Dense("flash")(q, k, v, bias=bias), wanted.transpose(1, 2))
    assert calls == ([] if biased else [q.shape])


def test_is_neither_accepted_nor_chosen_on_a_cpu(calls):
    with pytest.raises(UserError, match="--attention flash cannot run here: it needs a CUDA GPU"):
        attention.choose("flash", 8, torch.bfloat16, torch.device("cpu"))
    assert str(attention.choose("auto", 8, torch.bfloat16, torch.device("cpu"))) == "sdpa" and not calls
