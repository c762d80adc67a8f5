"""Block-causal attention without a mask: a few dense calls, joined by their log-sum-exps.

Tokens lie in runs. Each run sees itself and the shared runs before it. Runs of one length attend to themselves as one
batch, and all runs that see the same earlier keys go into one call of the dense kernel. So no pair is computed only to
be masked, and no mask is compiled. The backward pass hands each call the joined output and log-sum-exp, which makes
its gradients exact.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.attention import Dense
from reeltune.kernels.join_attention import join_attention_

aten = torch.ops.aten
History = Callable[[], tuple[Tensor, Tensor]]
Backward = Callable[..., Sequence[Tensor]]


class Run(NamedTuple):
    tokens: int
    shared: bool
    """Whether later runs see it."""
    history: History | None = None
    """Makes constant keys and values that this run sees too. They are made again for the backward pass, not kept."""


class _Own(NamedTuple):
    """Neighbouring runs of one length, each on its own keys."""

    rows: slice
    tokens: int

    def batched(self, x: Tensor) -> Tensor:
        return x[:, self.rows].reshape(-1, self.tokens, *x.shape[2:])


class _Earlier(NamedTuple):
    rows: slice
    """The queries."""
    keys: int | History
    """So many of the shared keys, or a history."""


def block_causal(q: Tensor, k: Tensor, v: Tensor, runs: Sequence[Run], dense: Dense) -> Tensor:
    """Tensors are [batch, tokens, heads, head size]."""
    own: list[_Own] = []
    start = 0
    for tokens, alike in groupby(run.tokens for run in runs):
        own.append(_Own(slice(start, start := start + tokens * len(list(alike))), tokens))

    shared: list[slice] = []
    earlier: list[_Earlier] = []
    start = seen = 0
    for tokens, is_shared, history in runs:
        rows = slice(start, start := start + tokens)
        assert history is None or not (seen or is_shared), "a history takes the place of shared runs"
        if earlier and earlier[-1].keys == seen:
            earlier[-1] = _Earlier(slice(earlier[-1].rows.start, rows.stop), seen)
        elif history or seen:
            earlier.append(_Earlier(rows, history or seen))
        if is_shared and rows.stop < q.shape[1]:  # nothing sees the last run
            shared.append(rows)
            seen += tokens
    return _BlockCausal.apply(q, k, v, own, earlier, shared, dense)


class _BlockCausal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, own: list[_Own], earlier: list[_Earlier], shared: list[slice],
        dense: Dense,
    ) -> Tensor:  # fmt: skip
        outs, lses, own_backwards = zip(*(_call(dense, *map(call.batched, (q, k, v))) for call in own), strict=True)
        out, lse = _unbatched(outs, len(q)), _unbatched(lses, len(q))
        del outs
        ctx.own, ctx.earlier, ctx.shared = list(zip(own, own_backwards, strict=True)), earlier, shared
        ctx.backwards = []
        for (rows, _), (keys, values) in zip(earlier, _operands(k, v, shared, earlier), strict=True):
            part, part_lse, backward = _call(dense, q[:, rows], keys, values)
            join_attention_(out[:, rows], lse[:, rows], part, part_lse)
            ctx.backwards.append(backward)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grads = zip(*(back(*map(call.batched, (d_out, q, k, v, out, lse))) for call, back in ctx.own), strict=True)
        dq, dk, dv = [_unbatched(parts, len(q)) for parts in grads]
        sums = _PairwiseSum(), _PairwiseSum()
        operands = _operands(k, v, ctx.shared, ctx.earlier)
        for (rows, source), keys_values, backward in zip(ctx.earlier, operands, ctx.backwards, strict=True):
            part, *parts = backward(d_out[:, rows], q[:, rows], *keys_values, out[:, rows], lse[:, rows])
            dq[:, rows].add_(part)
            if isinstance(source, int):
                for total, grad in zip(sums, parts, strict=True):
                    total.add(grad)
        if sizes := [rows.stop - rows.start for rows in ctx.shared]:
            for grad, total in zip((dk, dv), sums, strict=True):
                for rows, piece in zip(ctx.shared, total.result().split(sizes, 1), strict=True):
                    grad[:, rows].add_(piece)
        return dq, dk, dv, None, None, None, None


class _PairwiseSum:
    """Of gradients for ever more of the first tokens, in place.

    A running sum in bf16 would be rounded once for each term, and one in fp32 moves twice the bytes.
    """

    def __init__(self) -> None:
        self._count = 0
        self._partial: list[Tensor] = []

    def add(self, term: Tensor) -> None:
        self._count += 1
        self._partial.append(term)
        self._fold(self._count.bit_count())

    def result(self) -> Tensor:
        self._fold(1)
        return self._partial[0]

    def _fold(self, left: int) -> None:
        while len(self._partial) > left:
            shorter = self._partial.pop(-2)
            self._partial[-1][:, : shorter.shape[1]].add_(shorter)


def _operands(k: Tensor, v: Tensor, shared: list[slice], calls: list[_Earlier]) -> Iterator[Sequence[Tensor]]:
    past = [torch.cat([x[:, rows] for rows in shared], 1) for x in (k, v) if shared]
    for _, keys in calls:
        yield [x[:, :keys] for x in past] if isinstance(keys, int) else keys()


def _unbatched(parts: Sequence[Tensor], batch: int) -> Tensor:
    whole = [part.reshape(batch, -1, *part.shape[2:]) for part in parts]
    return (whole[0] if len(whole) == 1 else torch.cat(whole, 1)).contiguous()


def _call(dense: Dense, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Backward]:
    """`_attend` with tokens before heads."""

    def heads_first(*tensors: Tensor) -> list[Tensor]:
        return [x.contiguous().transpose(1, 2) for x in tensors]  # in a batch of one, a slice is contiguous already

    def tokens_first(*saved: Tensor) -> list[Tensor]:
        grads = backward(*heads_first(*saved[:5]), saved[5].transpose(1, 2).contiguous())
        return [grad.transpose(1, 2) for grad in grads]

    out, lse, backward = _attend(dense, *heads_first(q, k, v))
    return out.transpose(1, 2), lse.transpose(1, 2), tokens_first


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
