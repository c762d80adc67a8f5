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
    switches,
    write_scenes,
)
from reeltune import ASSETS
from toy import clips

CLIP_BLOCKS, SCENES = 5, 6144
"""The teacher's clips have 57 frames. The window stays the 9 latent frames of the students' 33."""

_CONSISTENCY = "--stage consistency --steps 400"
_DMD = f"--frames {clips.FRAMES} --steps 100 --batch-size 64 --critic-lr 5e-4"
_TWO_PASSES = "--first-timesteps 1000 937.5 833.3 625 --timesteps 1000 625 --noisy-cache"
STAGES = {
    "start": (None, f"{TEACHING} --frames {first_frame(CLIP_BLOCKS)} --window 9 --steps 3000 --lr 5e-3"),
    "teacher": ("start", f"{TEACHING} --steps 2800 --lr 4e-3"),
    "consistency": ("teacher", _CONSISTENCY),
    "student": ("consistency", f"--stage dmd {_DMD}"),
    "long": ("student", f"--stage long {_DMD} --stream-frames {first_frame(4 * BLOCKS)} --switch-share 0"),
    "two-pass-consistency": ("teacher", f"{_CONSISTENCY} {_TWO_PASSES}"),
    "two-pass-student": ("two-pass-consistency", f"--stage dmd {_DMD}"),
}
"""Each run's --init and flags."""


def train(bench: Any, name: str) -> Path:
    """Train one of `STAGES`, after the one that it starts from."""
    (init, flags), scenes = STAGES[name], bench.folder / "long-scenes.arrow"
    if not scenes.exists():
        write_scenes(scenes, bench.wan, bench.device, SCENES, CLIP_BLOCKS)
    more = [f"--data={ASSETS / 'demo-prompts.txt' if _DMD in flags else scenes}"]
    more += [f"--init={bench.folder / f'streams-{init}'}"] if init else ["--lr-schedule=constant"]
    return bench.train(f"streams-{name}", "causal_forcing", bench.wan, *f"{EVERY_STAGE} {flags}".split(), *more)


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


def judged(name: str, stream: Streamer, prompts: list[clips.Prompt], lengths: tuple[int, ...]) -> Iterator[Row]:
    """Rows for streams of `lengths` times three blocks. The shorter ones are the starts of the longest."""
    videos = stream([[prompt] for prompt in prompts], max(lengths) * BLOCKS)
    for length in lengths:
        holds, description = drift(prompts, videos[:, : first_frame(length * BLOCKS)])
        target = "at least 80%" if length == 4 and name in ("student", "long") else ""
        yield f"{name}, {length} times the length", description, target, holds.both >= 0.8 or not target
    yield f"{name}, prompt switch", f"{switches(stream, prompts):.0%}", "", True


def streams(bench: Any) -> Iterator[Row]:
    follows = {}
    for name in STAGES:
        run = train(bench, name)
        if name == "start":
            continue
        stream = Streamer(run, bench.device)
        score = scored(bench.known, stream([[prompt] for prompt in bench.known], BLOCKS))
        follows[name] = score.follows
        if name == "two-pass-student":
            yield (
                f"{name}, prompts",
                score,
                "within 5 points of the student",
                score.follows >= follows["student"] - 0.05,
            )
        else:
            yield f"{name}, prompts", score, "", True
        yield from judged(name, stream, bench.known, (4, 16))
