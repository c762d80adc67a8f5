"""The LoRA recipe with --verify on stills and 81-frame clips together, with a full-size model of random weights.

    python -m benchmarks.mixed_run --work /scratch/mixed-run
    python -m benchmarks.mixed_run --work /scratch/mixed-run --model wan-14b --epochs 0

It draws its own pictures. The exit status is 1 if a target is missed.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import tyro
from PIL import Image

from benchmarks import full_pipelines
from reeltune.common import data

RECIPE = Path(__file__).parents[1] / "recipes" / "wan_lora.py"
STILLS = 6
"""For each clip. Half are upright, so there are three buckets."""
STILL_SECONDS, VERIFY_SECONDS = 0.08, 60


@dataclass(frozen=True)
class Config:
    work: Path
    """Takes the model, which is reused if it is there."""
    model: Literal["wan-1.3b", "wan-14b"] = "wan-1.3b"
    memory_gb: float = 23.0
    epochs: int = 3
    """The first is not timed: it captures the CUDA graphs. 0 times --verify alone."""
    text_layers: int | None = None
    """Makes the text encoder shallower."""
    memory_plan: Literal["auto", "keep"] = "auto"
    """keep runs without CUDA graphs."""


def write_data(folder: Path) -> Path:
    """One clip of drifting colours, and stills cut from it."""
    folder.mkdir()
    colours = torch.rand(1, 3, 6, 15, 26, generator=torch.Generator().manual_seed(0))
    frames = torch.nn.functional.interpolate(255 * colours, (81, 480, 832))[0].permute(1, 2, 3, 0).byte().contiguous()
    data.write_video(folder / "clip.mp4", frames, 16)
    for index in range(STILLS):
        picture = Image.fromarray(frames[15 * index].numpy())
        picture.rotate(90 * (index % 2), expand=True).save(folder / f"still{index}.png")
    for number, file in enumerate(sorted(folder.iterdir())):
        file.with_suffix(".txt").write_text("a red square" + " moving left" * number)
    return folder


def train(cfg: Config, scratch: Path) -> tuple[str, list[dict[str, float]]]:
    """What the recipe printed, and its metrics."""
    if not (model := cfg.work / cfg.model).exists():
        full_pipelines.write(cfg.model, scratch / "model", text_layers=cfg.text_layers)
        (scratch / "model").rename(model)
    flags = {
        "model": model,
        "data": write_data(scratch / "data"),
        "output": scratch / "run",
        "cache": scratch / "cache",
    }
    command = [sys.executable, str(RECIPE), *(f"--{name}={value}" for name, value in flags.items())]
    command += ["--verify", "--buckets", f"--steps={cfg.epochs * (STILLS + 1)}", "--sample-every=0", "--eval-every=0"]
    command += [f"--memory-gb={cfg.memory_gb}", f"--memory-plan={cfg.memory_plan}"]
    printed = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            printed += line
    if process.returncode:
        sys.exit(f"FAILED {RECIPE.name}")
    lines = (scratch / "run" / "metrics.jsonl").read_text().splitlines() if cfg.epochs else []
    return printed, [json.loads(line) for line in lines]


def main(cfg: Config) -> bool:
    cfg.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cfg.work) as scratch:
        printed, steps = train(cfg, Path(scratch))
    (verifying,) = map(int, re.findall(r"Verified on .* in (\d+) s", printed))
    checks = {f"--verify takes {verifying} s, of {VERIFY_SECONDS}": verifying < VERIFY_SECONDS}
    if clips := max(0, cfg.epochs - 1):
        seconds, peak = sorted(step["seconds"] for step in steps[STILLS + 1 :]), steps[-1]["memory_gib"]
        still, clip = statistics.median(seconds[:-clips]), statistics.median(seconds[-clips:])
        claim = f"a still takes {still:.3f} s (at most {seconds[-clips - 1]:.3f}), and a clip {clip:.2f} s"
        checks[claim] = still <= STILL_SECONDS or cfg.model != "wan-1.3b"
        checks[f"peak memory is {peak:.1f} of {cfg.memory_gb:g} GiB"] = peak <= cfg.memory_gb
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    return all(checks.values())


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
