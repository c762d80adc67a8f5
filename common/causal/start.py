"""Where a stage starts: --init turned into ordinary flags, and the networks that the stage needs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from reeltune import ASSETS
from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.wan import dmd_models
from reeltune.common.weights import hub, lora_files, tensor_files

Flags = TypeVar("Flags", bound=Any)

_TOY = str(ASSETS / "toy-wan")
_DATA = ("data", "repeats", "split", "video_column", "caption_column", "trigger", "val_data", "val_split", "holdout")
_INHERITED = (
    *("height", "width", "negative_prompt", "full", "rank", "alpha", "lora_targets", "block_frames", "start_image"),
    *("independent_first_frame", "scene_cut_prefix", "max_blocks_per_shot", "min_blocks", "shift", "timesteps"),
    *("window", "sink", "shot_sink", "base_precision"),
)


def from_run(cfg: Flags, settings: Mapping[str, Any], weights: Path) -> Flags:
    """Start from a run's weights. Flags that are left open follow that run's."""
    _refuse_clash(cfg, None if settings["full"] else weights)
    if Path(cfg.output).resolve() in weights.parents:
        raise UserError(f"--init {cfg.init} is this run's own folder. Give each stage its own --output.")
    causal = "block_frames" in settings
    names = (*_INHERITED, *["frames"] * causal, *(() if cfg.data else _DATA))
    open_flags = {f.name for f in fields(cfg) if f.name not in cfg.given and getattr(cfg, f.name) == f.default}
    changes = {n: tuple(v) if isinstance(v := settings[n], list) else v for n in names if n in open_flags & {*settings}}
    if settings["full"]:
        changes |= {"model": str(weights), "base_model": None}
    elif cfg.model is None:
        changes |= {"model": settings["model"], "base_model": settings["base_model"]}
    changes |= {} if settings["full"] else {"init_lora": weights}
    # The last bidirectional model of the chain of runs: distribution matching scores with it.
    earlier = (settings.get("critic") or settings["model"]) if causal else changes.get("model", cfg.model)
    console.say(f"Starting from {weights}.")
    return replace(cfg, **changes, critic=cfg.critic or earlier or _TOY, given=cfg.given | {*changes})


def from_file(cfg: Flags) -> Flags:
    """Start from a file of whole weights or of a LoRA, such as LongLive's or Causal Forcing's model.pt."""
    path = Path(cfg.init).expanduser().resolve()
    is_lora = any("lora_" in name for name in tensor_files.open_file(path)[0])
    _refuse_clash(cfg, path if is_lora else None)
    console.say(f"Starting from the {'LoRA' if is_lora else 'weights'} in {path}.")
    if is_lora:
        return replace(cfg, init_lora=path)
    base = cfg.base_model or cfg.model or _TOY
    return replace(cfg, model=str(path), base_model=base, critic=cfg.critic or base)


def check_model(spec: Spec) -> None:
    if not isinstance(spec, wan.WanSpec) or spec.image_channels or len(spec.transformers) > 1:
        raise UserError(
            "A causal model is made from Wan 2.1 text-to-video or from TI2V-5B, and either takes a start image. "
            "Pass one of those two as --model."
        )


def identities(models: Sequence[wan.WanTransformer], init_lora: Path | None) -> dict[str, str]:
    """What a resume compares by content, of the networks that follow the student: any critic, then the teacher."""
    found = dict(zip(("teacher", "critic's start"), (model.spec.identity for model in models[:0:-1]), strict=False))
    if init_lora and "start" in getattr(models[-1], "peft_config", ()):
        found["teacher's LoRA"] = hub.fingerprint(lora_files.find(init_lora))
    return found


def alone(cfg: ModelConfig, spec: wan.WanSpec) -> tuple[wan.WanTransformer]:
    """The one model that trains."""
    return (_dense(wan.build(spec, cfg)),)


def with_frozen_start(cfg: ModelConfig, spec: wan.WanSpec) -> tuple[wan.WanTransformer, wan.WanTransformer]:
    """A student, and the model that with the adapter `start` is the student before training. LoRA needs only one."""
    student = _dense(wan.build(spec, cfg))
    frozen = wan.build(spec, replace(cfg, init_lora=None)).requires_grad_(False) if cfg.full else student
    own = student.adapters
    if cfg.init_lora:
        lora.apply(frozen, cfg.init_lora, adapter="start")
    student.adapters = own
    return student, frozen


def with_scorers(cfg: Any, spec: wan.WanSpec) -> tuple[wan.WanTransformer, wan.WanTransformer, wan.WanTransformer]:
    """A student, a critic with the adapter `critic`, and a teacher without adapters. They share what they can."""

    def other(model: str | None) -> str | None:
        return None if model is None or os.path.abspath(model) == os.path.abspath(cfg.model or _TOY) else model

    parts = dmd_models.build(cfg, spec, teacher=other(cfg.teacher or cfg.critic), critic=other(cfg.critic), style=None)
    for part in parts:
        check_model(part.spec)
    student, critic, teacher = (_dense(next(iter(part.models.values()))) for part in parts)
    student.adapters = tuple(name for name in student.adapters if name != "critic")
    return student, critic, teacher


def _dense(model: wan.WanTransformer) -> wan.WanTransformer:
    if model.gated:
        raise UserError(
            "Some of these weights were trained with sparse attention, and causal passes would ignore its gates. Give "
            "--model, --init, --init-lora, --critic and --teacher weights that were trained without --sparsity."
        )
    return model


def _refuse_clash(cfg: Any, init_lora: Path | None) -> None:
    if init_lora and cfg.init_lora and Path(cfg.init_lora).resolve() != init_lora:
        raise UserError("--init is a LoRA, and so is --init-lora. Give one of them.")
