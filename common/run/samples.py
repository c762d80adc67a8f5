"""Sample videos during training. The sequence groups share the prompts out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from reeltune.common import data, files, rng
from reeltune.common.parallel import World
from reeltune.common.run.startup import together

Measure = Callable[[Tensor], Mapping[str, float]]
"""Numbers to log about one sample, from its uint8 [frames, height, width, 3]."""


class Sampler(Protocol):
    def __call__(
        self, conditioning: Any, negative: Any, latent_shape: Any, generator: torch.Generator, steps: int | None = None
    ) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


def rounds(prompts: Sequence[data.Prompt], groups: int) -> Iterator[list[int]]:
    """Indices of prompts to sample side by side. Sharded weights need the same number of forwards on every rank."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for index, prompt in enumerate(prompts):
        alike.setdefault((prompt.steps, tuple(prompt.latent_shape)), []).append(index)
    for indices in alike.values():
        yield from (indices[first : first + groups] for first in range(0, len(indices), groups))


def make(
    folder: Path,
    sampler: Sampler,
    prompts: Sequence[data.Prompt],
    indices: list[int],
    world: World,
    *,
    seed: int,
    fps: int,
    measure: Measure | None,
) -> dict[Path, tuple[str, dict[str, float]]]:
    """Sample one round. Returns, on every rank, each video's caption and measures by its path."""
    phase = f"sampling {folder.name}"
    world.alive(phase)
    index = indices[min(world.dp_rank, len(indices) - 1)]  # a group with no prompt of its own repeats the last
    prompt, made = prompts[index], {}
    generator = rng.generator(seed, "sample", index)
    latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, generator, steps=prompt.steps)
    with together(world, phase):
        if world.dp_rank < len(indices) and world.sequence.rank == 0:
            with world.unhurried(f"decoding {folder.name}"):
                frames = sampler.decode(latents)
            path = folder / f"{index:02}.mp4"
            with files.atomic(path.with_suffix(".txt")) as draft:
                draft.write_text(prompt.caption, encoding="utf-8")
            data.write_video(path, frames, fps)
            made[path] = prompt.caption, dict(measure(frames)) if measure else {}
    return {path: about for theirs in world.gather_objects(made, phase) for path, about in theirs.items()}
