"""Sampling the run of an edited recipe: its own model family, its conditioning modules, and their --extra inputs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reeltune.common.errors import UserError
from reeltune.common.models import families
from reeltune.common.models.user_code import Conditioner, Source, import_file
from reeltune.common.run.finished import Finished


def own_family(run: Finished | None, files: Sequence[Path]) -> families.Family[Any] | None:
    """The family that the run recorded or that the --code `files` define. None if it is a built-in one."""
    if run is None:
        if len(files) > 1:
            raise UserError("Without --run, --code takes one file: the one that defines the family of --model.")
        return families.from_file(files[0]) if files else None
    if not (source := _recorded(run, files).get("family")):
        return None
    definition = _load(Source(**source), run, files)
    return definition() if callable(definition) else definition  # a class, or a module


def load_conditioners(run: Finished | None, files: Sequence[Path]) -> list[Conditioner]:
    """The modules that the run trained to turn dataset columns into conditioning, with their weights."""
    if run is None:
        return []
    modules = []
    for name, entry in _recorded(run, files).get("conditioners", {}).items():
        module = _load(Source(**entry["source"]), run, files)(*entry["args"], **entry["kwargs"])
        modules.append(run.load_extra(name, module))
    return modules


def _recorded(run: Finished, files: Sequence[Path]) -> dict[str, Any]:
    """Where the run's own family and conditioning modules are defined, if it has any."""
    code = run.info.get("code", {})
    if files and not code:
        raise UserError(f"The run {run.folder} has no model code of its own. Leave out --code.")
    return code


def _load(source: Source, run: Finished, files: Sequence[Path]) -> Any:
    """Import a definition from the --code `files`, or without any from the file that the run recorded."""
    what, path = source.name or "model family", Path(source.file)
    if not files:
        if not path.is_absolute() or path.resolve().is_relative_to(run.root):
            raise UserError(f"The run's code, {path}, may have come with the run. If you trust it, pass --code {path}")
        if not path.is_file():
            raise UserError(f"The run's {what} was defined in {path}, which is missing. Pass it as --code FILE.")
        if Source.of_file(path).sha256 != source.sha256:
            raise UserError(
                f"The run's {what} was defined in {path}, which has changed since. To sample with the file as it is "
                f"now, pass --code {path}"
            )
        files = [path]
    for module in map(import_file, files):
        if hasattr(module, source.name or "read_spec"):
            return getattr(module, source.name) if source.name else module
    raise UserError(
        f"{' '.join(map(str, files))} does not define the run's {what} at its top level. Pass all the files with "
        "the run's model code as --code FILE..."
    )


def parse_extra(assignments: Sequence[str], columns: Mapping[str, tuple[int, ...] | None]) -> dict[str, Any]:
    """Parse `--extra NAME=VALUE ...` into a batch of one, with a value for each of `columns`."""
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
            raise UserError(f"This run was trained with the input `{name}`. Pass it as {_example_flag(name, shape)}.")
    return extra


def _parse_numbers(name: str, text: str, shape: tuple[int, ...]) -> torch.Tensor:
    """One --extra value as a tensor of this shape: fp32, like a column in training."""
    try:
        value = torch.tensor(json.loads(text), dtype=torch.float32)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise UserError(
            f"--extra {name}={text} is not a number or a list of numbers. Write {_example_flag(name, shape)}."
        ) from None
    if value.shape != shape:
        raise UserError(
            f"--extra {name}={text} has the shape {list(value.shape)}, and the run was trained with {list(shape)}. "
            f"Write {_example_flag(name, shape)}."
        )
    if not value.isfinite().all():
        raise UserError(f"--extra {name}={text} holds NaN or infinity. Give finite numbers.")
    return value


def _example_flag(name: str, shape: tuple[int, ...] | None) -> str:
    """The flag with a value of the right kind, for error messages."""
    if shape is None:
        return f'--extra "{name}=TEXT"'
    zeros = str(torch.zeros(shape, dtype=torch.int).tolist())
    return f'--extra "{name}={zeros}"' if len(zeros) < 40 else f'--extra "{name}=[...]" with the shape {list(shape)}'
