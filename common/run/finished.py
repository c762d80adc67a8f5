"""Reading a run folder from outside: its settings and its newest exported weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from reeltune.common.errors import UserError


@dataclass(frozen=True)
class Finished:
    settings: dict[str, Any]
    weights: Path
    """The `lora` folder or, after --full, the `model` folder."""


def read_run(folder: Path, flag: str = "--run") -> Finished:
    """`folder` is a run, or one of the steps under its `checkpoints` or `exports`."""
    folder = folder.expanduser().resolve()
    root = folder.parent.parent if folder.parent.name in ("checkpoints", "exports") else folder
    try:
        settings = yaml.safe_load((root / "config.yaml").read_text(encoding="utf-8"))
        weights = folder / ("model" if settings["full"] else "lora")
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        way_out = f" Pass {folder.parent}." if (folder.parent / "config.yaml").is_file() else ""
        raise UserError(f"{flag} {folder} is not a run folder: it has no readable config.yaml.{way_out}") from None
    if not weights.is_dir():
        raise UserError(f"{flag} {folder} has no {weights.name} folder yet. Let it reach its first save.")
    return Finished(settings, weights)
