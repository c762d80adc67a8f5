"""Error recycling (Li et al., "Stable Video Infinity"): a model trains on inputs spoilt by its own past errors.

Each sequence group keeps buckets of errors on the host, and deals the buckets out among its ranks. They all know how
full each one is and make the same draws, so a group trains exactly as one process with all the buckets would.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console, schedulers
from reeltune.common.causal.batches import MultiShotBatch
from reeltune.common.causal.shots import Blocks
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.memory.devices import GIB

_KINDS = ("latent", "noise")


@dataclass(frozen=True)
class RecyclingConfig:
    error_recycling: bool = False
    """Spoil the teacher stage's inputs with the model's own errors, so that it learns to recover from them."""
    error_buckets: int = 50
    """Errors are kept apart in this many ranges of noise level."""
    error_positions: bool = False
    """Keep them apart by the block's place in the clip too."""
    error_entries: int = 500
    """The most errors of each kind in a bucket. A new one then replaces one at random."""
    error_memory_gb: float = 16.0
    """GiB of host memory that each process's errors stay within. It may lower --error-entries."""
    error_warmup: int = 50
    """Up to this step, all processes pool their errors, to fill the buckets sooner."""
    error_start: int = 0
    """The first step that is spoilt. Errors are collected from the start."""
    error_clean: float = 0.2
    """The share of samples left unspoilt."""
    error_clean_kept: float = 0.1
    """The share of those whose errors are collected."""
    error_context: float = 0.9
    """Of the other samples, the share whose earlier blocks get errors."""
    error_latent: float = 0.9
    """The share whose clip gets errors before it is noised."""
    error_noise: float = 0.01
    """The share whose noise gets errors."""
    error_jitter: float = 0.3
    """Each error is scaled by a random factor this near to 1."""

    def check_recycling(self) -> None:
        shares = ("clean", "clean_kept", "context", "latent", "noise", "jitter")
        limits = dict.fromkeys(shares, (0.0, 1.0)) | {"buckets": (1, 1000), "entries": (1, 10**6)}
        for name, (least, most) in (limits | dict.fromkeys(("warmup", "start", "memory_gb"), (0, 10**9))).items():
            if not least <= (value := getattr(self, f"error_{name}")) <= most:
                raise UserError(f"--error-{name.replace('_', '-')} is {value}; it must be from {least:g} to {most:g}.")


class Inputs(NamedTuple):
    """What a training pass is made from, each like the latents."""

    latents: Tensor
    noise: Tensor
    context: Tensor


class Recycler:
    def __init__(
        self, cfg: RecyclingConfig, world: World, blocks: Blocks, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        """`shape` is a clip's [channels, frames, height, width]. A lone first frame is neither spoilt nor collected."""
        self._cfg, self._world, self._size, self._lone = cfg, world, blocks.frames, int(blocks.lone_first)
        self._blocks = (shape[1] - self._lone) // blocks.frames
        if not self._blocks:
            raise UserError("--error-recycling needs a block beyond the first frame. Raise --frames.")
        self._counts = torch.zeros(self._blocks if cfg.error_positions else 1, cfg.error_buckets, dtype=torch.int64)
        rows, entry = -(-self._counts.numel() // world.sequence.size), (shape[0], blocks.frames, *shape[2:])
        one_each = len(_KINDS) * rows * math.prod(entry) * dtype.itemsize
        self._capacity = min(cfg.error_entries, int(cfg.error_memory_gb * GIB / one_each))
        if self._capacity < 1:
            raise UserError(
                f"One error in each bucket takes {one_each / GIB:.3g} GiB, more than --error-memory-gb. "
                "Raise that, or lower --error-buckets."
            )
        self._errors = {kind: torch.empty(rows, self._capacity, *entry, dtype=dtype) for kind in _KINDS}
        console.say(
            f"Error recycling: {self._counts.numel()} buckets of {self._capacity} errors; once they are full, "
            f"{one_each * self._capacity / GIB:.2f} GiB of host memory a process, and as much in each checkpoint."
        )
        if one_each * self._capacity > (room := devices.host_limit()):  # the memory is only taken as the buckets fill
            console.warn(f"That is more than the {room / GIB:.1f} GiB that are free for each. Lower --error-memory-gb.")

    def spoil(self, step: int, batch: MultiShotBatch, levels: Tensor, noise: Tensor) -> Inputs:
        """`levels` [batch, blocks] on the CPU says where each block's noise level lies, from 0 to 1."""
        cfg, own = self._cfg, self._buckets(levels)
        spoilt = ~self._is_clean(step, batch) & (step >= cfg.error_start)
        ends = self._counts.cumsum(1).expand(self._blocks, -1)  # a context error comes from any noise level
        draws = self._draws(batch, "context bucket").T * ends[:, -1:]
        anywhere = torch.searchsorted(ends.contiguous(), draws.long().contiguous(), right=True).T
        anywhere = own - own % cfg.error_buckets + anywhere.clamp(max=cfg.error_buckets - 1)

        def plus(x: Tensor, name: str, share: float, kind: str, buckets: Tensor) -> Tensor:
            wanted = spoilt & (self._draws(batch, name)[:, :1] < share) & (self._counts.view(-1)[buckets] > 0)
            return x + self._read(batch, name, kind, buckets, wanted) if wanted.any() else x

        return Inputs(
            plus(batch.latents, "latent", cfg.error_latent, "latent", own),
            plus(noise, "noise", cfg.error_noise, "noise", own),
            plus(batch.latents, "context", cfg.error_context, "latent", anywhere),
        )

    @torch.no_grad()
    def collect(
        self, step: int, batch: MultiShotBatch, levels: Tensor, sigma: Tensor, inputs: Inputs, velocity: Tensor
    ) -> None:
        """Keep how far `velocity`, at `sigma` [batch, frames], puts the clip and the noise from the true ones."""
        noisy = schedulers.add_noise(inputs.latents, inputs.noise, sigma)
        latent = schedulers.predict_clean(noisy, velocity, sigma) - batch.latents
        noise = (1 - sigma)[:, None, :, None, None] * (velocity - (inputs.noise - batch.latents))
        errors = torch.stack([latent, noise], 1)
        errors[:, :, :, : batch.script.given] = 0
        errors = errors[:, :, :, self._lone :].unflatten(3, (-1, self._size)).movedim(3, 1)

        kept = ~self._is_clean(step, batch) | (self._draws(batch, "kept")[:, :1] < self._cfg.error_clean_kept)
        kept = kept & (torch.arange(self._blocks) < torch.tensor(batch.filled)[:, None] - self._lone)
        kept &= errors.flatten(2).isfinite().all(2).cpu()
        buckets, sequence = self._buckets(levels), self._world.sequence
        mine = errors[kept & (buckets % sequence.size == sequence.rank)].to("cpu", self._errors["noise"].dtype)
        found = [(buckets[kept].tolist(), self._draws(batch, "place")[kept].tolist(), mine)]
        if step <= self._cfg.error_warmup and self._world.dp_size > 1:
            found = self._world.gather_objects(found[0], "pooling errors")[sequence.rank :: sequence.size]
        for theirs in found:
            self._write(*theirs)

    def state(self) -> dict[str, Tensor]:
        state = {"counts": self._counts}
        for row, count in enumerate(self._own_counts()):
            state |= {f"{kind}.{row}": errors[row, :count] for kind, errors in self._errors.items() if count}
        return state

    def restore(self, state: dict[str, Tensor] | None) -> None:
        entry = self._errors["noise"].shape[2:]
        if state is None or state["counts"].shape != self._counts.shape:
            console.say("The checkpoint has no recycled errors for this layout and these buckets; they fill anew.")
        elif any(errors.shape[1:] != entry for name, errors in state.items() if name != "counts"):
            console.say("The checkpoint's recycled errors are of another size; the buckets fill anew.")
        else:
            self._counts = state["counts"].clamp(max=self._capacity)
            for row, count in enumerate(self._own_counts()):
                for kind, errors in self._errors.items() if count else ():
                    errors[row, :count] = state.pop(f"{kind}.{row}")[:count]  # never hold all of them twice

    def _own_counts(self) -> list[int]:
        sequence = self._world.sequence
        return self._counts.view(-1)[sequence.rank :: sequence.size].tolist()

    def _draws(self, batch: MultiShotBatch, name: str) -> Tensor:
        return batch.per_block(f"error {name}")[:, self._lone :].double()

    def _is_clean(self, step: int, batch: MultiShotBatch) -> Tensor:
        return (self._draws(batch, "clean")[:, :1] < self._cfg.error_clean) & (step >= self._cfg.error_start)

    def _buckets(self, levels: Tensor) -> Tensor:
        count = self._cfg.error_buckets
        by_level = (levels[:, self._lone :].double() * count).long()
        return by_level + count * torch.arange(self._blocks) * self._cfg.error_positions

    def _read(self, batch: MultiShotBatch, name: str, kind: str, buckets: Tensor, wanted: Tensor) -> Tensor:
        """An error for each wanted block, from whichever rank holds it, laid out like the latents."""
        sequence, stored, device = self._world.sequence, self._errors[kind], batch.latents.device
        places = (self._draws(batch, f"{name} entry") * self._counts.view(-1)[buckets]).long()
        scale = 1 + self._cfg.error_jitter * (2 * self._draws(batch, f"{name} scale") - 1)
        mine = wanted & (buckets % sequence.size == sequence.rank)
        errors = stored.new_zeros(*buckets.shape, *stored.shape[2:])
        errors[mine] = stored[buckets[mine] // sequence.size, places[mine]]
        errors = (
            errors.to(device, non_blocking=True)
            * scale.float().to(device, non_blocking=True)[..., None, None, None, None]
        )
        if sequence.size > 1:
            dist.all_reduce(errors, group=sequence.group)
        return F.pad(errors.transpose(1, 2).flatten(2, 3), (0, 0, 0, 0, self._lone, 0))

    def _write(self, buckets: list[int], draws: list[float], mine: Tensor) -> None:
        """Count an error into each of `buckets`. `mine` has those whose buckets are this rank's."""
        sequence, counts, rows = self._world.sequence, self._counts.view(-1).tolist(), iter(range(len(mine)))
        sources = {}
        for bucket, draw in zip(buckets, draws, strict=True):
            place = counts[bucket] if counts[bucket] < self._capacity else int(draw * self._capacity)
            counts[bucket] = min(counts[bucket] + 1, self._capacity)
            if bucket % sequence.size == sequence.rank:
                sources[bucket // sequence.size, place] = next(rows)
        self._counts = torch.tensor(counts).view_as(self._counts)
        if sources:
            row, places = torch.tensor(list(sources)).T
            for kind, errors in zip(_KINDS, mine[list(sources.values())].unbind(1), strict=True):
                self._errors[kind][row, places] = errors
