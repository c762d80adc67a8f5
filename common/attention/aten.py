"""Attention that also returns its log-sum-exp, which `scaled_dot_product_attention` hides.

This is the one file that calls the private aten kernels behind that function.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

ops = torch.ops.aten
Backward = Callable[..., Sequence[Tensor]]
"""From (d_out, q, k, v, out, log-sum-exp), the gradients of q, k and v."""

_QUERY_CHUNKS = 8


def cudnn_backward_overflows(keys: int) -> bool:
    """Whether cuDNN's dQ is NaN, with so many keys, in a row whose logits all lie below about -90 (seen in 9.19)."""
    return keys % 128 == 64


def cudnn_backward_idles(queries: int, keys: int) -> bool:
    """Whether chunks of the queries are faster: cuDNN divides its work by keys, and cross-attention has too few."""
    return keys <= 512 and queries >= 8192 and queries % _QUERY_CHUNKS == 0


def attend(backend: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Backward]:
    """The output, its log-sum-exp [batch, queries, heads], and the backward pass.

    Tensors are [batch, tokens, heads, head size]. In 16 bits on a GPU, any `backend` but cudnn is FlashAttention.
    """

    def heads_first(*tensors: Tensor) -> list[Tensor]:
        return [x.contiguous().transpose(1, 2) for x in tensors]  # in a batch of one, a slice is contiguous already

    def tokens_first(*saved: Tensor) -> list[Tensor]:
        grads = backward(*heads_first(*saved[:5]), saved[5].transpose(1, 2).contiguous())
        return [grad.transpose(1, 2) for grad in grads]

    out, lse, backward = _attend(backend, *heads_first(q, k, v))
    gradients: Backward = tokens_first
    if backend == "cudnn" and cudnn_backward_idles(q.shape[1], k.shape[1]):
        gradients = _in_query_chunks(gradients)
    if backend == "cudnn" and cudnn_backward_overflows(k.shape[1]):
        gradients = _in_halves(gradients)
    return out.transpose(1, 2), lse.transpose(1, 2), gradients


def _in_query_chunks(backward: Backward) -> Backward:
    """Run `backward` on a batch of chunks of the queries, each with a copy of the keys and values."""

    def chunked(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        d_out, chunks, out, lse = (x.reshape(len(x) * _QUERY_CHUNKS, -1, *x.shape[2:]) for x in (d_out, q, out, lse))
        dq, *copies = backward(d_out, chunks, *(x.repeat_interleave(_QUERY_CHUNKS, 0) for x in (k, v)), out, lse)
        return [dq.reshape(q.shape), *(x.unflatten(0, (-1, _QUERY_CHUNKS)).sum(1) for x in copies)]

    return chunked


def _in_halves(backward: Backward) -> Backward:
    """Run `backward` on each half of the keys. Given the whole output and log-sum-exp, the parts are exact."""

    def halved(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        halves = (backward(d_out, q, *half, out, lse) for half in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
        dq, dk, dv = zip(*halves, strict=True)
        return [dq[0].add_(dq[1]), torch.cat(dk, 1), torch.cat(dv, 1)]

    return halved


def _attend(backend: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Backward]:
    """`attend` for tensors that have heads before tokens."""
    if not q.is_cuda:
        out, lse = ops._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        return out, lse, lambda *saved: ops._scaled_dot_product_flash_attention_for_cpu_backward(*saved, 0.0, False)
    if q.dtype == torch.float32:
        out, lse, *random = ops._scaled_dot_product_efficient_attention(q, k, v, None, True)
        padding = lse.shape[2] - q.shape[2]

        def efficient(*saved: Tensor) -> Sequence[Tensor]:
            return ops._scaled_dot_product_efficient_attention_backward(
                *saved[:4], None, saved[4], F.pad(saved[5], (0, padding)), *random, 0.0, [True, True, True, False]
            )[:3]

        return out, lse[:, :, : q.shape[2]], efficient
    if backend == "cudnn" and min(q.shape[2], k.shape[2]) > 1:
        out, lse, *rest = ops._scaled_dot_product_cudnn_attention(q, k, v, None, True)
        offsets, random, trailing = rest[:2], rest[4:6], lse.shape[3:]

        def cudnn(*saved: Tensor) -> Sequence[Tensor]:
            lengths = saved[1].shape[2], saved[2].shape[2]
            return ops._scaled_dot_product_cudnn_attention_backward(
                *saved[:5], saved[5].view(saved[5].shape + trailing), *random, None, *offsets, *lengths, 0.0, False
            )

        return out, lse.reshape(q.shape[:3]), cudnn
    out, lse, *rest = ops._scaled_dot_product_flash_attention(q, k, v)
    offsets, random = rest[:2], rest[4:6]

    def flash(*saved: Tensor) -> Sequence[Tensor]:
        lengths = saved[1].shape[2], saved[2].shape[2]
        return ops._scaled_dot_product_flash_attention_backward(*saved, *offsets, *lengths, 0.0, False, *random)

    return out, lse, flash
