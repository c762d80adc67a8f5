"""The ladder of memory plans: the fastest rung on which a run fits GPU and host. No rung changes the precision."""

from collections.abc import Sequence
from dataclasses import dataclass

from reeltune.common import memory, offload
from reeltune.common.card import GIB
from reeltune.common.memory import Footprint, Rung

_PROCESS = 4 * GIB  # of the host: Python, the libraries, batches and a checkpoint on its way to disk
_TILED_DECODE = 3 * GIB


@dataclass(frozen=True)
class Demand:
    """What one model asks for, in bytes."""

    fixed: int
    """Never leaves the device: trained weights, their gradients and state, and the weights outside the blocks."""
    movable: Sequence[int]
    """Each block's frozen weights, if they can wait on the host. Otherwise zeros: they count as fixed."""
    footprints: Sequence[Footprint]
    token_bytes: int
    """Of one activation for every token of the largest batch."""
    trains: bool = True
    takes_turns: bool = False

    @property
    def forward_bytes(self) -> int:
        """The activations of a pass without gradients."""
        return self.token_bytes * max(block.whole for block in self.footprints) // 2

    @property
    def sample_bytes(self) -> int:
        """Such a pass, or decoding its result in tiles. Only a released model's picture needs whole tiles."""
        return max(self.forward_bytes, min(_TILED_DECODE, 64 * self.forward_bytes))


@dataclass(frozen=True)
class Plan:
    rung: Rung
    streamed: tuple[int, ...]
    """For each model, how many of its blocks are streamed."""
    budget: int
    """Bytes for activations."""
    device_bytes: int
    host_bytes: int
    summary: str

    def __str__(self) -> str:
        estimate = f"about {self.device_bytes / GIB:.1f} GiB of GPU and {self.host_bytes / GIB:.0f} GiB of host memory"
        return f"Memory plan {self.rung}: {self.summary}. A step takes {estimate}."


def choose(
    demands: Sequence[Demand], device_room: int, host_room: int, named: Rung | None = None, spare: int = 0
) -> Plan:
    """The first plan that fits, or else the nearest: the caller compares its estimates with the limits.

    A `named` rung is taken whether or not it is needed, and applies to every block. Between steps, the weights
    leave `spare` bytes of the device for sampling.
    """
    if named:
        return _plan(demands, named, 1.0 if named in ("stream", "lean") else 0.0, device_room, frugal=named != "keep")
    depth = max(len(demand.movable) for demand in demands)
    shares = [count / depth for count in range(depth + 1)]
    steps: list[tuple[Rung, float]] = [("keep", 0.0), ("offload", 0.0)]
    steps += [("stream", share) for share in shares[1:]] + [("lean", share) for share in shares]
    plans = [_plan(demands, rung, share, device_room) for rung, share in steps]
    fitting = [plan for plan in plans if plan.device_bytes <= device_room and plan.budget >= spare] or plans[-1:]
    thriftiest = min(fitting, key=lambda plan: plan.host_bytes)
    return next((plan for plan in fitting if plan.host_bytes <= host_room), thriftiest)


def _plan(demands: Sequence[Demand], rung: Rung, share: float, room: int, frugal: bool = False) -> Plan:
    streamed = tuple(round(share * len(d.movable)) if any(d.movable) else 0 for d in demands)
    weights, on_host, visitor, window = sum(d.fixed for d in demands), _PROCESS, 0, 0
    for demand, count in zip(demands, streamed, strict=True):
        away = [demand.movable[index] for index in offload.evenly(count, len(demand.movable))]
        staying = sum(demand.movable) - sum(away)
        on_host += sum(away) + demand.takes_turns * staying
        weights += (not demand.takes_turns) * staying
        visitor, window = max(visitor, demand.takes_turns * staying), max(window, 2 * max(away, default=0))
    weights += visitor + window

    budget = 0 if frugal else max(0, room - weights)
    uses: list[tuple[int, int, list[memory.Keep]]] = []  # one model runs at a time
    for demand in demands:
        if demand.trains:
            keeps = memory.plan(demand.footprints, demand.token_bytes, budget, rung)
            here, there = memory.held(demand.footprints, keeps)
            uses.append((here * demand.token_bytes, there * demand.token_bytes, keeps))
        else:
            uses.append((demand.forward_bytes, 0, []))
    activations, offloaded, keeps = max(uses, key=lambda use: use[0])
    summary = memory.describe(keeps)
    if any(streamed):
        summary += f"; {max(streamed)} of {max(len(d.movable) for d in demands)} blocks streamed from the host"
    elif share:
        summary += "; nothing is streamed, since these weights train or are sharded"
    return Plan(rung, streamed, budget, weights + activations, on_host + offloaded, summary)
