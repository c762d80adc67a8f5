"""Start-up, updates, checkpoints and logs: everything in a training run that is not its objective."""

from reeltune.common.run.cli import launch
from reeltune.common.run.config import FineTuneConfig, TrainConfig
from reeltune.common.run.role import Loss, Role
from reeltune.common.run.run import Run

__all__ = ["FineTuneConfig", "Loss", "Role", "Run", "TrainConfig", "launch"]
