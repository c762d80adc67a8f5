"""What makes a run the same run: the changes that a resume refuses, and those that it mentions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.run.config import TrainConfig, flag
from reeltune.common.weights import hub

_FREE = {
    *("steps", "keep_checkpoints", "output", "cache", "timeout", "wandb", "model", "base_model", "data"),
    *("batch_size", "grad_accum", "sp_size", "memory_gb", "memory_plan", "attention"),
}
"""Flags whose change needs no notice on a resume, besides the intervals. Model and data are compared by content."""


def of(recipe: str, cfg: TrainConfig, spec: Spec, inputs: Mapping[str, str], dp_size: int) -> dict[str, Any]:
    settings = cfg.settings() | {"alpha": cfg.alpha or cfg.rank}
    return {
        "recipe": recipe,
        "--model": spec.identity,
        **inputs,
        **{flag(name): settings[name] for name in cfg.fixed},
        "global batch": cfg.batch_size * cfg.grad_accum * dp_size,
    }


def check(where: Path, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    for name, saved in theirs.items():
        if (now := ours.get(name, saved)) != saved:
            way_out = "Pick another --output for another run."
            if name == "global batch":
                way_out = f"Make --batch-size x --grad-accum x processes / --sp-size {saved}, or pick another --output."
            raise UserError(f"{where} belongs to another run: its {name} is {saved}, not {now}. {way_out}")


def hub_weights(spec: Spec, component: str) -> dict[str, str]:
    """Of a downloaded transformer. Its Hub id stays when its weights change, and its commit changes with the README."""
    paths = sorted(path for path in spec.transformers[component].glob("[!.]*") if path.suffix != ".json")
    return {"id": str(spec.hub_id), "commit": spec.folder.name, "weights": hub.fingerprint(*paths)}


def check_hub_weights(where: Path, role: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    if theirs.get("id") == ours["id"] and theirs["weights"] != ours["weights"]:
        raise UserError(
            f"The weights of {ours['id']} have changed on the Hub since {where} was written. To continue on the old "
            f"ones, name the {role}'s model as {ours['id']}@{theirs['commit']}. Or pick another --output."
        )


def changed_flags(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag(name)} {before[name]} -> {value}"
        for name, value in now.items()
        if before.get(name, value) != value and name not in _FREE and not name.endswith("_every")
    ]
