"""A user's own model code, and how generate.py finds it again: a model family, or a module that adds conditioning.

A run records each definition's file, name and hash in run.json. The code itself is never copied into the run, so
sampling someone else's run cannot execute a file that came with it unless `--code` names that file.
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

    def load(self, overrides: Sequence[Path] = ()) -> Any:
        """Import the definition: from the first of `overrides` (--code) that has it, or from the recorded file."""
        what, path = self.name or "model family", Path(self.file)
        for file in overrides:
            if hasattr(module := import_file(file), self.name or "read_spec"):
                return getattr(module, self.name) if self.name else module
        if not path.is_file() or _sha256(path) != self.sha256:
            if overrides:
                given = " ".join(map(str, overrides))
                raise UserError(f"--code {given} does not define the run's {what}. Pass the file that does.")
            if not path.is_file():
                raise UserError(f"The run's {what} was defined in {path}, which is missing. Pass it as --code FILE.")
            raise UserError(
                f"The run's {what} was defined in {path}, which has changed since. To sample with the file as it is "
                f"now, pass --code {path}"
            )
        module = import_file(path)
        if self.name and not hasattr(module, self.name):
            raise UserError(f"{path} does not define {what} at its top level. Move it there, and pass --code {path}")
        return getattr(module, self.name) if self.name else module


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


def parse_extra(assignments: Sequence[str], columns: Mapping[str, tuple[int, ...] | None]) -> dict[str, Any]:
    """Parse generate.py's `--extra NAME=VALUE ...` into a batch of one, with a value for each of `columns`."""
    extra: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f'--extra {assignment} is not NAME=VALUE. Quote a value with spaces: "action=[1, 0]".')
        if name not in columns:
            known = f"It takes: {', '.join(columns)}." if columns else "It needs a --run that trained a Conditioner."
            raise UserError(f"--extra {name}: the model has no such input. {known}")
        if name in extra:
            raise UserError(f"--extra gives {name} twice. Keep one.")
        shape = columns[name]
        extra[name] = [text] if shape is None else _parse_numbers(name, text, shape)[None]
    for name, shape in columns.items():
        if name not in extra:
            raise UserError(f"This run was trained with the input `{name}`. Pass it as {_example(name, shape)}.")
    return extra


def _parse_numbers(name: str, text: str, shape: tuple[int, ...]) -> Tensor:
    try:
        value = torch.tensor(json.loads(text))
    except (ValueError, TypeError, RuntimeError):
        raise UserError(
            f"--extra {name}={text} is not a number or a list of numbers. Write {_example(name, shape)}."
        ) from None
    if value.shape != shape:
        raise UserError(
            f"--extra {name}={text} has the shape {list(value.shape)}, and the run was trained with {list(shape)}. "
            f"Write {_example(name, shape)}."
        )
    if not value.isfinite().all():
        raise UserError(f"--extra {name}={text} holds NaN or infinity. Give finite numbers.")
    return value


def _example(name: str, shape: tuple[int, ...] | None) -> str:
    """The flag with a value of the right kind, for error messages."""
    if shape is None:
        return f'--extra "{name}=TEXT"'
    zeros = str(torch.zeros(shape, dtype=torch.int).tolist())
    return f'--extra "{name}={zeros}"' if len(zeros) < 40 else f'--extra "{name}=[...]" with the shape {list(shape)}'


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
