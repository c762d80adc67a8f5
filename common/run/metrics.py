"""Where a run's numbers go: metrics.jsonl, the terminal and any tracker. Rank 0 keeps it."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from reeltune.common import console, files
from reeltune.common.memory.devices import GIB
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.tracker import Tracker

_QUIET_SECONDS = 30  # between progress lines where there is no terminal for a bar


class MetricsLogger:
    def __init__(self, cfg: TrainConfig, resumed_step: int, tracker: Tracker | None) -> None:
        self._folder, self._tracker, self._steps = Path(cfg.output), tracker, cfg.steps
        path = self._folder / "metrics.jsonl"
        self._line_start = self._size = _cut_after(path, resumed_step)
        self._file = path.open("r+b")
        self._record: dict[str, Any] = {}
        self._bar = tqdm(total=cfg.steps, initial=resumed_step, unit="step", disable=None, dynamic_ncols=True)
        self._last_said, self._notable = -math.inf, {1, cfg.steps}

    def log(self, step: int, values: Mapping[str, float], notable: bool) -> None:
        """Add to the step's one line. The terminal always shows that of a `notable` step."""
        values = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
        if notable:
            self._notable.add(step)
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
        if self._tracker:
            self._tracker.log(step, values)

    def show(self, step: int) -> None:
        """Tell the terminal that `step` is done."""
        shown = {k: v for k, v in self._record.items() if k not in ("step", "lr") and self._record["step"] == step}
        text = ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
        if not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        overdue = self._bar.disable and time.monotonic() - self._last_said > _QUIET_SECONDS
        if text and (step in self._notable or overdue):
            with tqdm.external_write_mode(sys.stdout):
                console.say(f"step {step}/{self._steps}: {text}")
            self._last_said = time.monotonic()

    def sync(self) -> None:
        """Before a checkpoint: its steps will never be logged again."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._bar.close()


def peak_gib(device: torch.device) -> float:
    """The most that this process has reserved of a GPU; on a CPU, its resident memory."""
    if device.type == "cuda":  # as max_memory_reserved, without flattening and sorting every statistic at every step
        return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["peak"] / GIB
    return psutil.Process().memory_info().rss / GIB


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
