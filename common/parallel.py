"""The processes of a run, and Ulysses sequence parallelism (Jacobs et al., "DeepSpeed Ulysses").

Ranks of one sequence group hold the same clip. Outside attention each has a slice of its tokens; inside, all tokens
and a slice of the heads. Each computes the whole loss, and gradients are averaged over all ranks of the run.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.watchdog import Watchdog, describe

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=14)
"""For process groups: the watchdog decides when waiting has become hanging."""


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
        out = self.to_tokens(torch.cat([part for piece in slices for part in (piece, extra)], 1), heads)
        own, extra = out.split([slices[0].shape[1], extra.shape[1]], 1)
        return own, extra

    def to_heads(self, *tensors: Tensor, length: int) -> tuple[Tensor, ...]:
        """[batch, local tokens, heads, width] to [batch, length, local heads, width], all in one all-to-all.

        Heads of zeros fill up a count that the group's size does not divide.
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
    """Send `x[r]` to rank r. It is its own transpose."""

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


class RanksDisagree(RuntimeError):
    """The processes met in different phases: one of them took another branch."""


@dataclass(frozen=True)
class World:
    """All processes of a run. Consecutive ranks form a sequence group, and each group has its own clips."""

    device: torch.device
    rank: int = 0
    size: int = 1
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    host_group: dist.ProcessGroup | None = None
    """For CPU tensors and Python objects: waiting on it does not occupy the GPU."""
    watchdog: Watchdog = field(default_factory=Watchdog)

    @classmethod
    def single(cls, device: torch.device | str) -> "World":
        return cls(torch.device(device))

    @classmethod
    def connect(cls, device: torch.device, sp_size: int = 1, timeout: float = 600.0) -> "World":
        """Join the processes of the default process group, which must exist, and start watching them."""
        rank, size = dist.get_rank(), dist.get_world_size()
        watchdog = Watchdog()
        store: Any = dist.distributed_c10d._get_default_store()
        watchdog.start(dist.PrefixStore("reeltune", store.clone()), rank, size, timeout)
        sequence = SequenceGroup()
        if sp_size > 1:
            sequence = SequenceGroup(sp_size, rank % sp_size, dist.new_subgroups(sp_size, timeout=NO_TIMEOUT)[0])
        return cls(device, rank, size, sequence, dist.new_group(backend="gloo", timeout=NO_TIMEOUT), watchdog)

    @property
    def dp_rank(self) -> int:
        return self.rank // self.sequence.size

    @property
    def dp_size(self) -> int:
        return self.size // self.sequence.size

    def alive(self, phase: str) -> None:
        """Report progress. Long work calls this more often than --timeout."""
        self.watchdog.alive(phase)

    def unhurried(self, phase: str) -> AbstractContextManager[None]:
        """Exempt from --timeout one long call that cannot report progress and has no collective, such as a download."""
        return self.watchdog.during(phase, "unhurried")

    def barrier(self, phase: str) -> None:
        self.gather_objects(None, phase)

    def gather_objects(self, obj: T, phase: str) -> list[T]:
        """Every rank's `obj`, on every rank. It waits as long as any rank makes progress. All pass the same `phase`."""
        if self.size == 1:
            return [obj]
        gathered: list[Any] = [None] * self.size
        with self.watchdog.during(phase, "waiting"):
            dist.all_gather_object(gathered, (phase, obj), group=self.host_group)
        phases, objects = zip(*gathered, strict=True)
        if len(set(phases)) > 1:
            raise RanksDisagree(f"the processes took different branches: {describe(dict(enumerate(phases)))}")
        return list(objects)
