"""What a role needs from a backend, and the plain one: every rank holds the whole model.

However a backend shards, a rank's part of a parameter is one range of its flattened values: a `Piece`. Clipping,
the moving average and checkpoints work on pieces alone, so they are the same code for every layout.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reeltune.common.models.transformer import Transformer
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.startup import Setup

_BUCKET = 2**25  # gradient values in one all-reduce


@dataclass
class Piece:
    """Values `start` to `stop` of a flattened trained parameter, in fp32."""

    name: str
    shape: tuple[int, ...]
    start: int
    stop: int
    holder: Tensor
    """The flat tensor that the optimizer steps. The piece lies in it from `offset` on."""
    offset: int = 0
    owned: bool = True
    """Of the ranks that hold the same piece, one owns it: it counts it in the norm, and saves it."""

    def within(self, like_holder: Tensor) -> Tensor:
        return like_holder.detach()[self.offset : self.offset + self.stop - self.start]


MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]


class Backend:
    """One model, loaded and placed. This class replicates it; the sharding backends override what differs."""

    shares_roles: ClassVar[bool] = True
    """Whether several roles can train their adapters on one copy of the model."""

    def __init__(self, model: Transformer, setup: Setup, cfg: TrainConfig) -> None:
        self.raw, self.setup, self.world, self.cfg = model, setup, setup.world, cfg
        self.model: Any = model
        """What recipes call."""
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        self.parameters: dict[str, nn.Parameter] = {}
        sizes = [sum(p.numel() for p in unit.parameters()) for unit in model.units()]
        self.unit_size = max(*sizes, sum(p.numel() for p in model.parameters()) - sum(sizes))
        """The most values that are gathered at once: a block's, or all those outside the blocks."""

    @classmethod
    def describe(cls, setup: Setup) -> str:
        return "data parallel" if setup.world.size > 1 else "no sharding"

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        """Into how many parts the weights, and the optimizer's state, are divided."""
        return 1, 1

    def load(self) -> None:
        for part in (*self.raw.units(), None):
            self.load_part(part)
        self.parameters = dict(self.raw.named_parameters())

    def load_part(self, part: nn.Module | None) -> None:
        self.world.alive("loading the model")
        self.raw.load_weights(self.world.device, part)

    def train(self, names: list[str], make_optimizer: MakeOptimizer) -> tuple[torch.optim.Optimizer, list[Piece]]:
        """An optimizer for the parameters `names`, and this rank's pieces of them."""
        pieces = []
        for name in names:
            start, values = self.local(name)
            if values.numel():
                pieces.append(Piece(name, self.shapes[name], start, start + values.numel(), values))
        return make_optimizer([piece.holder for piece in pieces]), pieces

    def local(self, name: str) -> tuple[int, Tensor]:
        """Where this rank's part of a parameter starts, and a flat view of it."""
        return 0, self.parameters[name].detach().view(-1)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add one micro-batch's share to the gradients."""
        (loss / self.cfg.grad_accum).backward()

    def gradients(self, pieces: list[Piece]) -> list[Tensor]:
        """Each piece's flat gradient, averaged over all ranks."""
        grads = [flat_gradient(self.parameters[piece.name].grad, piece) for piece in pieces]
        self.average(grads)
        return grads

    def step(self, optimizer: torch.optim.Optimizer, pieces: list[Piece]) -> float:
        """Clip and apply the gradients, unless their norm is not finite. Returns that norm, equal on all ranks."""
        grads = self.gradients(pieces)
        owned = [grad for grad, piece in zip(grads, pieces, strict=True) if piece.owned]
        square = torch.nn.utils.get_total_norm(owned).to(self.world.device).square()
        if self.world.size > 1:
            dist.all_reduce(square)
        norm = math.sqrt(square.item())  # the step's one wait for the GPU
        if math.isfinite(norm):
            if grads and 0 < self.cfg.max_grad_norm < norm + 1e-6:
                torch._foreach_mul_(grads, self.cfg.max_grad_norm / (norm + 1e-6))
            for piece, grad in zip(pieces, grads, strict=True):
                piece.holder.grad = grad
            optimizer.step()
            optimizer.zero_grad()
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def refresh(self, pieces: list[Piece]) -> None:
        """Make the next forward pass see values that were written into `pieces`."""

    def headroom(self) -> int:
        """Bytes on the device that a step will need beyond what is allocated now, other than for activations."""
        trained = sum(p.numel() for p in self.parameters.values() if p.requires_grad)
        return 4 * (trained + (min(trained, 2 * _BUCKET) if self.world.size > 1 else 0))

    def average(self, grads: list[Tensor]) -> None:
        """Average, in place, flat gradients that every rank holds whole."""
        for bucket in _buckets(grads) if self.world.size > 1 else ():
            flat = torch.cat(bucket).div_(self.world.size)
            dist.all_reduce(flat)
            torch._foreach_copy_(bucket, flat.split([grad.numel() for grad in bucket]))


class Wrapped(nn.Module):
    """Calls go through a backend's wrapper; attributes are read from, and set on, the transformer inside it."""

    def __init__(self, wrapper: nn.Module, raw: Transformer) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.__dict__["raw"] = raw

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name == "wrapper" else getattr(self.__dict__.get("raw"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "raw" in self.__dict__:
            setattr(self.raw, name, value)
        else:
            super().__setattr__(name, value)


def flat_gradient(grad: Tensor | None, piece: Piece) -> Tensor:
    """A weight that no loss reached has a gradient of zero, as under ZeRO, so that all backends decay it alike."""
    return torch.zeros_like(piece.holder) if grad is None else grad.reshape(-1)


def blank_copy(model: Transformer) -> Transformer:
    """Another copy of a model that is still on the meta device. Both read the same files."""
    shared = (model.spec, model.fresh, model.files)
    return copy.deepcopy(model, {id(value): value for value in shared})


def _buckets(grads: list[Tensor]) -> Iterable[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        bucket.append(grad)
        size += grad.numel()
        if size >= _BUCKET:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
