"""The flags that every training recipe shares."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
import yaml
from tyro.conf import Suppress

from reeltune.common.data import DataConfig
from reeltune.common.data.config import LossConfig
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
    attention_backward: Annotated[Literal["exact", "auto"] | float, Range(above=0, at_most=1)] = "exact"
    """Run dense self-attention's backward pass on this random share of its tile pairs, such as 0.25: faster, and right
    on average. auto measures the smallest share that adds at most 10% to the gradient's variance."""
    ema_decay: Annotated[float, Range(at_least=0, below=1)] = 0.0
    """Above 0, evaluation, samples and exports use a moving average of the weights with this decay per update."""
    ema_start: Annotated[int, Range(at_least=0)] = 0
    """Up to this step the moving average equals the live weights."""
    eval_every: Annotated[int, Range(at_least=0)] = 250
    """Steps between evaluations of the loss at fixed noise levels; 0 turns them off."""
    save_every: Annotated[int, Range(at_least=0)] = 250
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Annotated[int, Range(at_least=0)] = 3
    """How many of the newest checkpoints stay; 0 keeps all. With --full, 2 unless it is given."""
    export_every: Annotated[int, Range(at_least=0)] = 0
    """Steps between copies of the weights alone in exports/, which are never deleted; 0 makes none."""
    export_dtype: Literal["fp32", "bf16"] = "fp32"
    """Of the exported transformer or LoRA; bf16 halves the files. Checkpoints resume from fp32 either way."""
    named_exports: bool = False
    """Also write each LoRA for ComfyUI under the run's name and step, such as lora/my-style-000250.safetensors."""
    sample_steps: Annotated[int | None, Range(at_least=1)] = None
    """Denoising steps of the sample videos, for prompts without their own. Default: the model's."""
    verify: bool = False
    """Before a new run's first step, check on your weights, clips and GPU that we compute what stock diffusers does."""
    sp_size: Annotated[int, Range(at_least=1)] = 1
    """Split each clip's tokens over this many processes."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """What the passes compute in; auto is bf16 on a GPU and fp32 on a CPU. Trained weights are always fp32."""
    timeout: Annotated[float, Range(above=0)] = 600.0
    """With several processes: end the run after this many seconds without progress."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    push_to_hub: str | None = field(default=None, kw_only=True)
    """At the end, upload the weights, the model card and its samples to this Hub repository, such as you/my-lora."""
    hub_public: bool = field(default=False, kw_only=True)
    """Let that repository be public. Without this, a new one is private and an existing public one is refused."""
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
        if self.full:
            suggested.setdefault("keep_checkpoints", 2)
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
        cfg.check_files_used(spec)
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

    def times_due(self, every: int, step: int) -> int:
        """How often something that is done `every` so many steps, and at the last, is still due after `step`."""
        return math.ceil(self.steps / every) - step // every if every and step < self.steps else 0

    def settings(self) -> dict[str, Any]:
        """Every flag as plain YAML values, with local paths made absolute."""
        values = {f.name: _plain(getattr(self, f.name)) for f in fields(self)}
        for name in values.keys() & {"model", "base_model", "val_data", "teacher", "critic"}:
            values[name] = _absolute(values[name])
        values["data"] = self.data_settings()
        # A run that is started from a copy of these settings must not upload over this one's repository.
        of_one_command = "config", "given", "dry_run", "push_to_hub", "hub_public"
        return {name: value for name, value in values.items() if name not in of_one_command}


@dataclass(frozen=True)
class FineTuneConfig(TrainConfig, LossConfig):
    """`TrainConfig` with the flags of a recipe that fits one loss to a dataset."""

    epochs: Annotated[int | None, Range(at_least=1)] = None
    """In place of --steps: passes over the data, in each of which a clip is seen as often as its repeats say."""
    optimizer: Literal["adamw", "adamw8bit", "prodigy", "muon"] = "adamw"
    """adamw8bit keeps a quarter of AdamW's state. prodigy finds its own learning rate, and --lr multiplies that.
    muon is for a LoRA, and ignores --betas and --eps."""
    keep_best: bool = True
    """Keep the weights with the lowest held-out loss in best/. It needs --holdout or --val-data."""

    def for_model(self, spec: Spec, section: str | None = None) -> Self:
        """As `TrainConfig.for_model`. Prodigy's --lr is 1 unless it is given."""
        if self.epochs and "steps" in self.given:
            raise UserError("--epochs and --steps both say how long the run is. Give one of them.")
        cfg = super().for_model(spec, section)
        if cfg.optimizer == "prodigy" and "lr" not in self.given and self.lr == TrainConfig.lr:
            cfg = replace(cfg, lr=1.0)
        if cfg.masks and "masks" not in self.given and _trains_without_masks(Path(cfg.output)):
            cfg = replace(cfg, masks=False)
        cfg.optimizer_class  # noqa: B018 (a missing package is named before the long work)
        if cfg.optimizer == "muon" and cfg.full:
            raise UserError("--optimizer muon trains matrices only, as in a LoRA. Leave out --full, or use adamw.")
        if cfg.optimizer == "prodigy" and cfg.lr < 0.01:
            raise UserError(f"Prodigy finds its own rate, and --lr {cfg.lr:g} would all but stop it. Pass --lr 1.")
        return cfg

    @property
    def optimizer_class(self) -> Callable[..., torch.optim.Optimizer]:
        """What --optimizer names. Call it as `torch.optim.AdamW`, with keywords for all but the parameters."""
        try:
            if self.optimizer == "adamw8bit":
                from bitsandbytes.optim import AdamW8bit

                return AdamW8bit
            if self.optimizer == "prodigy":
                from prodigyopt import Prodigy

                # The options that its authors give for diffusion models.
                return partial(Prodigy, safeguard_warmup=True, use_bias_correction=True)
        except ImportError as error:
            raise UserError(f"--optimizer {self.optimizer} needs a package: pip install {error.name}") from None
        return _muon if self.optimizer == "muon" else partial(torch.optim.AdamW, fused=True)


def _muon(parameters: Iterable[torch.Tensor], *, lr: float, weight_decay: float, **_: Any) -> torch.optim.Optimizer:
    """Muon, with its updates scaled so that AdamW's learning rates suit it."""
    return torch.optim.Muon(parameters, lr, weight_decay, adjust_lr_fn="match_rms_adamw")


def _trains_without_masks(run: Path) -> bool:
    """Whether a run to resume uses no masks, as none of an earlier release does. They would change its loss."""
    with suppress(OSError, yaml.YAMLError, AttributeError):
        settings = yaml.safe_load((run / "config.yaml").read_bytes())
        return any(run.glob("checkpoints/step-*")) and not settings.get("masks")
    return False


def _absolute(value: Any) -> Any:
    """Make a local path absolute, and leave a Hub id as it is."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return os.path.abspath(value) if isinstance(value, str) and os.path.exists(value) else value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return os.path.abspath(value) if isinstance(value, Path) else value
