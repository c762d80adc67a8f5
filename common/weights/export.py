"""Writing trained weights for other programs: a LoRA for diffusers and ComfyUI, or a whole diffusers pipeline."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import cached_assets_path, split_state_dict_into_shards_factory
from torch import Tensor

from reeltune.common import console, files
from reeltune.common.weights import hub, lora_files, tensor_files
from reeltune.common.weights.lora_files import Factors, Lora
from reeltune.common.weights.weight_files import KeyMap, KeyMapEntry, Shapes, open_weights, split_name

_ADAPTER_KEY = re.compile(r"(?P<layer>.+)\.lora_[AB]\.(?P<adapter>[^.]+)\.weight")
_SHARD_ELEMENTS = 2**30  # 4 GiB in fp32; one shard is in memory at a time


class Spec(hub.Model, Protocol):
    """What an export needs from a model's `models.spec.Spec`."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    def lora_subfolder(self, component: str) -> str: ...

    def index_entries(self) -> dict[str, Any]: ...


def write(
    model: Any,
    weights: Mapping[str, Tensor],
    folder: Path,
    *,
    adapter: str | tuple[str, ...] = "default",
    metadata: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    single_file: bool = False,
    part: tuple[int, int] = (0, 1),
) -> None:
    """Write `folder/lora/` if `weights` has adapters, else `folder/model/`.

    `model` is a family's transformer, and needs no weights of its own. The updates of
    several adapters are summed into one file. `metadata` is JSON that readers of the files get back.
    With `single_file`, a whole model is also written as `model/comfyui.safetensors`, always in bf16.

    Processes can share the writing of a whole model. `part` is (this one's index, their number): part 0 writes the
    folder with its share of the weight files, and the others then add theirs.
    """
    metadata, shapes = dict(metadata or {}), lora_files.shapes_of(model)
    expert = model.spec.lora_subfolder(model.component)
    if not any(_ADAPTER_KEY.fullmatch(name) for name in weights):
        if missing := shapes.keys() - set(weights):
            raise ValueError(f"a whole model's export needs every weight, but lacks {min(missing)}")
        write_model(folder / "model", model, lambda name: weights[name].to(dtype), metadata, part)
        if single_file and part[0] == 0:
            file = f"comfyui_{expert}.safetensors" if expert else lora_files.COMFYUI_FILE
            write_single_file(folder / "model" / file, model, weights, metadata)
        return
    metadata |= {"expert": expert} if expert else {}  # the keys fit either
    lora = _collect(model, weights, (adapter,) if isinstance(adapter, str) else adapter, metadata)
    with files.atomic(lora_folder(folder, model.spec, model.component)) as draft:
        draft.mkdir()
        write_diffusers(draft / lora_files.DIFFUSERS_FILE, lora, dtype)
        write_comfyui(draft / lora_files.COMFYUI_FILE, lora, shapes, model.naming, dtype)


def write_model(
    folder: Path,
    model: Any,
    weight: Callable[[str], Tensor],
    metadata: Mapping[str, Any],
    part: tuple[int, int] = (0, 1),
) -> None:
    """Write a pipeline with `model` as its transformer. `weight` gives each parameter; stored buffers are copied."""
    parameters = lora_files.shapes_of(model)
    buffers = {name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name in model.files()}

    def tensor(name: str) -> Tensor:
        return model.files()[name] if name in buffers else weight(name)

    write_pipeline(folder, model.spec, model.naming, model.component, parameters | buffers, tensor, metadata, part)


def write_single_file(path: Path, model: Any, weights: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write a whole transformer for ComfyUI: one bf16 file under the original names, a tensor at a time."""
    parameters = lora_files.shapes_of(model)
    sources: dict[str, tuple[KeyMapEntry, str]] = {}
    for layer, leaf in map(split_name, parameters):
        entry = model.naming.from_diffusers(layer)
        sources[f"model.diffusion_model.{entry.spellings[0]}{leaf}"] = entry, leaf

    def shape(entry: KeyMapEntry, leaf: str) -> tuple[int, ...]:
        first, *others = (parameters[part + leaf] for part in entry.parts)
        return (first[0] + sum(other[0] for other in others), *first[1:]) if others else first

    def fused(name: str) -> Tensor:
        entry, leaf = sources[name]
        parts = [weights[part + leaf] for part in entry.parts]
        return entry.reorder(torch.cat(parts) if len(parts) > 1 else parts[0])

    with files.atomic(path) as draft:
        tensor_files.stream(draft, {name: shape(*s) for name, s in sources.items()}, fused, torch.bfloat16, metadata)


def lora_folder(folder: Path, spec: Spec, component: str = "transformer") -> Path:
    """The folder in which `write` puts a transformer's LoRA files."""
    return folder / "lora" / spec.lora_subfolder(component)


def write_diffusers(path: Path, lora: Lora, dtype: torch.dtype = torch.float32) -> None:
    """Write a LoRA for diffusers' `load_lora_weights`."""
    assert not lora.deltas, "diffusers' format has no place for deltas"
    tensors = {lora_files.FULL_TENSOR_PREFIX + name: tensor for name, tensor in lora.tensors.items()}
    for layer, (down, up) in lora.layers.items():
        tensors[f"transformer.{layer}.lora_A.weight"] = down
        tensors[f"transformer.{layer}.lora_B.weight"] = up
    note = {"note": "Stock samplers ignore some of these weights. Sample with reeltune's generate.py."}
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    tensor_files.save(path, tensors, lora.metadata | (note if lora.tensors else {}))


def write_comfyui(path: Path, lora: Lora, shapes: Shapes, key_map: KeyMap, dtype: torch.dtype = torch.float32) -> None:
    """Write a LoRA for ComfyUI, under the original layer names. `lora.tensors` have no layer there and stay out."""
    tensors = {}
    for entry in dict.fromkeys(key_map.from_diffusers(layer) for layer in lora.layers):
        down, up = _fused(entry, lora.layers, shapes)
        tensors[f"diffusion_model.{entry.spellings[0]}.lora_A.weight"] = down
        tensors[f"diffusion_model.{entry.spellings[0]}.lora_B.weight"] = entry.reorder(up)
    for layer, leaf in map(split_name, lora.deltas):
        entry = key_map.from_diffusers(layer)
        parts = [lora.deltas.get(part + leaf, torch.zeros(shapes[part + leaf])) for part in entry.parts]
        ending = "diff_b" if leaf == ".bias" else "diff"
        tensors[f"diffusion_model.{entry.spellings[0]}.{ending}"] = entry.reorder(torch.cat(parts))
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    tensor_files.save(path, tensors, lora.metadata | ({"left_out": len(lora.tensors)} if lora.tensors else {}))


def write_pipeline(
    folder: Path,
    spec: Spec,
    key_map: KeyMap,
    component: str,
    shapes: Shapes,
    weight: Callable[[str], Tensor],
    metadata: Mapping[str, Any],
    part: tuple[int, int] = (0, 1),
) -> None:
    """Write the pipeline of `spec` with one transformer replaced.

    Only the transformer is written into an existing pipeline, or for a model that is not a diffusers pipeline.
    """
    if part[0] > 0:
        _write_weights(folder / component, shapes, weight, metadata, part)
        return
    if _is_pipeline(folder) or not _is_pipeline(spec.folder):
        with files.atomic(folder / component) as draft:
            _write_transformer(draft, spec, shapes, weight, metadata, part)
        return
    with files.atomic(folder) as draft:
        _write_transformer(draft / component, spec, shapes, weight, metadata, part)
        for other in spec.transformers.keys() - {component}:
            source = spec.transformers[other]
            if source == spec.folder / other:
                shutil.copytree(hub.fetch(spec, other), draft / other, copy_function=files.link_or_copy)
            else:
                base = open_weights(source, key_map)
                _write_transformer(draft / other, spec, base.shapes, base.__getitem__, base.metadata)
        _write_encoders(draft, spec)


def _collect(model: Any, weights: Mapping[str, Tensor], adapters: tuple[str, ...], metadata: dict[str, Any]) -> Lora:
    """Join the trained adapters into one LoRA, by stacking their ranks."""
    matches = {name: _ADAPTER_KEY.fullmatch(name) for name in weights}
    if missing := set(adapters) - {match["adapter"] for match in matches.values() if match}:
        raise ValueError(f"no weights were passed for the adapters {sorted(missing)}")
    layers = {}
    for layer in dict.fromkeys(match["layer"] for match in matches.values() if match and match["adapter"] in adapters):
        scaling = model.get_submodule(layer).scaling
        present = [adapter for adapter in adapters if f"{layer}.lora_A.{adapter}.weight" in weights]
        layers[layer] = Factors(
            torch.cat([weights[f"{layer}.lora_A.{adapter}.weight"].float() for adapter in present]),
            torch.cat([weights[f"{layer}.lora_B.{a}.weight"].float() * scaling[a] for a in present], dim=1),
        )
    full = {name.replace("base_layer.", ""): weights[name] for name, match in matches.items() if not match}
    return Lora(layers, full, metadata=metadata)


def _fused(entry: KeyMapEntry, layers: Mapping[str, Factors], shapes: Shapes) -> Factors:
    """One exact LoRA for a fused layer: the downs stacked and the ups block-diagonal, unless they share a down."""
    first = next(layers[part].down for part in entry.parts if part in layers)
    shared = all(torch.equal(layers[part].down, first) for part in entry.parts if part in layers)
    rank = len(first) if shared else 0
    ups = [layers[p].up if p in layers else torch.zeros(shapes[f"{p}.weight"][0], rank) for p in entry.parts]
    if shared:
        return Factors(first, torch.cat(ups))
    return Factors(torch.cat([layers[part].down for part in entry.parts if part in layers]), torch.block_diag(*ups))


def _write_transformer(
    folder: Path,
    spec: Spec,
    shapes: Shapes,
    weight: Callable[[str], Tensor],
    metadata: Mapping[str, Any],
    part: tuple[int, int] = (0, 1),
) -> None:
    folder.mkdir(parents=True)
    class_name = {"_class_name": _transformer_entry(spec)[1]} if _is_pipeline(spec.folder) else {}
    _write_json(folder / "config.json", {**class_name, **spec.config})
    _write_weights(folder, shapes, weight, metadata, part)


def _write_weights(
    folder: Path, shapes: Shapes, weight: Callable[[str], Tensor], metadata: Mapping[str, Any], part: tuple[int, int]
) -> None:
    split = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=math.prod,
        filename_pattern="diffusion_pytorch_model{suffix}.safetensors",
        max_shard_size=_SHARD_ELEMENTS,
    )
    size = elements = 0
    for file, names in list(split.filename_to_tensors.items())[part[0] :: part[1]]:
        tensors = {name: weight(name) for name in names}
        tensor_files.save(folder / file, tensors, metadata)
        size += sum(tensor.nbytes for tensor in tensors.values())
        elements += sum(tensor.numel() for tensor in tensors.values())
    if split.is_sharded and part[0] == 0:
        total = size * sum(map(math.prod, shapes.values())) // elements  # the other parts have the same dtype
        index = {"metadata": {"total_size": total}, "weight_map": split.tensor_to_filename}
        _write_json(folder / "diffusion_pytorch_model.safetensors.index.json", index)


def _write_encoders(folder: Path, spec: Spec) -> None:
    """Write everything of the pipeline but its transformers."""
    index = _model_index(spec)
    for name, entry in index.items():
        if isinstance(entry, list) and entry[0] and name not in hub.TRANSFORMERS:
            shutil.copytree(_component_folder(spec, name), folder / name, copy_function=files.link_or_copy)
    for name in set(hub.TRANSFORMERS) & (index.keys() | spec.transformers.keys()):
        index[name] = _transformer_entry(spec) if name in spec.transformers else [None, None]
    _write_json(folder / "model_index.json", index | spec.index_entries())
    if (spec.folder / hub.HINTS_FILE).is_file():
        shutil.copyfile(spec.folder / hub.HINTS_FILE, folder / hub.HINTS_FILE)


def _component_folder(spec: Spec, component: str) -> Path:
    """A component as diffusers stores it. A single file is converted once, beside the Hub's cache, for all exports."""
    if component not in spec.single_files:
        return hub.fetch(spec, component)
    folder = cached_assets_path("reeltune", "converted") / hub.component_identity(spec, component)
    if not folder.is_dir():
        console.say(f"Converting {spec.single_files[component].path} for the exported pipeline, into {folder}.")
        with files.atomic(folder) as draft:
            spec.single_files[component].write_folder(draft)
    return folder


def _is_pipeline(folder: Path) -> bool:
    return (folder / "model_index.json").is_file()


def _model_index(spec: Spec) -> dict[str, Any]:
    return hub.read_json(spec.folder / "model_index.json")


def _transformer_entry(spec: Spec) -> list[str]:
    """The transformers' library and class, as model_index.json lists them."""
    index = _model_index(spec)
    return next(index[name] for name in hub.TRANSFORMERS if index.get(name) and index[name][0])


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
