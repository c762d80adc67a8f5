"""What a role needs from a backend, and the plain one: every rank holds the whole model.

However a backend shards, a rank's part of a parameter is one range of its flattened values: a `ParameterShard`.
Clipping, the moving average and checkpoints work on pieces alone, so they are the same code for every layout.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from reeltune.common.distributed.startup import Setup
from reeltune.common.models.transformer import Transformer
from reeltune.common.run.config import TrainConfig

BUCKET = 2**25
"""The most values that small parameters share in one flat tensor, and so in one all-reduce."""


@dataclass
class ParameterShard:
    """Values `start` to `stop` of a flattened trained parameter, in fp32."""

    name: str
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
        self.members: dict[Tensor, list[nn.Parameter]] = {}
        """The parameters whose values lie in each holder, in order."""
        sizes = [sum(p.numel() for p in unit.parameters()) for unit in model.block_list()]
        self.unit_size = max(*sizes, sum(p.numel() for p in model.parameters()) - sum(sizes))
        """The most values that are gathered at once: a block's, or all those outside the blocks."""

    @classmethod
    def check(cls, setup: Setup, cfg: TrainConfig) -> None:
        """Refuse what the accelerate config asks for and cannot have, and say what is overridden."""

    @classmethod
    def describe(cls, setup: Setup) -> str:
        return "data parallel" if setup.world.size > 1 else "no sharding"

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        """Into how many parts the weights, and the optimizer's state, are divided."""
        return 1, 1

    def load(self) -> None:
        for part in (*self.raw.block_list(), None):
            self.load_part(part)
        self.parameters = dict(self.raw.named_parameters())

    def load_part(self, part: nn.Module | None) -> None:
        self.world.heartbeat("loading the model")
        self.raw.load_weights(self.world.device, part)

    def train(
        self, names: list[str], make_optimizer: MakeOptimizer
    ) -> tuple[torch.optim.Optimizer, list[ParameterShard]]:
        """An optimizer for the parameters `names`, and this rank's pieces of them."""
        pieces = self.hold(names)
        return make_optimizer(list(dict.fromkeys(piece.holder for piece in pieces))), pieces

    def hold(self, names: list[str]) -> list[ParameterShard]:
        """Move whole parameters into a few flat tensors. An update's host time then does not grow with their number."""
        pieces = []
        for bucket in self._buckets(names):
            parameters, offset = [self.parameters[name] for name in bucket], 0
            holder = _flatten_dense_tensors([parameter.detach() for parameter in parameters])
            self.members[holder] = parameters
            for name, parameter in zip(bucket, parameters, strict=True):
                pieces.append(ParameterShard(name, 0, parameter.numel(), holder, offset))
                parameter.data = pieces[-1].within(holder).view(parameter.shape)
                offset += parameter.numel()
        return pieces

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add one micro-batch's share to the gradients."""
        (loss / self.cfg.grad_accum).backward()

    def gradient(self, holder: Tensor) -> Tensor:
        """A holder's gradient, averaged over all ranks.

        A weight that no loss reached has a gradient of zero, as under ZeRO, so that all backends decay it alike.
        """
        parameters = self.members[holder]
        flat = _flatten_dense_tensors([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
        for parameter in parameters:
            parameter.grad = None
        if self.world.size > 1:
            dist.all_reduce(flat.div_(self.world.size))
        return flat

    def step(self, optimizer: torch.optim.Optimizer, owned: set[Tensor]) -> float:
        """Clip and apply the gradients, unless their norm is not finite. Returns that norm, equal on all ranks."""
        grads = {holder: self.gradient(holder) for holder in optimizer.param_groups[0]["params"]}
        square = _square_norm([grad for holder, grad in grads.items() if holder in owned]).to(self.world.device)
        if self.world.size > 1:
            dist.all_reduce(square)
        for parameter in chain.from_iterable(self.members.values()):  # another role's adapter may have acted too
            parameter.grad = None
        norm = math.sqrt(square.item())  # the step's one wait for the GPU
        if math.isfinite(norm):
            if grads and 0 < self.cfg.max_grad_norm < norm + 1e-6:
                torch._foreach_mul_(list(grads.values()), self.cfg.max_grad_norm / (norm + 1e-6))
            for holder, grad in grads.items():
                holder.grad = grad
            optimizer.step()
            optimizer.zero_grad()
        return norm

    def refresh(self, pieces: list[ParameterShard]) -> None:
        """Make the next forward pass see values that were written into `pieces`."""

    def headroom(self) -> int:
        """Bytes on the device that a step will need beyond what is allocated now, other than for activations."""
        trained = sum(p.numel() for p in self.parameters.values() if p.requires_grad)
        return 4 * (trained + min(trained, BUCKET))

    def _buckets(self, names: list[str]) -> Iterator[list[str]]:
        held = set(chain.from_iterable(self.members.values()))
        bucket: list[str] = []
        size = 0
        for name in names:
            count = BUCKET if self.parameters[name] in held else self.parameters[name].numel()  # alone, it stays put
            if bucket and size + count > BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(name)
            size += count
        if bucket:
            yield bucket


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


def blank_copy(model: Transformer) -> Transformer:
    """Another copy of a model that is still on the meta device. Both read the same files."""
    shared = (model.spec, model.fresh, model.files)
    return copy.deepcopy(model, {id(value): value for value in shared})


def _square_norm(grads: list[Tensor]) -> Tensor:
    if grads and grads[0].is_cpu:  # where torch's own norm of 30 million values is off by 0.2%
        return torch.stack([grad.square().sum() for grad in grads]).sum()
    return torch.nn.utils.get_total_norm(grads).square()
