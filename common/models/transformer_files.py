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
    faults = [f"{name} is missing" for name in wanted if name not in found and name not in model.initial_values]
    faults += [f"{name} has no place in the model" for name in found if name not in wanted]
    faults += [f"{n} is {found[n]}, not {shape}" for n, shape in wanted.items() if found.get(n, shape) != shape]
    if faults:
        more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
        raise UserError(
            f"The weights in {model.spec.transformers[model.component]} do not fit the model's config: "
            f"{'; '.join(faults[:3])}{more}. Check --model, or download it again."
        )
