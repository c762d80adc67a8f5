"""Sample videos during training. The prompts are divided among the data-parallel groups."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import save
from torch import Tensor

from reeltune.common import console, data, files, rng
from reeltune.common.distributed.startup import Setup
from reeltune.common.models.pipeline import NotFinite, after_each_step
from reeltune.common.models.spec import Spec
from reeltune.common.run.checkpoints import step_name
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.signals import Signals

Measure = Callable[[Tensor], Mapping[str, float]]
"""Numbers to log about one sample, from its uint8 [frames, height, width, 3]."""


class Sampler(Protocol):
    """What `Run.sample` needs: a call that denoises a prompt to latents, and `decode` to turn those into frames.

    If it also has `preview`, a faster `decode`, a run that trains in bf16 calls that.
    """

    def __call__(
        self, conditioning: Any, negative: Any, latent_shape: Any, generator: torch.Generator, steps: int | None = None
    ) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


class WrittenSample(NamedTuple):
    """A sample's file, its prompt and what was measured on it."""

    path: Path
    caption: str
    measures: dict[str, float]


def _rounds(prompts: Sequence[data.Prompt], groups: int) -> Iterator[list[int]]:
    """Indices of prompts to sample side by side. Sharded weights need the same number of forwards on every rank."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for index, prompt in enumerate(prompts):
        alike.setdefault((prompt.steps, tuple(prompt.latent_shape)), []).append(index)
    for indices in alike.values():
        yield from (indices[first : first + groups] for first in range(0, len(indices), groups))


class Request(NamedTuple):
    """One set of samples: the arguments of `Run.sample`."""

    sampler: Sampler
    prompts: Sequence[data.Prompt]
    measure: Measure | None
    suffix: str
    latents: bool


class _Abandoned(Exception):
    """The run was told to stop, and a sample can take longer than a scheduler waits for that."""


class SampleWriter:
    """Makes a run's samples and writes them to samples/, as videos or as latents. All ranks make the same calls."""

    def __init__(self, cfg: TrainConfig, spec: Spec, setup: Setup, signals: Signals) -> None:
        self._cfg, self._fps, self._world, self._signals = cfg, spec.fps, setup.world, signals
        self._in_bf16 = setup.dtype == torch.bfloat16 and setup.world.device.type == "cuda"
        self._announced = False
        self.finishing = False
        """Whether a resume is making the samples that a stop left out."""

    def write(self, step: int, request: Request) -> list[WrittenSample]:
        """Sample until the prompts run out or the run is told to stop. Returns all ranks' samples, on every rank."""
        world, phase, prompts = self._world, f"sampling {step_name(step)}", request.prompts
        if not self._announced:
            self._announced, again = True, self._cfg.times_due(self._cfg.sample_every, step)
            console.say(f"Making samples: {len(prompts)} now, {again * len(prompts)} later; see --sample-every.")

        def stop_if_asked() -> None:
            if self._signals.received(phase):
                raise _Abandoned

        done = world.on_first_rank(phase, partial(self._done_before, step, request))
        made: list[WrittenSample] = []
        try:
            with console.progress("samples", len(prompts), "prompt") as advance, after_each_step(stop_if_asked):
                for indices in _rounds(prompts, world.dp_size):
                    if not done.issuperset(indices):
                        stop_if_asked()
                        mine = self._make(step, request, indices, phase)
                        written = list(filter(None, world.gather_objects(mine, phase)))
                        if len(written) < len(indices):
                            console.warn(f"a sample of step {step} is not finite, and was left out. Lower --lr.")
                        made += written
                    advance(len(indices))
        except _Abandoned:
            world.on_first_rank(phase, partial(self._mark_unfinished, step))
        return sorted(made)

    def were_cut_short(self, step: int) -> bool:
        """Whether a stop left out some of the step's samples."""
        return self._world.on_first_rank("looking for unfinished samples", self._marker(step).exists)

    @contextmanager
    def finish(self, step: int) -> Iterator[None]:
        """Inside, `write` completes the step's samples."""
        self.finishing = True
        yield
        self.finishing = False
        if not self._signals.received("finishing the samples"):
            self._world.on_first_rank("finishing the samples", self._marker(step).unlink)

    def probe_memory(self, sampler: Sampler, prompts: Sequence[data.Prompt]) -> dict[str, float]:
        """Run two solver steps and the decoder on the largest prompt, to find out now whether samples fit in memory."""
        for prompt in sorted(prompts, key=lambda prompt: math.prod(prompt.latent_shape))[-1:]:
            latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, rng.generator(0), steps=2)
            with self._world.no_timeout("probing a sample's memory"), suppress(NotFinite):
                self._decode(sampler, latents)
        return {}

    def _path(self, step: int, request: Request, index: int) -> Path:
        name = f"{index:02}{request.suffix}.{'safetensors' if request.latents else 'mp4'}"
        return self._marker(step).with_name(name)

    def _marker(self, step: int) -> Path:
        return Path(self._cfg.output) / "samples" / step_name(step) / ".unfinished"

    def _mark_unfinished(self, step: int) -> None:
        self._marker(step).parent.mkdir(parents=True, exist_ok=True)
        self._marker(step).touch()

    def _done_before(self, step: int, request: Request) -> set[int]:
        if not self.finishing or request.measure:  # a mean needs them all
            return set()
        return {index for index in range(len(request.prompts)) if self._path(step, request, index).exists()}

    def _make(self, step: int, request: Request, indices: list[int], phase: str) -> WrittenSample | None:
        world = self._world
        world.heartbeat(phase)
        index = indices[min(world.dp_rank, len(indices) - 1)]  # a group with no prompt of its own repeats the last
        prompt, made = request.prompts[index], None
        generator, steps = rng.generator(self._cfg.seed, "sample", index), prompt.steps or self._cfg.sample_steps
        sample = request.sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, generator, steps=steps)
        with world.sync_errors(phase), suppress(NotFinite):
            if world.dp_rank < len(indices) and world.sequence.rank == 0:
                path = self._path(step, request, index)
                with files.atomic(path.with_suffix(".txt")) as draft:
                    draft.write_text(prompt.caption, encoding="utf-8")
                with world.no_timeout(f"decoding {step_name(step)}"):
                    made = WrittenSample(path, prompt.caption, self._write(path, sample, request))
        return made

    def _write(self, path: Path, sample: Any, request: Request) -> dict[str, float]:
        if request.latents:
            streams = {"latents": sample} if isinstance(sample, Tensor) else sample._asdict()  # video and audio
            with files.atomic(path) as draft:
                draft.write_bytes(save({name: x.cpu().contiguous() for name, x in streams.items()}, {"format": "pt"}))
            return {}
        frames = self._decode(request.sampler, sample)
        data.write_video(path, frames, self._fps)
        return dict(request.measure(frames)) if request.measure else {}

    def _decode(self, sampler: Sampler, sample: Tensor) -> Tensor:
        return getattr(sampler, "preview", sampler.decode)(sample) if self._in_bf16 else sampler.decode(sample)


def means(made: Sequence[WrittenSample], suffix: str) -> dict[str, float]:
    """Each measure's mean over the samples, with `suffix` after its name."""
    names = made[0].measures if made else ()
    return {name + suffix: fmean(sample.measures[name] for sample in made) for name in names}
