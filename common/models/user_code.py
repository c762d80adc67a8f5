"""A user's own model code, and how generate.py finds it again: a model family, or a module that adds conditioning.

A run records each definition's file, name and hash in run.json, and generate.py imports that file. So a run that
records code is to be trusted like a script.
"""

import hashlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from reeltune.common import console
from reeltune.common.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Prompt = TypeVar("Prompt", bound="DataclassInstance")


@dataclass(frozen=True)
class Source:
    """Where a definition is: a Python file, the hash of its content, and a name in it."""

    file: str
    sha256: str
    name: str = ""
    """Empty if the file itself is meant, as for a family that is a module of functions."""

    @classmethod
    def of_file(cls, file: str | Path, name: str = "") -> Self:
        """The source of `name` in `file`, such as `Source.of_file(__file__)`."""
        path = Path(file).resolve()
        return cls(str(path), _sha256(path) if path.is_file() else "", name)  # a notebook's cell is no file

    @classmethod
    def of_class(cls, definition: type) -> Self:
        """The source of a class that stands at the top level of a file, be that a script or a module."""
        methods = [inspect.unwrap(value) for value in vars(definition).values() if inspect.isfunction(value)]
        file = methods[0].__code__.co_filename if methods else inspect.getfile(definition)
        return cls.of_file(file, definition.__qualname__)


class Conditioner(nn.Module):
    """Base class of a trained module that turns dataset columns into conditioning, such as an action embedding.

    Train it with `run.train(name, module)`. generate.py then builds it again from the same constructor arguments,
    which must be JSON values, loads its weights, and takes the columns' values from `--extra`.
    """

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """The constructor's positional and keyword arguments."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["arguments"] = args, kwargs
        return module

    def __init__(self, columns: Mapping[str, Sequence[int] | None]) -> None:
        """`columns` gives the shape of one row's value in each column that the module reads, or None for text."""
        super().__init__()
        self.columns = {name: None if shape is None else tuple(shape) for name, shape in columns.items()}
        self.source = Source.of_class(type(self))
        try:
            json.dumps(self.arguments)
        except TypeError as error:
            raise UserError(
                f"The arguments of {type(self).__name__} are recorded for generate.py, so they must be numbers, text "
                f"or lists of them ({error})."
            ) from None

    def forward(self, conditioning: dict[str, Tensor], extra: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the model's conditioning, changed by the columns in `extra`, which are [batch, ...] each."""
        raise NotImplementedError

    @torch.no_grad()
    def condition(self, prompt: Prompt) -> Prompt:
        """Apply the module to a `data.Prompt`. Guidance then steers by the caption alone: both passes get `extra`."""
        fields, device = vars(prompt), next(self.parameters()).device

        def on_device(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in values.items()}

        extra = on_device(fields["extra"])
        return replace(prompt, **{side: self(on_device(fields[side]), extra) for side in ("conditioning", "negative")})


def record(spec: Any, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The `code` entry of run.json, for a model's `Spec` and the run's plain modules by name."""
    code: dict[str, Any] = {"family": asdict(spec.source)} if spec.source else {}
    for name, module in modules.items():
        if isinstance(module, Conditioner):
            args, kwargs = module.arguments
            entry = {"source": asdict(module.source), "args": args, "kwargs": kwargs}
            code.setdefault("conditioners", {})[name] = entry
    return code


def import_file(path: Path) -> ModuleType:
    """Import a Python file, and say so. A recipe does not train, since it is not imported as `__main__`."""
    path = path.expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"--code {path}: no such Python file. Check the path.")
    return _import(path, _sha256(path))


@cache
def _import(path: Path, sha256: str) -> ModuleType:
    console.say(f"Loading code from {path}")
    module_spec = importlib.util.spec_from_file_location(f"reeltune_user_{sha256[:12]}", path)
    assert module_spec and module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.parent))  # as a script, it could import the files beside it
    module_spec.loader.exec_module(module)
    return module


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
