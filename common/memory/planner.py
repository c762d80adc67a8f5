"""The ladder of memory plans: the fastest rung on which a run fits GPU and host. No rung changes the precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reeltune.common.memory import activations, checkpointing, offload
from reeltune.common.memory.activations import MemoryMode
from reeltune.common.memory.checkpointing import ActivationSizes
from reeltune.common.memory.devices import GIB

_PROCESS = 4 * GIB  # of the host: Python, the libraries, batches and a checkpoint on its way to disk
_TILED_DECODE = 3 * GIB


@dataclass(frozen=True)
class Estimate:
    """What one model asks for, in bytes."""

    fixed: int
    """Never leaves the device: trained weights, their optimizer's state, and the weights outside the blocks."""
    movable: Sequence[int]
    """Each block's frozen weights, if they can wait on the host. Otherwise zeros: they count as fixed."""
    block_activations: Sequence[ActivationSizes]
    token_bytes: int
    """Of one activation for every token of the largest batch."""
    trains: bool = True
    takes_turns: bool = False
    """It may leave the device while another model runs."""
    gradients: int = 0
    """Those that exist only during this model's update. Gradients that a backend holds for good count as fixed."""
    accumulates: bool = False
    """They are there from an earlier micro-batch. Otherwise they grow as the backward pass frees activations."""
    cached: int = 0
    """Keys and values that a step's rollouts hold, out of the budget for activations."""

    @property
    def cache_bytes(self) -> int:
        """Every block's keys and values for these tokens."""
        return 2 * self.token_bytes * sum(block.width for block in self.block_activations)

    @property
    def forward_bytes(self) -> int:
        """The activations of a pass without gradients."""
        return self.token_bytes * max(block.whole for block in self.block_activations) // 2

    @property
    def sample_bytes(self) -> int:
        """Such a pass, or decoding its result in tiles. Only a released model's picture needs whole tiles."""
        return max(self.forward_bytes, min(_TILED_DECODE, 64 * self.forward_bytes))


@dataclass(frozen=True)
class Plan:
    rung: MemoryMode
    streamed: tuple[int, ...]
    """For each model, how many of its blocks are streamed."""
    takes_turns: bool
    """Whether the models that may take turns do."""
    budget: int
    """Bytes for activations."""
    device_bytes: int
    host_bytes: int
    summary: str

    @property
    def at_rest(self) -> bool:
        """Nothing travels between host and device."""
        return self.rung == "keep" and not self.takes_turns

    def __str__(self) -> str:
        estimate = f"about {self.device_bytes / GIB:.1f} GiB of GPU and {self.host_bytes / GIB:.0f} GiB of host memory"
        return f"Memory plan {self.rung}: {self.summary}. A step takes {estimate}."


def choose(
    demands: Sequence[Estimate], device_room: int, host_room: int, named: MemoryMode | None = None, spare: int = 0
) -> Plan:
    """The first plan that fits, or else the nearest: the caller compares its estimates with the limits.

    A `named` rung is taken whether or not it is needed, and applies to every block. Between steps, the weights
    leave `spare` bytes of the device for sampling.
    """
    depth = max(len(demand.movable) for demand in demands)
    shares = [count / depth for count in range(depth + 1)]
    steps: list[tuple[MemoryMode, float]] = [("keep", 0.0), ("offload", 0.0)]
    steps += [("stream", share) for share in shares[1:]] + [("lean", share) for share in shares]
    if named:
        steps = [(named, float(named in ("stream", "lean")))]

    def ladder(demands: Sequence[Estimate]) -> list[Plan]:
        return [_plan(demands, rung, share, device_room, named not in (None, "keep")) for rung, share in steps]

    plans = ladder(demands)
    leanest = plans[-1]
    if leanest.takes_turns:  # turns cost host memory, and are worth it only where they save the lower rungs' copies
        together = ladder([replace(demand, takes_turns=False) for demand in demands])
        plans = [together[0], *plans, *together[1:]]
    fitting = [plan for plan in plans if plan.device_bytes <= device_room and plan.budget >= spare] or [leanest]
    thriftiest = min(fitting, key=lambda plan: plan.host_bytes)
    return next((plan for plan in fitting if plan.host_bytes <= host_room), thriftiest)


class _Use(NamedTuple):
    """What one model takes while it runs, besides weights."""

    device: int
    host: int
    keeps: list[checkpointing.CheckpointPolicy]


def _plan(demands: Sequence[Estimate], rung: MemoryMode, share: float, room: int, frugal: bool) -> Plan:
    streamed = tuple(round(share * len(d.movable)) if any(d.movable) else 0 for d in demands)
    weights, on_host, visitor, window = sum(d.fixed for d in demands), _PROCESS, 0, 0
    for demand, count in zip(demands, streamed, strict=True):
        away = [demand.movable[index] for index in offload.evenly(count, len(demand.movable))]
        staying = sum(demand.movable) - sum(away)
        on_host += sum(away) + demand.takes_turns * staying
        weights += (not demand.takes_turns) * staying
        visitor, window = max(visitor, demand.takes_turns * staying), max(window, 2 * max(away, default=0))
    weights += visitor + window

    budget = max(0, room - weights - max(demand.gradients for demand in demands))
    uses = [_use(demand, 0 if frugal else budget, rung) for demand in demands]  # one model runs at a time
    most, turns = max(uses, key=lambda use: use.device), any(demand.takes_turns for demand in demands)
    summary = activations.describe(most.keeps)
    if any(streamed):
        summary += f"; {max(streamed)} of {max(len(d.movable) for d in demands)} blocks streamed from the host"
    elif share:
        summary += "; nothing is streamed, since these weights train or are sharded"
    if visitor:
        summary += "; the experts take turns on the GPU"
    return Plan(rung, streamed, turns, budget, weights + most.device, on_host + max(use.host for use in uses), summary)


def _use(demand: Estimate, budget: int, rung: MemoryMode) -> _Use:
    if not demand.trains:
        return _Use(demand.cached + demand.forward_bytes, 0, [])
    blocks, size = demand.block_activations, demand.token_bytes
    keeps = activations.plan(blocks, size, max(0, budget - demand.cached), rung)
    here, there = activations.held(blocks, keeps)
    # The backward pass ends with all the gradients, and with the activations of its last two blocks alone.
    ending = here if demand.accumulates else activations.held(blocks[-2:], keeps[-2:])[0]
    return _Use(demand.cached + max(here * size, ending * size + demand.gradients), there * size, keeps)
