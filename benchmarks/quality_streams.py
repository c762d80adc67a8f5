"""The `streams` row of benchmarks/quality.py: a toy that trains on clips longer than its window, and its students.

It needs a GPU. The judge is that of the `causal` row.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.quality_causal import (
    BLOCKS,
    EVERY_STAGE,
    TEACHING,
    Continuity,
    Row,
    Streamer,
    continuous,
    first_frame,
    keeps,
    scored,
    write_scenes,
)
from reeltune import ASSETS
from toy import clips

CLIP_BLOCKS, SCENES = 8, 6144
"""The teacher's clips have 93 frames. The window has 9 latent frames, as do the 33-frame clips of `dmd` and `long`."""
SEEDS = 0, 1
LENGTHS = 4 * BLOCKS, 4 * CLIP_BLOCKS, 16 * BLOCKS
"""In blocks: four times the clips of `dmd`, four times the teacher's, and sixteen times those of `dmd`."""

_DMD = f"--frames {clips.FRAMES} --critic-lr 5e-4"
_GENTLE = "--lr 1e-5 --guidance 1"
_TWO_PASSES = "--first-timesteps 1000 937.5 833.3 625 --timesteps 1000 625 --noisy-cache"
STAGES = {
    "start": (None, f"{TEACHING} --frames {first_frame(CLIP_BLOCKS)} --window 9 --steps 2500 --lr 5e-3"),
    "teacher": ("start", f"{TEACHING} --steps 2200 --lr 4e-3"),
    # At the toy's defaults, with fewer solver steps and a higher rate, this stage unlearns the steady speed.
    "consistency": ("teacher", "--stage consistency --steps 200 --solver-steps 48 --lr 3e-5 --guidance 1"),
    "student": ("consistency", f"--stage dmd {_DMD} {_GENTLE} --steps 100"),
    "long": ("student", f"--stage long {_DMD} {_GENTLE} --steps 60 --stream-frames 141 --switch-share 0"),
    "two-pass-ode": ("teacher", f"--stage ode {_TWO_PASSES} --steps 400 --ode-clips 1024 --lr 5e-4 --guidance 1"),
    "two-pass-student": ("two-pass-ode", f"--stage dmd {_DMD} --steps 150 --lr 1e-4"),
}
"""Each run's --init and flags. They were chosen on other training seeds and other noise than those judged here."""
JUDGED = "teacher", "student", "long", "two-pass-student"


def train(bench: Any, name: str, seed: int) -> Path:
    """Train one of `STAGES`, after the one that it starts from."""
    (init, flags), scenes = STAGES[name], bench.folder / "long-scenes.arrow"
    if not scenes.exists():
        write_scenes(scenes, bench.wan, bench.device, SCENES, CLIP_BLOCKS, with_cuts=False)
    words = f"{EVERY_STAGE} --batch-size 64 --seed {seed} {flags}".split()
    words += [f"--data={ASSETS / 'demo-prompts.txt' if _DMD in flags else scenes}"]
    words += [f"--init={bench.folder / f'streams-{seed}-{init}'}"] if init else ["--lr-schedule=constant"]
    return bench.train(f"streams-{seed}-{name}", "causal_forcing", bench.wan, *words)


def drift(prompts: list[clips.Prompt], videos: torch.Tensor) -> tuple[Continuity, str]:
    """Whether the streams' speed holds, and a description with their colour, shape and amount of motion."""
    parts = [(len(part), continuous(part)) for part in videos.split(16)]  # it takes 30 times the videos' memory
    holds = Continuity(*(sum(count * found[n] for count, found in parts) / len(videos) for n in range(3)))
    first, last = (scored(prompts, part) for part in (videos[:, : clips.FRAMES], videos[:, -clips.FRAMES :]))
    before, after = (score.free_choices()["speed"] for score in (first, last))
    return holds, (
        f"speed holds in {holds}; {keeps(prompts, videos).float().mean():.0%} keep colour and shape; the mean speed "
        f"goes from {before.mean():.2f} to {after.mean():.2f}, a stream's by {(after - before).abs().mean():.2f}"
    )


def judged(name: str, videos: torch.Tensor, prompts: list[clips.Prompt]) -> Iterator[Row]:
    """A row for each of `LENGTHS`. The shorter streams are the starts of the longest."""
    for blocks in LENGTHS:
        holds, description = drift(prompts, videos[:, : first_frame(blocks)])
        target = "at least 80%" if blocks == LENGTHS[0] and name in ("student", "long") else ""
        yield f"{name}, {blocks} blocks", description, target, holds.both >= 0.8 or not target


def one_seed(bench: Any, seed: int) -> Iterator[Row]:
    follows = {}
    for name in STAGES:
        run = train(bench, name, seed)
        if name not in JUDGED:
            continue
        videos = Streamer(run, bench.device)([[prompt] for prompt in bench.known], max(LENGTHS)).to(bench.device)
        score = scored(bench.known, videos[:, : clips.FRAMES])
        follows[name] = score.follows
        target = "within 5 points of the student" if name == "two-pass-student" else ""
        yield f"{name}, prompts", score, target, not target or score.follows >= follows["student"] - 0.05
        yield from judged(name, videos, bench.known)


def streams(bench: Any) -> Iterator[Row]:
    for seed in SEEDS:
        for what, figure, target, met in one_seed(bench, seed):
            yield f"seed {seed}, {what}", figure, target, met
