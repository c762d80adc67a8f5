"""The memory and time of `causal_forcing.py --stage long`, on a full-size Wan 1.3B and VAE with random weights.

    python -m benchmarks.long_stage --work /scratch/long-stage

It trains a LoRA at 81x480x832 with LongLive's window, and updates student and critic at each step, under a hard cap.
The exit status is 1 if the run does not fit.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks import full_pipelines
from recipes import causal_forcing
from reeltune.common.memory import devices
from reeltune.common.run import cli


@dataclass(frozen=True)
class Config:
    work: Path
    """Takes the model, which is reused if it is there."""
    memory_gb: float = 23.0
    steps: int = 2
    """The first step starts the stream, and the others continue it."""


def main(cfg: Config) -> None:
    devices.avoid_fragmentation()
    if not (model := cfg.work / "model").exists():
        full_pipelines.write("wan-1.3b", model, text_layers=1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "prompts.txt").write_text("a street\na harbour\n")
        paths = {"model": model, "data": folder / "prompts.txt", "output": folder / "run", "cache": folder / "cache"}
        paths["critic"] = folder / "bidirectional"  # a second copy, as beside a student whose own weights were trained
        paths["critic"].symlink_to(model.resolve())
        flags = f"""--stage long --window 12 --sink 3 --shift 5 --generator-every 1 --sample-every 0 --eval-every 0
        --steps {cfg.steps} --memory-gb {cfg.memory_gb}"""
        words = [*flags.split(), *(f"--{name}={path}" for name, path in paths.items())]
        causal_forcing.main(cli.parse(causal_forcing.Config, words))
        for line in map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()):
            print(f"{line['stream_blocks']} blocks: {line['seconds']:.1f} s, {line['memory_gib']:.1f} GiB at the peak")


if __name__ == "__main__":
    main(tyro.cli(Config))
