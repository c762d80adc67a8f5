"""Logging a run's metrics, on rank 0: to metrics.jsonl, the terminal and Weights & Biases."""

import json
import math
import os
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import psutil
import torch
from tqdm import tqdm

from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.memory.devices import GIB
from reeltune.common.run.config import TrainConfig


class Tracker:
    """A Weights & Biases run. A resume passes the same `run_id`, and so continues the same curves."""

    def __init__(self, cfg: TrainConfig, run_id: str) -> None:
        import wandb  # takes a second or two, which only its users should pay

        self._video, folder = wandb.Video, Path(cfg.output)
        try:
            self._run = wandb.init(project=cfg.wandb, id=run_id, resume="allow", name=folder.resolve().name, dir=folder)
        except wandb.Error as error:
            raise UserError(
                f"--wandb {cfg.wandb} cannot start: {str(error).rstrip('.')}. It takes a project's name (a team goes "
                "in WANDB_ENTITY), and needs `wandb login` or WANDB_MODE=offline."
            ) from None
        self._run.config.update(cfg.settings(), allow_val_change=True)
        self._next_step = self._run.step
        if self._next_step:
            console.say(f"Weights & Biases keeps what it has up to step {self._next_step - 1}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._run.finish(exit_code=int(error is not None))

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if step >= self._next_step:  # it would drop each step that is redone after a crash, with a warning
            self._run.log(dict(values), step=step)

    def videos(self, step: int, name: str, captions: Mapping[Path, str]) -> None:
        self.log(step, {name: [self._video(str(path), caption, format="mp4") for path, caption in captions.items()]})


class MetricsLogger:
    """Writes one line a step to metrics.jsonl, and shows progress in the terminal."""

    def __init__(self, cfg: TrainConfig, resumed_step: int, tracker: Tracker | None, checksum: Any = None) -> None:
        """`checksum` is what `sync` returned for the checkpoint of `resumed_step`."""
        self._folder, self._tracker, self._steps = Path(cfg.output), tracker, cfg.steps
        path = self._folder / "metrics.jsonl"
        lines = _keep_until(path, resumed_step, checksum)
        self._size = sum(map(len, lines))
        self._line_start = self._size - len(lines[-1]) if lines else 0
        self._file = path.open("r+b")
        self._record: dict[str, Any] = json.loads(lines[-1]) if lines else {}
        self._bar = tqdm(total=cfg.steps, initial=resumed_step, unit="step", disable=None, dynamic_ncols=True)
        self._last_printed, self._notable = -math.inf, {1, cfg.steps}

    def log(self, step: int, values: Mapping[str, float], notable: bool) -> None:
        """Add values to the step's line. The terminal always shows the line of a `notable` step."""
        values = {name: value if isinstance(value, int) else float(value) for name, value in values.items()}
        if notable:
            self._notable.add(step)
        if self._record.get("step") != step:
            self._record, self._line_start = {"step": step}, self._size
        self._record |= values
        line = json.dumps({k: v if v is None or math.isfinite(v) else None for k, v in self._record.items()}) + "\n"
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
        """Advance the progress bar to `step`, or print a progress line now and then where there is no terminal."""
        shown = {k: v for k, v in self._record.items() if k not in ("step", "lr") and self._record["step"] == step}
        text = ", ".join(f"{name} {value:.4g}" for name, value in shown.items() if value is not None)
        if not self._bar.disable:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        overdue = self._bar.disable and time.monotonic() - self._last_printed > console.QUIET_SECONDS
        if text and (step in self._notable or overdue):
            console.say(f"step {step}/{self._steps}: {text}")
            self._last_printed = time.monotonic()

    def sync(self) -> tuple[int, int]:
        """Flush to disk before a checkpoint, whose steps will never be logged again. Returns their length and CRC."""
        os.fsync(self._file.fileno())
        self._file.seek(0)
        settled = self._file.read()[: -len("}\n")]  # the last line may still gain values
        return len(settled), zlib.crc32(settled)

    def close(self) -> None:
        self._file.close()
        self._bar.close()


def peak_gib(device: torch.device) -> float:
    """The peak GPU memory that this process has reserved, in GiB; on a CPU, its resident memory."""
    if device.type == "cuda":  # as max_memory_reserved, without flattening and sorting every statistic at every step
        return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["peak"] / GIB
    return psutil.Process().memory_info().rss / GIB


def _keep_until(path: Path, step: int, checksum: Any) -> list[bytes]:
    """Drop the lines of steps that will run again, and any that cannot be read. Returns the lines that stay."""
    kept: dict[int, bytes] = {}
    damaged = []
    lines = path.read_bytes().splitlines(keepends=True) if step and path.is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            if json.loads(line)["step"] <= step:
                kept[json.loads(line)["step"]] = line.strip() + b"\n"
        except (ValueError, KeyError, TypeError):
            if line.strip() and line.endswith(b"\n"):  # half a last line is what a killed run leaves
                damaged.append(number)
    if damaged:
        console.warn(f"{path} is damaged in line {damaged[0]} ({len(damaged)} in all); the other lines are kept")
    elif checksum and zlib.crc32(b"".join(kept.values())[: checksum[0]]) != checksum[1]:
        console.warn(f"{path} has lost or changed lines since step {step} was saved; training is not affected")
    with files.atomic(path) as draft, draft.open("wb") as file:
        file.writelines(kept.values())
        file.flush()
        os.fsync(file.fileno())
    return list(kept.values())
