"""A causal run's data as the recipe sees it: padded clips with a script and a loss mask, read ahead of their use."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.data import batch, cache, latents, stories
from reeltune.common.data.batch import Batch
from reeltune.common.data.buckets import fingerprint
from reeltune.common.data.clips import NOISE_LEVELS
from reeltune.common.data.encode import text_key
from reeltune.common.data.prompts import Prompt
from reeltune.common.data.reels import Reel
from reeltune.common.data.rows import Unusable
from reeltune.common.data.schedule import Schedule
from reeltune.common.data.script import Script
from reeltune.common.data.shots import ShotConfig, block_captions, halo_window
from reeltune.common.data.survey import unreadable
from reeltune.common.models.spec import Encoder, Tensors
from reeltune.common.parallel import World

T = TypeVar("T")
_TRAINING_CLIPS_EVALUATED = 8
_MEMORY = 2**28  # bytes, for latents and again for text
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ReelBatch(Batch):
    """Its `conditioning` is empty: see `script`."""

    script: Script
    filled: tuple[int, ...]
    """Each sample's real blocks. The rest are padding."""
    mask: Tensor
    """[batch, frames]: 1 for the real frames that are to be predicted."""
    counted: float
    """The mask's sum, averaged over all micro-batches of the step on all ranks."""

    def per_block(self, name: str) -> Tensor:
        """[batch, blocks] on the CPU, strictly between 0 and 1. The same name gives the same numbers."""
        blocks = len(self.script.sizes)
        draws = batch.uniform((*self.key, name), self.first_slot * blocks, len(self.names) * blocks, _CPU)
        return draws.view(-1, blocks)

    def mean(self, squares: Tensor) -> Tensor:
        """This micro-batch's loss, such that every real frame of the global batch weighs the same."""
        return (squares.mean((1, 3, 4)) * self.mask).sum() / self.counted


def spread(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def evaluated(reels: Sequence[Reel]) -> list[Reel]:
    return [reel for reel in reels if reel.rows[0].held_out] or spread(reels, _TRAINING_CLIPS_EVALUATED)


class Reels:
    def __init__(
        self,
        cfg: ShotConfig,
        encoder: Encoder,
        world: World,
        store: cache.Cache,
        reels: Sequence[Reel],
        told: Sequence[stories.Story],
        halo: int,
        window: int | None,
    ) -> None:
        self._cfg, self._encoder, self._world, self._store = cfg, encoder, world, store
        self._stories, self._halo, self._evaluated = told, halo, evaluated(reels)
        self._reels = [reel for reel in reels if not reel.rows[0].held_out]
        self.eval_name = "val_loss" if len(self._reels) < len(reels) else "train_clips_loss"
        self.sizes = cfg.sizes(encoder.spec)
        self.shape = encoder.spec.latent_shape(*cfg.clip_size(encoder.spec))
        self.largest_shape = cfg.batch_size, self.shape[0], 2 * self.shape[1] - self.sizes[-1], *self.shape[2:]
        """What memory is planned for: the two copies of a teacher-forced pass, or a clip and its cache."""
        shapes = [encoder.spec.latent_shape(*story.size) for story in told]
        held = [(channels, min(frames, window or self.shape[1]), *area) for channels, frames, *area in shapes]
        self.sample_shape = max(held, key=math.prod) if held else None
        """A rollout holds one window of its frames, however long it is."""
        self.rehearsing = False
        """Changes nothing here, since every batch is as large as any."""
        self._ends = list(itertools.accumulate(self.sizes, initial=0))

        members = np.repeat(np.arange(len(self._reels)), [reel.rows[0].repeats for reel in self._reels])
        schedule = Schedule([members], cfg.batch_size * cfg.grad_accum * world.dp_size, cfg.seed)
        self._global_batch = functools.lru_cache(2)(schedule.at)
        self._text = functools.lru_cache(_MEMORY // (2048 * encoder.spec.config.get("text_dim", 4096)))(self._read_text)
        self._kept: dict[int, Tensor] = {}
        self._loader = ThreadPoolExecutor(1, "prefetch")
        self._loading: dict[int, Future[tuple[ReelBatch, dict[int, Tensors | None]]]] = {}
        self._on_the_fly = cfg.encode_on_the_fly and any(reel.column == "video" for reel in self._reels)
        if self._on_the_fly and not cfg.dry_run:
            self._vae = ExitStack()  # it stays loaded, and so counts in the run's memory plan
            with world.unhurried("loading the VAE"):
                self._encode = self._vae.enter_context(encoder.video(world.device))

    def at(self, step: int) -> Iterator[ReelBatch]:
        """This rank's micro-batches of a step, counted from 1, on its device."""
        accum = self._cfg.grad_accum
        for number in range((step - 1) * accum, step * accum):
            self._loading = {
                n: self._loading.get(n) or self._loader.submit(self._micro_batch, n) for n in (number, number + 1)
            }
            if self._on_the_fly:  # a broken file shows on some ranks only, and the others must not wait for those
                error = self._loading[number].exception()
                errors = self._world.gather_objects(error if isinstance(error, Unusable) else None, "reading clips")
                for error in filter(None, errors):
                    raise error
            yield self._finish(*self._loading[number].result())

    def at_fixed_noise(self, levels: Sequence[float] = NOISE_LEVELS) -> Iterator[tuple[ReelBatch, Tensor]]:
        """As `Clips.at_fixed_noise`."""
        world, count = self._world, len(self._evaluated)
        for place in range(world.dp_rank, math.lcm(count, world.dp_size), world.dp_size):
            reel = self._evaluated[place % count]
            one = self._batch([reel], [self._latents(reel)], [self._captions(reel, 0.0)], (), place % count)
            one = self._finish(one, {})
            for number, level in enumerate(levels):
                yield replace(one, key=(self._cfg.seed, "fixed", number)), torch.full((1,), level, device=world.device)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint([reel.as_sample() for reel in self._reels])

    @functools.cached_property
    def negative(self) -> Tensor:
        """The negative prompt's text [1, tokens, width], on the device."""
        return self._text(self._cfg.negative_prompt)[None].to(self._world.device)

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        cfg, loaded = self._cfg, []
        for story in self._stories:
            prompt = stories.load(
                story, cfg.blocks, cfg.scene_cut_prefix, cfg.negative_prompt, self._encoder, self._store
            )
            if isinstance(story.start, Reel):
                first = self._latents(story.start)[None, :, :1]
                prompt = replace(prompt, conditioning=replace(prompt.conditioning, first_frame=first))  # type: ignore[type-var]
            loaded.append(prompt)
        return loaded

    def _micro_batch(self, number: int) -> tuple[ReelBatch, dict[int, Tensors | None]]:
        """A batch on the CPU, and for each sample that is still to be encoded, this rank's frames of it."""
        cfg, world = self._cfg, self._world
        step, turn = number // cfg.grad_accum + 1, number % cfg.grad_accum
        first, everyone = (turn * world.dp_size + world.dp_rank) * cfg.batch_size, self._global_batch(step)
        reels = [self._reels[n] for n in everyone[first : first + cfg.batch_size]]
        names = "caption dropout", "caption choice", "start"
        draws = (batch.uniform((cfg.seed, step, name), first, len(reels), _CPU).tolist() for name in names)
        clips, captions, pixels = [], [], {}
        for place, (reel, drop, pick, start) in enumerate(zip(reels, *draws, strict=True)):
            if cfg.encode_on_the_fly and reel.column == "video":
                assert reel.cutter is not None
                reels[place] = reel = replace(reel, takes=reel.cutter.anywhere(start))
                pixels[place] = self._own_pixels(reel)
            clips.append(torch.zeros(self.shape) if place in pixels else self._latents(reel))
            captions.append([""] * len(self.sizes) if drop < cfg.caption_dropout else self._captions(reel, pick))
        counted = (
            sum(self._ends[self._reels[n].blocks] - cfg.start_image for n in everyone) * len(reels) / len(everyone)
        )
        return replace(self._batch(reels, clips, captions, (cfg.seed, step), first), counted=counted or 1), pixels

    def _batch(
        self, reels: list[Reel], clips: list[Tensor], captions: list[list[str]], key: tuple[int, ...], first: int
    ) -> ReelBatch:
        frames, filled = torch.arange(self.shape[1]), tuple(reel.blocks for reel in reels)
        mask = (frames >= int(self._cfg.start_image)) & (frames < torch.tensor([[self._ends[n]] for n in filled]))
        script, names = stories.make_script(self.sizes, captions, self._text), tuple(reel.name for reel in reels)
        return ReelBatch(torch.stack(clips), {}, names, key, first, script, filled, mask.float(), int(mask.sum()) or 1)

    def _finish(self, loaded: ReelBatch, pixels: dict[int, Tensors | None]) -> ReelBatch:
        device, sequence = self._world.device, self._world.sequence
        clean = loaded.latents.to(device, non_blocking=True, copy=bool(pixels))
        for place, frames in pixels.items():
            real = self._ends[loaded.filled[place]]
            own = clean.new_zeros(self.shape[0], -(-real // sequence.size), *self.shape[2:])
            if frames is not None:
                first, stop = self._own_latents(real)
                own[:, : stop - first] = self._encode(frames)["latents"][:, first - stop :]
            clean[place] = self._padded(sequence.gather(own, 1, real))
        script = replace(loaded.script.to(device), first_frame=clean[:, :, :1] if self._cfg.start_image else None)
        return replace(loaded, latents=clean, script=script, mask=loaded.mask.to(device, non_blocking=True))

    def _own_latents(self, real: int) -> tuple[int, int]:
        sequence = self._world.sequence
        share = -(-real // sequence.size)
        return sequence.rank * share, min(real, (sequence.rank + 1) * share)

    def _own_pixels(self, reel: Reel) -> Tensors | None:
        first, stop = self._own_latents(self._ends[reel.blocks])
        if first >= stop:
            return None
        spec = self._encoder.spec
        try:
            return reel.footage.read(spec.fps, halo_window(first, stop, self._halo, spec.temporal_scale))
        except (OSError, Unusable) as error:
            raise (error if isinstance(error, Unusable) else unreadable(error)).about(reel.name) from None

    def _captions(self, reel: Reel, pick: float) -> list[str]:
        choices = [(reel.rows[take.shot].captions, take.blocks) for take in reel.takes]
        shots = [(captions[int(pick * len(captions))], blocks) for captions, blocks in choices]
        return block_captions(shots, len(self.sizes), self._cfg.scene_cut_prefix)[0]

    def _latents(self, reel: Reel) -> Tensor:
        if (clip := self._kept.get(id(reel))) is not None:
            return clip
        if reel.column is None:
            return torch.zeros(()).expand(self.shape)
        if reel.column == "video":
            clip = self._store.load(reel.footage.key(self._encoder))["latents"].float()
        else:
            try:
                shots = {t.shot: latents.load(reel.seen[t.shot].media) for t in reel.takes}
            except (OSError, Unusable) as error:
                raise (error if isinstance(error, Unusable) else unreadable(error)).about(reel.name) from None
            clip = torch.from_numpy(
                np.concatenate([shots[t.shot][:, t.start : t.start + t.frames] for t in reel.takes], 1)
            )
            clip = clip if reel.column == "latents" else self._encoder.normalise(clip)
        clip = self._padded(clip)
        if (len(self._kept) + 1) * clip.nbytes <= _MEMORY:
            self._kept[id(reel)] = clip
        return clip

    def _padded(self, clip: Tensor) -> Tensor:
        """The last frame repeats. No real frame sees the padding, since the model is causal."""
        missing = self.shape[1] - clip.shape[1]
        return F.pad(clip, (0, 0, 0, 0, 0, missing), "replicate") if missing else clip

    def _read_text(self, caption: str) -> Tensor:
        return self._store.load(text_key(self._encoder, caption))["text"]
