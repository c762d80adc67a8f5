"""A whole recipe, from clips to samples, under a hard cap, with full-size random models, text encoders and VAEs.

    python -m benchmarks.small_gpu wan-1.3b --data clips/ --work /scratch/small-gpu
    python -m benchmarks.small_gpu wan-14b --data clips/ --work /scratch/small-gpu

Rows share the models in --work: 43 GB for the two Wans, and 41 GB for HunyuanVideo. The clips need 81 frames at 16 a
second, and captions. The exit status is 1 if the run fails or misses a target.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
import torch
import tyro

from benchmarks import full_pipelines, lora_step, timing
from reeltune.common.memory.devices import GIB

RECIPES = Path(__file__).parents[1] / "recipes"


@dataclass(frozen=True)
class Row:
    recipe: str
    model: full_pipelines.Name
    cap_gib: float
    flags: str = ""
    host_gib: float | None = None
    """The most that it may take of the host."""
    speed: tuple[float, Literal["stock", "uncapped"]] | None = None
    """The least speed of its step, against stock diffusers in bf16 or against itself with the whole GPU."""


ROWS = {
    "wan-1.3b": Row("wan_lora", "wan-1.3b", 7, speed=(1.0, "stock")),
    "wan-14b": Row("wan_lora", "wan-14b", 15, host_gib=56, speed=(0.85, "uncapped")),
    "fp8": Row("wan_lora", "wan-14b", 70, "--base-precision=fp8", speed=(1.55, "stock")),
    "dmd": Row("dmd_distill", "wan-14b", 23, "--frames=61 --height=448 --generator-every=1"),
    "wan22": Row("wan22_moe_low_high_noise", "wan-14b", 15, "--steps=2 --switch-every=1 --shift=5"),
    "hunyuan": Row("hunyuan_lora", "hunyuan", 15, "--frames=49"),
}
"""Wan 2.2's two experts share one set of files."""


@dataclass(frozen=True)
class Config:
    job: tyro.conf.Positional[Literal["wan-1.3b", "wan-14b", "fp8", "dmd", "wan22", "hunyuan"]]
    data: Path
    work: Path
    memory_gb: float | None = None
    """Default: the row's cap."""
    sample_steps: int = 4
    speed: bool = True
    """Also run what the row's speed is held against. That needs an idle 80 GB GPU."""


@dataclass(frozen=True)
class Outcome:
    printed: str
    step: dict[str, float]
    """The last line of metrics.jsonl."""
    host_gib: float
    """The most that was resident at any time, mapped files aside."""
    samples: int


def model_folder(work: Path, name: full_pipelines.Name) -> Path:
    folder = work / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=work) as scratch:  # a model that is there is whole
            text_from = model_folder(work, "wan-1.3b") if name == "wan-14b" else None
            full_pipelines.write(name, Path(scratch) / name, text_from=text_from)
            (Path(scratch) / name).rename(folder)
    return folder


def train(cfg: Config, scratch: Path, name: str, flags: Sequence[str]) -> Outcome:
    """Run the row's recipe in a new process."""
    row, output, prompts = ROWS[cfg.job], scratch / name, scratch / "prompts.json"
    prompts.write_text(json.dumps({"data": [{"caption": "a street", "num_inference_steps": cfg.sample_steps}]}))
    paths = {"model": model_folder(cfg.work, row.model), "data": cfg.data, "output": output, "prompts": prompts}
    command = [sys.executable, str(RECIPES / f"{row.recipe}.py"), *(f"--{k}={v}" for k, v in paths.items())]
    command += [f"--cache={scratch / 'cache'}", "--height=480", "--width=832", "--steps=1", "--eval-every=0"]
    process = psutil.Popen([*command, *row.flags.split(), *flags], stdout=subprocess.PIPE, text=True)
    with ThreadPoolExecutor(1) as pool:
        host, printed = pool.submit(_most_resident, process), ""
        for line in process.stdout:
            print(line, end="", flush=True)
            printed += line
    if process.wait():
        sys.exit(f"FAILED {row.recipe}.py")
    step = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    samples = output.glob(f"samples/step-{step['step']:06}/*.mp4")
    return Outcome(printed, step, host.result() / GIB, len(list(samples)))


def memory_checks(row: Row, cap: float, run: Outcome) -> Iterator[tuple[str, bool]]:
    estimate, peak = (float(re.findall(rf"([\d.]+) GiB {end}", run.printed)[0]) for end in ("of GPU", "at the peak"))
    yield f"{run.samples} samples after training", run.samples > 0
    yield f"a step was estimated at {estimate} GiB and took {peak}", abs(estimate / peak - 1) <= 0.1
    yield f"with a sample, {run.step['memory_gib']:.1f} of {cap:g} GiB", run.step["memory_gib"] <= cap
    limit = f" of {row.host_gib:g}" if row.host_gib else ""
    yield f"{run.host_gib:.1f}{limit} GiB of the host", not row.host_gib or run.host_gib <= row.host_gib


def speed_checks(cfg: Config, scratch: Path, run: Outcome, least: float, peer: str) -> Iterator[tuple[str, bool]]:
    if peer == "stock":
        step = lora_step.Config(ROWS[cfg.job].model)
        text = torch.randn(1, lora_step.TEXT_TOKENS, 4096, device="cuda", dtype=torch.bfloat16)
        seconds = timing.measure(partial(lora_step.stock, step, lora_step.read_spec(step), text, False), 1).seconds
    else:
        free = train(cfg, scratch, "uncapped", ["--sample-every=0"]).step
        seconds = free["seconds"]
        for name in ("loss", "grad_norm"):
            yield f"{name} {run.step[name]:.5f}, uncapped {free[name]:.5f}", abs(run.step[name] / free[name] - 1) < 1e-3
    ratio = seconds / run.step["seconds"]
    yield f"a step takes {run.step['seconds']:.2f} s: {ratio:.2f}x the {peer} speed, of {least}x", ratio >= least


def main(cfg: Config) -> bool:
    row = ROWS[cfg.job]
    cap = cfg.memory_gb or row.cap_gib
    cfg.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cfg.work) as folder:  # an empty cache, so that the encoders run under the cap
        run = train(cfg, Path(folder), "capped", [f"--memory-gb={cap}"])
        checks = dict(memory_checks(row, cap, run))
        if row.speed and cfg.speed:
            checks |= speed_checks(cfg, Path(folder), run, *row.speed)
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    return all(checks.values())


def _most_resident(process: psutil.Popen) -> int:
    most = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            usage = process.memory_info()
            most = max(most, usage.rss - usage.shared)
            process.wait(0.2)
    return most


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
