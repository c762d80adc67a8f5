"""A transformer's checkpoint under diffusers names, whichever layout it is stored in."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from reeltune.common.errors import UserError
from reeltune.common.weights import tensor_files
from reeltune.common.weights.key_maps import Link, Naming, split_name
from reeltune.common.weights.tensor_files import Stored

_PREFIXES = ("model.diffusion_model.", "model.model.", "diffusion_model.", "model.")
_WEIGHT_SCALES = ("scale_weight", "weight_scale")
_FP8_NOTES = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant")  # these only steer fp8 matmuls
_UNQUANTISED = "Use the bf16 or fp16 file, or ComfyUI's fp8 one."


class Weights(tensor_files.Lazy):
    """Each lookup reads one tensor. It may be a view of the mapped file, so copy it before changing it."""

    def __init__(self, stored: Mapping[str, Stored], metadata: dict[str, Any]) -> None:
        super().__init__({name: tensor.load for name, tensor in stored.items()})
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        self.metadata = metadata


def open_weights(path: Path, naming: Naming) -> Weights:
    """Open a folder, sharded or not, or a single file, reading only headers. Unknown keys keep their names."""
    stored: dict[str, Stored] = {}
    metadata: dict[str, Any] = {}
    for file in _files(path):
        tensors, header = tensor_files.open_file(file)
        metadata |= tensor_files.stamped_metadata(file, header)
        if tensor_files.is_pickle(file) and any(t.dtype.startswith("F8") for t in tensors.values()):
            raise UserError(f"{file} holds fp8 weights whose scales are kept elsewhere. {_UNQUANTISED}")
        if twice := stored.keys() & tensors.keys():
            raise UserError(f"{path} holds several copies of {min(twice)}. Pass the one file that you mean.")
        stored |= tensors
    return Weights(_renamed(_dequantised(_unwrapped(stored), path), naming, path), metadata)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "model_index.json").is_file():
        raise UserError(f"{path} is a whole pipeline. Leave out --base-model, or pass its transformer folder.")
    for name in ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"):
        if (index := path / f"{name}.index.json").is_file():
            shards = tensor_files.json_object(index.read_bytes(), index).get("weight_map", {})
            return [path / Path(shard).name for shard in sorted(set(shards.values()))]
        if (path / name).is_file():
            return [path / name]
    for pattern in ("diffusion_pytorch_model*.safetensors", "*.safetensors", "*model_states.pt"):
        if files := sorted(file for file in path.glob(pattern) if not file.name.startswith(".")):
            return files
    raise UserError(f"{path} has no transformer weights (*.safetensors). Finish the download, or pass the file itself.")


def _unwrapped(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Strip wrappers' prefixes. In an all-in-one checkpoint this also drops the VAE and the text encoder."""
    stored = {name.replace("_fsdp_wrapped_module.", ""): tensor for name, tensor in stored.items()}
    prefix = next((p for p in _PREFIXES if any(name.startswith(p) for name in stored)), "")
    others = ("vae.", "text_encoders.", "clip_vision.")
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if not name.startswith(others)}


def _dequantised(stored: Mapping[str, Stored], path: Path) -> dict[str, Stored]:
    stored = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _FP8_NOTES}
    result = dict(stored)
    for name, tensor in stored.items():
        layer, _, leaf = name.rpartition(".")
        weight = stored.get(f"{layer}.weight")
        if weight and leaf in _WEIGHT_SCALES:
            if math.prod(tensor.shape) != 1 and tensor.shape not in (weight.shape[:1], (weight.shape[0], 1)):
                raise UserError(f"{path} scales {layer} block by block, which is not supported. {_UNQUANTISED}")
            result[f"{layer}.weight"] = replace(weight, dtype="F32", load=partial(_scaled, weight, tensor))
            del result[name]
        elif not tensor.dtype.startswith(("F", "BF")) or (weight and "scale" in leaf and weight.dtype[:2] == "F8"):
            raise UserError(f"{path} is quantised in a way that is not supported (see {name}). {_UNQUANTISED}")
    return {
        name: replace(t, dtype="BF16", load=partial(_widened, t)) if t.dtype.startswith("F8") else t
        for name, t in result.items()
    }


def _scaled(weight: Stored, scale: Stored) -> Tensor:
    return weight.load().float() * scale.load().float().reshape(-1, *[1] * (len(weight.shape) - 1))


def _widened(tensor: Stored) -> Tensor:
    return tensor.load().bfloat16()  # exact: bf16 holds every fp8 value


def _renamed(stored: Mapping[str, Stored], naming: Naming, path: Path) -> dict[str, Stored]:
    result = {}
    for name, tensor in stored.items():
        layer, leaf = split_name(name.replace("_norm.scale", "_norm.weight"))  # ComfyUI's RMS norms say `scale`
        link = naming.from_original(layer)
        weight_shape = stored.get(f"{layer}.weight", tensor).shape
        if len(link.parts) > 1 and len(weight_shape) != 2:
            raise UserError(f"{path} lacks a usable {layer}.weight. Download it again.")
        for part in link.parts:
            if naming.is_unused(part):
                continue
            if part + leaf in result:
                raise UserError(f"{path} holds {part + leaf} under two names. Pass a file with one model in it.")
            rows = link.rows(part, weight_shape)
            shape = (len(range(tensor.shape[0])[rows]), *tensor.shape[1:]) if tensor.shape else ()
            result[part + leaf] = replace(tensor, shape=shape, load=partial(_part, tensor, link, rows))
    return result


def _part(tensor: Stored, link: Link, rows: slice) -> Tensor:
    whole = link.reorder(tensor.load())
    return whole[rows] if len(link.parts) > 1 else whole
