"""Ulysses sequence parallelism (Jacobs et al., "DeepSpeed Ulysses").

Ranks of one sequence group hold the same clip. Outside attention each has a slice of its tokens; inside, all tokens
and a slice of the heads. Each computes the whole loss, and gradients are averaged over all ranks of the run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share a clip's tokens. `SequenceGroup()` is one rank, and does nothing."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "SequenceGroup":
        return self  # a copied model talks to the same ranks

    def split(self, x: Tensor, dim: int) -> Tensor:
        """This rank's slice of `x`, after padding `dim` with zeros to a multiple of the group's size."""
        if self.size == 1:
            return x
        return _pad(x, dim, self.size).chunk(self.size, dim)[self.rank].contiguous()

    def gather(self, x: Tensor, dim: int, length: int) -> Tensor:
        """Undo `split`. What follows must be the same on all ranks of the group, as a loss over the whole clip is."""
        if self.size == 1:
            return x
        return _Gather.apply(x, dim, self).narrow(dim, 0, length)

    @overload
    def attend(self, fn: Callable[..., Tensor], *tensors: Tensor, length: int) -> Tensor: ...

    @overload
    def attend(
        self, fn: Callable[..., Tensor], *tensors: Tensor, length: int, replicated: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self, fn: Callable[..., Tensor], *tensors: Tensor, length: int, replicated: Sequence[Tensor] | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Call `fn` on all `length` tokens of this rank's heads. Tensors are [batch, local tokens, heads, width].

        `replicated` holds, for each tensor, further tokens that every rank has whole. They are appended, and their
        part of the result is returned second, whole again.
        """
        heads = tensors[0].shape[2]
        whole = self.to_heads(*tensors, length=length)
        if replicated is None:
            return self.to_tokens(fn(*whole), heads)

        out = fn(*(torch.cat([x, self.split(extra, 2)], 1) for x, extra in zip(whole, replicated, strict=True)))
        own, extra = out.split([length, out.shape[1] - length], 1)
        if self.size == 1:
            return own, extra
        # Every rank's slice travels with a copy of the replicated tokens, which saves a second collective.
        slices = _pad(own, 1, self.size).chunk(self.size, 1)
        out = self.to_tokens(torch.cat([part for tokens in slices for part in (tokens, extra)], 1), heads)
        own, extra = out.split([slices[0].shape[1], extra.shape[1]], 1)
        return own, extra

    def to_heads(self, *tensors: Tensor, length: int) -> tuple[Tensor, ...]:
        """[batch, local tokens, heads, width] to [batch, length, local heads, width], all in one all-to-all.

        The heads are padded with zeros to a multiple of the group's size.
        """
        if self.size == 1:
            return tensors
        by_rank = [_pad(x, 2, self.size).unflatten(2, (self.size, -1)).transpose(0, 2) for x in tensors]
        received = _AllToAll.apply(torch.stack(by_rank, 2), self)  # [rank, local tokens, tensor, batch, heads, width]
        return tuple(x.transpose(0, 1).contiguous() for x in received.flatten(0, 1)[:length].unbind(1))

    def to_tokens(self, x: Tensor, heads: int) -> Tensor:
        """Undo `to_heads`, for one tensor."""
        if self.size == 1:
            return x
        by_rank = _pad(x, 1, self.size).unflatten(1, (self.size, -1)).transpose(0, 1)
        received = _AllToAll.apply(by_rank, self)  # [rank, batch, local tokens, local heads, width]
        return received.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads].contiguous()


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing)) if missing else x


class _AllToAll(torch.autograd.Function):
    """All-to-all: send `x[r]` to rank r. The backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sequence: SequenceGroup) -> Tensor:
        ctx.sequence = sequence
        x = x.contiguous()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=sequence.group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.sequence), None


class _Gather(torch.autograd.Function):
    """All-gather along `dim`, for a result that every rank of the group uses in the same way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sequence: SequenceGroup) -> Tensor:
        ctx.dim, ctx.sequence = dim, sequence
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(sequence.size)]
        dist.all_gather(parts, x, group=sequence.group)
        return torch.cat(parts, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # The slices' gradients must add up, but every backend averages over the ranks.
        size, rank = ctx.sequence.size, ctx.sequence.rank
        return grad.chunk(size, ctx.dim)[rank] * size, None, None
