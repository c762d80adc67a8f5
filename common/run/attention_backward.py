"""A role's share for --attention-backward, and how `auto` measures it.

The added variance of a share is the mean squared distance of its gradient from the exact one, over the variance of the
exact gradient between batches. Two draws on one batch give the first without an exact gradient. So `auto` has the
recipe's loop replay a few recent steps at the current weights, reads their gradients, and discards the updates.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.attention.sampled import SampledBackward
from reeltune.common.distributed.backend import Backend, TrainedWeights
from reeltune.common.distributed.world import World
from reeltune.common.run.config import TrainConfig

SHARES = (0.125, 0.25, 0.5)
"""Those that `auto` tries. A smaller one would save little more, and a larger one nothing."""
FIRST_SHARE = 0.25
LIMIT = 0.1
"""The most variance that `auto` lets sampling add."""
BATCHES = 4
INTERVALS = (150, 1000)
"""A role's updates until its second measurement, and between later ones."""
_VALUES = 2**20
"""Of a larger gradient, about this many evenly spaced values are compared."""


@dataclass
class Replay:
    """One discarded run of a step, in which only one role computes."""

    role: str
    step: int
    share: float
    draw: int
    gradient: Tensor = field(default_factory=lambda: torch.empty(0))
    """This rank's part of what `record` has read."""

    def record(self, backend: Backend, weights: TrainedWeights, total: int) -> float:
        """In place of `backend.step`: keep the unclipped gradient of `total` trained values, and return its norm.

        The optimizer's `step` is swapped for a reader, because under DeepSpeed the gradient exists only in that call.
        """
        optimizer: Any = weights.optimizer
        stride = next(n for n in count(max(total // _VALUES, 1)) if math.gcd(n, 210) == 1)  # visits every column
        shards = [(shard, -shard.start % stride) for shard in weights.shards if shard.flat in weights.owned]
        parts = [torch.full_like(shard.within(shard.flat)[first::stride], math.nan) for shard, first in shards]

        def read(*args: Any, **kwargs: Any) -> None:
            stepped = {flat for group in optimizer.param_groups for flat in group["params"]}
            for (shard, first), part in zip(shards, parts, strict=True):
                if shard.flat.grad is not None and (weights.whole or shard.flat in stepped):
                    part.copy_(shard.within(shard.flat.grad)[first::stride])

        step, optimizer.step = optimizer.step, read
        try:
            norm = backend.step(weights, True)
        finally:
            optimizer.step = step
        clipped_by = max((norm + 1e-6) / (backend.cfg.max_grad_norm or math.inf), 1)
        self.gradient = torch.cat(parts).cpu() * clipped_by if parts else torch.empty(0)
        return norm


@dataclass
class Choice:
    """What `auto` knows of one role. It is the same on all ranks, and stored in the checkpoint."""

    share: float = 1.0
    variance: float = 0.0
    """The added variance that was measured for `share`."""
    next_update: int = 0
    """From this update on, `steps` are collected for the next measurement."""
    steps: list[int] = field(default_factory=list)
    """The role's latest steps that had attention to sample."""


class AttentionBackward:
    """Applies --attention-backward to one role's model. A plain module has no `setting`, and is left alone."""

    def __init__(self, role: str, cfg: TrainConfig, world: World, setting: SampledBackward | None) -> None:
        self._role, self._cfg, self._world = role, cfg, world
        self._setting = None if cfg.attention_backward == "exact" else setting
        self._auto, self._said = cfg.attention_backward == "auto", set[str]()
        self.choice = Choice()

    @property
    def share(self) -> float:
        return self.choice.share if self._auto else float(self._cfg.attention_backward)

    def micro_batch(
        self, step: int, position: int, probing: bool, replay: Replay | None
    ) -> AbstractContextManager[None]:
        """Key the draws of the micro-batch at `position` in the global batch."""
        if self._setting is None:
            return nullcontext()
        # The memory probe tries sampling, whose memory does not depend on the share.
        share = replay.share if replay else SHARES[-1] if probing and self._auto else self.share
        key = self._cfg.seed, self._role, step, "attention", replay.draw if replay else 0
        return self._setting.micro_batch(share, key, position * self._cfg.batch_size, only_if_faster=self._auto)

    def after_update(self, step: int, updates: int) -> dict[str, float]:
        """Note an applied update, and return its metrics."""
        if self._setting is None:
            return {}
        reason, choice = self._setting.why_exact, self.choice
        if reason:
            self._say_once(f"stays exact in steps like this one: {reason}")
        elif not self._auto:
            self._say_once(f"samples {self.share:g} of the tile pairs")
        elif updates >= choice.next_update and step not in choice.steps:
            choice.steps.append(step)
        stats = {"attention_share": 1.0 if reason else self.share}
        return stats | ({"added_variance": 0.0 if reason else round(choice.variance, 4)} if self._auto else {})

    def measure(self, updates: int) -> Iterator[Replay]:
        """If a measurement is due, yield its replays, and then take the smallest share that stays within the limit.

        The first measurement tries nothing under 0.25: batches differ most while the concept is new, so its result does
        not last. Later ones at most halve the share, which keeps the first two under 30 replays in all.
        """
        if not self._auto or len(self.choice.steps) < BATCHES:
            return
        first = self.choice.next_update == 0
        start = FIRST_SHARE if first else min(self.share, SHARES[-1])
        added: dict[float, float] = {}

        def gradients(share: float, draw: int) -> Generator[Replay, None, Tensor]:
            replays = [Replay(self._role, step, share, draw) for step in self.choice.steps]
            yield from replays
            return torch.stack([replay.gradient for replay in replays]).double()

        def mean_square(x: Tensor) -> float:
            return sum(self._world.gather_objects(x.square().sum().item(), "measuring the variance")) / len(x)

        for share in SHARES[SHARES.index(start) :]:
            one, other = (yield from gradients(share, 1)), (yield from gradients(share, 2))
            mean, noise = (one + other) / 2, mean_square(one - other) / 2
            between = mean_square(mean - mean.mean(0)) * len(mean) / (len(mean) - 1) - noise / 2
            added[share] = noise / between if between > 0 else math.inf
            if added[share] <= LIMIT:
                break
        # Half the share has at least twice the variance. The mean of the two draws stands in for the exact gradient.
        if not first and share == start > SHARES[0] and added[share] <= LIMIT / 2:
            share /= 2
            distance = mean_square((yield from gradients(share, 3)) - mean)
            added[share] = max(distance - noise / 2, 0) / between if math.isfinite(distance) else math.inf

        share = min((share for share, variance in added.items() if variance <= LIMIT), default=1.0)
        self.choice = Choice(share, added.get(share, 0.0), updates + INTERVALS[0 if first else 1])
        action = f"samples {share:g} of the tile pairs" if share < 1 else "stays exact"
        found = ", ".join(f"{_percent(variance)} at {share:g}" for share, variance in sorted(added.items()))
        console.say(
            f"{self._role}: the attention backward {action}. Added variance: {found}; the limit is {LIMIT:.0%}."
        )

    def _say_once(self, action: str) -> None:
        if action not in self._said:
            self._said.add(action)
            console.say(f"{self._role}: the attention backward {action}.")


def _percent(variance: float) -> str:
    return f"{variance:.1%}" if variance < 10 else "over 1,000%"
