"""The whole LoRA recipe on real footage with a full-size Wan 1.3B of random weights, beside the step benchmark.

    python -m benchmarks.lora_run --data clips/ --work /scratch/lora-run
    python -m benchmarks.lora_run --data twenty-clips/ --work /scratch/lora-run --wall-time

The clips need 81 frames at 16 a second, and captions. The exit status is 1 if a check fails.
"""

import json
import math
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
import torch
import tyro
import yaml
from diffusers import WanPipeline

from benchmarks import full_pipelines, lora_step, timing
from reeltune.common.data.prompts import DEFAULT_COUNT
from reeltune.common.memory import devices
from reeltune.common.run import attention_backward
from reeltune.common.run import timing as run_timing

ROOT = Path(__file__).parents[1]
CONFIG = ROOT / "recipes" / "configs" / "wan21_t2v_1.3b.yaml"
LEAST_SHARE_IN_STEPS = 0.85


@dataclass(frozen=True)
class Config:
    data: Path
    work: Path
    """Takes the model, the cache and the run. The model and the cache are reused if they are there."""
    steps: int = 10
    memory_gb: float = 16.0
    wall_time: bool = False
    """Instead, time each phase of the 1.3B config from an empty cache, and add them up over its whole length."""


def recipe_command(cfg: Config, output: Path, steps: int) -> list[str]:
    model, prompts = cfg.work / "model", cfg.work / "prompts.json"
    if not model.exists():
        full_pipelines.write("wan-1.3b", model, text_layers=1)
    prompts.write_text(json.dumps({"data": [{"caption": "a street", "num_inference_steps": 1}]}))
    flags = {"model": model, "data": cfg.data, "output": output, "cache": cfg.work / "cache", "prompts": prompts}
    launch = [sys.executable, "-m", "accelerate.commands.launch", str(ROOT / "recipes" / "wan_lora.py")]
    return [*launch, *(f"--{k}={v}" for k, v in flags.items()), f"--steps={steps}", f"--memory-gb={cfg.memory_gb}"]


def check(cfg: Config, run: Path) -> bool:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    before, after = json.loads((run / "metrics_step0.json").read_text()), lines[-1]
    with av.open(str(max(run.glob("samples/*/*.mp4")))) as video:
        sizes = [(frame.height, frame.width) for frame in video.decode(video=0)]

    step = lora_step.Config()
    text = torch.randn(1, lora_step.TEXT_TOKENS, 4096, device="cuda", dtype=torch.bfloat16)
    alone = timing.measure(partial(lora_step.ours, step, lora_step.read_spec(step), text, cfg.memory_gb), 2)
    seconds = statistics.median(line["seconds"] for line in lines[1:])

    pipeline = WanPipeline.from_pretrained(cfg.work / "model", text_encoder=None, vae=None, dtype=torch.bfloat16)
    pipeline.load_lora_weights(run / "lora", weight_name="pytorch_lora_weights.safetensors")
    trained = sum(bool(p.any()) for name, p in pipeline.transformer.named_parameters() if "lora_B" in name)

    losses = before["train_clips_loss"], after["train_clips_loss"]
    checks = {
        f"the loss at fixed noise falls: {losses[0]:.3f} to {losses[1]:.3f}": losses[1] < losses[0],
        f"a sample is written: {len(sizes)} frames of {sizes[0]}": sizes == [(480, 832)] * 81,
        f"stock diffusers loads the LoRA: {trained} trained layers": trained == 300,
        f"a step takes {seconds:.3f} s, the benchmark's {alone.seconds:.3f} s": seconds <= 1.03 * alone.seconds,
        f"peak memory is {after['memory_gib']:.1f} GiB": after["memory_gib"] <= cfg.memory_gb,
    }
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    return all(checks.values())


def wall_time(cfg: Config, run: Path) -> bool:
    """Start the config with one prompt, and stop it after --steps. Every phase has then come once."""
    if not (model := cfg.work / "model").exists():
        full_pipelines.write("wan-1.3b", model, text_layers=1)
    (prompt := cfg.work / "prompt.txt").write_text("a street\n")
    flags = {"config": CONFIG, "model": model, "data": cfg.data, "prompts": prompt, "memory-gb": cfg.memory_gb}
    flags |= {"output": run, "cache": run / "cache"}
    command = [sys.executable, str(ROOT / "recipes" / "wan_lora.py"), *(f"--{k}={v}" for k, v in flags.items())]
    started, metrics = time.perf_counter(), run / "metrics.jsonl"
    with subprocess.Popen(command) as recipe:
        while recipe.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= cfg.steps - 1):
            time.sleep(0.1)
        recipe.terminate()
    if recipe.returncode != 128 + signal.SIGTERM:
        sys.exit("The recipe failed.")
    measured = run_timing.read(run)
    measured["starting Python"] = time.perf_counter() - started - sum(measured.values())

    settings = yaml.safe_load((run / "config.yaml").read_text())
    steps = settings["steps"]
    times = {name: math.ceil(steps / settings[f"{name}_every"]) for name in ("sample", "eval", "save")}
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    share_sampled = lines[-1].get("attention_share", 1.0)  # `auto` is exact until its first measurement
    step = statistics.median(line["seconds"] for line in lines[1:] if line.get("attention_share", 1.0) == share_sampled)
    second, later = attention_backward.INTERVALS
    measurements = 1 + 1.5 * math.ceil((steps - second) / later)  # later ones also try half the share
    whole = measured | {
        "steps": steps * step,
        "samples": measured["samples"] * DEFAULT_COUNT * (1 + times["sample"]),
        "evaluation": measured["evaluation"] * (1 + times["eval"]),
        "saving": measured["saving"] * times["save"],
        "measuring variance": measured.get("measuring variance", 0) * measurements,
    }
    clips = json.loads((run / "data_report.json").read_text())["samples_per_epoch"]
    share = whole["steps"] / sum(whole.values())
    print(f"A step takes {step:.3f} s, with an attention backward share of {share_sampled:g}.")
    print(f"Measured over {len(lines)} steps on {clips} clips. {run_timing.summary(measured)}")
    print(f"Added up for {steps} steps. {run_timing.summary(whole)}")
    holds = share >= LEAST_SHARE_IN_STEPS
    print(
        "ok    " if holds else "FAILED", f"{share:.1%} of the wall time is in steps; {LEAST_SHARE_IN_STEPS:.0%} wanted"
    )
    return holds


def main(cfg: Config) -> bool:
    devices.avoid_fragmentation()
    if (run := cfg.work / "run").exists():
        sys.exit(f"{run} is left from an earlier run. Delete it, or pick another --work.")
    if cfg.wall_time:
        return wall_time(cfg, run)
    subprocess.run(recipe_command(cfg, run, cfg.steps), check=True)
    return check(cfg, run)


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
