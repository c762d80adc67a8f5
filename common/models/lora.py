"""Adding peft's LoRA layers (Hu et al., "LoRA") to a model on the meta device, before its weights load."""

import math
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from reeltune.common import console, rng
from reeltune.common.errors import UserError
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.transformer import Transformer
from reeltune.common.weights import lora_files, tensor_files
from reeltune.common.weights.lora_files import Factors, Lora

Model = TypeVar("Model", bound=Transformer)


def make_trainable(model: Model, cfg: ModelConfig, adapter: str = "default") -> Model:
    """Make trainable what `cfg` asks for: a new LoRA adapter, or with --full all weights. --init-lora starts either."""
    start = read(model, cfg.init_lora) if cfg.init_lora else Lora({})
    if cfg.full:
        _merge(model, start)
        model.requires_grad_(True)
    else:
        if start.deltas:
            raise UserError(
                f"--init-lora {cfg.init_lora} also changes whole weights, such as {min(start.deltas)}, which a LoRA "
                "cannot hold. Merge it into the model with recipes/convert_lora.py, and train on that."
            )
        ranks = dict.fromkeys(_targets(model, cfg.lora_targets), cfg.rank)
        ranks |= {layer: len(factors.down) for layer, factors in start.layers.items()}
        if other := sorted(set(ranks.values()) - {cfg.rank}):
            console.say(f"The layers in {cfg.init_lora} keep their rank ({', '.join(map(str, other))}).")
        _merge(model, Lora({}, start.tensors))
        _attach(model, adapter, ranks, (cfg.alpha or cfg.rank) / cfg.rank, start.layers, cfg.seed, trainable=True)
    if not model.spec.is_on_hub(model.component):  # the download waits until the data is checked
        model.check_files()
    return model


def apply(model: Model, path: Path, strength: float = 1.0, adapter: str = "loaded") -> Model:
    """Add a LoRA file as a frozen adapter. It is not merged, since bf16 weights would round a small update away."""
    lora = read(model, path).scaled(strength)
    _merge(model, Lora({}, lora.tensors, lora.deltas))
    if ranks := {layer: len(factors.down) for layer, factors in lora.layers.items()}:
        _attach(model, adapter, ranks, 1.0, lora.layers, 0, trainable=False)
    return model


def read(model: Transformer, path: Path) -> Lora:
    """Read a LoRA file for `model`, which gains any optional layers that the file adapts, such as sparse gates."""
    file, spec = lora_files.find(path), model.spec
    model.add_optional_layers(tensor_files.open_file(file)[0])
    lora = lora_files.read(file, model, model.naming, model.component if len(spec.transformers) > 1 else None)
    if other := spec.other_expert_named(model.component, lora.metadata.get("expert", ""), file.name, file.parent.name):
        console.warn(
            f"{file} is for the {other} expert, and is used on the {spec.lora_subfolder(model.component)} one."
        )
    if unknown := sorted(lora.tensors.keys() - lora_files.shapes_of(model).keys()):
        raise UserError(
            f"{path} holds the tensor {unknown[0]}, which this model has no layer for. Pass the --model that it was "
            "trained on. If a recipe attached that layer to the transformer, train it as a module of its own with "
            "run.train(name, module): see docs/editing.md."
        )
    return lora


def _targets(model: Transformer, endings: tuple[str, ...] | None) -> list[str]:
    """The names of the linear layers that --lora-targets selects."""
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | LoraLayer) and not re.search(r"\.(lora_[AB]\.\w+|base_layer)$", name)
    ]
    endings = (*(endings or model.lora_targets), *model.always_adapted)
    matches = {end: [n for n in layers if f".{n}".endswith(f".{end}")] for end in endings}
    if unmatched := [end for end, found in matches.items() if not found]:
        kinds = sorted({re.sub(r"^\w*blocks\.\d+\.", "", name) for name in layers})
        raise UserError(
            f"--lora-targets: no linear layer's name ends in {', '.join(unmatched)}. There are: {', '.join(kinds)}."
        )
    return [name for found in matches.values() for name in found]


def _attach(
    model: Transformer,
    adapter: str,
    ranks: dict[str, int],
    scale: float,
    loaded: dict[str, Factors],
    seed: int,
    trainable: bool,
) -> None:
    """Add an adapter to the layers in `ranks`. Those in `loaded` start from a file's matrices, the others afresh."""
    usual = max(set(ranks.values()), key=list(ranks.values()).count)
    unusual = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
    config = LoraConfig(
        r=usual,
        lora_alpha=usual * scale,
        rank_pattern=unusual,
        alpha_pattern={pattern: rank * scale for pattern, rank in unusual.items()},
        target_modules="|".join(map(re.escape, ranks)),  # a pattern must match a whole name; a list, any ending
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(config, model, adapter)
    model.adapters += (adapter,)
    for module in model.modules():
        if isinstance(module, LoraLayer):  # a stock forward pass runs peft's active adapters
            module.set_adapter(list(model.adapters))
    model.requires_grad_(False)
    for name in ranks:
        layer: Any = model.get_submodule(name)
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        trained += [down, up] if trainable else []
        initial_down: Callable[[], Tensor] = partial(_random_down, down.shape, seed, adapter, name)
        initial_up: Callable[[], Tensor] = partial(torch.zeros, up.shape)
        if name in loaded:
            initial_down, initial_up = loaded[name].down.clone, partial(torch.div, loaded[name].up, scale)
        model.set_initial_value(f"{name}.lora_A.{adapter}.weight", initial_down)
        model.set_initial_value(f"{name}.lora_B.{adapter}.weight", initial_up)
    for parameter in trained:  # peft has its own idea of which adapters train
        parameter.requires_grad_(True)


def _random_down(shape: torch.Size, *key: int | str) -> Tensor:
    """A down matrix from peft's default distribution, seeded by name, so that no launch layout changes it."""
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=rng.generator(*key))


def _merge(model: Transformer, lora: Lora) -> None:
    """Make the base weights load with `lora` already added to them."""
    for name in {*lora.tensors, *lora.deltas, *(f"{layer}.weight" for layer in lora.layers)}:
        model.set_initial_value(name, partial(_merged, lora, name, model.initial_value(name)))


def _merged(lora: Lora, name: str, base: Callable[[], Tensor]) -> Tensor:
    return lora.merged(name, base())
