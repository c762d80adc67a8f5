import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.attention import Dense
from reeltune.common.attention.block_causal import Segment, block_causal
from reeltune.kernels.join_attention import join_attention_, join_attention_reference_
from tests.causal.helpers import distance, masked_attention, noise


def both_directions(fn, tensors):
    *qkv, d_out = (x.detach().requires_grad_() for x in tensors)
    out = fn(*qkv)
    return out, *torch.autograd.grad(out, qkv, d_out)


def oracle(segments):
    segment = torch.repeat_interleave(torch.tensor([tokens for tokens, *_ in segments]))
    shared = torch.tensor([is_shared for _, is_shared, *_ in segments])[segment]
    sees = (segment[:, None] == segment) | (shared & (segment < segment[:, None]))
    return lambda q, k, v: masked_attention(q, k, v, sees.to(q.device))


@given(
    st.lists(st.builds(Segment, st.sampled_from([1, 4, 9]), st.booleans(), st.none(), st.none()), min_size=1),
    st.integers(1, 2),
)
def test_any_segments_equal_a_mask(segments, batch):
    tensors = noise(4, batch, sum(segment.tokens for segment in segments), 2, 8).double() * 2
    ours = both_directions(lambda *qkv: block_causal(*qkv, segments, Dense()), tensors)
    for mine, true in zip(ours, both_directions(oracle(segments), tensors), strict=True):
        torch.testing.assert_close(mine, true, rtol=1e-9, atol=1e-9)


def test_a_history_is_seen_by_its_segment_alone():
    tensors, (old_k, old_v) = noise(4, 2, 7, 2, 8).double(), noise(2, 2, 5, 2, 8).double()
    segments = [Segment(3, False), Segment(4, False, lambda: (old_k, old_v))]
    sees = torch.block_diag(torch.ones(3, 3), torch.ones(4, 9)).bool()
    true = both_directions(
        lambda q, k, v: masked_attention(q, torch.cat([k, old_k], 1), torch.cat([v, old_v], 1), sees), tensors
    )
    for mine, theirs in zip(
        both_directions(lambda *qkv: block_causal(*qkv, segments, Dense()), tensors), true, strict=True
    ):
        torch.testing.assert_close(mine, theirs, rtol=1e-9, atol=1e-9)


def test_in_bf16_the_gradients_of_many_blocks_are_as_exact_as_one_masked_call():
    segments, tensors = [Segment(8, False), Segment(8, True)] * 48, noise(4, 1, 768, 2, 16).bfloat16()
    true = both_directions(oracle(segments), tensors.double())
    ours = both_directions(lambda *qkv: block_causal(*qkv, segments, Dense()), tensors)
    for mine, plain, exact in zip(ours, both_directions(oracle(segments), tensors), true, strict=True):
        assert distance(mine, exact) <= 1.2 * distance(plain, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 8])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("backend", "dtype"), [("cudnn", "bfloat16"), ("sdpa", "bfloat16"), ("sdpa", "float32")])
def test_each_kernel_is_as_exact_as_its_own_masked_form(backend, dtype, batch, scale):
    segments = [Segment(tokens, shared) for tokens in (63, 189, 189) for shared in (False, True)]
    tensors = noise(4, batch, sum(segment.tokens for segment in segments), 3, 64).cuda()
    tensors[0] *= scale
    tensors = tensors.to(getattr(torch, dtype))
    true = both_directions(oracle(segments), tensors.double())
    ours = both_directions(lambda *qkv: block_causal(*qkv, segments, Dense(backend)), tensors)
    for mine, plain, exact in zip(ours, both_directions(oracle(segments), tensors), true, strict=True):
        assert distance(mine, exact) <= max(2 * distance(plain, exact), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size"), [(12, 128), (3, 24)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_fused_join_equals_its_reference(heads, size, dtype):
    out, part = noise(2, 80, heads, size).to("cuda", dtype), noise(2, 67, heads, size).to("cuda", dtype)
    lse, part_lse = 40 * noise(2, 80, heads).cuda(), 40 * noise(2, heads, 67).cuda().transpose(1, 2)
    ours, theirs = (out, lse), (out.clone(), lse.clone())
    for join, tensors in ((join_attention_, ours), (join_attention_reference_, theirs)):
        join(*(x[:, 5:72] for x in tensors), part, part_lse)
    torch.testing.assert_close(ours, theirs)
