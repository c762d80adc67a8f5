"""Reading a transformer's checkpoint under diffusers names, whichever layout it is stored in.

A key map translates layer names between diffusers and a family's original code, whose names ComfyUI and kohya use.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from reeltune.common.errors import UserError
from reeltune.common.weights import tensor_files
from reeltune.common.weights.tensor_files import Stored

Shapes = Mapping[str, tuple[int, ...]]

_PREFIXES = ("model.diffusion_model.", "model.model.", "diffusion_model.", "model.")
_WEIGHT_SCALES = ("scale_weight", "weight_scale")
_FP8_NOTES = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant")  # these only steer fp8 matmuls
_UNQUANTISED = "Use the bf16 or fp16 file, or ComfyUI's fp8 one."


@dataclass(frozen=True)
class KeyMapEntry:
    """One entry of a key map: an original layer, and the diffusers layers that hold its rows."""

    spellings: tuple[str, ...]
    """The original layer's names in different programs. Exports use the first."""
    parts: tuple[str, ...]
    """The diffusers layers: several where the original fuses them, as in qkv. All but the last are square."""
    swapped: bool
    """Whether the two halves of the rows are in the other order in diffusers."""

    def rows(self, part: str, weight_shape: Sequence[int]) -> slice:
        """The rows of the original layer that belong to `part`, given the shape of that layer's weight."""
        if len(self.parts) == 1:
            return slice(None)
        start = self.parts.index(part) * weight_shape[1]
        return slice(start, None if part == self.parts[-1] else start + weight_shape[1])

    def reorder(self, tensor: Tensor) -> Tensor:
        """Put rows in the other layout's order. Applying it twice restores them."""
        return tensor.roll(len(tensor) // 2, 0) if self.swapped else tensor


class KeyMap:
    """A family's key map: its original layer names and their diffusers names.

    Each entry maps `original | other spelling` to `diffusers layer + next fused layer`; `#` stands for a block's
    number. Layers that the table leaves out have the same name on both sides.
    """

    def __init__(
        self,
        table: Mapping[str, str],
        *,
        swapped: Sequence[str] = (),
        unused: Sequence[str] = (),
        task_specific: Sequence[str] = (),
    ) -> None:
        """The lists are of diffusers layers. `unused` ones are in released checkpoints but in no forward pass.

        `task_specific` ones are absent, or take other inputs, in the family's models for other tasks.
        """
        entries = [
            KeyMapEntry(tuple(originals.split(" | ")), tuple(parts.split(" + ")), parts in swapped)
            for originals, parts in table.items()
        ]
        self._by_original = {name: entry for entry in entries for name in entry.spellings}
        self._by_diffusers = {name: entry for entry in entries for name in entry.parts}
        self._unused = set(unused)
        self.task_specific = set(task_specific)
        """Under all their spellings, with `#` for a block's number."""
        self.task_specific |= {name for entry in entries if entry.parts[0] in task_specific for name in entry.spellings}

    def from_original(self, layer: str) -> KeyMapEntry:
        """Look up a layer by its original name."""
        return _find(self._by_original, layer)

    def from_diffusers(self, layer: str) -> KeyMapEntry:
        """Look up a layer by its diffusers name."""
        return _find(self._by_diffusers, layer)

    def is_unused(self, layer: str) -> bool:
        """Whether released checkpoints hold this diffusers layer though no forward pass reads it."""
        return _pattern(layer)[0] in self._unused


def split_name(parameter: str) -> tuple[str, str]:
    """Split `a.b.weight` into (`a.b`, `.weight`). A bare parameter, such as a modulation table, counts as a layer."""
    layer, _, leaf = parameter.rpartition(".")
    return (layer, f".{leaf}") if leaf in ("weight", "bias") else (parameter, "")


def _pattern(layer: str) -> tuple[str, str]:
    """A layer's name with `#` for its block's number, and that number."""
    number = re.search(r"(?<=blocks\.)\d+", layer)
    return (f"{layer[: number.start()]}#{layer[number.end() :]}", number[0]) if number else (layer, "")


def _find(entries: Mapping[str, KeyMapEntry], layer: str) -> KeyMapEntry:
    pattern, number = _pattern(layer)
    if (entry := entries.get(pattern)) is None:
        return KeyMapEntry((layer,), (layer,), swapped=False)
    spellings, parts = (tuple(name.replace("#", number) for name in names) for names in (entry.spellings, entry.parts))
    return KeyMapEntry(spellings, parts, entry.swapped)


class Weights(tensor_files.Lazy):
    """A lazy state dict with its shapes. Tensors may share memory, so copy one before changing it."""

    def __init__(self, stored: Mapping[str, Stored], metadata: dict[str, Any]) -> None:
        super().__init__({name: tensor.load for name, tensor in stored.items()})
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        self.metadata = metadata


def open_weights(path: Path, key_map: KeyMap, entry: str | None = None) -> Weights:
    """Open a folder, sharded or not, or a single file, reading only headers. Unknown keys keep their names."""
    stored: dict[str, Stored] = {}
    metadata: dict[str, Any] = {}
    for file in _files(path):
        tensors, header = tensor_files.open_file(file, entry)
        metadata |= tensor_files.stamped_metadata(file, header)
        if tensor_files.is_pickle(file) and any(t.dtype.startswith("F8") for t in tensors.values()):
            raise UserError(f"{file} holds fp8 weights whose scales are kept elsewhere. {_UNQUANTISED}")
        if twice := stored.keys() & tensors.keys():
            raise UserError(f"{path} holds several copies of {min(twice)}. Pass the one file that you mean.")
        stored |= tensors
    return Weights(_renamed(dequantised(_unwrapped(stored), path), key_map, path), metadata)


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


def dequantised(stored: Mapping[str, Stored], path: Path) -> dict[str, Stored]:
    """Fold the scales of ComfyUI's fp8 files into their weights, and refuse other quantised files."""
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


def _renamed(stored: Mapping[str, Stored], key_map: KeyMap, path: Path) -> dict[str, Stored]:
    """Give the tensors their diffusers names, splitting fused layers."""
    result = {}
    for name, tensor in stored.items():
        layer, leaf = split_name(re.sub(r"_norm\.scale$", "_norm.weight", name))  # ComfyUI's RMS norms say `scale`
        entry = key_map.from_original(layer)
        weight_shape = stored.get(f"{layer}.weight", tensor).shape
        if len(entry.parts) > 1 and len(weight_shape) != 2:
            raise UserError(f"{path} lacks a usable {layer}.weight. Download it again.")
        for part in entry.parts:
            if key_map.is_unused(part):
                continue
            if part + leaf in result:
                raise UserError(f"{path} holds {part + leaf} under two names. Pass a file with one model in it.")
            rows = entry.rows(part, weight_shape)
            shape = (len(range(tensor.shape[0])[rows]), *tensor.shape[1:]) if tensor.shape else ()
            result[part + leaf] = replace(tensor, shape=shape, load=partial(_part, tensor, entry, rows))
    return result


def _part(tensor: Stored, entry: KeyMapEntry, rows: slice) -> Tensor:
    fused = entry.reorder(tensor.load())
    return fused[rows] if len(entry.parts) > 1 else fused


def describe_mismatches(found: Shapes, wanted: Shapes) -> str:
    """The first few weights that a file lacks, has in another shape, or has too many. Empty if there are none."""
    mismatches = [f"{name} is missing" for name in wanted if name not in found]
    for name, shape in found.items():
        if name not in wanted:
            mismatches.append(f"{name} has no place in the model")
        elif shape != wanted[name]:
            mismatches.append(f"{name} is {list(shape)}, not {list(wanted[name])}")
    return "; ".join(mismatches[:3]) + (f" (and {len(mismatches) - 3} more)" if len(mismatches) > 3 else "")
