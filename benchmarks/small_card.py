"""A whole recipe, from clips to samples, under a hard cap, with full-size random models and text encoders.

    python -m benchmarks.small_card wan22 --data clips/ --work /scratch/wan22      # 40 GB of disk
    python -m benchmarks.small_card hunyuan --data clips/ --work /scratch/hunyuan  # likewise

The exit status is 1 if the run fails or its estimate is more than 10% off its peak.
"""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
import tyro

from benchmarks import full_pipelines
from reeltune.common.card import GIB

RECIPES = Path(__file__).parents[1] / "recipes"
JOBS: dict[str, tuple[str, Any, list[str]]] = {
    "wan22": ("wan22_moe_low_high_noise.py", "wan-14b", ["--steps=2", "--switch-every=1", "--shift=5"]),
    "hunyuan": ("hunyuan_lora.py", "hunyuan", ["--steps=1", "--frames=49"]),
}
"""The recipe, the model and flags. Wan's two experts share one set of files."""


@dataclass(frozen=True)
class Config:
    job: tyro.conf.Positional[Literal["wan22", "hunyuan"]]
    data: Path
    work: Path
    memory_gb: float = 15.0
    sample_steps: int = 4


def main(cfg: Config, on_line: Callable[[str, psutil.Process], None] = lambda line, _: print(line, end="")) -> bool:
    recipe, model, flags = JOBS[cfg.job]
    if not (cfg.work / "model").exists():
        full_pipelines.write(model, cfg.work / "model")
    if (cfg.work / "run").exists():
        sys.exit(f"{cfg.work / 'run'} is left from an earlier run. Delete it, or pick another --work.")
    prompt = {"caption": "a street", "num_inference_steps": cfg.sample_steps}
    (cfg.work / "prompts.json").write_text(json.dumps({"data": [prompt]}))
    paths = {"model": "model", "output": "run", "cache": "cache", "prompts": "prompts.json"}
    command = [sys.executable, str(RECIPES / recipe), *flags, *(f"--{k}={cfg.work / v}" for k, v in paths.items())]
    command += [f"--data={cfg.data}", f"--memory-gb={cfg.memory_gb}", "--height=480", "--width=832", "--eval-every=0"]

    process, printed, host = psutil.Popen(command, stdout=subprocess.PIPE, text=True), "", 0
    for line in process.stdout:
        printed += line
        if line.startswith(("Rehearsed", "step 1/")):
            host = max(host, (usage := process.memory_info()).rss - usage.shared)
        on_line(line, process)
    if process.wait():
        return False
    estimate, peak = (float(re.findall(rf"([\d.]+) GiB {end}", printed)[0]) for end in ("of GPU", "at the peak"))
    samples = len(list((cfg.work / "run").glob("samples/*/*.mp4")))
    print(f"Estimated {estimate} GiB; a step took {peak} GiB, and {host / GIB:.1f} GiB of the host. {samples} samples.")
    return samples > 0 and abs(estimate / peak - 1) <= 0.1


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
