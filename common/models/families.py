"""For scripts that serve every family: the package that reads, builds, encodes for and samples a model."""

import importlib
from pathlib import Path
from types import ModuleType

from reeltune.common.errors import UserError
from reeltune.common.weights import hub

_BY_CLASS = {"WanTransformer3DModel": "wan", "HunyuanVideoTransformer3DModel": "hunyuan"}


def named(family: str) -> ModuleType:
    """The package of `Spec.family`. Each has `read_spec`, `build`, `Encoder` and `Sampler`."""
    return importlib.import_module(f"reeltune.common.models.{family}")


def of(model: str | None, base_model: str | None = None) -> ModuleType:
    """The package for these values of --model and --base-model. With neither, the default toy's."""
    if (name := base_model or model) is None:
        return named("wan")
    if model and (Path(model).expanduser() / "high_noise_model").is_dir():  # Wan 2.2 in its original layout
        return named("wan")
    pipeline = hub.locate(name, base_model)
    for class_name, family in _BY_CLASS.items():
        if pipeline.transformers(class_name):
            return named(family)
    kind = pipeline.model_index.get("_class_name")
    raise UserError(f"{name} is a {kind}. Use a Wan 2.1, Wan 2.2 or HunyuanVideo model.")
