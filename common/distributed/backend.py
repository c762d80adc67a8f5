"""What DDP, FSDP and DeepSpeed have in common: the `Backend` base class, and parameter shards.

However a backend shards, a rank's part of a parameter is one range of its flattened values: a `ParameterShard`.
Clipping, the EMA and checkpoints work on those ranges, so they are the same code for every layout.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from reeltune.common.distributed.startup import Setup

BuildOptimizer = Callable[[list[list[Tensor]]], Optimizer]
"""Makes an optimizer from the tensors of each of its parameter groups."""


class BlockModel(Protocol):
    """A module on the meta device that can load its weights one block at a time."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...

    def block_list(self) -> list[Any]: ...

    def load_weights(self, device: torch.device, part: nn.Module | None) -> Any: ...

    def initial_value(self, name: str) -> Callable[[], Tensor]: ...


class UpdateConfig(Protocol):
    """The flags that a backend reads."""

    @property
    def batch_size(self) -> int: ...

    @property
    def grad_accum(self) -> int: ...

    @property
    def max_grad_norm(self) -> float: ...

    @property
    def full(self) -> bool: ...


@dataclass(frozen=True)
class ParameterShard:
    """Values `start` to `stop` of a flattened trained parameter, in fp32."""

    name: str
    start: int
    stop: int
    flat: Tensor
    """The flat parameter that contains the shard, from `offset` on."""
    offset: int = 0

    def within(self, buffer: Tensor) -> Tensor:
        """This shard's part of `flat`, or of a buffer with the same layout, such as its gradient."""
        return buffer.detach()[self.offset : self.offset + self.stop - self.start]


@dataclass(frozen=True)
class TrainedWeights:
    """This rank's part of the weights that one optimizer trains."""

    optimizer: Optimizer
    shards: list[ParameterShard]
    flats: list[Tensor]
    """The flat parameters that contain the shards."""
    owned: set[Tensor]
    """Of the ranks that hold the same flat parameter, one owns it: it counts it in the norm, and saves it."""
    whole: bool
    """Whether the optimizer steps the parameters in their real shapes, instead of the flat parameters."""


class Backend(ABC):
    """One model, loaded and placed on this rank, with the backward pass and optimizer step that suit its layout."""

    shares_roles: ClassVar[bool] = True
    """Whether several roles can train their adapters on one copy of the model."""
    steps_in_parts: ClassVar[bool] = False
    """Whether one update calls `optimizer.step` several times, each time for some of the weights."""

    def __init__(self, model: BlockModel, setup: Setup, cfg: UpdateConfig) -> None:
        self.setup, self.world, self.cfg = setup, setup.world, cfg
        self.raw: Any = model
        """The model without the backend's wrapper."""
        self.model: Any = model
        """What recipes call."""
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        self.parameters: dict[str, nn.Parameter] = {}
        self.members: dict[Tensor, list[nn.Parameter]] = {}
        """The parameters whose values lie in each flat parameter, in order."""

    @classmethod  # noqa: B027 (most backends have nothing to check)
    def check(cls, setup: Setup, cfg: UpdateConfig) -> None:
        """Refuse accelerate settings that cannot take effect, and print those that are overridden."""

    @classmethod
    @abstractmethod
    def describe(cls, setup: Setup) -> str:
        """The backend's name and layout, for the line that a run starts with."""

    @classmethod
    @abstractmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        """Into how many parts the weights, and the optimizer's state, are divided."""

    @classmethod
    def keeps_whole(cls, model: nn.Module) -> bool:
        """Whether every rank will hold the trained parameters of `model` whole, so that any optimizer can step them."""
        return False

    @abstractmethod
    def load(self) -> None:
        """Read the weights and shard them, a block at a time."""

    @abstractmethod
    def headroom(self) -> int:
        """Bytes on the device that a step will need beyond what is allocated now, other than for activations."""

    def train(self, groups: list[list[str]], build: BuildOptimizer, whole: bool) -> TrainedWeights:
        """Set up training of the parameters that `groups` names. `whole` is only allowed if `keeps_whole`."""
        shards = [self._flatten(names) for names in groups]
        tensors: list[list[Tensor]]
        if whole:
            tensors = [[self.parameters[name] for name in names] for names in groups]
        else:
            tensors = [_flats(group) for group in shards]
        return self._assign_owners(build(tensors), groups, list(chain.from_iterable(shards)), whole)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add one micro-batch's share to the gradients. `last` marks the update's last micro-batch."""
        (loss / self.cfg.grad_accum).backward()

    def step(self, weights: TrainedWeights, apply: bool) -> float:
        """Clip and apply the gradients if `apply` and their norm is finite, and clear them. Returns that norm."""
        norm = self.reduce_gradients(weights)
        self.finish_step(weights, norm, apply and math.isfinite(norm))
        return norm

    def reduce_gradients(self, weights: TrainedWeights) -> float:
        """The first half of `step`: average the gradients into the flat parameters. Returns their global norm."""
        owned = []
        for flat in weights.flats:
            flat.grad = grad = self._gradient(flat)
            if flat in weights.owned:
                owned.append(grad)
        square = _square_norm(owned).to(self.world.device)
        if self.world.size > 1:
            dist.all_reduce(square)
        for parameter in chain.from_iterable(self.members.values()):  # another role's adapter may have acted too
            parameter.grad = None
        return math.sqrt(square.item())  # the step's one wait for the GPU

    def finish_step(self, weights: TrainedWeights, norm: float, apply: bool) -> None:
        """The second half of `step`: clip and step the optimizer if `apply`, and clear the gradients."""
        if apply:
            if weights.flats and 0 < self.cfg.max_grad_norm < norm + 1e-6:
                grads: list[Any] = [flat.grad for flat in weights.flats]
                torch._foreach_mul_(grads, self.cfg.max_grad_norm / (norm + 1e-6))
            if weights.whole:
                self._step_whole_parameters(weights)
            else:
                weights.optimizer.step()
        for flat in weights.flats:
            flat.grad = None

    def refresh(self, shards: list[ParameterShard]) -> None:  # noqa: B027 (only where the model has a copy of them)
        """Make the next forward pass see values that were written into `shards`."""

    def reattach(self, weights: TrainedWeights) -> None:  # noqa: B027 (only where parameters are whole)
        """Move parameters whose `.data` a recipe or an optimizer has assigned back into their flat parameters."""

    def _flatten(self, names: list[str]) -> list[ParameterShard]:
        """This rank's shards of the parameters `names`, each in a flat parameter that is entered in `members`."""
        raise NotImplementedError

    def _gradient(self, flat: Tensor) -> Tensor:
        """A flat parameter's gradient, averaged over all ranks.

        A weight that no loss reached has a gradient of zero, as under ZeRO, so that all backends decay it alike.
        """
        raise NotImplementedError

    def _load_block(self, block: nn.Module | None) -> None:
        """Load one block, or with None all that is not loaded yet."""
        self.world.heartbeat("loading the model")
        self.raw.load_weights(self.world.device, block)

    def _step_whole_parameters(self, weights: TrainedWeights) -> None:
        """Step an optimizer that holds the parameters themselves, which are views into the flat parameters."""
        for shard in weights.shards:
            assert shard.flat.grad is not None
            self.parameters[shard.name].grad = shard.within(shard.flat.grad).view(self.shapes[shard.name])
        weights.optimizer.step()
        for shard in weights.shards:
            self.parameters[shard.name].grad = None
        self.reattach(weights)

    def _assign_owners(
        self, optimizer: Optimizer, groups: list[list[str]], shards: list[ParameterShard], whole: bool
    ) -> TrainedWeights:
        """Give each shard to the first rank that holds it, and check that together they make up every parameter."""
        ranges = [(shard.name, shard.start, shard.stop) for shard in shards]
        owners: dict[tuple[str, int, int], int] = {}
        for rank, theirs in enumerate(self.world.gather_objects(ranges, "setting up the optimizer")):
            for key in theirs:
                owners.setdefault(key, rank)
        held = sum(stop - start for _, start, stop in owners)
        wanted = sum(math.prod(self.shapes[name]) for names in groups for name in names)
        assert held == wanted, f"the ranks hold {held} of {wanted} trained values"
        owned = {shard.flat for shard, key in zip(shards, ranges, strict=True) if owners[key] == self.world.rank}
        return TrainedWeights(optimizer, shards, _flats(shards), owned, whole)


class Wrapped(nn.Module):
    """Calls go through a backend's wrapper; attributes are read from, and set on, the model inside it."""

    def __init__(self, wrapper: nn.Module, raw: nn.Module) -> None:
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


def largest_gather(model: BlockModel) -> int:
    """The most values that a sharding backend gathers at once: a block's, or all those outside the blocks."""
    sizes = [sum(p.numel() for p in block.parameters()) for block in model.block_list()]
    return max(*sizes, sum(p.numel() for _, p in model.named_parameters()) - sum(sizes))


def _flats(shards: list[ParameterShard]) -> list[Tensor]:
    return list(dict.fromkeys(shard.flat for shard in shards))


def _square_norm(grads: list[Tensor]) -> Tensor:
    if grads and grads[0].is_cpu:  # where torch's own norm of 30 million values is off by 0.2%
        return torch.stack([grad.square().sum() for grad in grads]).sum()
    return torch.nn.utils.get_total_norm(grads).square()
