"""Measures colour, shape, direction, speed and sharpness from a clip's pixels. Nothing here is learned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from toy import clips

COLOUR_TOLERANCE = 60  # distance in RGB; the two nearest named colours are 145 apart
MIN_OVERLAP = 0.7  # intersection over union with the best silhouette, over the whole frame
MIN_FRAMES = 0.9  # the share of frames that must agree on a colour or a shape
MIN_SHARPNESS = 0.5
OPENING = 4  # the direction is that of the first frames, before any bounce
MIN_SPEED = 0.5  # pixels a frame, over the opening and over the clip
MAX_STEP = 5.0  # a shape that moves more pixels than this in a frame has jumped
MAX_DRIFT = 5.0  # pixels, across the direction


@dataclass(frozen=True)
class Verdict:
    """What a clip shows. None means that it shows no one colour, shape or direction."""

    colour: str | None
    shape: str | None
    direction: str | None
    speed: float
    """The median step of the shape's centre, in pixels a frame."""
    sharpness: float
    """How steep the edges are, where a true clip's are 1."""
    start: tuple[float, float]

    def follows(self, prompt: clips.Prompt) -> bool:
        shown = clips.Prompt(self.colour or "", self.shape or "", self.direction)
        return shown == prompt and self.sharpness >= MIN_SHARPNESS


def judge(video: Tensor) -> Verdict:
    """Judge uint8 [frames, height, width, 3]."""
    ground = torch.tensor(clips.BACKGROUND, device=video.device)
    palette = torch.tensor(list(clips.COLOURS.values()), device=video.device).float() - ground
    paint = video.float() - ground
    strength = paint.norm(dim=-1)

    core = (strength >= 0.7 * strength.amax((1, 2), keepdim=True))[..., None]
    miss, colours = ((paint * core).sum((1, 2)) / core.sum((1, 2)))[:, None].sub(palette).norm(dim=-1).min(1)
    # Anything that is not background counts against the silhouette, whatever its colour, but for faint noise.
    cover = strength / palette[colours].norm(dim=-1)[:, None, None]
    cover = ((cover - 0.1) / 0.8).clamp(0, 1)

    centre = _centre(cover)
    ideal = ((clips.silhouettes(centre, *cover.shape[1:]) - 0.1) / 0.8).clamp(0, 1)
    overlap = torch.minimum(ideal, cover).sum((2, 3)) / torch.maximum(ideal, cover).sum((2, 3))
    fit, shapes = overlap.max(0)
    steps = centre.diff(dim=0).norm(dim=1)
    speed = steps.median().item() if len(steps) else 0.0
    x, y = centre[0].tolist()
    return Verdict(
        colour=_agreed(list(clips.COLOURS), colours, miss <= COLOUR_TOLERANCE),
        shape=_agreed(list(clips.SHAPES), shapes, fit >= MIN_OVERLAP),
        direction=_direction(centre) if speed >= MIN_SPEED and steps.max() <= MAX_STEP else None,
        speed=speed,
        sharpness=_steepness(cover) / _steepness(ideal[shapes, torch.arange(len(shapes))]),
        start=(x, y),
    )


def _centre(cover: Tensor) -> Tensor:
    """[frames, 2]: the centre of mass, or the middle of an empty frame."""
    mass = cover + 1e-9
    x, y = (torch.arange(n, device=cover.device) + 0.5 for n in (cover.shape[2], cover.shape[1]))
    return torch.stack([(mass.sum(1) * x).sum(1), (mass.sum(2) * y).sum(1)], 1) / mass.sum((1, 2))[:, None]


def _agreed(names: list[str], votes: Tensor, valid: Tensor) -> str | None:
    count, winner = torch.bincount(votes[valid], minlength=len(names)).max(0)
    return names[int(winner)] if count >= MIN_FRAMES * len(votes) else None


def _direction(centre: Tensor) -> str | None:
    opening = min(OPENING, len(centre) - 1)
    dx, dy = ((centre[opening] - centre[0]) / opening).tolist()
    for name, (x, y) in clips.DIRECTIONS.items():
        along, across = dx * x + dy * y, centre[:, 1 if x else 0]
        if along >= MIN_SPEED and along > abs(dx * y + dy * x) and across.max() - across.min() <= MAX_DRIFT:
            return name
    return None


def _steepness(cover: Tensor) -> float:
    """The mean step between neighbouring pixels, weighted by itself, so that flat areas do not count."""
    steps = torch.cat([cover.diff(dim=1).flatten(), cover.diff(dim=2).flatten()]).abs()
    return (steps.square().sum() / steps.sum().clamp(min=1e-6)).item()
