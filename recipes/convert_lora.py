"""Convert a LoRA of diffusers, peft, ComfyUI, kohya or DiffSynth, or merge it into its model.

python recipes/convert_lora.py --model MODEL --lora kohya.safetensors --output new.safetensors --to diffusers
python recipes/convert_lora.py --model MODEL --lora runs/style --output merged/ --to merged
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from torch import Tensor

from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.models import families, lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import launch
from reeltune.common.weights import export, lora_files
from reeltune.common.weights.lora_files import Lora


@dataclass(frozen=True)
class Config:
    """Convert a LoRA file to another format, or merge it into its model."""

    lora: Path
    """The LoRA: a file, or a run, checkpoint or peft folder."""
    output: Path
    """A new .safetensors file or, with --to merged, a new folder."""
    to: Literal["diffusers", "comfyui", "merged"] = "diffusers"
    """`merged` writes a diffusers pipeline with the LoRA added to its weights."""
    model: str | None = None
    """The model that the LoRA is for. Only a merge reads its weights. Default: the bundled Wan toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    strength: Annotated[float, Range()] = 1.0
    """Multiplies the LoRA's effect."""
    expert: Literal["high", "low"] | None = None
    """With Wan 2.2's two experts: the one that the LoRA is for."""
    code: Path | None = None
    """The Python file that defines the family of --model, if that is not Wan or HunyuanVideo."""


def choose_component(cfg: Config, spec: Spec) -> str:
    """The pipeline's name for the transformer that the LoRA is for."""
    if len(spec.transformers) == 1:
        if cfg.expert:
            raise UserError("--expert needs a model with two experts, and this one has one transformer. Leave it out.")
        return next(iter(spec.transformers))
    if cfg.to == "merged" and cfg.expert is None:
        raise UserError("This model has two experts, and a LoRA's keys fit both. Pass --expert high or --expert low.")
    return wan.EXPERTS[cfg.expert or "high"].component


def merge(model: Transformer, change: Lora, folder: Path) -> None:
    """Write the pipeline with the LoRA added to its transformer's weights."""

    def weight(name: str) -> Tensor:
        return change.merged(name, model.initial_value(name)())

    export.write_model(folder, model, weight, model.files().metadata | change.metadata)


def main(cfg: Config) -> None:
    if cfg.output.exists():
        raise UserError(f"--output {cfg.output} exists. Name a new one, or delete it first.")
    if cfg.to != "merged" and cfg.output.suffix != ".safetensors":
        raise UserError(f"--output {cfg.output} must end in .safetensors, or --to must be merged.")
    check_ranges(cfg)
    family = families.from_file(cfg.code) if cfg.code else families.of(cfg.model, cfg.base_model)
    spec = family.read_spec(cfg.model, cfg.base_model)
    model = family.build(spec, ModelConfig(full=True), choose_component(cfg, spec))  # the architecture alone
    if cfg.to == "merged":  # a Hub model's keys show only now
        model.add_optional_layers(model.files())
        model.check_files()

    source = (cfg.expert and wan.EXPERTS[cfg.expert].own_lora(cfg.lora)) or cfg.lora
    change = lora.read(model, source).scaled(cfg.strength)
    if cfg.to == "diffusers" and change.deltas:
        raise UserError(
            f"{source} also changes whole weights, such as {min(change.deltas)}, which diffusers' format cannot hold. "
            "Use --to merged or --to comfyui."
        )
    if cfg.to == "comfyui" and change.tensors:
        console.warn(f"ComfyUI has no layer for {min(change.tensors)} and the like; they are left out.")

    try:
        if cfg.to == "merged":
            merge(model, change, cfg.output)
        else:
            with files.atomic(cfg.output) as draft:
                if cfg.to == "diffusers":
                    export.write_diffusers(draft, change)
                else:
                    export.write_comfyui(draft, change, lora_files.shapes_of(model), model.naming)
    except OSError as error:
        raise UserError(f"Cannot write --output {cfg.output}: {error}. Pick another place.") from error
    console.say(f"Wrote {cfg.output}: {len(change.layers)} LoRA layers, {cfg.to}.")


if __name__ == "__main__":
    launch(main, Config)
