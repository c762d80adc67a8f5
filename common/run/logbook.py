"""Where a run's numbers and samples go: metrics.jsonl, the terminal and accelerate's trackers. Rank 0 keeps it."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from tqdm import tqdm

from reeltune.common import console, files
from reeltune.common.run.config import TrainConfig

_QUIET_SECONDS = 30  # between progress lines where there is no terminal for a bar


class Logbook:
    def __init__(self, cfg: TrainConfig, accelerator: Accelerator, resumed_step: int, run_id: str) -> None:
        self._folder, self._accelerator, self._steps = Path(cfg.output), accelerator, cfg.steps
        if cfg.wandb:
            options = {"id": run_id, "resume": "allow", "name": self._folder.resolve().name, "dir": self._folder}
            accelerator.init_trackers(cfg.wandb, cfg.settings(), {"wandb": options})
        path = self._folder / "metrics.jsonl"
        self._line_start = self._size = _cut_after(path, resumed_step)
        self._file = path.open("r+b")
        self._record: dict[str, Any] = {}
        self._bar = tqdm(total=cfg.steps, initial=resumed_step, unit="step", disable=None, dynamic_ncols=True)
        self._last_said = -math.inf

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the step's one line."""
        if self._record.get("step") != step:
            self._record, self._line_start = {"step": step}, self._size
        self._record |= values
        line = json.dumps({name: v if math.isfinite(v) else None for name, v in self._record.items()}) + "\n"
        if step == 0:
            with files.atomic(self._folder / "metrics_step0.json") as draft:
                draft.write_text(line)
        else:
            self._file.seek(self._line_start)
            end = self._line_start + self._file.write(line.encode())
            if end < self._size:
                self._file.truncate()
            self._file.flush()
            self._size = end
        self._accelerator.log(dict(values), step=step)

    def show(self, step: int, notable: bool) -> None:
        """Tell the terminal that `step` is done."""
        shown = {k: v for k, v in self._record.items() if k not in ("step", "lr") and self._record["step"] == step}
        text = ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
        if not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        overdue = self._bar.disable and time.monotonic() - self._last_said > _QUIET_SECONDS
        if text and (notable or overdue):
            with tqdm.external_write_mode(sys.stdout):
                console.say(f"step {step}/{self._steps}: {text}")
            self._last_said = time.monotonic()

    def videos(self, step: int, name: str, captions: Mapping[Path, str]) -> None:
        if self._accelerator.trackers:
            import wandb

            videos = [wandb.Video(str(path), caption=caption, format="mp4") for path, caption in captions.items()]
            self._accelerator.log({name: videos}, step=step)

    def sync(self) -> None:
        """Before a checkpoint: its steps will never be logged again."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._bar.close()
        for tracker in self._accelerator.trackers:
            tracker.finish()


def _cut_after(path: Path, step: int) -> int:
    """Drop the lines of steps that will run again, and a torn last one. Returns the file's new size."""
    size = 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            size += len(line)
        file.truncate(size)
    return size
