"""The choice of the attention kernel, and the key counts at which cuDNN's own backward pass gives NaN."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from reeltune.common import attention
from reeltune.common.attention import Dense, aten, dense
from reeltune.common.attention.block_causal import Segment, block_causal
from reeltune.kernels import block_sparse, launch, sampled_backward
from tests.kernels import sparse_oracle as oracle


def far_below_zero(queries, keys, dtype, device):
    """q, k, v and dO whose logits are all near -120."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, d_out = (torch.randn(1, n, 2, 128, generator=generator) for n in (queries, keys, keys, queries))
    return [x.to(device, dtype) for x in (0.1 * q - 3.6, 0.1 * k + 3, v, d_out)]


def assert_as_good_as_the_efficient_kernel(attend, inputs, mask=None):
    *qkv, d_out = inputs
    mask = torch.ones(qkv[0].shape[1], qkv[1].shape[1], dtype=torch.bool) if mask is None else mask
    mask = mask.to(d_out.device)

    def stock(*qkv):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), mask).transpose(1, 2)

    exact = oracle.with_gradients(partial(oracle.masked_attention, mask=mask), qkv, d_out, torch.float64)
    ours, theirs = (map(oracle.error, oracle.with_gradients(fn, qkv, d_out), exact) for fn in (attend, stock))
    errors = list(zip(ours, theirs, strict=True))
    assert all(ours <= max(2 * theirs, 2**-7) < 1 for ours, theirs in errors), errors


@pytest.mark.parametrize(("keys", "seen"), [(64, [32, 32]), (192, [96, 96]), (128, [128]), (65, [65])])
def test_the_backward_pass_never_gets_such_a_count_and_stays_exact(keys, seen, monkeypatch):
    attend, counts = aten._attend, []

    def counting(*arguments):
        out, lse, backward = attend(*arguments)
        return out, lse, lambda *saved: counts.append(saved[2].shape[2]) or backward(*saved)

    monkeypatch.setattr(aten, "_attend", counting)
    *qkv, d_out = far_below_zero(keys, keys, torch.float64, "cpu")
    exact = oracle.with_gradients(partial(oracle.masked_attention, mask=torch.tensor(True)), qkv, d_out)
    entries = [lambda *qkv: block_causal(*qkv, [Segment(keys, True)], Dense("cudnn")), Dense("cudnn")]
    for entry in entries[: len(seen)]:  # at other counts Dense calls cuDNN itself, which a CPU lacks
        counts.clear()
        assert max(map(oracle.error, oracle.with_gradients(entry, qkv, d_out), exact)) < 1e-10
        assert counts == seen


@pytest.mark.parametrize("keys", [5, 64])
def test_many_queries_on_few_keys_go_in_chunks_and_stay_exact(keys):
    generator = torch.Generator().manual_seed(0)
    *qkv, d_out = (torch.randn(2, n, 2, 8, generator=generator).double() for n in (8200, keys, keys, 8200))
    exact = oracle.with_gradients(partial(oracle.masked_attention, mask=torch.tensor(True)), qkv, d_out)
    assert max(map(oracle.error, oracle.with_gradients(Dense("cudnn"), qkv, d_out), exact)) < 1e-10


@pytest.mark.parametrize(("keys", "grad", "allowed"), [(192, True, False), (192, False, True), (256, True, True)])
def test_sdpa_may_pick_cudnn_at_all_other_counts(keys, grad, allowed, monkeypatch):
    sdpa, seen = F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*a)
    )
    with torch.set_grad_enabled(grad):
        Dense("sdpa")(*far_below_zero(4, keys, torch.float32, "cpu")[:3])
    assert seen == [allowed]


@pytest.mark.parametrize(("hip", "capability", "hopper"), [(None, (9, 0), True), ("6.4", (9, 4), False)])
def test_mi300_is_not_taken_for_hopper(hip, capability, hopper, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(dense, "_why_unavailable", lambda *_: None)
    device = torch.device("cuda")
    assert attention.choose.__wrapped__("auto", 128, torch.bfloat16, device).backend == ("cudnn" if hopper else "flash")
    for kernels in (block_sparse, sampled_backward):
        assert kernels._tunings(device) is (kernels.HOPPER if hopper else kernels.OTHERS)


def test_disabling_triton_reaches_the_attention_kernels(monkeypatch):
    monkeypatch.setattr(launch, "HAS_TRITON", True)
    assert block_sparse.supports(torch.device("cuda"), torch.bfloat16, 128)
    launch.disable_triton()
    assert not block_sparse.supports(torch.device("cuda"), torch.bfloat16, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "sdpa"])
@pytest.mark.parametrize("keys", [64, 192, 1600, 12480, 32, 96, 128, 200])
def test_logits_far_below_zero(backend, keys):
    assert_as_good_as_the_efficient_kernel(Dense(backend), far_below_zero(300, keys, torch.bfloat16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(32760, 512), (8200, 257), (8192, 192)])
def test_cross_attention_in_chunks(queries, keys):
    assert_as_good_as_the_efficient_kernel(Dense("cudnn"), far_below_zero(queries, keys, torch.bfloat16, "cuda"))
    inputs = [torch.randn(2, n, 2, 128, dtype=torch.bfloat16, device="cuda") for n in (queries, keys, keys, queries)]
    assert_as_good_as_the_efficient_kernel(Dense("cudnn"), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 96, 192])
def test_logits_far_below_zero_in_causal_attention(tokens):
    block = torch.arange(4 * tokens) // tokens
    attend = partial(block_causal, segments=[Segment(tokens, True)] * 4, dense=Dense("cudnn"))
    inputs = far_below_zero(4 * tokens, 4 * tokens, torch.bfloat16, "cuda")
    assert_as_good_as_the_efficient_kernel(attend, inputs, block[:, None] >= block)
