"""The LoRA recipe with --verify on stills and 81-frame clips together, with a full-size model of random weights.

    python -m benchmarks.mixed_run --work /scratch/mixed-run
    python -m benchmarks.mixed_run --work /scratch/mixed-run --model wan-14b --epochs 0

It draws its own pictures. The exit status is 1 if a target is missed.
"""

import json
import runpy
import statistics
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
from reeltune.common.memory import devices
from reeltune.common.run import cli, timing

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
    """The first is not timed: it captures the CUDA graphs. 0 times --verify alone, on the clip."""
    verify: bool = True
    text_layers: int | None = None
    """Makes the text encoder shallower."""
    memory_plan: Literal["auto", "keep"] = "auto"
    """keep runs without CUDA graphs."""


def write_data(folder: Path, stills: int) -> Path:
    """One clip of drifting colours, and stills cut from it."""
    folder.mkdir()
    colours = torch.rand(3, 1, 15, 26, generator=torch.Generator().manual_seed(0))
    picture = torch.nn.functional.interpolate(255 * colours, (480, 832), mode="bilinear")[:, 0].permute(1, 2, 0).byte()
    frames = torch.stack([picture.roll(2 * time, 1) for time in range(81)])
    data.write_video(folder / "clip.mp4", frames, 16)
    for index in range(stills):
        still = Image.fromarray(frames[15 * index].numpy())
        still.rotate(90 * (index % 2), expand=True).save(folder / f"still{index}.png")
    for number, file in enumerate(sorted(folder.iterdir())):
        file.with_suffix(".txt").write_text("a red square" + " moving left" * number)
    return folder


def train(cfg: Config, scratch: Path) -> Path:
    """Run the recipe, and return its folder."""
    if not (model := cfg.work / cfg.model).exists():
        full_pipelines.write(cfg.model, scratch / "model", text_layers=cfg.text_layers)
        (scratch / "model").rename(model)
    clips = write_data(scratch / "data", STILLS if cfg.epochs else 0)
    flags: dict[str, object] = {"model": model, "data": clips, "output": scratch / "run", "cache": scratch / "cache"}
    flags |= {"steps": cfg.epochs * (STILLS + 1), "sample-every": 0, "eval-every": 0}
    words = [f"--{name}={value}" for name, value in flags.items()]
    words += [f"--memory-gb={cfg.memory_gb}", f"--memory-plan={cfg.memory_plan}", "--buckets"]
    recipe = runpy.run_path(str(RECIPE))
    recipe["main"](cli.parse(recipe["Config"], words + ["--verify"] * cfg.verify))
    return scratch / "run"


def main(cfg: Config) -> bool:
    cfg.work.mkdir(parents=True, exist_ok=True)
    devices.avoid_fragmentation()
    with tempfile.TemporaryDirectory(dir=cfg.work) as scratch:
        run = train(cfg, Path(scratch))
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        verifying = timing.read(run).get("verifying", 0)
    checks = (
        {f"--verify takes {verifying:.0f} s, of {VERIFY_SECONDS}": verifying < VERIFY_SECONDS} if cfg.verify else {}
    )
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
