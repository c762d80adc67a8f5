"""Sample videos during training. The prompts are divided among the data-parallel groups."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import save
from torch import Tensor

from reeltune.common import data, files, rng
from reeltune.common.distributed.world import World
from reeltune.common.run.signals import Signals

Measure = Callable[[Tensor], Mapping[str, float]]
"""Numbers to log about one sample, from its uint8 [frames, height, width, 3]."""


class Sampler(Protocol):
    """What `Run.sample` needs: a call that denoises a prompt to latents, and `decode` to turn those into frames."""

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


@dataclass(frozen=True)
class SampleWriter:
    """Makes one step's samples and writes them to `folder`, as videos or, with `latents`, as tensors."""

    folder: Path
    sampler: Sampler
    seed: int
    fps: int
    measure: Measure | None
    suffix: str
    latents: bool

    def run(self, prompts: Sequence[data.Prompt], world: World, signals: Signals) -> list[WrittenSample]:
        """Sample until the prompts run out or the run is told to stop. Returns all ranks' samples, on every rank."""
        phase = f"sampling {self.folder.name}"
        made: list[WrittenSample] = []
        for indices in _rounds(prompts, world.dp_size):
            if signals.received(phase):
                break
            mine = self._make(prompts, indices, world, phase)
            made += filter(None, world.gather_objects(mine, phase))
        return sorted(made)

    def means(self, made: list[WrittenSample]) -> dict[str, float]:
        """Each measure's mean over the samples."""
        names = made[0].measures if made else ()
        return {name + self.suffix: fmean(sample.measures[name] for sample in made) for name in names}

    def _make(
        self, prompts: Sequence[data.Prompt], indices: list[int], world: World, phase: str
    ) -> WrittenSample | None:
        world.heartbeat(phase)
        index = indices[min(world.dp_rank, len(indices) - 1)]  # a group with no prompt of its own repeats the last
        prompt, made = prompts[index], None
        generator = rng.generator(self.seed, "sample", index)
        sample = self.sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, generator, steps=prompt.steps)
        with world.sync_errors(phase):
            if world.dp_rank < len(indices) and world.sequence.rank == 0:
                path = self.folder / f"{index:02}{self.suffix}.{'safetensors' if self.latents else 'mp4'}"
                with files.atomic(path.with_suffix(".txt")) as draft:
                    draft.write_text(prompt.caption, encoding="utf-8")
                with world.no_timeout(f"decoding {self.folder.name}"):
                    made = WrittenSample(path, prompt.caption, self._write(path, sample))
        return made

    def _write(self, path: Path, sample: Tensor) -> dict[str, float]:
        if self.latents:
            with files.atomic(path) as draft:
                draft.write_bytes(save({"latents": sample.cpu().contiguous()}, {"format": "pt"}))
            return {}
        frames = self.sampler.decode(sample)
        data.write_video(path, frames, self.fps)
        return dict(self.measure(frames)) if self.measure else {}


def probe_memory(sampler: Sampler, prompts: Sequence[data.Prompt], world: World) -> dict[str, float]:
    """Run two solver steps and the decoder on the largest prompt, to find out now whether samples fit in memory."""
    for prompt in sorted(prompts, key=lambda prompt: math.prod(prompt.latent_shape))[-1:]:
        latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, rng.generator(0), steps=2)
        with world.no_timeout("probing a sample's memory"):
            sampler.decode(latents)
    return {}
