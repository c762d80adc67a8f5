"""Block-causal attention without a mask: a few dense attention calls, merged by their log-sum-exps.

The sequence is cut into segments. Each attends to itself (the diagonal) and to the shared segments before it (the
past). Neighbouring segments of one length do their diagonal as one batch, and all that have the same past go into one
call. So no score is computed only to be masked, and no mask is compiled. The backward pass hands each call the merged
output and log-sum-exp, which makes its gradients exact. Under a sliding window, a segment lists the keys of its past.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltune.common.attention import Dense, aten
from reeltune.kernels.join_attention import join_attention_

History = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class KeyRange:
    """Consecutive tokens whose keys and values a later segment attends to."""

    start: int
    stop: int
    rope: Tensor | None = None
    """A RoPE table [head size] that turns the keys first: how an attention sink is moved in time."""


class Segment(NamedTuple):
    """Consecutive tokens that attend to one another."""

    tokens: int
    shared: bool
    """Whether later segments attend to it."""
    history: History | None = None
    """Gives cached keys and values that it attends to as well. It is called again in the backward pass."""
    window: tuple[KeyRange, ...] | None = None
    """The tokens that it attends to in place of the shared segments. Neighbours with the same ones share a call."""


class _DiagonalCall(NamedTuple):
    """One batched call for neighbouring segments of one length, each on its own keys."""

    rows: slice
    tokens: int

    def batched(self, x: Tensor) -> Tensor:
        return x[:, self.rows].reshape(-1, self.tokens, *x.shape[2:])


class _PastCall(NamedTuple):
    """One call for the queries that attend to the same earlier keys."""

    rows: slice
    """The queries."""
    keys: int | History | tuple[KeyRange, ...]
    """How many of the shared keys, a history, or a window."""


def block_causal(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], dense: Dense) -> Tensor:
    """Block-causal attention over `segments`. Tensors are [batch, tokens, heads, head size]."""
    diagonal: list[_DiagonalCall] = []
    start = 0
    for tokens, group in groupby(segment.tokens for segment in segments):
        stop = start + tokens * len(list(group))
        diagonal.append(_DiagonalCall(slice(start, stop), tokens))
        start = stop

    shared: list[slice] = []
    past: list[_PastCall] = []
    start = visible = 0
    for tokens, is_shared, history, window in segments:
        rows = slice(start, start + tokens)
        start = rows.stop
        assert history is None or not (visible or is_shared), "a history takes the place of shared segments"
        keys = history or (visible if window is None else window)
        if past and past[-1].keys == keys and not history:
            past[-1] = _PastCall(slice(past[-1].rows.start, rows.stop), keys)
        elif keys:
            past.append(_PastCall(rows, keys))
        if is_shared:
            shared.append(rows)
            visible += tokens
    longest = max((call.keys for call in past if isinstance(call.keys, int)), default=0)
    ends = accumulate(rows.stop - rows.start for rows in shared)
    shared = [rows for rows, end in zip(shared, ends, strict=True) if end <= longest]  # those that some call reads
    return _BlockCausal.apply(q, k, v, diagonal, past, shared, dense)


def rotate(keys: Tensor, rope: Tensor, backwards: bool = False) -> Tensor:
    """Apply a RoPE table to keys, or undo it, in the table's precision."""
    dtype = torch.promote_types(keys.dtype, rope.dtype)
    pairs, turn = (torch.view_as_complex(x.to(dtype).contiguous().unflatten(-1, (-1, 2))) for x in (keys, rope))
    return torch.view_as_real(pairs * (turn.conj() if backwards else turn)).flatten(-2).to(keys.dtype)


class _BlockCausal(torch.autograd.Function):
    """Runs the diagonal calls, and merges each past call into their output in place."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, diagonal: list[_DiagonalCall], past: list[_PastCall],
        shared: list[slice], dense: Dense,
    ) -> Tensor:  # fmt: skip
        results = (aten.attend(dense.backend, *map(call.batched, (q, k, v))) for call in diagonal)
        outs, lses, diagonal_backwards = zip(*results, strict=True)
        out, lse = _unbatched(outs, len(q)), _unbatched(lses, len(q))
        del outs
        ctx.diagonal, ctx.past, ctx.shared = list(zip(diagonal, diagonal_backwards, strict=True)), past, shared
        ctx.backwards = []
        for (rows, _), (keys, values) in zip(past, _past_keys_values(k, v, shared, past), strict=True):
            part, part_lse, backward = aten.attend(dense.backend, q[:, rows], keys, values)
            join_attention_(out[:, rows], lse[:, rows], part, part_lse)
            ctx.backwards.append(backward)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        grads = zip(*(back(*map(call.batched, (d_out, q, k, v, out, lse))) for call, back in ctx.diagonal), strict=True)
        dq, dk, dv = [_unbatched(parts, len(q)) for parts in grads]
        sums = _PairwiseSum(), _PairwiseSum()
        exact: dict[tuple[int, int], Tensor] = {}
        operands = _past_keys_values(k, v, ctx.shared, ctx.past)
        for (rows, source), keys_values, backward in zip(ctx.past, operands, ctx.backwards, strict=True):
            part, *parts = backward(d_out[:, rows], q[:, rows], *keys_values, out[:, rows], lse[:, rows])
            dq[:, rows].add_(part)
            if isinstance(source, int):
                for total, grad in zip(sums, parts, strict=True):
                    total.add(grad)
            elif isinstance(source, tuple):
                _add_window_gradients(exact, source, *parts)
        for (start, stop), pair in exact.items():
            for grad, part in zip((dk, dv), pair, strict=True):
                grad[:, start:stop].add_(part)
        if sizes := [rows.stop - rows.start for rows in ctx.shared]:
            for grad, total in zip((dk, dv), sums, strict=True):
                for rows, part in zip(ctx.shared, total.result().split(sizes, 1), strict=True):
                    grad[:, rows].add_(part)
        return dq, dk, dv, None, None, None, None


class _PairwiseSum:
    """Sums the gradients of growing key prefixes, pairwise and in place.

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


def _past_keys_values(k: Tensor, v: Tensor, shared: list[slice], calls: list[_PastCall]) -> Iterator[Sequence[Tensor]]:
    joined = [torch.cat([x[:, rows] for rows in shared], 1) for x in (k, v) if shared]
    for _, keys in calls:
        if isinstance(keys, tuple):
            parts = ((k[:, r.start : r.stop], r.rope) for r in keys)
            turned = [part if rope is None else rotate(part, rope) for part, rope in parts]
            yield torch.cat(turned, 1), torch.cat([v[:, r.start : r.stop] for r in keys], 1)
        else:
            yield [x[:, :keys] for x in joined] if isinstance(keys, int) else keys()


def _add_window_gradients(
    sums: dict[tuple[int, int], Tensor], window: Sequence[KeyRange], dk: Tensor, dv: Tensor
) -> None:
    """Add the gradients of a window's keys and values to those of their tokens. In fp32: a sink gets many terms."""
    both = torch.stack([dk, dv]).to(torch.promote_types(dk.dtype, torch.float32))
    for keys, part in zip(window, both.split([r.stop - r.start for r in window], 2), strict=True):
        if keys.rope is not None:
            part[0] = rotate(part[0], keys.rope, backwards=True)
        place = keys.start, keys.stop
        sums[place] = sums[place].add_(part) if place in sums else part.clone()


def _unbatched(parts: Sequence[Tensor], batch: int) -> Tensor:
    whole = [part.reshape(batch, -1, *part.shape[2:]) for part in parts]
    return (whole[0] if len(whole) == 1 else torch.cat(whole, 1)).contiguous()
