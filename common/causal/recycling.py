"""Error recycling (Li et al., "Stable Video Infinity"): training on inputs that carry the model's own past errors.

The errors wait in host memory, in buckets by noise level. The ranks of a sequence-parallel group share out the buckets.
They all know how full each one is and make the same random draws, so the group trains exactly as one process would.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console, schedulers
from reeltune.common.causal.batches import MultiShotBatch
from reeltune.common.causal.shots import Blocks
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.memory import devices
from reeltune.common.memory.devices import GIB

_KINDS = ("latent", "noise")
"""The errors in the predicted clip and in the predicted noise. Checkpoints store these names."""
_SHARE = Range(at_least=0, at_most=1)


@dataclass(frozen=True)
class RecyclingConfig:
    """The flags of error recycling."""

    error_recycling: bool = False
    """Inject the model's own errors into the teacher stage's inputs, so that it learns to recover from them."""
    error_buckets: Annotated[int, Range(at_least=1, at_most=1000)] = 50
    """Errors are stored in this many buckets, by noise level."""
    error_positions: bool = False
    """Use separate buckets for each block of the clip too."""
    error_entries: Annotated[int, Range(at_least=1, at_most=10**6)] = 500
    """The most errors of each kind in a bucket. A new one then replaces one at random."""
    error_memory_gb: Annotated[float, Range(at_least=0, at_most=10**9)] = 16.0
    """GiB of host memory that each process's errors stay within. It may lower --error-entries."""
    error_warmup: Annotated[int, Range(at_least=0)] = 50
    """Up to this step, all processes pool their errors, to fill the buckets sooner."""
    error_start: Annotated[int, Range(at_least=0)] = 0
    """The first step at which errors are injected. They are collected from the start."""
    error_clean: Annotated[float, _SHARE] = 0.2
    """The share of samples that stay clean, with no errors injected."""
    error_clean_kept: Annotated[float, _SHARE] = 0.1
    """The share of those clean samples whose errors are collected."""
    error_context: Annotated[float, _SHARE] = 0.9
    """Of the other samples, the share that get errors in their context: the earlier blocks."""
    error_latent: Annotated[float, _SHARE] = 0.9
    """The share that get errors in their clip, before it is noised."""
    error_noise: Annotated[float, _SHARE] = 0.01
    """The share that get errors in their noise."""
    error_jitter: Annotated[float, _SHARE] = 0.3
    """Each injected error is scaled by a random factor within this distance of 1."""

    def check_recycling(self) -> None:
        """Refuse flags outside their ranges. A training config's `for_model` does this too."""
        check_ranges(self)


class Inputs(NamedTuple):
    """The inputs of a training pass, each shaped like the batch's latents."""

    latents: Tensor
    """The clip that is noised."""
    noise: Tensor
    context: Tensor
    """The clip whose earlier blocks each block attends to."""


class ErrorBuffer:
    """A replay buffer of the model's prediction errors, one block to an entry. Checkpoint it with `run.keep`.

    Its methods take `levels` [batch, blocks] on the CPU: each block's noise level before the shift, which picks its
    bucket. An independent first frame is neither collected nor given errors.
    """

    def __init__(
        self, cfg: RecyclingConfig, world: World, blocks: Blocks, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        """`shape` is a clip's [channels, frames, height, width]."""
        self._cfg, self._world = cfg, world
        self._block_frames, self._skipped = blocks.frames, int(blocks.lone_first)
        self._blocks = (shape[1] - self._skipped) // blocks.frames
        if not self._blocks:
            raise UserError("--error-recycling needs a block beyond the first frame. Raise --frames.")
        self._counts = torch.zeros(self._blocks if cfg.error_positions else 1, cfg.error_buckets, dtype=torch.int64)
        """The number of entries in every bucket, of all ranks."""

        rows = math.ceil(self._counts.numel() / world.sequence.size)
        entry_shape = shape[0], blocks.frames, *shape[2:]
        one_per_bucket = len(_KINDS) * rows * math.prod(entry_shape) * dtype.itemsize
        self._capacity = min(cfg.error_entries, int(cfg.error_memory_gb * GIB / one_per_bucket))
        if self._capacity < 1:
            raise UserError(
                f"One error in each bucket takes {one_per_bucket / GIB:.3g} GiB, more than --error-memory-gb. "
                "Raise that, or lower --error-buckets."
            )
        self._errors = {kind: torch.empty(rows, self._capacity, *entry_shape, dtype=dtype) for kind in _KINDS}
        """This rank's buckets: in a group of n ranks, bucket b is row b // n on rank b % n."""

        when_full, free = one_per_bucket * self._capacity, devices.host_limit()
        console.say(
            f"Error recycling: {self._counts.numel()} buckets of {self._capacity} errors; once they are full, "
            f"{when_full / GIB:.2f} GiB of host memory a process, and as much in each checkpoint."
        )
        if when_full > free:  # only a warning, since the memory is taken as the buckets fill
            console.warn(f"That is more than the {free / GIB:.1f} GiB that are free for each. Lower --error-memory-gb.")

    def inject(self, step: int, batch: MultiShotBatch, levels: Tensor, noise: Tensor) -> Inputs:
        """Add stored errors to the clip and the noise from each block's own bucket, and to the context from any."""
        cfg, same_level = self._cfg, self._buckets(levels)
        eligible = ~self._stays_clean(step, batch) & (step >= cfg.error_start)

        def with_errors(x: Tensor, name: str, share: float, kind: str, buckets: Tensor) -> Tensor:
            wanted = eligible & (self._uniform(batch, name)[:, :1] < share) & (self._counts.view(-1)[buckets] > 0)
            return x + self._sample(batch, name, kind, buckets, wanted) if wanted.any() else x

        any_level = self._buckets_at_any_level(batch, same_level)
        return Inputs(
            latents=with_errors(batch.latents, "latent", cfg.error_latent, "latent", same_level),
            noise=with_errors(noise, "noise", cfg.error_noise, "noise", same_level),
            context=with_errors(batch.latents, "context", cfg.error_context, "latent", any_level),
        )

    @torch.no_grad()
    def collect(
        self, step: int, batch: MultiShotBatch, levels: Tensor, sigma: Tensor, inputs: Inputs, velocity: Tensor
    ) -> None:
        """Store the errors in the clip and in the noise that `velocity` predicts at `sigma` [batch, frames]."""
        noisy = schedulers.add_noise(inputs.latents, inputs.noise, sigma)
        latent_error = schedulers.predict_clean(noisy, velocity, sigma) - batch.latents
        noise_error = (1 - sigma)[:, None, :, None, None] * (velocity - (inputs.noise - batch.latents))
        errors = torch.stack([latent_error, noise_error], 1)
        errors[:, :, :, : batch.block_conditioning.given_frames] = 0
        # To [batch, blocks, kinds, channels, frames of a block, height, width].
        errors = errors[:, :, :, self._skipped :].unflatten(3, (-1, self._block_frames)).movedim(3, 1)

        chosen = ~self._stays_clean(step, batch) | (self._uniform(batch, "kept")[:, :1] < self._cfg.error_clean_kept)
        is_real = torch.arange(self._blocks) < torch.tensor(batch.real_blocks)[:, None] - self._skipped
        kept = chosen & is_real & errors.flatten(2).isfinite().all(2).cpu()
        buckets, sequence = self._buckets(levels), self._world.sequence
        local_errors = errors[kept & self._is_local(buckets)].to("cpu", self._errors["noise"].dtype)
        additions = [(buckets[kept].tolist(), self._uniform(batch, "place")[kept].tolist(), local_errors)]
        if step <= self._cfg.error_warmup and self._world.dp_size > 1:
            additions = self._world.gather_objects(additions[0], "pooling errors")[sequence.rank :: sequence.size]
        for addition in additions:
            self._insert(*addition)

    def state(self) -> dict[str, Tensor]:
        """This rank's buckets, for a checkpoint."""
        state = {"counts": self._counts}
        for row, count in self._filled_rows():
            state |= {f"{kind}.{row}": errors[row, :count] for kind, errors in self._errors.items()}
        return state

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """Take the buckets out of a checkpoint's `state`. If they do not fit these, say so and start empty."""
        entry_shape = self._errors["noise"].shape[2:]
        if state is None or state["counts"].shape != self._counts.shape:
            console.say("The checkpoint has no recycled errors for this layout and these buckets; they fill anew.")
        elif any(errors.shape[1:] != entry_shape for name, errors in state.items() if name != "counts"):
            console.say("The checkpoint's recycled errors are of another size; the buckets fill anew.")
        else:
            self._counts = state["counts"].clamp(max=self._capacity)
            for row, count in self._filled_rows():
                for kind, errors in self._errors.items():
                    errors[row, :count] = state.pop(f"{kind}.{row}")[:count]  # never hold all of them twice

    def _filled_rows(self) -> list[tuple[int, int]]:
        """This rank's rows that are not empty, each with its number of entries."""
        sequence = self._world.sequence
        counts = self._counts.view(-1)[sequence.rank :: sequence.size].tolist()
        return [(row, count) for row, count in enumerate(counts) if count]

    def _is_local(self, buckets: Tensor) -> Tensor:
        return buckets % self._world.sequence.size == self._world.sequence.rank

    def _uniform(self, batch: MultiShotBatch, name: str) -> Tensor:
        """A random number for each block [batch, blocks]. `name` seeds it."""
        return batch.per_block(f"error {name}")[:, self._skipped :].double()

    def _stays_clean(self, step: int, batch: MultiShotBatch) -> Tensor:
        """[batch, 1]: the samples that --error-clean exempts."""
        return (self._uniform(batch, "clean")[:, :1] < self._cfg.error_clean) & (step >= self._cfg.error_start)

    def _buckets(self, levels: Tensor) -> Tensor:
        """Each block's bucket [batch, blocks], as an index into the flattened counts."""
        count = self._cfg.error_buckets
        by_level = (levels[:, self._skipped :].double() * count).long()
        return by_level + count * torch.arange(self._blocks) * self._cfg.error_positions

    def _buckets_at_any_level(self, batch: MultiShotBatch, buckets: Tensor) -> Tensor:
        """Redraw the noise level of `buckets`, in proportion to how many errors each level holds."""
        count = self._cfg.error_buckets
        cumulative = self._counts.cumsum(1).expand(self._blocks, -1)
        entries = self._uniform(batch, "context bucket").T * cumulative[:, -1:]
        by_level = torch.searchsorted(cumulative.contiguous(), entries.long().contiguous(), right=True).T
        return buckets - buckets % count + by_level.clamp(max=count - 1)

    def _sample(self, batch: MultiShotBatch, name: str, kind: str, buckets: Tensor, wanted: Tensor) -> Tensor:
        """A random error for each wanted block, from whichever rank holds its bucket, shaped like the latents."""
        sequence, stored, device = self._world.sequence, self._errors[kind], batch.latents.device
        entries = (self._uniform(batch, f"{name} entry") * self._counts.view(-1)[buckets]).long()
        scale = 1 + self._cfg.error_jitter * (2 * self._uniform(batch, f"{name} scale") - 1)
        scale = scale.float().to(device, non_blocking=True)[..., None, None, None, None]
        local = wanted & self._is_local(buckets)
        errors = stored.new_zeros(*buckets.shape, *stored.shape[2:])
        errors[local] = stored[buckets[local] // sequence.size, entries[local]]
        errors = errors.to(device, non_blocking=True) * scale
        if sequence.size > 1:
            dist.all_reduce(errors, group=sequence.group)
        return F.pad(errors.transpose(1, 2).flatten(2, 3), (0, 0, 0, 0, self._skipped, 0))

    def _insert(self, buckets: list[int], draws: list[float], local_errors: Tensor) -> None:
        """Count one new error into each of `buckets`, and store those of this rank's buckets, from `local_errors`.

        In a full bucket, its number in `draws` picks the entry to replace.
        """
        sequence, counts = self._world.sequence, self._counts.view(-1).tolist()
        targets = []
        for bucket, draw in zip(buckets, draws, strict=True):
            entry = counts[bucket] if counts[bucket] < self._capacity else int(draw * self._capacity)
            counts[bucket] = min(counts[bucket] + 1, self._capacity)
            if bucket % sequence.size == sequence.rank:
                targets.append((bucket // sequence.size, entry))
        self._counts = torch.tensor(counts).view_as(self._counts)
        sources = {target: source for source, target in enumerate(targets)}  # the last write to an entry wins
        if sources:
            rows, entries = torch.tensor(list(sources)).T
            for kind, errors in zip(_KINDS, local_errors[list(sources.values())].unbind(1), strict=True):
                self._errors[kind][rows, entries] = errors
