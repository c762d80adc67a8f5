"""The protocol of a model family, and finding the family of a model: a built-in one, or one in a user's file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import nn

from reeltune.common.errors import UserError
from reeltune.common.models import hunyuan, ltx2, spec, user_code, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.transformer import Transformer
from reeltune.common.weights import hub

SpecT = TypeVar("SpecT", bound=spec.Spec)


@runtime_checkable
class Family(Protocol[SpecT]):
    """All that recipes and generate.py need to know about one kind of model. A module or an object can implement it.

    The built-in packages do. `DiffusersFamily` implements it around a stock diffusers transformer, and is
    the short way to a new family. A family that is written from scratch sets `Spec.source`, so that its runs find it:
    `Source.of_file(__file__)` for a module, or `Source.of_class(type(self))` for a class that takes no arguments.
    """

    def read_spec(self, model: str | None, base_model: str | None = None, start_image: bool = False) -> SpecT:
        """Describe the model that --model and --base-model name, from its configs alone."""

    def build(self, spec: SpecT, cfg: ModelConfig, component: str = "transformer") -> Transformer:
        """Build a transformer on the meta device, with the trainable weights that `cfg` asks for."""

    @property
    def Encoder(self) -> Callable[[SpecT], spec.Encoder]:
        """Makes the encoder that `data.prepare` takes."""

    @property
    def Sampler(self) -> Callable[[SpecT, nn.Module], spec.Sampler]:
        """Makes the sampler for a loaded transformer."""


_BUILT_IN: dict[str, Family[Any]] = {"wan": wan, "hunyuan": hunyuan, "ltx2": ltx2}
_BY_CLASS = {
    "WanTransformer3DModel": "wan",
    "HunyuanVideoTransformer3DModel": "hunyuan",
    "LTX2VideoTransformer3DModel": "ltx2",
}


def named(family: str) -> Family[Any]:
    """The built-in family with this `Spec.family`."""
    return _BUILT_IN[family]


def of(model: str | None, base_model: str | None = None) -> Family[Any]:
    """The built-in family of --model and --base-model. With neither, it is the bundled toy's."""
    if (name := base_model or model) is None or (model and wan.is_original_layout(model)):
        return wan
    if base_model is None and Path(name).expanduser().is_file():  # its family finds the pipeline by its sizes
        return hunyuan if hunyuan.is_single_file(name) else wan
    pipeline = hub.locate(name, base_model)
    for class_name, family in _BY_CLASS.items():
        if pipeline.transformers(class_name):
            return named(family)
    raise UserError(
        f"{name} is a {pipeline.model_index.get('_class_name')}. Use a Wan, HunyuanVideo or LTX-2 model, or pass "
        "the file that defines this model's family as --code FILE (see docs/editing.md)."
    )


def from_file(path: Path) -> Family[Any]:
    """The family that a file defines: the file itself if it implements `Family`, or else its one class that does."""
    module: Any = user_code.import_file(path)
    if isinstance(module, Family):
        return module
    classes = [value for value in vars(module).values() if inspect.isclass(value) and not inspect.isabstract(value)]
    found: list[Any] = [cls for cls in classes if cls.__module__ == module.__name__ and isinstance(cls, Family)]
    if len(found) != 1:
        names = ", ".join(cls.__name__ for cls in found) or "none"
        raise UserError(f"--code {path} must define one model family, and it defines {names}. See docs/editing.md.")
    return found[0]()
