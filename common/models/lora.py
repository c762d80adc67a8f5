"""Adding peft's LoRA layers to a model that has no weights yet (Hu et al., "LoRA")."""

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
    """Give `model` the trained weights that `cfg` asks for: all of its own, or a new adapter."""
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
    """A LoRA file for `model`, which gains any optional layers that the file adapts."""
    model.make_room(tensor_files.open_file(lora_files.find(path))[0])
    return lora_files.read(path, model, model.naming)


def _targets(model: Transformer, endings: tuple[str, ...] | None) -> list[str]:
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
    model: Transformer, adapter: str, ranks: dict[str, int], scale: float, given: dict[str, Factors], seed: int,
    trainable: bool,
) -> None:  # fmt: skip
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
    model.requires_grad_(False)
    for name in ranks:
        layer: Any = model.get_submodule(name)
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        trained += [down, up] if trainable else []
        if name in given:
            first = given[name].down.clone, partial(torch.div, given[name].up, scale)
        else:
            first = partial(_random_down, down.shape, seed, adapter, name), partial(torch.zeros, up.shape)
        model.fresh[f"{name}.lora_A.{adapter}.weight"], model.fresh[f"{name}.lora_B.{adapter}.weight"] = first
    for parameter in trained:  # peft freezes all but its newest adapter
        parameter.requires_grad_(True)
    model.adapters += (adapter,)


def _random_down(shape: torch.Size, *key: int | str) -> Tensor:
    """peft's default distribution, but keyed by name, so that no layout or loading order changes it."""
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=rng.generator(*key))


def _merge(model: Transformer, lora: Lora) -> None:
    """Have the base weights load with `lora` already added to them."""
    if foreign := sorted(lora.tensors.keys() - lora_files.shapes_of(model).keys()):
        raise UserError(f"The LoRA was trained with {foreign[0]}, which this model lacks. Pass its --sparsity too.")
    for name in {*lora.tensors, *lora.deltas, *(f"{layer}.weight" for layer in lora.layers)}:
        model.fresh[name] = partial(_merged, lora, name, model.first_value(name))


def _merged(lora: Lora, name: str, base: Callable[[], Tensor]) -> Tensor:
    return lora.merged(name, base())
