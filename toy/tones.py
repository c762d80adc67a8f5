"""The toy's sound: a steady tone whose pitch goes with the colour, and a judge of it. Nothing here is learned."""

import math

import torch
from torch import Tensor

from toy import clips

RATE = 16000
PITCHES = {"red": 300, "green": 500, "blue": 700, "yellow": 900, clips.CONCEPT: 1300}
"""In hertz. A ring of any colour has a pitch that the bundled transformer never heard."""
LOUDNESS = (0.2, 0.4)
TOLERANCE = 25  # hertz
MIN_PURITY = 0.8  # the share of a window's energy that is at the pitch
MIN_LEVEL = 0.03  # root mean square, of which a true clip has at least 0.14
WINDOW = 0.25  # seconds
MIN_WINDOWS = 0.8  # the share of windows that must agree


def pitch_of(prompt: clips.Prompt) -> int:
    return PITCHES[clips.CONCEPT if prompt.shape == clips.CONCEPT else prompt.colour]


def play(pitches: Tensor, loudness: Tensor, seconds: float) -> Tensor:
    """Stereo sine tones [..., 2, samples]."""
    time = torch.arange(round(seconds * RATE), device=pitches.device) / RATE
    wave = loudness[..., None] * torch.sin(2 * math.pi * pitches[..., None] * time)
    return torch.stack([wave, wave], -2)


def for_prompts(prompts: list[clips.Prompt], frames: int, generator: torch.Generator) -> Tensor:
    """Each prompt's sound [prompts, 2, samples], at a random loudness."""
    loudness = torch.empty(len(prompts)).uniform_(*LOUDNESS, generator=generator)
    return play(torch.tensor([pitch_of(prompt) for prompt in prompts]), loudness, frames / clips.FPS)


def judge(sound: Tensor, rate: int) -> int | None:
    """Which of PITCHES the waveform [channels, samples] holds, loud, pure and steady. None if there is no such one."""
    size = round(WINDOW * rate)
    windows = sound.float().cpu().mean(0).unfold(0, size, size)
    energy = torch.fft.rfft(windows * torch.hann_window(size)).abs().square()
    loud = windows.std(1) >= MIN_LEVEL
    for pitch in PITCHES.values():
        near = (torch.fft.rfftfreq(size, 1 / rate) - pitch).abs() <= TOLERANCE
        pure = energy[:, near].sum(1) >= MIN_PURITY * energy.sum(1)
        if (loud & pure).float().mean() >= MIN_WINDOWS:
            return pitch
    return None
