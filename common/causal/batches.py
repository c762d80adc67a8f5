"""The data loader of a causal run: padded multi-shot clips, with a prompt for each block and a loss mask."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.causal import multishot
from reeltune.common.causal.conditioning import BlockConditioning, make_conditioning
from reeltune.common.causal.multishot import MultiShotPrompt, MultiShotSample
from reeltune.common.causal.shots import ShotConfig, block_captions, halo_window, video_frames
from reeltune.common.data import extras
from reeltune.common.data.batch import Batch, uniform
from reeltune.common.data.captions import for_sampling
from reeltune.common.data.loader import Loader
from reeltune.common.data.preparation import Pipeline, open_store
from reeltune.common.data.prompts import Prompt
from reeltune.common.data.rows import errors_about
from reeltune.common.data.samples import Finding, ProbedRow, evaluation_samples
from reeltune.common.data.store import EncodeJob, Size, Store
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Encoder, Tensors

if TYPE_CHECKING:
    from datasets import Dataset


def prepare_multishot(
    cfg: ShotConfig,
    encoder: Encoder,
    world: World,
    *,
    halo: int,
    prompts_only: bool = False,
    trains: bool = True,
    window: int | None = None,
    teacher_forced: bool = True,
    columns: Sequence[str] = (),
    dataset: "Dataset | None" = None,
    cuts_anywhere: bool = False,
) -> "MultiShotClips":
    """`data.prepare` for a causal run, with the same `columns` and `dataset`. Every rank calls this.

    `halo` is how many latent frames back the VAE's encoder looks. With `prompts_only` the clips are ignored, and
    without `trains` only what evaluation needs is encoded. `window` is the latent frames that a sample's rollout
    attends to, by default a training clip's. Memory is planned for two copies of a clip if the passes are
    `teacher_forced`. With `cuts_anywhere`, every caption is also encoded as it reads after a cut.
    """
    store = open_store(cfg, encoder, world)
    samples, requests = _ScenePipeline(cfg, store, columns, dataset, prompts_only, trains, cuts_anywhere).run()
    return MultiShotClips(cfg, store, samples, requests, halo, window, teacher_forced)


@dataclass(frozen=True)
class _ScenePipeline(Pipeline[MultiShotSample, MultiShotPrompt]):
    """Consecutive rows of one scene are joined into a clip."""

    cfg: ShotConfig
    trains: bool
    cuts_anywhere: bool

    @property
    def sample_size(self) -> Size:
        spec = self.store.encoder.spec
        frames, height, width = self.cfg.clip_size(spec)
        sizes = self.cfg.blocks.covering(self.cfg.sample_frames or 2 * frames, spec)
        return video_frames(sum(sizes), spec), height, width

    def read_prompts(self, path: Path) -> list[MultiShotPrompt]:
        found = multishot.read_prompts(path, self.store, self.sample_size, self.cfg.start_image, self.columns)
        shots = iter(for_sampling([shot for prompt in found for shot in prompt.shots], self.cfg.triggers()))
        return [replace(prompt, shots=tuple(next(shots) for _ in prompt.shots)) for prompt in found]

    def cut(self, rows: list[ProbedRow]) -> tuple[list[MultiShotSample], list[Finding]]:
        return multishot.cut_scenes(rows, self.cfg, self.store.encoder, self.prompts_only_ok, self.store.heartbeat)

    def choose_prompts(self, given: list[MultiShotPrompt], samples: list[MultiShotSample]) -> list[MultiShotPrompt]:
        return multishot.choose_prompts(given, evaluation_samples(samples), self.sample_size, self.cfg.start_image)

    def to_encode(
        self, samples: list[MultiShotSample], requests: list[MultiShotPrompt]
    ) -> tuple[Iterable[str], list[MultiShotSample]]:
        cfg, evaluated = self.cfg, evaluation_samples(samples)
        captions = []
        for sample in samples if self.trains else evaluated:
            own = [caption for row in sample.rows for caption in row.captions]
            captions += own
            if len(sample.rows) > 1 or cfg.max_blocks_per_shot or self.cuts_anywhere:
                captions += [cfg.scene_cut_prefix + caption for caption in own]
        for request in requests:
            sizes = cfg.blocks.covering(request.size[0], self.store.encoder.spec)
            captions += request.captions(sizes, cfg.scene_cut_prefix)[0]
        return captions, samples if self.trains and not cfg.encode_on_the_fly else evaluated


@dataclass(frozen=True)
class MultiShotBatch(Batch):
    """A micro-batch of multi-shot clips. Its `conditioning` is empty: the prompts are in `block_conditioning`."""

    block_conditioning: BlockConditioning
    real_blocks: tuple[int, ...]
    """How many blocks each sample fills. The rest are padding."""
    mask: Tensor
    """[batch, frames]: 1 for the real frames that are to be predicted."""
    loss_frames: float
    """The mask's sum, averaged over all micro-batches of the step on all ranks."""

    def per_block(self, name: str) -> Tensor:
        """Uniform numbers [batch, blocks] on the CPU, strictly between 0 and 1. The same name gives the same ones."""
        blocks = len(self.block_conditioning.sizes)
        return uniform((*self.key, name), self.first_slot * blocks, len(self.names) * blocks).view(-1, blocks)

    def mean(self, squares: Tensor) -> Tensor:
        """The masked mean of squared errors, scaled so that every real frame of the global batch weighs the same."""
        return (squares.mean((1, 3, 4)) * self.mask).sum() / self.loss_frames

    def _map_tensors(self, move: Callable[[Tensor], Tensor]) -> Self:
        moved, conditioning = super()._map_tensors(move), self.block_conditioning
        first_frame = None if conditioning.first_frame is None else moved.latents[:, :, :1]
        conditioning = replace(conditioning, text=move(conditioning.text), first_frame=first_frame)
        return replace(moved, block_conditioning=conditioning, mask=move(self.mask))


class HaloEncoder:
    """Sequence-parallel VAE encoding: each rank encodes its own part of a clip, with a halo of frames before it.

    The VAE stays loaded, and so counts in the run's memory plan.
    """

    def __init__(self, encoder: Encoder, world: World, halo: int) -> None:
        self._spec, self._world, self._halo, self._loaded = encoder.spec, world, halo, ExitStack()
        with world.no_timeout("loading the VAE"):
            self._encode = self._loaded.enter_context(encoder.video(world.device))

    def decode(self, job: EncodeJob) -> Tensors | None:
        """This rank's pixels, or None if the clip ends before its part."""
        first, stop, _ = self._own_frames(job)
        window = halo_window(first, stop, self._halo, self._spec.temporal_scale)
        return job.decode(self._spec.fps, window) if first < stop else None

    def encode(self, job: EncodeJob, pixels: Tensors | None) -> Tensor:
        """The whole clip's latents, from what `decode` gave. All ranks of the sequence group call this together."""
        channels, length, height, width = self._spec.latent_shape(*job.size)
        first, stop, per_rank = self._own_frames(job)
        own = torch.zeros(channels, per_rank, height, width, device=self._world.device)
        if pixels is not None:
            own[:, : stop - first] = self._encode(pixels)["latents"][:, first - stop :]
        return self._world.sequence.gather(own, 1, length)

    def _own_frames(self, job: EncodeJob) -> tuple[int, int, int]:
        """Where this rank's latent frames begin and end, and how many a rank has at most."""
        sequence, length = self._world.sequence, self._spec.latent_shape(*job.size)[1]
        per_rank = -(-length // sequence.size)
        return sequence.rank * per_rank, min(length, (sequence.rank + 1) * per_rank), per_rank


class _Prefetched(NamedTuple):
    batch: MultiShotBatch
    to_encode: dict[int, tuple[EncodeJob, Tensors | None]]
    """By their index in the batch, the samples that are encoded on the fly, with this rank's pixels."""


class MultiShotClips(Loader[MultiShotSample, MultiShotBatch]):
    """The loader that `prepare_multishot` returns. All its batches have one size, so any serves the memory probe."""

    _cfg: ShotConfig

    def __init__(
        self,
        cfg: ShotConfig,
        store: Store,
        samples: Sequence[MultiShotSample],
        requests: Sequence[MultiShotPrompt],
        halo: int,
        window: int | None,
        teacher_forced: bool,
    ) -> None:
        super().__init__(cfg, store, samples)
        self._requests = requests
        self.sizes = cfg.sizes(self._spec)
        """The latent frames of each block."""
        self.shape = channels, frames, height, width = self._spec.latent_shape(*cfg.clip_size(self._spec))
        """The latent shape of one clip."""
        self._block_ends = list(itertools.accumulate(self.sizes, initial=0))
        # A teacher-forced pass has two copies of a clip, and a rollout holds one window, however long it is.
        self.largest_shape = cfg.batch_size, channels, frames + sum(self.sizes[:-1]) * teacher_forced, height, width
        shapes = [self._spec.latent_shape(*request.size) for request in requests]
        windows = [(channels, min(length, window or frames), *area) for _, length, *area in shapes]
        self.sample_shape = max(windows, key=math.prod, default=None)
        on_the_fly = cfg.encode_on_the_fly and not cfg.dry_run and any(sample.cache_key for sample in self._samples)
        self._vae = HaloEncoder(store.encoder, self._world, halo) if on_the_fly else None

    @functools.cached_property
    def negative(self) -> Tensor:
        """The negative prompt's text [1, tokens, width], on the device."""
        return self._text(self._cfg.negative_prompt)["text"][None].to(self._world.device)

    @functools.cached_property
    def prompts(self) -> list[Prompt[BlockConditioning]]:
        """The encoded prompts for sample videos."""
        cfg, loaded = self._cfg, []
        for request in self._requests:
            start = request.start
            first_frame = self._clip(start)["latents"][None, :, :1] if isinstance(start, MultiShotSample) else None
            loaded.append(request.load(self._store, cfg.negative_prompt, cfg.blocks, cfg.scene_cut_prefix, first_frame))
        return loaded

    @property
    def own_slots(self) -> list[int]:
        """The positions in the global batch of this rank's samples."""
        cfg, world = self._cfg, self._world
        slots = range(cfg.batch_size * cfg.grad_accum * world.dp_size)
        return [slot for slot in slots if slot // cfg.batch_size % world.dp_size == world.dp_rank]

    def shot_captions(self, step: int) -> list[list[str]]:
        """For each sample of a step's global batch, its scene's captions, from the shot that it begins in."""
        samples = [self._samples[n] for n in self._global_batch(step)]
        picks = uniform((self._cfg.seed, step, "caption choice"), 0, len(samples)).tolist()
        scenes = (sample.shots[sample.segments[0].shot :] for sample in samples)
        return [[shot.caption(pick) for shot in shots] for shots, pick in zip(scenes, picks, strict=True)]

    def embed(self, caption: str) -> Tensor:
        """A caption's text [tokens, width], on the host."""
        return self._text(caption)["text"]

    def _prefetch(
        self, samples: list[MultiShotSample], picks: list[float | None], step: int, first_slot: int
    ) -> _Prefetched:
        to_encode = {}
        if self._vae:
            draws = self._uniform(step, "start", first_slot)
            for index, cached in enumerate(samples):
                if cached.cache_key:
                    samples[index] = sample = cached.random_window(draws[index])
                    with errors_about(sample.name):
                        to_encode[index] = sample.job, self._vae.decode(sample.job)
        everyone = self._global_batch(step)
        real_frames = sum(self._block_ends[self._samples[n].blocks] - self._cfg.start_image for n in everyone)
        batch = replace(
            self._collate(samples, picks, on_the_fly=to_encode),
            key=(self._cfg.seed, step),
            first_slot=first_slot,
            loss_frames=real_frames * len(samples) / len(everyone) or 1,
        )
        return _Prefetched(batch.pinned(self._world.device), to_encode)

    def _to_device(self, loading: Future[_Prefetched]) -> MultiShotBatch:
        device = self._world.device
        if self._vae is None:
            return loading.result().batch.to(device)
        with self._world.sync_errors("reading clips"):  # a broken file shows on some ranks only
            batch, to_encode = loading.result()
        latents = batch.latents.to(device, non_blocking=True, copy=True)
        for index, (job, pixels) in to_encode.items():
            latents[index] = self._pad(self._vae.encode(job, pixels))
        return replace(batch, latents=latents).to(device)

    def _collate(
        self, samples: list[MultiShotSample], picks: Sequence[float | None], on_the_fly: Container[int] = ()
    ) -> MultiShotBatch:
        """The samples at the indices in `on_the_fly` get zero latents, to be filled in on the device."""
        clips = [
            torch.zeros(self.shape) if n in on_the_fly else self._clip(s)["latents"] for n, s in enumerate(samples)
        ]
        latents, given_frames = torch.stack(clips), int(self._cfg.start_image)
        real_blocks = tuple(sample.blocks for sample in samples)
        frames, ends = torch.arange(self.shape[1]), torch.tensor([self._block_ends[n] for n in real_blocks])
        mask = (frames >= given_frames) & (frames < ends[:, None])
        captions = list(map(self._block_captions, samples, picks))
        conditioning = make_conditioning(self.sizes, captions, self.embed)
        return MultiShotBatch(
            latents=latents,
            conditioning={},
            names=tuple(sample.name for sample in samples),
            key=(),
            first_slot=0,
            extra=extras.collate([sample.extra for sample in samples]),
            block_conditioning=replace(conditioning, first_frame=latents[:, :, :1] if given_frames else None),
            real_blocks=real_blocks,
            mask=mask.float(),
            loss_frames=int(mask.sum()) or 1,
        )

    def _block_captions(self, sample: MultiShotSample, pick: float | None) -> list[str]:
        if pick is None:
            return [""] * len(self.sizes)
        shots = [(sample.shots[segment.shot].caption(pick), segment.blocks) for segment in sample.segments]
        return block_captions(shots, len(self.sizes), self._cfg.scene_cut_prefix)[0]

    def _read_clip(self, sample: MultiShotSample) -> Tensors:
        return {"latents": self._pad(super()._read_clip(sample)["latents"].float())}

    def _pad(self, clip: Tensor) -> Tensor:
        """Pad to the training length with the last frame. No real frame sees the padding: the model is causal."""
        missing = self.shape[1] - clip.shape[1]
        return F.pad(clip, (0, 0, 0, 0, 0, missing), "replicate") if missing else clip
