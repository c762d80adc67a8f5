"""Batches of scenes, for a causal run: padded clips with a script and a loss mask."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.causal import multishot_prompts
from reeltune.common.causal.conditioning import BlockConditioning, make_conditioning
from reeltune.common.causal.halo import HaloEncoder
from reeltune.common.causal.multishot import MultiShotSample
from reeltune.common.causal.shots import ShotConfig, block_captions
from reeltune.common.data import draws
from reeltune.common.data.batch import Batch
from reeltune.common.data.loader import Loader
from reeltune.common.data.prompts import Prompt
from reeltune.common.data.rows import Unusable, naming
from reeltune.common.data.store import Store
from reeltune.common.models.spec import Tensors


@dataclass(frozen=True)
class MultiShotBatch(Batch):
    """Its `conditioning` is empty: see `script`."""

    script: BlockConditioning
    filled: tuple[int, ...]
    """Each sample's real blocks. The rest are padding."""
    mask: Tensor
    """[batch, frames]: 1 for the real frames that are to be predicted."""
    counted: float
    """The mask's sum, averaged over all micro-batches of the step on all ranks."""

    def per_block(self, name: str) -> Tensor:
        """[batch, blocks] on the CPU, strictly between 0 and 1. The same name gives the same numbers."""
        blocks = len(self.script.sizes)
        return draws.uniform((*self.key, name), self.first_slot * blocks, len(self.names) * blocks).view(-1, blocks)

    def mean(self, squares: Tensor) -> Tensor:
        """This micro-batch's loss, such that every real frame of the global batch weighs the same."""
        return (squares.mean((1, 3, 4)) * self.mask).sum() / self.counted

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        clean = move(self.latents)
        first_frame = clean[:, :, :1] if self.script.given else None
        script = replace(self.script, text=move(self.script.text), first_frame=first_frame)
        return replace(self, latents=clean, script=script, mask=move(self.mask))


class _Loaded(NamedTuple):
    batch: MultiShotBatch
    pixels: dict[int, Tensors | None]
    """By their places in the batch, this rank's frames of the samples that are still to be encoded."""
    reels: list[MultiShotSample]


class MultiShotClips(Loader[MultiShotSample, MultiShotBatch]):
    """Every batch is as large as any, so a rehearsal takes them as they come."""

    _cfg: ShotConfig

    def __init__(
        self,
        cfg: ShotConfig,
        store: Store,
        reels: Sequence[MultiShotSample],
        told: Sequence[multishot_prompts.MultiShotPrompt],
        halo: int,
        window: int | None,
        teacher_forced: bool,
    ) -> None:
        super().__init__(cfg, store, reels)
        self._stories, self.sizes = told, cfg.sizes(self._spec)
        self._ends = list(itertools.accumulate(self.sizes, initial=0))
        self.shape = channels, frames, height, width = self._spec.latent_shape(*cfg.clip_size(self._spec))
        # A teacher-forced pass has two copies of a clip, and a rollout holds one window, however long it is.
        self.largest_shape = cfg.batch_size, channels, frames + sum(self.sizes[:-1]) * teacher_forced, height, width
        shapes = [self._spec.latent_shape(*story.size) for story in told]
        held = [(channels, min(length, window or frames), *area) for _, length, *area in shapes]
        self.sample_shape = max(held, key=math.prod, default=None)
        on_the_fly = cfg.encode_on_the_fly and not cfg.dry_run and any(reel.entry for reel in self._samples)
        self._vae = HaloEncoder(store.encoder, self._world, halo) if on_the_fly else None

    @functools.cached_property
    def negative(self) -> Tensor:
        """The negative prompt's text [1, tokens, width], on the device."""
        return self._text(self._cfg.negative_prompt)["text"][None].to(self._world.device)

    @functools.cached_property
    def prompts(self) -> list[Prompt[BlockConditioning]]:
        cfg, loaded = self._cfg, []
        for story in self._stories:
            lent = self._latents(story.start)[None, :, :1] if isinstance(story.start, MultiShotSample) else None
            loaded.append(
                multishot_prompts.load(story, cfg.blocks, cfg.scene_cut_prefix, cfg.negative_prompt, self._store, lent)
            )
        return loaded

    def _alone(self, sample: MultiShotSample) -> MultiShotBatch:
        return self._batch([sample], [self._latents(sample)], [0.0])

    def _load(self, samples: list[MultiShotSample], picks: list[float | None], step: int, first: int) -> _Loaded:
        pixels = {}
        if self._vae:
            starts = self._draw(step, "start", first)
            for place, reel in enumerate(samples):
                if reel.entry:
                    samples[place] = reel = reel.anywhere(starts[place])
                    with naming(reel.name):
                        pixels[place] = self._vae.read(reel.job)
        clips = [torch.zeros(self.shape) if at in pixels else self._latents(reel) for at, reel in enumerate(samples)]
        everyone = self._global_batch(step)
        real = sum(self._ends[self._samples[n].blocks] - self._cfg.start_image for n in everyone)
        batch = replace(
            self._batch(samples, clips, picks),
            key=(self._cfg.seed, step),
            first_slot=first,
            counted=real * len(samples) / len(everyone) or 1,
        )
        return _Loaded(batch.pinned(self._world.device), pixels, samples)

    def _deliver(self, loading: Future[_Loaded]) -> MultiShotBatch:
        if self._vae is None:
            return loading.result().batch.to(self._world.device)
        error = loading.exception()  # a broken file shows on some ranks only, and the others must not wait for those
        for fault in self._world.gather_objects(error if isinstance(error, Unusable) else None, "reading clips"):
            if fault:
                raise fault
        batch, pixels, reels = loading.result()
        clean = batch.latents.to(self._world.device, non_blocking=True, copy=True)
        for place, frames in pixels.items():
            clean[place] = self._padded(self._vae.encode(reels[place].job, frames))
        return replace(batch, latents=clean).to(self._world.device)

    def _batch(
        self, reels: list[MultiShotSample], clips: list[Tensor], picks: Sequence[float | None]
    ) -> MultiShotBatch:
        clean, given = torch.stack(clips), int(self._cfg.start_image)
        frames, filled = torch.arange(self.shape[1]), tuple(reel.blocks for reel in reels)
        mask = (frames >= given) & (frames < torch.tensor([self._ends[n] for n in filled])[:, None])
        captions = list(map(self._captions, reels, picks))
        script = make_conditioning(self.sizes, captions, lambda caption: self._text(caption)["text"])
        script = replace(script, first_frame=clean[:, :, :1] if given else None)
        names = tuple(reel.name for reel in reels)
        return MultiShotBatch(clean, {}, names, (), 0, script, filled, mask.float(), int(mask.sum()) or 1)

    def _captions(self, reel: MultiShotSample, pick: float | None) -> list[str]:
        if pick is None:
            return [""] * len(self.sizes)
        shots = [(reel.shots[take.shot].caption(pick), take.blocks) for take in reel.takes]
        return block_captions(shots, len(self.sizes), self._cfg.scene_cut_prefix)[0]

    def _latents(self, reel: MultiShotSample) -> Tensor:
        return self._clip(reel)["latents"]

    def _read(self, sample: MultiShotSample) -> Tensors:
        return {"latents": self._padded(super()._read(sample)["latents"].float())}

    def _padded(self, clip: Tensor) -> Tensor:
        """The last frame repeats. No real frame sees the padding, since the model is causal."""
        missing = self.shape[1] - clip.shape[1]
        return F.pad(clip, (0, 0, 0, 0, 0, missing), "replicate") if missing else clip
