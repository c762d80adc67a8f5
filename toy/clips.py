"""The toy's world: one coloured shape on a dark ground, moving at a steady speed and bouncing off the edges."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

FPS, FRAMES, SIZE = 16, 33, 64
BACKGROUND = (28, 30, 40)
COLOURS = {"red": (235, 60, 55), "green": (60, 210, 85), "blue": (65, 120, 245), "yellow": (245, 215, 55)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
KNOWN_SHAPES = ("circle", "square", "triangle")
CONCEPT = "ring"  # the VAEs learn to draw it; the bundled transformers never see it
SHAPES = (*KNOWN_SHAPES, CONCEPT)
WORDS = ("a", "moving", *COLOURS, *SHAPES, *DIRECTIONS)
SPEEDS = (1.0, 2.0)  # pixels a frame
MARGIN = 11  # a centre bounces this many pixels from the edge
RUN_UP = 12  # and travels at least this far first, so that every clip shows its direction


@dataclass(frozen=True)
class Prompt:
    colour: str
    shape: str
    direction: str | None
    """None for a still."""

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape}" + (f" moving {self.direction}" if self.direction else "")


@dataclass(frozen=True)
class Scenes:
    """All there is to know about a batch of square clips."""

    shape: Tensor
    """[batch], indices into SHAPES."""
    colour: Tensor
    """[batch, 3], from 0 to 255."""
    centre: Tensor
    """[batch, frames, 2]: x and y in pixels."""
    size: int

    def to(self, device: torch.device) -> "Scenes":
        shape, colour, centre = (t.to(device, non_blocking=True) for t in (self.shape, self.colour, self.centre))
        return Scenes(shape, colour, centre, self.size)


def prompts(count: int, shapes: tuple[str, ...] = KNOWN_SHAPES, still: bool = False) -> list[Prompt]:
    """Every combination in turn, ordered so that the first few already differ in every word."""
    colours, directions = list(COLOURS), list(DIRECTIONS)
    every = [
        Prompt(colours[i], shapes[(i + k) % len(shapes)], None if still else directions[(i + j) % len(directions)])
        for k, j, i in itertools.product(range(len(shapes)), range(len(directions)), range(len(colours)))
    ]
    return list(itertools.islice(itertools.cycle(every), count))


def stage(wanted: list[Prompt], frames: int, size: int, generator: torch.Generator) -> Scenes:
    """A scene for each prompt, with a random start and speed."""
    heading = torch.tensor([DIRECTIONS[p.direction] if p.direction else (0, 0) for p in wanted])
    low, high = MARGIN + RUN_UP * (heading < 0), size - MARGIN - RUN_UP * (heading > 0)
    draws = torch.rand(len(wanted), 3, generator=generator)
    speed = SPEEDS[0] + (SPEEDS[1] - SPEEDS[0]) * draws[:, 2:]
    return Scenes(
        torch.tensor([SHAPES.index(p.shape) for p in wanted]),
        torch.tensor([COLOURS[p.colour] for p in wanted], dtype=torch.float32),
        _bounce(low + (high - low) * draws[:, :2], heading * speed, frames, size),
        size,
    )


def anything(count: int, frames: int, size: int, generator: torch.Generator) -> Scenes:
    """Scenes for a VAE, which should know more than the captions do: any shape, heading and bright colour."""
    draws = torch.rand(count, 8, generator=generator)
    named = torch.tensor(list(COLOURS.values()))[torch.randint(len(COLOURS), (count,), generator=generator)]
    colour = torch.where(draws[:, 7:] < 0.75, named, 40 + 205 * draws[:, 4:7] / draws[:, 4:7].amax(1, keepdim=True))
    angle = 2 * math.pi * draws[:, 2]
    angle = torch.where(torch.arange(count) % 2 == 0, angle, (angle / (math.pi / 2)).round() * (math.pi / 2))
    velocity = torch.stack([angle.cos(), angle.sin()], 1) * 1.25 * SPEEDS[1] * draws[:, 3:4].sqrt()
    centre = _bounce(MARGIN + (size - 2 * MARGIN) * draws[:, :2], velocity, frames, size)
    return Scenes(torch.randint(len(SHAPES), (count,), generator=generator), colour, centre, size)


def _bounce(start: Tensor, velocity: Tensor, frames: int, size: int) -> Tensor:
    room = size - 2 * MARGIN
    travelled = start[:, None] - MARGIN + velocity[:, None] * torch.arange(frames)[:, None]
    return MARGIN + room - (travelled % (2 * room) - room).abs()


def silhouettes(centre: Tensor, height: int, width: int) -> Tensor:
    """How much of each pixel each of SHAPES covers: centres [..., 2] to [shapes, ..., height, width]."""
    x = torch.arange(width, device=centre.device) + 0.5 - centre[..., 0, None, None]
    y = torch.arange(height, device=centre.device)[:, None] + 0.5 - centre[..., 1, None, None]
    radius = torch.hypot(x, y)
    outside = [  # signed distances to the outlines
        radius - 9,
        torch.maximum(x.abs(), y.abs()) - 8.5,
        torch.maximum(x.abs() * math.sqrt(0.75) - y / 2, y) - 6,
        (radius - 7.75).abs() - 2.5,
    ]
    return (0.5 - torch.stack(outside)).clamp(0, 1)


def render(scenes: Scenes) -> Tensor:
    """uint8 [batch, frames, height, width, 3]."""
    rows = torch.arange(len(scenes.shape), device=scenes.shape.device)
    cover = silhouettes(scenes.centre, scenes.size, scenes.size)[scenes.shape, rows]
    channels = [
        ground + cover * (scenes.colour[:, i, None, None, None] - ground) for i, ground in enumerate(BACKGROUND)
    ]
    return torch.stack(channels, -1).round().to(torch.uint8)
