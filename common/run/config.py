"""The flags that every training recipe shares."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from tyro.conf import Suppress

from reeltune.common.data import DataConfig
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec


@dataclass(frozen=True)
class TrainConfig(ModelConfig, DataConfig):
    """The flags of a training run. A recipe subclasses it to add its own."""

    config: Path | None = None
    """A YAML file of flags, such as a run's config.yaml. Flags on the command line override it."""
    steps: Annotated[int, Range(at_least=0)] = 1000
    """Optimizer updates. A larger number continues a finished run."""
    lr: Annotated[float, Range(above=0)] = 1e-4
    """The learning rate."""
    lr_schedule: Literal["constant", "cosine"] = "constant"
    """What the learning rate does after the warm-up."""
    warmup_steps: Annotated[int, Range(at_least=0)] = 0
    """Steps over which the learning rate rises from zero."""
    min_lr_ratio: Annotated[float, Range(at_least=0, at_most=1)] = 0.0
    """The share of --lr that the cosine falls toward."""
    betas: Annotated[tuple[float, float], Range(at_least=0, below=1)] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Annotated[float, Range(above=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, Range(at_least=0)] = 0.01
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Range(at_least=0, allow_inf=True)] = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    ema_decay: Annotated[float, Range(at_least=0, below=1)] = 0.0
    """Above 0, evaluation, samples and exports use a moving average of the weights with this decay per update."""
    ema_start: Annotated[int, Range(at_least=0)] = 0
    """Up to this step the moving average equals the live weights."""
    eval_every: Annotated[int, Range(at_least=0)] = 250
    """Steps between evaluations of the loss at fixed noise levels; 0 turns them off."""
    save_every: Annotated[int, Range(at_least=0)] = 250
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Annotated[int, Range(at_least=0)] = 3
    """How many of the newest checkpoints stay; 0 keeps all."""
    sp_size: Annotated[int, Range(at_least=1)] = 1
    """Split each clip's tokens over this many processes."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """What the passes compute in; auto is bf16 on a GPU and fp32 on a CPU. Trained weights are always fp32."""
    timeout: Annotated[float, Range(above=0)] = 600.0
    """With several processes: end the run after this many seconds without progress."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    given: Suppress[frozenset[str]] = field(default=frozenset(), repr=False, compare=False)
    """The flags that the user set, even to their default: a model folder's suggestions leave those alone."""

    fixed: ClassVar[tuple[str, ...]] = ("full", "rank", "alpha", "lora_targets", "seed")
    """Flags that make it another run: a resume may not change them."""

    def for_model(self, spec: Spec, section: str | None = None) -> Self:
        """Fill in the flags that the user did not set from the model's own defaults, and check all flags.

        The model folder's suggestions are flat; those under the key `section` take precedence, and those under `demo`
        apply to the bundled clips only.
        """
        suggested = {"height": spec.height, "width": spec.width, "frames": spec.frames, **spec.defaults}
        suggested |= spec.defaults.get(section or "", {})
        if not self.data and not self.val_data:
            suggested |= spec.defaults.get("demo", {})
        unset = {f.name for f in fields(self) if f.name not in self.given and getattr(self, f.name) == f.default}
        unset |= {name for name in ("height", "width", "frames") if getattr(self, name) is None}
        changes: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in suggested.items()
            if name in unset
        }
        cfg = replace(self, **changes)
        cfg.check(spec)
        if cfg.full and cfg.base_precision == "fp8":
            raise UserError("--base-precision fp8 is for frozen weights. With --full, use nvfp4 or leave it out.")
        return cfg

    def lr_factor(self, step: int) -> float:
        """The share of its learning rate that a role uses at `step`, counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if self.lr_schedule == "constant":
            return 1.0
        done = (step - 1 - self.warmup_steps) / max(1, self.steps - self.warmup_steps)
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * (1 + math.cos(math.pi * done)) / 2

    def settings(self) -> dict[str, Any]:
        """Every flag as plain YAML values, with local paths made absolute."""
        values = {f.name: _plain(getattr(self, f.name)) for f in fields(self)}
        for name in ("model", "base_model", "data", "val_data"):
            values[name] = _absolute(values[name])
        return {name: value for name, value in values.items() if name not in ("config", "given", "dry_run")}


def _absolute(value: Any) -> Any:
    """Make a local path absolute, and leave a Hub id as it is."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return os.path.abspath(value) if isinstance(value, str) and os.path.exists(value) else value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return os.path.abspath(value) if isinstance(value, Path) else value
