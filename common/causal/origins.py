"""Other projects' released checkpoints, which record nothing of how they are sampled. --origin supplies that."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from reeltune.common import console, schedulers
from reeltune.common.causal.config import Origin, StreamingConfig
from reeltune.common.causal.kv_cache import Window
from reeltune.common.causal.shots import SCENE_CUT_PREFIX, Blocks
from reeltune.common.distill import check_timesteps
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.models.wan.transformer import GATE
from reeltune.common.weights import tensor_files

_Spec = TypeVar("_Spec", bound=Spec)


def _even_steps(count: int, start: float = 1.0) -> tuple[float, ...]:
    return tuple(schedulers.shift(start * (1 - n / count), 5.0) for n in range(count))


_CHUNKWISE = StreamingConfig(Blocks(3), Window(21), 5.0, "", sigmas=_even_steps(4))
_FRAMEWISE = replace(_CHUNKWISE, blocks=Blocks(1))
STREAMING: dict[str, StreamingConfig] = {
    "self-forcing": _CHUNKWISE,
    "causal-forcing": _CHUNKWISE,
    "causal-forcing-framewise": _FRAMEWISE,
    "causal-forcing-2step": replace(_FRAMEWISE, sigmas=_even_steps(2), first_sigmas=_even_steps(4)),
    "causal-forcing-1step": replace(_FRAMEWISE, sigmas=_even_steps(1), first_sigmas=_even_steps(4)),
    "longlive-1": replace(_CHUNKWISE, window=Window(12, 3, fixed_sink=True, recache=True)),
    "longlive-2": StreamingConfig(
        Blocks(8),
        Window(32, 8, shot_sink=True, fixed_sink=True, shot_gap=8),
        5.0,
        SCENE_CUT_PREFIX,
        sigmas=_even_steps(4, start=0.999),
        solver="unipc",
    ),
}
"""How each causal origin's own pipeline samples."""
_WITHOUT_EMA = ("causal-forcing", "longlive-1", "longlive-2")
"""Their authors sample a file's `generator` entry. The others sample `generator_ema`, which is read by default."""
_FASTWAN_TIMESTEPS = 1000, 757, 522


def with_weights(spec: _Spec, origin: Origin | None) -> _Spec:
    """The spec, set to read the entry of a model.pt that the origin's authors sample."""
    if origin is None:
        return spec
    if not isinstance(spec, wan.WanSpec) or len(spec.transformers) > 1:
        raise UserError(f"--origin {origin} is for a Wan model with one transformer. Check --model, or leave it out.")
    (path,) = spec.transformers.values()
    if origin in _WITHOUT_EMA and {"generator", "generator_ema"} <= _entries(path):
        return replace(spec, entry="generator", identity=f"{spec.identity} generator")
    return spec


def is_foreign_student(path: Path | str | None) -> bool:
    """Whether a file is a checkpoint as Self-Forcing and the trainers built on it write them, whole or a LoRA."""
    return path is not None and any(key.startswith("generator") for key in _entries(Path(path).expanduser()))


def warn_if_unnamed(*paths: Path | str | None) -> None:
    """Warn if any of these files is another project's student. Call it when no flag says how that is sampled."""
    if found := next(filter(is_foreign_student, paths), None):
        console.warn(
            f"{found} is another trainer's checkpoint, which does not say how it is sampled: the defaults are unlikely "
            f"to suit it. Name its project with --origin, one of {', '.join(STREAMING)}."
        )
    elif found := next((path for path in paths if path and "fastwan" in Path(path).name.lower()), None):
        console.warn(f"If {found} is a FastWan student, it takes three unguided steps: pass --origin fastwan.")


@dataclass(frozen=True, match_args=False)  # makes the members read-only, as in a frozen config
class _SamplingFlags(Protocol):
    """The part of generate.py's config that stands in for missing metadata."""

    origin: Origin | None
    timesteps: tuple[float, ...]
    block_frames: int | None
    image: Path | None


def complete(metadata: Mapping[str, Any], cfg: _SamplingFlags, dit: Transformer) -> dict[str, Any]:
    """The weights' metadata, with what --origin and --timesteps add. What a causal export stores stays as it is."""
    if "causal" in metadata:
        return dict(metadata)
    if cfg.origin in STREAMING:
        return {**metadata, **replace(STREAMING[cfg.origin], start_image=cfg.image is not None).metadata()}
    added: dict[str, Any] = {}
    if cfg.origin == "fastwan":
        added["timesteps"] = list(_FASTWAN_TIMESTEPS)
        if any(GATE in name for name in dit.files()):
            added["sparsity"] = 0.9 if dit.config.num_layers == 40 else 0.8  # the 14B has 40 blocks
    if cfg.timesteps and cfg.block_frames is None:
        if dit.spec.family == "ltx2":
            raise UserError("--timesteps denoises video alone, and LTX-2 has sound too. Pass --steps and --guidance 1.")
        check_timesteps(cfg.timesteps)
        return {**added, **metadata, "timesteps": list(cfg.timesteps)}
    return {**added, **metadata}


def _entries(path: Path) -> set[str]:
    """The top-level keys of a torch pickle. Other files have none."""
    if not (path.is_file() and tensor_files.is_pickle(path)):
        return set()
    tensor_files.open_file(path)  # refuses a damaged file
    return set(map(str, torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))))
