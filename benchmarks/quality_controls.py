"""The rows of benchmarks/quality.py for masks and preservation. Each trains the toy with and without the control."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from reeltune import ASSETS
from reeltune.common import data, files, rng
from toy import clips, make, score
from toy.score import Score

Row = tuple[str, object, str, bool]
"""What was measured, its value, the target, and whether that is met."""

QUIET = ("--sample-every=0", "--eval-every=0", "--save-every=0")
WATERMARK = slice(2, 12)  # rows and columns
WATERMARK_COLOUR = clips.COLOURS["yellow"]
MASKED = slice(0, 16)


def write_clips(folder: Path, shapes: tuple[str, ...], watermark: bool = False) -> Path:
    """Captioned clips of these shapes. With a watermark in one corner, each also has a mask that hides it."""
    if folder.exists():
        return folder
    prompts = clips.prompts(make.DEMO_CLIPS, shapes)
    videos = clips.render(clips.stage(prompts, clips.FRAMES, clips.SIZE, rng.generator("controls", folder.name)))
    mask = torch.full((clips.SIZE, clips.SIZE), 255, dtype=torch.uint8)
    mask[MASKED, MASKED] = 0
    with files.atomic(folder) as draft:
        for number, (prompt, video) in enumerate(zip(prompts, videos, strict=True)):
            if watermark:
                video[:, WATERMARK, WATERMARK] = torch.tensor(WATERMARK_COLOUR, dtype=torch.uint8)
            data.write_video(draft / f"{number:02d}.mp4", video, clips.FPS)
            (draft / f"{number:02d}.txt").write_text(f"{prompt.caption}\n")
            if watermark:
                Image.fromarray(mask.numpy()).save(draft / f"{number:02d}.mask.png")
    return folder


def has_watermark(video: Tensor) -> bool:
    """Whether anything at least a third as bright as the watermark is in its place in most frames."""
    ground = torch.tensor(clips.BACKGROUND).float()
    paint = (video[:, WATERMARK, WATERMARK] - ground).norm(dim=-1).mean((1, 2))
    return bool(paint.median() > (torch.tensor(WATERMARK_COLOUR) - ground).norm() / 3)


def sample(bench: Any, run: Path | None, prompts: list[clips.Prompt]) -> list[Tensor]:
    """Clips from diffusers' own pipeline, with a run's exported LoRA."""
    return list(score.sample(score.open_pipeline(bench.wan, run and run / "lora").to(bench.device), prompts))


def masks(bench: Any) -> Iterator[Row]:
    folder = write_clips(bench.folder / "watermarked", (clips.CONCEPT,), watermark=True)
    flags = f"--data={folder}", "--steps=900", *QUIET  # after the usual 300 steps the watermark still flickers
    run = bench.train("unmasked", "wan_lora", bench.wan, *flags, "--no-masks")
    share = fmean(map(has_watermark, sample(bench, run, bench.concept)))
    yield "watermark, --no-masks", f"in {share:.1%} of the samples", "at least 80%", share >= 0.8

    run = bench.train("masked", "wan_lora", bench.wan, *flags)
    videos = sample(bench, run, bench.concept)
    share, result = fmean(map(has_watermark, videos)), Score.of(bench.concept, videos)
    yield "watermark, masked", f"in {share:.1%} of the samples", "under 5%", share < 0.05
    yield "concept, masked", result, "at least 80%", result.follows >= 0.8


def preservation_flags(folder: Path) -> dict[str, list[str]]:
    """The flags of each way to keep the old shapes. The new shape's name is the trigger word."""
    demo, trigger = str(ASSETS / "demo"), f"--trigger={clips.CONCEPT}"
    old = {"path": str(write_clips(folder / "old-shapes", clips.KNOWN_SHAPES)), "regularisation": True}
    classes = [{"path": demo, "class_word": shape} for shape in clips.KNOWN_SHAPES]
    return {
        "regularisation": ["--data", demo, json.dumps(old), trigger],
        "class-words": ["--data", *map(json.dumps, classes), trigger, "--preserve=1"],
    }


def preservation(bench: Any) -> Iterator[Row]:
    least = (base := bench.stock(bench.wan, bench.known)).follows - 0.05
    yield "old shapes, base model", base, "", True
    run = bench.train("unpreserved", "wan_lora", bench.wan, f"--data={ASSETS / 'demo'}", *QUIET)
    old = bench.stock(bench.wan, bench.known, run / "lora")
    yield "old shapes, plain LoRA", old, f"under {least:.0%}, or there is nothing to preserve", old.follows < least

    for name, flags in preservation_flags(bench.folder).items():
        run = bench.train(name, "wan_lora", bench.wan, *flags, *QUIET)
        old, new = (bench.stock(bench.wan, prompts, run / "lora") for prompts in (bench.known, bench.concept))
        yield f"old shapes, {name}", old, f"at least {least:.0%}", old.follows >= least
        yield f"concept, {name}", new, "at least 80%", new.follows >= 0.8
