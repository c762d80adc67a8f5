"""A pipeline's VAE or encoder from a single file, as ComfyUI and the models' authors publish them.

The file gives the weights. The architecture is still the pipeline's config.json.
"""

import math
import pkgutil
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from reeltune.common.errors import UserError
from reeltune.common.weights import tensor_files, weight_files
from reeltune.common.weights.tensor_files import Stored

StoredTensors = Mapping[str, Stored]

_WRAPPER = re.compile(r"(text_encoders\.\w+\.transformer\.|(vae|model|language_model|text_model|vision_model)\.)*")
_NO_WEIGHTS = ("spiece_model", "position_ids")  # ComfyUI's tokenizer, and a buffer that old versions saved


@dataclass(frozen=True)
class Component:
    """A component of a pipeline that a single file can supply."""

    name: str
    """Its folder in the pipeline."""
    flag: str
    model_class: str
    """As `library:Class`, so that it is imported only if a file is given."""
    rename: Callable[[StoredTensors, Mapping[str, Any]], StoredTensors] | None = None
    """Gives other programs' tensors the names of that class. Its second argument is the component's config."""
    tied: tuple[str, ...] = ()
    """Second names of weights that files hold once."""


@dataclass(frozen=True)
class SingleFile:
    """The file that holds a component's weights. Making one checks its header against the pipeline's config."""

    component: Component
    path: Path
    config_file: Path

    def __post_init__(self) -> None:
        self._open()

    def load(self, dtype: torch.dtype) -> Any:
        """The model on the CPU. Tensors are read and cast one at a time."""
        model, stored = self._open()
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        weights = {name: tensor.load().to(dtype).reshape(shapes[name]) for name, tensor in stored.items()}
        model.load_state_dict(weights, strict=False, assign=True)
        return model

    def write_folder(self, folder: Path) -> None:
        """Write the folder that `from_pretrained` reads, in the dtype of the file's largest weight."""
        model, stored = self._open()
        largest = max(stored.values(), key=lambda tensor: math.prod(tensor.shape))
        dtype = {"F32": torch.float32, "F16": torch.float16}.get(largest.dtype, torch.bfloat16)
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters() if name in stored}
        stem = "diffusion_pytorch_model" if self.component.model_class.startswith("diffusers") else "model"
        folder.mkdir(parents=True)
        shutil.copyfile(self.config_file, folder / "config.json")
        tensor_files.stream(folder / f"{stem}.safetensors", shapes, lambda name: stored[name].load(), dtype, {})

    def _open(self) -> tuple[Any, dict[str, Stored]]:
        """The model with its parameters on the meta device, and the file's tensor for each."""
        component, config = self.component, tensor_files.json_object(self.config_file.read_bytes(), self.config_file)
        stored = read_names(self.path, component.flag)
        stored = weight_files.dequantised(stored, self.path)
        stored = dict(component.rename(stored, config)) if component.rename else stored
        cls = pkgutil.resolve_name(component.model_class)
        with init_empty_weights(include_buffers=False):
            model = cls.from_config(config) if hasattr(cls, "from_config") else cls(cls.config_class.from_dict(config))
        names = {_unwrapped(name): name for name, _ in model.named_parameters() if name not in component.tied}
        shapes = {key: tuple(model.get_parameter(name).shape) for key, name in names.items()}
        if mismatches := _mismatches(stored, shapes):
            raise UserError(
                f"{component.flag} {self.path} is not the {cls.__name__} that {self.config_file} describes: "
                f"{mismatches}. Pass this model's own file, or leave out {component.flag}."
            )
        return model, {name: stored[key] for key, name in names.items()}


def single_files(folder: Path, given: Sequence[tuple[Component, Path | None]]) -> dict[str, SingleFile]:
    """The files that replace components of the pipeline in `folder`, by component. A path of None replaces nothing."""
    found: dict[str, SingleFile] = {}
    for component, path in given:
        if path is None:
            continue
        if component.name in found:
            raise UserError(f"{component.flag} gives two files for the model's {component.name}. Leave one out.")
        if not (config_file := folder / component.name / "config.json").is_file():
            raise UserError(f"The pipeline in {folder} has no {component.name}. Leave out {component.flag}.")
        found[component.name] = SingleFile(component, Path(path).expanduser().absolute(), config_file)
    return found


def read_names(path: Path, flag: str) -> dict[str, Stored]:
    """A file's tensors, still on disk, without the prefixes of the models that wrapped them."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"{flag} {path}: no such file. Give one .safetensors or .pth file.")
    stored = tensor_files.open_file(path)[0]
    return {_unwrapped(name): tensor for name, tensor in stored.items() if not name.endswith(_NO_WEIGHTS)}


def renamed(stored: StoredTensors, rules: Mapping[str, str | Callable[[re.Match[str]], str]]) -> dict[str, Stored]:
    """The tensors with each regular expression of `rules` replaced in their names, in order."""
    result = {}
    for name, tensor in stored.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def _unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name, count=1)


def _mismatches(stored: StoredTensors, shapes: weight_files.Shapes) -> str:
    """What keeps the tensors from filling these shapes. Other models in the file, and unused heads, do no harm."""

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]  # a linear layer may be stored as a 1x1 convolution

    kinds = {re.sub(r"\d+", "#", name) for name in shapes}
    found = {name: tuple(tensor.shape) for name, tensor in stored.items() if re.sub(r"\d+", "#", name) in kinds}
    found |= {name: shapes[name] for name in found.keys() & shapes if squeezed(found[name]) == squeezed(shapes[name])}
    return weight_files.describe_mismatches(found, shapes)
