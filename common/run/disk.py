"""How much disk a --full run's checkpoints and exports take at their peak, against what is free."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory.devices import GIB
from reeltune.common.run import exports
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.optimizers import OptimizerPlan

_STEP_FOLDERS = ("checkpoints/step-*", "exports/step-*", exports.BEST)
_COUNTED = ("state/*", "model/transformer*/*", "model/comfyui*")
"""The files in those folders that `peak_bytes` stands for."""


class RoleSize(NamedTuple):
    """What one role adds to a save."""

    state_bytes: int
    exported_values: int

    @classmethod
    def of(cls, plan: OptimizerPlan, ema: bool, exported: bool) -> "RoleSize":
        """From a role's optimizer, and whether it has a moving average and an export."""
        values = sum(map(math.prod, plan.shapes.values()))
        return cls(int(values * (4 + plan.state_bytes + 4 * ema)), values * exported)


def peak_bytes(cfg: TrainConfig, roles: Iterable[RoleSize], keeps_best: bool) -> tuple[int, int]:
    """The bytes of one checkpoint, and the most that the run's weights take at once. Linked files count once."""
    state, values = map(sum, zip(*roles, strict=True))
    weights, single_file = values * exports.DTYPES[cfg.export_dtype].itemsize, 2 * values
    saves = math.ceil(cfg.steps / cfg.save_every) if cfg.save_every else 1
    at_once = min(saves, max(cfg.keep_checkpoints, 2)) if cfg.keep_checkpoints else saves
    earlier_exports = math.ceil(cfg.steps / cfg.export_every) - 1 if cfg.export_every else 0
    shards = 4 * values  # an export without a checkpoint is assembled from these
    others = earlier_exports * (weights + single_file) + keeps_best * 2 * weights
    return state + weights, at_once * (state + weights) + single_file + others + bool(others) * shards


def check(cfg: TrainConfig, roles: Iterable[RoleSize], keeps_best: bool) -> None:
    """Print what the run needs, and refuse one that would fill the disk before its end."""
    folder = Path(cfg.output)
    one, peak = peak_bytes(cfg, roles, keeps_best)
    usage = shutil.disk_usage(folder)
    kept = (path for pattern in _STEP_FOLDERS for part in _COUNTED for path in folder.glob(f"{pattern}/{part}"))
    needed = max(0, peak - sum({stat.st_ino: stat.st_size for stat in map(Path.stat, kept)}.values()))
    sizes = (
        f"a checkpoint takes {one / GIB:.1f} GiB, and the run at most {needed / GIB:.1f} GiB more than it has now; "
        f"{folder} has {usage.free / GIB:.1f} GiB free"
    )
    if needed <= usage.free or not usage.total:  # some network file systems report no size
        return console.say(f"Disk: {sizes}.")
    ways_out = {
        "put --output on a larger disk": True,
        "pass --keep-checkpoints 2": cfg.keep_checkpoints not in (1, 2),
        "pass --export-dtype bf16": cfg.export_dtype == "fp32",
        "raise --export-every": cfg.export_every,
        "pass --no-keep-best": keeps_best,
        "pass --save-every 0, which saves only at the end or on a stop": cfg.save_every,
    }
    message = f"The disk is too small: {sizes}.\nTo fit:" + "".join(
        f"\n  - {way}" for way, ok in ways_out.items() if ok
    )
    if not cfg.dry_run:
        raise UserError(message)
    console.warn(message)
