"""Block-causal attention without a mask: a few dense calls, joined by their log-sum-exps.

Tokens lie in runs. Each run sees itself and the shared runs before it. All runs that see the same shared keys go
into one call of the dense kernel, so no pair is computed only to be masked, and nothing is compiled. The backward
pass hands each call the joined output and log-sum-exp, which makes its gradients exact.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.attention import Dense

aten = torch.ops.aten
History = Callable[[], tuple[Tensor, Tensor]]
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


class Run(NamedTuple):
    tokens: int
    shared: bool
    """Whether later runs see it."""
    history: History | None = None
    """Makes constant keys and values that this run sees too. They are made again for the backward pass, not kept."""


class _Call(NamedTuple):
    rows: slice
    """The queries."""
    keys: int | History | None
    """So many of the shared keys, or a history, or the rows' own keys."""
    joins: bool = False
    """Whether an earlier call served these rows too."""


def block_causal(q: Tensor, k: Tensor, v: Tensor, runs: Sequence[Run], dense: Dense) -> Tensor:
    """Tensors are [batch, tokens, heads, head size]."""
    shared: list[slice] = []
    calls: list[_Call] = []
    own: list[_Call] = []
    start = seen = 0
    for tokens, is_shared, history in runs:
        rows = slice(start, start := start + tokens)
        assert history is None or not (seen or is_shared), "a history takes the place of shared runs"
        if is_shared:
            shared.append(rows)
            calls.append(_Call(rows, seen := seen + tokens))
            continue
        if seen:
            calls[-1] = _Call(slice(calls[-1].rows.start, rows.stop), seen)
        elif history:
            calls.append(_Call(rows, history))
        own.append(_Call(rows, None, joins=bool(seen or history)))
    return _BlockCausal.apply(q, k, v, shared, calls + own, dense)


class _BlockCausal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, shared: list[slice], calls: list[_Call], dense: Dense
    ) -> Tensor:
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
        ctx.shared, ctx.calls, ctx.backwards = shared, calls, []
        for (rows, _, joins), keys, values in _operands(k, v, shared, calls):
            part, part_lse, backward = _attend(dense, *map(_heads_first, (q[:, rows], keys, values)))
            part, part_lse = part.transpose(1, 2), part_lse.transpose(1, 2)
            ctx.backwards.append(backward)
            if joins:
                share = torch.sigmoid(part_lse - lse[:, rows])[..., None]
                torch.addcmul(part * share, out[:, rows], 1 - share, out=out[:, rows])
                lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
            else:
                out[:, rows], lse[:, rows] = part, part_lse
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))
        sizes = [rows.stop - rows.start for rows in ctx.shared]
        sums = [lse.new_zeros(len(q), sum(sizes), *q.shape[2:]) for _ in range(2)]  # bf16 would round at each call
        operands = _operands(k, v, ctx.shared, ctx.calls)
        for ((rows, source, joins), keys, values), backward in zip(operands, ctx.backwards, strict=True):
            tensors = map(_heads_first, (d_out[:, rows], q[:, rows], keys, values, out[:, rows]))
            part, *parts = (x.transpose(1, 2) for x in backward(*tensors, lse[:, rows].transpose(1, 2).contiguous()))
            if joins:
                dq[:, rows].add_(part)
            else:
                dq[:, rows] = part
            if source is None:
                dk[:, rows], dv[:, rows] = parts
            elif isinstance(source, int):
                for total, grad in zip(sums, parts, strict=True):
                    total[:, :source].add_(grad)
        for grad, total in zip((dk, dv), sums, strict=True):
            for rows, piece in zip(ctx.shared, total.split(sizes, 1) if sizes else (), strict=True):
                grad[:, rows] = piece
        return dq, dk, dv, None, None, None


def _operands(k: Tensor, v: Tensor, shared: list[slice], calls: list[_Call]) -> Iterator[tuple[_Call, Tensor, Tensor]]:
    past = [torch.cat([x[:, rows] for rows in shared], 1) for x in (k, v) if shared]
    for call in calls:
        if call.keys is None:
            yield call, k[:, call.rows], v[:, call.rows]
        elif isinstance(call.keys, int):
            yield call, past[0][:, : call.keys], past[1][:, : call.keys]
        else:
            yield call, *call.keys()


def _heads_first(x: Tensor) -> Tensor:
    return x.contiguous().transpose(1, 2)  # with a batch of one, a slice of tokens is contiguous already


def _attend(dense: Dense, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Backward]:
    """The output, its log-sum-exp [batch, heads, queries], and a function of (d_out, q, k, v, out, log-sum-exp).

    These are the kernels behind `scaled_dot_product_attention`, which itself hides the log-sum-exp.
    """
    if not q.is_cuda:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        return out, lse, lambda *saved: aten._scaled_dot_product_flash_attention_for_cpu_backward(*saved, 0.0, False)
    if q.dtype == torch.float32:
        out, lse, *random = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
        padding = lse.shape[2] - q.shape[2]

        def efficient(*saved: Tensor) -> Sequence[Tensor]:
            return aten._scaled_dot_product_efficient_attention_backward(
                *saved[:4], None, saved[4], F.pad(saved[5], (0, padding)), *random, 0.0, [True, True, True, False]
            )[:3]

        return out, lse[:, :, : q.shape[2]], efficient
    if dense.backend == "cudnn" and min(q.shape[2], k.shape[2]) > 1:
        out, lse, *rest = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
        lengths, random, shape = rest[:4], rest[4:6], lse.shape

        def cudnn(*saved: Tensor) -> Sequence[Tensor]:
            return aten._scaled_dot_product_cudnn_attention_backward(
                *saved[:5], saved[5].view(shape), *random, None, *lengths, 0.0, False
            )

        return out, lse.reshape(q.shape[:3]), cudnn
    out, lse, *rest = aten._scaled_dot_product_flash_attention(q, k, v)
    extras = (*rest[:4], 0.0, False, *rest[4:6])
    return out, lse, lambda *saved: aten._scaled_dot_product_flash_attention_backward(*saved, *extras)
