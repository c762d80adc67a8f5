"""The memory planner: the fastest mode in which some models fit the device and the host. No mode changes precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reeltune.common.memory import checkpointing, offload
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy, MemoryMode
from reeltune.common.memory.devices import GIB

_HOST_OVERHEAD = 4 * GIB  # Python, the libraries, batches and a checkpoint on its way to disk
_TILED_DECODE = 3 * GIB


@dataclass(frozen=True)
class Estimate:
    """The memory that one model needs on one device, in bytes."""

    fixed: int
    """What never leaves the device: trained weights, their optimizer's state, and the weights outside the blocks."""
    streamable: Sequence[int]
    """Each block's frozen weights. Zeros where they cannot be offloaded, and so count as fixed."""
    block_activations: Sequence[ActivationSizes]
    token_bytes: int
    """The size of one value for every token of the largest batch."""
    trains: bool = True
    takes_turns: bool = False
    """Whether it may be swapped out to the host while another model runs."""
    gradients: int = 0
    """Gradients that exist only during this model's update. Those that a backend always holds count as fixed."""
    accumulates: bool = False
    """Whether an earlier micro-batch left its gradients. Otherwise they grow as the backward pass frees activations."""
    kv_cache: int = 0
    """The KV cache of a step's rollouts, which comes out of the activation budget."""

    @property
    def cache_bytes(self) -> int:
        """The size of a KV cache for these tokens, over all blocks."""
        return 2 * self.token_bytes * sum(block.width for block in self.block_activations)

    @property
    def forward_bytes(self) -> int:
        """The activations of a pass without gradients."""
        return self.token_bytes * max(block.whole for block in self.block_activations) // 2

    @property
    def sample_bytes(self) -> int:
        """The larger of such a pass and a tiled VAE decode. A tiny model's frames do not fill a tile."""
        return max(self.forward_bytes, min(_TILED_DECODE, 64 * self.forward_bytes))

    def sharded(self, shards: int, state: int) -> "Estimate":
        """The estimate under FSDP or ZeRO, which divide the weights and offload none. `state` is divided already."""
        weights = self.fixed - state + sum(self.streamable)
        return replace(self, fixed=weights // shards + state, streamable=[0] * len(self.streamable), takes_turns=False)


@dataclass(frozen=True)
class Plan:
    """A memory mode with its settings, and the peak memory that they are expected to take."""

    mode: MemoryMode
    streamed: tuple[int, ...]
    """For each model, how many of its blocks are streamed."""
    takes_turns: bool
    """Whether the models that may take turns on the device do."""
    budget: int
    """Bytes for activations."""
    device_bytes: int
    host_bytes: int
    summary: str
    least_activations: int = 0
    """The bytes of `budget` that a step needs even if it recomputes all that it can."""

    @property
    def all_resident(self) -> bool:
        """Whether everything stays on the device."""
        return self.mode == "keep" and not self.takes_turns

    @property
    def cpu_bytes(self) -> int:
        """What a step adds to the process's memory if the device is the CPU."""
        return self.device_bytes + self.host_bytes - _HOST_OVERHEAD

    def __str__(self) -> str:
        estimate = f"about {self.device_bytes / GIB:.1f} GiB of GPU and {self.host_bytes / GIB:.0f} GiB of host memory"
        return f"Memory plan {self.mode}: {self.summary}. A step takes {estimate}."


def choose(
    estimates: Sequence[Estimate], device_room: int, host_room: int, mode: MemoryMode | None = None, spare: int = 0
) -> Plan:
    """The fastest plan that fits, or else the nearest: the caller compares its sizes with the limits.

    A given `mode` is used whether or not it is needed, and applies to every block. Between steps, the weights leave
    `spare` bytes of the device free for sampling.
    """
    # Each candidate is a mode and the fraction of blocks that are streamed, the fastest first.
    candidates: list[tuple[MemoryMode, float]]
    if mode:
        candidates = [(mode, 1.0 if mode in ("stream", "lean") else 0.0)]
    else:
        depth = max(len(estimate.streamable) for estimate in estimates)
        fractions = [count / depth for count in range(depth + 1)]
        candidates = [("keep", 0.0), ("offload", 0.0)]
        candidates += [("stream", fraction) for fraction in fractions[1:]]
        candidates += [("lean", fraction) for fraction in fractions]
    save_least = mode not in (None, "keep")

    def plans_for(estimates: Sequence[Estimate]) -> list[Plan]:
        return [_plan(estimates, *candidate, device_room, save_least) for candidate in candidates]

    plans = plans_for(estimates)
    leanest = plans[-1]
    if leanest.takes_turns:  # swapping costs host memory, and pays only where it spares the slower modes' copies
        side_by_side = plans_for([replace(estimate, takes_turns=False) for estimate in estimates])
        plans = [side_by_side[0], *plans, *side_by_side[1:]]
    fitting = [plan for plan in plans if plan.device_bytes <= device_room and plan.budget >= spare] or [leanest]
    least_host = min(fitting, key=lambda plan: plan.host_bytes)
    return next((plan for plan in fitting if plan.host_bytes <= host_room), least_host)


class _Usage(NamedTuple):
    """The bytes that one model takes while it runs, besides its weights."""

    device: int
    host: int
    policies: list[CheckpointPolicy]


def _plan(estimates: Sequence[Estimate], mode: MemoryMode, fraction: float, room: int, save_least: bool) -> Plan:
    counts = tuple(round(fraction * len(e.streamable)) if any(e.streamable) else 0 for e in estimates)
    weights, on_host = sum(estimate.fixed for estimate in estimates), _HOST_OVERHEAD
    swapped = in_flight = 0  # one model runs at a time, so the largest counts
    for estimate, count in zip(estimates, counts, strict=True):
        streamed = [estimate.streamable[i] for i in offload.streamed_indices(count, len(estimate.streamable))]
        others = sum(estimate.streamable) - sum(streamed)
        on_host += sum(streamed)
        in_flight = max(in_flight, 2 * max(streamed, default=0))  # the running block and the prefetched one
        if estimate.takes_turns:
            on_host += others
            swapped = max(swapped, others)
        else:
            weights += others
    weights += swapped + in_flight

    budget = max(0, room - weights - max(estimate.gradients for estimate in estimates))
    usages = [_usage(estimate, 0 if save_least else budget, mode) for estimate in estimates]
    largest = max(usages, key=lambda usage: usage.device)
    summary = checkpointing.describe(largest.policies)
    if any(counts):
        summary += f"; {max(counts)} of {max(len(e.streamable) for e in estimates)} blocks streamed from the host"
    elif fraction:
        summary += "; nothing is streamed, since these weights train or are sharded"
    if swapped:
        summary += "; the experts take turns on the GPU"
    return Plan(
        mode=mode,
        streamed=counts,
        takes_turns=any(estimate.takes_turns for estimate in estimates),
        budget=budget,
        device_bytes=weights + largest.device,
        host_bytes=on_host + max(usage.host for usage in usages),
        summary=summary,
        least_activations=max(_usage(replace(e, gradients=0), 0, mode).device for e in estimates),
    )


def _usage(estimate: Estimate, budget: int, mode: MemoryMode) -> _Usage:
    if not estimate.trains:
        return _Usage(estimate.kv_cache + estimate.forward_bytes, 0, [])
    blocks, size = estimate.block_activations, estimate.token_bytes
    policies = checkpointing.choose_policies(blocks, size, max(0, budget - estimate.kv_cache), mode)
    peak = checkpointing.peak(blocks, policies)
    # The backward pass ends with all the gradients, and with the activations of only two blocks.
    at_end = peak if estimate.accumulates else checkpointing.peak(blocks[-2:], policies[-2:])
    on_device = max(peak.device * size, at_end.device * size + estimate.gradients)
    return _Usage(estimate.kv_cache + on_device, peak.host * size, policies)
