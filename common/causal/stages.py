"""Setting up a stage of causal training: --init resolved into ordinary flags, and the models that the stage needs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import yaml

from reeltune import ASSETS
from reeltune.common import console
from reeltune.common.causal import origins
from reeltune.common.causal.config import Origin, flags_of
from reeltune.common.errors import UserError
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.wan import WanTransformer, dmd_models
from reeltune.common.weights import hub, lora_files, tensor_files

_TOY = str(ASSETS / "toy-wan")
_INHERITED_FLAGS = (
    *("height", "width", "negative_prompt", "full", "rank", "alpha", "lora_targets", "block_frames", "start_image"),
    *("independent_first_frame", "scene_cut_prefix", "max_blocks_per_shot", "min_blocks", "shift", "timesteps"),
    *("window", "sink", "shot_sink", "base_precision", "origin", "first_timesteps", "noisy_cache", "student_solver"),
    *("fixed_sink", "shot_gap", "recache", "full_context"),
)
_DATA_FLAGS = (
    *("data", "repeats", "split", "data_config", "data_files", "video_column", "caption_column", "trigger"),
    *("val_data", "val_split", "holdout"),
)


@dataclass(frozen=True, match_args=False)  # makes the members read-only, as in a frozen config
class _InitFlags(Protocol):
    """The part of a recipe's config that --init reads and fills in."""

    init: Path | None
    init_lora: Path | None
    model: str | None
    base_model: str | None
    critic: str | None
    data: tuple[str, ...]
    output: Path
    given: frozenset[str]
    origin: Origin | None

    def files_from(self, settings: Mapping[str, Any]) -> dict[str, Any]: ...


_Config = TypeVar("_Config", bound=_InitFlags)


def with_origin(cfg: _Config) -> _Config:
    """Fill in the unset flags from --origin. Without it, warn of a checkpoint that needs it."""
    if cfg.origin is None:
        if "block_frames" not in cfg.given:
            origins.warn_if_unnamed(cfg.init, cfg.init_lora, cfg.model)
        return cfg
    if cfg.origin not in origins.STREAMING:
        raise UserError(
            f"--origin {cfg.origin} is not causal. Sample it with generate.py, or start from another model."
        )
    unset = _unset_flags(cfg)
    changes = {name: value for name, value in flags_of(origins.STREAMING[cfg.origin]).items() if name in unset}
    return replace(cfg, **changes, given=cfg.given | {*changes})


def with_saved_context(cfg: _Config) -> _Config:
    """A resumed run keeps its --full-context, whatever --init says."""
    saved = Path(cfg.output) / "config.yaml"
    if "full_context" in cfg.given or not any(Path(cfg.output).glob("checkpoints/step-*")):
        return cfg
    with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):  # the run rewrites a damaged config.yaml
        changes: dict[str, Any] = {"full_context": _had_full_context(yaml.safe_load(saved.read_bytes()))}
        return replace(cfg, **changes, given=cfg.given | {*changes})
    return cfg


def init_from_run(cfg: _Config, settings: Mapping[str, Any], weights: Path) -> _Config:
    """Start from an earlier run's exported `weights`. Flags that the user left unset follow its `settings`."""
    if not settings["full"]:
        _check_one_lora(cfg, weights)
    if Path(cfg.output).resolve() in weights.parents:
        raise UserError(f"--init {cfg.init} is this run's own folder. Give each stage its own --output.")
    was_causal = "block_frames" in settings
    settings = {**settings, "full_context": _had_full_context(settings)}
    inherited = {*_INHERITED_FLAGS, *(["frames"] if was_causal else []), *([] if cfg.data else _DATA_FLAGS)}
    unset = _unset_flags(cfg)
    changes: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in settings.items()
        if name in inherited & unset
    }
    if settings["full"]:
        changes |= {"model": str(weights), "base_model": None}
    else:
        changes["init_lora"] = weights
        if cfg.model is None:
            changes |= {"model": settings["model"], "base_model": settings["base_model"], **cfg.files_from(settings)}

    # DMD's critic starts from the last bidirectional model in the chain of runs.
    bidirectional = (settings.get("critic") or settings["model"]) if was_causal else changes.get("model", cfg.model)
    console.say(f"Starting from {weights}.")
    return replace(cfg, **changes, critic=cfg.critic or bidirectional or _TOY, given=cfg.given | {*changes})


def init_from_file(cfg: _Config) -> _Config:
    """Start from the --init file: whole weights or a LoRA, such as LongLive's or Causal Forcing's model.pt."""
    assert cfg.init is not None
    path = Path(cfg.init).expanduser().resolve()
    if any("lora_" in name for name in tensor_files.open_file(path)[0]):
        _check_one_lora(cfg, path)
        console.say(f"Starting from the LoRA in {path}.")
        return replace(cfg, init_lora=path)
    console.say(f"Starting from the weights in {path}.")
    base = cfg.base_model or cfg.model or _TOY
    return replace(cfg, model=str(path), base_model=base, critic=cfg.critic or base)


def with_bidirectional_critic(cfg: _Config) -> _Config:
    """Another trainer's causal student cannot score. Where it would be DMD's critic, its --base-model is."""
    is_student = origins.is_foreign_student(cfg.model) or (cfg.origin and cfg.base_model)
    return replace(cfg, critic=cfg.base_model) if is_student and cfg.critic in (None, cfg.model) else cfg


def check_critic(cfg: _InitFlags) -> None:
    """Refuse DMD without a critic if --origin can only mean --model, whose files may not show that it is causal."""
    if cfg.origin and not (cfg.init or cfg.init_lora or cfg.critic):
        raise UserError(
            f"--origin {cfg.origin} says that --model is causal, and DMD scores whole clips with full attention. Pass "
            "the bidirectional Wan that it was made from as --critic."
        )


def check_model(spec: Spec) -> None:
    """Refuse a model that cannot be made causal."""
    if not isinstance(spec, wan.WanSpec) or spec.image_channels or len(spec.transformers) > 1:
        raise UserError(
            "A causal model is made from Wan 2.1 text-to-video or from TI2V-5B, and either takes a start image. "
            "Pass one of those two as --model."
        )


def build_student(cfg: ModelConfig, spec: wan.WanSpec) -> tuple[WanTransformer]:
    """The model of a stage that needs no teacher, without weights yet."""
    return (_check_dense(wan.build(spec, cfg)),)


def build_student_and_teacher(cfg: ModelConfig, spec: wan.WanSpec) -> tuple[WanTransformer, WanTransformer]:
    """A student, and its frozen starting point as the teacher: call that with `adapters=("start",)`.

    With LoRA the two are one model.
    """
    (student,) = build_student(cfg, spec)
    teacher = wan.build(spec, replace(cfg, init_lora=None)).requires_grad_(False) if cfg.full else student
    if cfg.init_lora:
        lora.apply(teacher, cfg.init_lora, adapter="start")
        _disable_by_default(student, "start")
    return student, teacher


def build_dmd_models(
    cfg: dmd_models.DMDConfig, spec: wan.WanSpec
) -> tuple[WanTransformer, WanTransformer, WanTransformer]:
    """The student, critic and teacher of `dmd_models.build`, one transformer each. --teacher defaults to --critic."""

    def unless_student(model: str | None) -> str | None:
        return None if model is None or os.path.abspath(model) == os.path.abspath(cfg.model or _TOY) else model

    models = dmd_models.build(
        cfg, spec, teacher=unless_student(cfg.teacher or cfg.critic), critic=unless_student(cfg.critic), style=None
    )
    for model in models:
        check_model(model.spec)
    for name, model in (("critic", models.critic), ("teacher", models.teacher)):
        _check_bidirectional(name, model)
    student, critic, teacher = (_check_dense(*model.transformers.values()) for model in models)
    _disable_by_default(student, "critic")
    return student, critic, teacher


def identities(models: Sequence[WanTransformer], init_lora: Path | None) -> dict[str, str]:
    """Fingerprints of a stage's start, teacher and critic, which a resume must find unchanged. Runs store these keys.

    `models` is the result of one of the `build_` functions.
    """
    found = {}
    if len(models) > 1:
        found["teacher"] = models[-1].spec.identity
    if len(models) > 2:
        found["critic's start"] = models[1].spec.identity
    if init_lora:
        owner = "teacher" if "start" in getattr(models[-1], "peft_config", ()) else "start"
        found[f"{owner}'s LoRA"] = hub.fingerprint(lora_files.find(init_lora))
    return found


def _had_full_context(settings: Mapping[str, Any]) -> bool:
    """Whether a run's teacher forcing ignored its --window. It did if the run is older than --full-context."""
    return settings.get("full_context", settings.get("window") is not None)


def _unset_flags(cfg: _InitFlags) -> set[str]:
    return {f.name for f in fields(cfg) if f.name not in cfg.given and getattr(cfg, f.name) == f.default}


def _check_bidirectional(name: str, model: dmd_models.DMDModel) -> None:
    ((component, dit),) = model.transformers.items()
    path = model.spec.transformers[component]
    if not model.spec.is_on_hub(component) and ("causal" in dit.files().metadata or origins.is_foreign_student(path)):
        raise UserError(
            f"DMD's {name} scores whole clips with full attention, and {path} is a causal model. Pass the "
            f"bidirectional Wan that it was made from as --{name}."
        )


def _check_dense(model: WanTransformer) -> WanTransformer:
    if model.gated:
        raise UserError(
            "Some of these weights were trained with sparse attention, and causal passes would ignore its gates. Give "
            "--model, --init, --init-lora, --critic and --teacher weights that were trained without --sparsity."
        )
    return model


def _disable_by_default(student: WanTransformer, adapter: str) -> None:
    """Another model's adapter on the shared base must not act in the student's rollouts and samples."""
    student.set_default_adapters(name for name in student.adapters if name != adapter)


def _check_one_lora(cfg: _InitFlags, lora_path: Path) -> None:
    if cfg.init_lora and Path(cfg.init_lora).resolve() != lora_path:
        raise UserError("--init is a LoRA, and so is --init-lora. Give one of them.")
