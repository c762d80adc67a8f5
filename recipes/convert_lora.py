"""Convert a LoRA of diffusers, peft, ComfyUI or one of the usual trainers, or merge it into its model.

python recipes/convert_lora.py --model MODEL --lora kohya.safetensors --output new.safetensors --to diffusers
python recipes/convert_lora.py --model MODEL --lora runs/style --output merged/ --to merged
python recipes/convert_lora.py --model MODEL --lora runs/style --output merged.safetensors --to merged
python recipes/convert_lora.py --model MODEL --lora runs/student --output lora.pt --to longlive
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.models import families, lora, wan
from reeltune.common.models.config import ModelConfig, ModelFiles, read_spec
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import launch
from reeltune.common.weights import export, lora_files
from reeltune.common.weights.lora_files import Lora
from reeltune.common.weights.tensor_files import Lazy
from reeltune.common.weights.weight_files import split_name


@dataclass(frozen=True)
class Config(ModelFiles):
    """Convert a LoRA file to another format, or merge it into its model."""

    lora: Path
    """The LoRA: a file, or a run, checkpoint or peft folder. With --to longlive, a run of --full too."""
    output: Path
    """A new .safetensors file. --to merged also takes a new folder, and --to longlive takes a .pt file."""
    to: Literal["diffusers", "comfyui", "merged", "longlive"] = "diffusers"
    """`merged` adds the LoRA to the weights, in a diffusers pipeline or in one bf16 file for ComfyUI."""
    model: str | None = None
    """The model that the LoRA is for. Only a merge reads its weights. Default: the bundled Wan toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    strength: Annotated[float, Range()] = 1.0
    """Multiplies the LoRA's effect."""
    expert: Literal["high", "low"] | None = None
    """With Wan 2.2's two experts: the one that the LoRA is for, if it does not say so itself."""
    code: Path | None = None
    """The Python file that defines the family of --model, if that is not Wan, HunyuanVideo or LTX-2."""


def choose_component(cfg: Config, spec: Spec) -> str:
    """The pipeline's name for the transformer that the LoRA is for."""
    if len(spec.transformers) == 1:
        if cfg.expert:
            raise UserError("--expert needs a model with two experts, and this one has one transformer. Leave it out.")
        return next(iter(spec.transformers))
    if cfg.expert is None and (cfg.to == "merged" or wan.has_expert_loras(cfg.lora)):
        raise UserError("This model has two experts, and the LoRA could be for either. Pass --expert high or low.")
    return wan.EXPERTS[cfg.expert or "high"].component


def merge(model: Transformer, change: Lora, folder: Path) -> None:
    """Write the pipeline with the LoRA added to its transformer's weights, or that transformer as a single file."""

    def weight(name: str) -> Tensor:
        return change.merged(name, model.initial_value(name)())

    metadata = model.files().metadata | change.metadata
    if folder.suffix == ".safetensors":
        weights = Lazy({name: partial(weight, name) for name in lora_files.shapes_of(model)})
        export.write_single_file(folder, model, weights, metadata)
    else:
        export.write_model(folder, model, weight, metadata)


def longlive_lora(model: Transformer, change: Lora) -> dict[str, Tensor]:
    """A LoRA as LongLive's `generator_lora`: peft's keys on the original names, and one rank for all layers."""
    others = [*change.deltas, *change.tensors, *(layer for layer in change.layers if not layer.startswith("blocks."))]
    if others:
        raise UserError(f"LongLive adapts only the blocks' linear layers, not {min(others)}. Use --to merged first.")
    rank, tensors = max(len(down) for down, _ in change.layers.values()), {}
    for layer, (down, up) in change.layers.items():
        name = f"base_model.model.{model.naming.from_diffusers(layer).spellings[0]}"
        tensors[f"{name}.lora_A.weight"] = F.pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"{name}.lora_B.weight"] = F.pad(up, (0, rank - len(down)))
    console.say(f"In LongLive's config this is `lora_ckpt`. Set the `rank` and the `alpha` of its `adapter` to {rank}.")
    return tensors


def longlive_model(pipeline: Path) -> dict[str, Tensor]:
    """A pipeline's transformer as the `generator` that LongLive, Self-Forcing and Causal-Forcing load."""
    model = wan.build(wan.read_spec(str(pipeline), flag="--lora"), ModelConfig(full=True))
    if model.gated:
        raise UserError(f"{pipeline} was trained with sparse attention, which LongLive lacks. Pass dense weights.")
    names = {name: split_name(name) for name in model.files()}
    original = {name: model.naming.from_diffusers(layer).spellings[0] + leaf for name, (layer, leaf) in names.items()}
    return {f"model.{theirs}": model.files()[name] for name, theirs in original.items()}


def write_longlive(cfg: Config) -> None:
    """Write a LoRA, or the whole weights of a --full run or a diffusers pipeline, as LongLive's checkpoints are."""
    if cfg.output.suffix != ".pt":
        raise UserError(f"With --to longlive, --output {cfg.output} must end in .pt.")
    if whole := next((path for path in (cfg.lora, cfg.lora / "model") if (path / "model_index.json").is_file()), None):
        if cfg.strength != 1:
            raise UserError(f"--strength is for a LoRA, and {whole} is a whole model. Leave it out.")
        state = {"generator": longlive_model(whole)}
    else:
        model = wan.build(wan.read_spec(cfg.model, cfg.base_model), ModelConfig(full=True))
        state = {"generator_lora": longlive_lora(model, lora.read(model, cfg.lora).scaled(cfg.strength))}
    with files.atomic(cfg.output) as draft, draft.open("wb") as file:
        torch.save(state, file)
    console.say(f"Wrote {cfg.output}: its `{next(iter(state))}`, for LongLive.")


def main(cfg: Config) -> None:
    if cfg.output.exists():
        raise UserError(f"--output {cfg.output} exists. Name a new one, or delete it first.")
    check_ranges(cfg)
    if cfg.to == "longlive":
        return write_longlive(cfg)
    if cfg.to != "merged" and cfg.output.suffix != ".safetensors":
        raise UserError(f"--output {cfg.output} must end in .safetensors, or --to must be merged.")
    family = families.from_file(cfg.code) if cfg.code else families.of(cfg.model, cfg.base_model)
    spec = read_spec(family, cfg)
    if len(spec.transformers) > 1 and cfg.expert is None:
        cfg = replace(cfg, expert=wan.loras_expert(cfg.lora))
    component = choose_component(cfg, spec)
    if cfg.expert is None:  # a LoRA that is only rewritten is not used on either expert
        spec = replace(spec, transformers={component: spec.transformers[component]})
    model = family.build(spec, ModelConfig(full=True), component)  # the architecture alone
    if cfg.to == "merged":  # a Hub model's keys show only now
        model.add_optional_layers(model.files())
        model.check_files()

    source = (cfg.expert and wan.EXPERTS[cfg.expert].own_lora(cfg.lora)) or cfg.lora
    change = lora.read(model, source).scaled(cfg.strength)
    if cfg.expert:  # the new keys fit either
        change = replace(change, metadata=change.metadata | {"expert": wan.EXPERTS[cfg.expert].name})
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
