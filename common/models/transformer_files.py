"""A transformer's weight files: opening them, and checking that they fit its architecture."""

from typing import Any

from reeltune.common import quant
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.weights import hub, weight_files
from reeltune.common.weights.weight_files import KeyMap


def open_files(spec: Spec, component: str, naming: KeyMap) -> weight_files.Weights:
    """Open the weights of one of a model's transformers, downloading them first if need be."""
    path = spec.transformers[component]
    if path.parent == spec.folder and not path.is_file():
        hub.fetch(spec, path.name)
    return weight_files.open_weights(path, naming)


def file_name(name: str) -> str:
    """A parameter's name without peft's wrapper."""
    return name.replace(".base_layer.", ".")


def check_shapes(model: Any) -> None:
    """Refuse files in which a weight of the `Transformer` is missing, extra or of another shape."""
    found = model.files().shapes
    wanted = {file_name(name): shape for name, shape in quant.file_shapes(model).items()}
    wanted |= {name: tuple(buffer.shape) for name, buffer in model.named_buffers() if name in found}
    wanted = {name: shape for name, shape in wanted.items() if name in found or name not in model.initial_values}
    if mismatches := weight_files.describe_mismatches(found, wanted):
        raise UserError(
            f"The weights in {model.spec.transformers[model.component]} do not fit the model's config: "
            f"{mismatches}. Check --model, or download it again."
        )
