"""Sending a run's numbers and samples to Weights & Biases."""

from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.run.config import TrainConfig


class Tracker:
    """The same `run_id` continues the same curves."""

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
