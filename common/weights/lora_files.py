"""Reading the LoRA files of diffusers, peft, ComfyUI and the usual trainers into one form (Hu et al., "LoRA")."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.weights import tensor_files
from reeltune.common.weights.weight_files import KeyMap, KeyMapEntry, Shapes, split_name

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui.safetensors"
# Stock diffusers insists on "lora" in every key, and passes over keys that do not start with "transformer.".
FULL_TENSOR_PREFIX = "beside_lora."

_PREFIX = re.compile(r"((base_model|diffusion_model|model|transformer|transformer_2)\.|lora_(unet|transformer)_+)*")
_TEXT_ENCODERS = ("lora_te1_", "lora_te2_", "llama.", "clip_l.", "bundle_emb.")  # OneTrainer's
_SUFFIXES = {
    "down": r"(lora_A(\.\w+)?|lora[._]down)\.weight",
    "up": r"(lora_B(\.\w+)?|lora[._]up)\.weight",
    "up_bias": r"lora_B(\.\w+)?\.bias",
    "alpha": "(lora_)?alpha",
    "rank": "lora_rank",
    "diff": "diff",
    "diff_b": "diff_b",
}
_KEY = re.compile(r"(?P<layer>.+?)\.(" + "|".join(f"(?P<{kind}>{ending})" for kind, ending in _SUFFIXES.items()) + ")")


class Factors(NamedTuple):
    """One layer's LoRA matrices. Its weight changes by `up @ down`: alpha / rank is already in `up`."""

    down: Tensor
    up: Tensor


@dataclass(frozen=True)
class Lora:
    """The content of a LoRA file, in fp32 under diffusers names."""

    layers: dict[str, Factors]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Parameters that were fully trained beside the adapters, such as sparse attention's gates."""
    deltas: dict[str, Tensor] = field(default_factory=dict)
    """Amounts to add to parameters: biases, norms and convolutions, in some ComfyUI files."""
    metadata: dict[str, Any] = field(default_factory=dict)

    def scaled(self, strength: float) -> "Lora":
        """This LoRA with its effect multiplied by `strength`."""
        layers = {layer: Factors(down, strength * up) for layer, (down, up) in self.layers.items()}
        return replace(self, layers=layers, deltas={name: strength * delta for name, delta in self.deltas.items()})

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """The base parameter `name` with this LoRA applied: in fp32 if that changes it, else `weight` itself."""
        if name in self.tensors:
            return self.tensors[name].to(weight.device)
        if name in self.deltas:
            weight = weight.float() + self.deltas[name].to(weight.device)
        layer, leaf = split_name(name)
        if leaf == ".weight" and layer in self.layers:
            down, up = (factor.to(weight.device) for factor in self.layers[layer])
            weight = torch.addmm(weight.float(), up, down)
        return weight


def read(path: Path, model: nn.Module | Shapes, key_map: KeyMap, component: str | None = None) -> Lora:
    """Read a LoRA file, or the one in a folder, for this model, which may be the expert `component` of two.

    Every key must fit it, but for those of another task's layers or of a text encoder, which a warning names.
    """
    path = find(path)
    shapes = shapes_of(model) if isinstance(model, nn.Module) else model
    stored, header = tensor_files.open_file(path)
    lora = Lora({}, metadata=tensor_files.stamped_metadata(path, header))
    entries = _entries_by_name(shapes, key_map)
    task_specific = set(map(_kohya_name, key_map.task_specific))
    if component and (named := components_in(path)):
        if component not in named:
            raise UserError(
                f"Every key of {path} names transformer_2, which is the low-noise expert. Use it on that expert."
            )
        stored = {key: tensor for key, tensor in stored.items() if _component(key) == component}

    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unmatched, unused = [], []
    for key, stored_tensor in stored.items():
        tensor = stored_tensor.load().to(torch.float32, copy=True)
        if not tensor.isfinite().all():
            raise UserError(f"{path} holds NaN or infinity in {key}. Use an earlier checkpoint of that LoRA.")
        plain = key.replace("_fsdp_wrapped_module.", "").replace(".diff_m", ".modulation.diff")  # LightX2V's spelling
        match = _KEY.fullmatch(_PREFIX.sub("", plain, count=1))
        if key.startswith(FULL_TENSOR_PREFIX):
            name = key.removeprefix(FULL_TENSOR_PREFIX)
            _check_shape(path, name, tensor.shape, shapes.get(name, stored_tensor.shape))
            lora.tensors[name] = tensor
        elif match and _kohya_name(match["layer"]) in entries:
            kind = next(kind for kind in _SUFFIXES if match[kind])
            if kind in groups[match["layer"]]:
                raise UserError(f"{path} holds several adapters for {match['layer']}. Save each in its own file.")
            groups[match["layer"]][kind] = tensor
        elif match and _any_block(match["layer"]) in task_specific:
            unused.append(match["layer"])
        elif key.startswith(_TEXT_ENCODERS):
            unused.append(next(filter(key.startswith, _TEXT_ENCODERS)) + "*")
        else:
            unmatched.append(key)
    if unmatched or len(unused) == len(stored):
        raise UserError(_mismatch(path, unmatched or list(stored), len(stored)))

    config = _peft_config(path, header, component)
    for layer, group in groups.items():
        entry = entries[_kohya_name(layer)]
        if _any_block(layer) in task_specific and _takes_other_inputs(group, entry, shapes):
            unused.append(layer)
        else:
            _add_layer(lora, path, layer, group, entry, shapes, config)
    if unused:
        kinds = sorted({re.sub(r"(?<=blocks[._])\d+", "N", layer) for layer in unused})
        console.warn(f"{path}: these do not fit this transformer and are left out: {', '.join(kinds)}.")
    if left_out := lora.metadata.get("left_out"):
        console.warn(f"{path} lacks {left_out} tensors that were trained with it. {DIFFUSERS_FILE} has them.")
    return lora


def read_metadata(path: Path) -> dict[str, Any]:
    """The training settings in the header of a LoRA that reeltune wrote, such as a student's timesteps."""
    path = find(path)
    return tensor_files.stamped_metadata(path, tensor_files.open_file(path)[1])


def components_in(path: Path) -> set[str]:
    """The transformers that a file's keys are for, if any key names `transformer_2`. Other keys fit either."""
    named = set(map(_component, tensor_files.open_file(path)[0]))
    return named if "transformer_2" in named else set()


def find(path: Path) -> Path:
    """The LoRA file that `path` means: itself, or the one in a run, checkpoint or peft folder."""
    step = next((p for p in (path, *path.parents) if p.parent.name in ("checkpoints", "exports")), None)
    if step and not step.exists() and (others := sorted(step.parents[1].glob("*/step-*/lora"))):
        remain = ", ".join(other.parent.relative_to(step.parents[1]).as_posix() for other in others)
        raise UserError(f"{step} does not exist. Of {step.parents[1]}, these have weights: {remain}.")
    if not path.is_dir():
        return path
    for name in (DIFFUSERS_FILE, f"lora/{DIFFUSERS_FILE}", "adapter_model.safetensors", "adapter_model.bin"):
        if (path / name).is_file():
            return path / name
    files = [file for file in path.glob("*.safetensors") if not file.name.startswith(".")]
    if len(files) == 1:
        return files[0]
    files += [*path.glob(f"*/{DIFFUSERS_FILE}"), *path.glob(f"lora/*/{DIFFUSERS_FILE}")]
    if not files:
        raise UserError(f"{path} has no LoRA file. Pass a .safetensors file, or a run that has saved one.")
    raise UserError(f"{path} does not hold just one LoRA. Pass one of: {', '.join(map(str, sorted(files)[:6]))}")


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of a model's base parameters, as files have them. A quantised layer may store another."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            shapes[f"{name}.weight"] = (layer.out_features, layer.in_features)
    return {name.replace("base_layer.", ""): shape for name, shape in shapes.items() if ".lora_" not in name}


def _kohya_name(layer: str) -> str:
    return layer.replace(".", "_")  # kohya's spelling, which cannot be turned back


def _any_block(layer: str) -> str:
    return re.sub(r"(?<=blocks_)\d+", "#", _kohya_name(layer))


def _component(key: str) -> str:
    return "transformer_2" if re.match(r"([\w.]*\.)?transformer_2\.", key) else "transformer"


def _takes_other_inputs(group: Mapping[str, Tensor], entry: KeyMapEntry, shapes: Shapes) -> bool:
    """Whether a file's layer has the model's outputs but another number of inputs, as for another task."""
    down, up = (group.get(kind, group.get("diff")) for kind in ("down", "up"))
    shape = shapes.get(f"{entry.parts[0]}.weight", ())
    if down is None or up is None or min(down.ndim, up.ndim, len(shape)) < 2:
        return False
    return len(up) == shape[0] and down[0].numel() != math.prod(shape[1:])


def _entries_by_name(shapes: Shapes, key_map: KeyMap) -> dict[str, KeyMapEntry]:
    """Every name under which a file may address one of this model's layers."""
    entries: dict[str, KeyMapEntry] = {}
    for layer in {split_name(name)[0] for name in shapes}:
        entry = key_map.from_diffusers(layer)
        entries |= {_kohya_name(spelling): entry for spelling in entry.spellings}
        own_names = [layer]
        if len(entry.parts) > 1:  # OneTrainer numbers the parts of a fused layer
            own_names += [f"{spelling}.{entry.parts.index(layer)}" for spelling in entry.spellings]
        entries |= dict.fromkeys(map(_kohya_name, own_names), KeyMapEntry((layer,), (layer,), swapped=False))
    return entries


def _add_layer(
    lora: Lora,
    path: Path,
    layer: str,
    group: dict[str, Tensor],
    entry: KeyMapEntry,
    shapes: Shapes,
    config: Mapping[str, Any],
) -> None:
    """Put one of the file's layers into `lora`, split if it is fused."""
    leaf = ".weight" if f"{entry.parts[0]}.weight" in shapes else ""
    sizes = [shapes[part + leaf][0] for part in entry.parts]
    shape = (sum(sizes), *shapes[entry.parts[0] + leaf][1:])

    def add_delta(ending: str, delta: Tensor, expected: tuple[int, ...]) -> None:
        _check_shape(path, layer + ending, delta.shape, expected)
        for part, rows in zip(entry.parts, entry.reorder(delta).split(sizes), strict=True):
            if part + ending not in shapes:
                raise UserError(_mismatch(path, [layer + ending], 1))
            lora.deltas[part + ending] = lora.deltas.get(part + ending, 0) + rows

    if "diff" in group:
        add_delta(leaf, group["diff"], shape)
    if "diff_b" in group:
        add_delta(".bias", group["diff_b"], shape[:1])
    if group.keys() <= {"diff", "diff_b"}:
        return
    if not all(kind in group and group[kind].ndim >= 2 and group[kind].numel() for kind in ("down", "up")):
        raise UserError(f"{path} lacks one of the two LoRA matrices of {layer}. Export it again from its trainer.")

    down, up = group["down"].flatten(1), group["up"].flatten(1)
    _check_shape(path, layer, (len(up), down.shape[1]), (shape[0], math.prod(shape[1:])))
    _check_shape(path, f"the up matrix of {layer}", up.shape, (shape[0], len(down)))
    if "alpha" in group:
        _check_shape(path, f"{layer}.alpha", (group["alpha"].numel(),), (1,))
        if "rank" in group and group["rank"].flatten().tolist() != [len(down)]:
            raise UserError(f"{path} gives {layer} a lora_rank that its matrices do not have. Export it again.")
        scale = group["alpha"].item() / len(down)
    else:
        scale = _peft_scale(path, config, layer, len(down))
    if "up_bias" in group:
        add_delta(".bias", scale * group["up_bias"], shape[:1])
    if len(shape) != 2:
        add_delta(leaf, (scale * up @ down).reshape(shape), shape)
        return
    for part, rows in zip(entry.parts, entry.reorder(scale * up).split(sizes), strict=True):
        if part in lora.layers:
            raise UserError(f"{path} holds several adapters for {part}. Save each in its own file.")
        # A fused layer made from separate ones is block-diagonal: each part gets back its own rank.
        used = rows.any(0) if len(entry.parts) > 1 else torch.ones(len(down), dtype=torch.bool)
        if used.any():
            lora.layers[part] = Factors(down[used], rows[:, used])


def _peft_config(path: Path, header: Mapping[str, str], component: str | None) -> dict[str, Any]:
    """peft's settings, which diffusers keeps in the header and peft itself beside the file."""
    if "lora_adapter_metadata" in header:
        config = tensor_files.json_object(header["lora_adapter_metadata"], path)
        own_last = sorted(config, key=lambda key: _component(key) == component)
        return {re.sub(r"^transformer(_2)?\.", "", key): config[key] for key in own_last}
    beside = path.with_name("adapter_config.json")
    if path.stem == "adapter_model":
        if beside.is_file():
            return tensor_files.json_object(beside.read_bytes(), beside)
        console.warn(f"{path} has no {beside.name} beside it, so alpha is taken to equal the rank.")
    return {}


def _peft_scale(path: Path, config: Mapping[str, Any], layer: str, rank: int) -> float:
    if config.get("lora_alpha") is None:
        return 1.0
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((a for end, a in patterns if re.fullmatch(rf"(.*\.)?({end})", layer)), config["lora_alpha"])
        return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (re.error, AttributeError, TypeError, ValueError):
        raise UserError(f"{path} has an unreadable lora_alpha or alpha_pattern. Export it again.") from None


def _check_shape(path: Path, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != tuple(expected):
        raise UserError(
            f"{path} does not fit this model: {name} is {list(found)} in the file and should be {list(expected)}. "
            "Pass the --model that it was trained on."
        )


def _mismatch(path: Path, keys: list[str], total: int) -> str:
    if not keys:
        return f"{path} holds no tensors. Export it again from its trainer."
    if any(re.search("dora_scale|lora_magnitude|lokr_|hada_", key) for key in keys):
        return f"{path} is a DoRA, LoKr or LoHa adapter. Only plain LoRA is supported."
    return (
        f"{path}: {len(keys)} of {total} keys are not LoRA weights for a layer of this transformer, such as "
        f"{', '.join(sorted(keys)[:3])}. Pass a LoRA file, and the --model that it was trained on."
    )
