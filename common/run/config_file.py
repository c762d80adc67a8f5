"""YAML files of flags: reading one for --config as it was typed, and writing and reading a run's config.yaml."""

import difflib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import yaml

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.flags import flag

_HEADER = "# The settings of the run in "


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for each flag's own type to read: YAML would make 007 a 7, and `no` a False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value).replace("-", "_"), key.start_mark.line + 1
            if name in lines:
                raise yaml.YAMLError(f"`{name}` is set twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def arguments(path: Path, types: Mapping[str, Any], overridden: set[str]) -> dict[str, list[str]]:
    """Each entry of a --config file that is not `overridden` as command-line words, so that one parser checks both."""
    values = _read(path, types.keys() - {"config"})
    if "output" not in overridden:
        values = _for_its_own_run(path, values)
    elif (path.parent / "run.json").is_file():
        values = relocated(values, path.parent)
    return {name: _words(path, name, value, types[name]) for name, value in values.items() if name not in overridden}


def dump(settings: Mapping[str, Any]) -> str:
    """The text of a run's config.yaml."""
    return _header(settings["output"]) + "\n" + yaml.safe_dump(dict(settings), allow_unicode=True, sort_keys=False)


def relocated(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The settings of a run that is now in `folder`. A path that is gone may have moved along with it."""
    old = str(settings.get("output") or folder)

    def find(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: find(item) for key, item in value.items()}
        if isinstance(value, list):
            return [find(item) for item in value]
        gone = isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)
        if gone and Path(value).anchor == Path(old).anchor:
            moved = os.path.abspath(os.path.join(folder, os.path.relpath(value, old)))
            return moved if os.path.exists(moved) else value
        return value

    return find(dict(settings))


def takes_list(hint: Any) -> bool:
    """Whether a flag of this type takes any number of values."""
    return any(get_origin(one) is list or ... in get_args(one) for one in _alternatives(hint))


def _header(output: Any) -> str:
    return _HEADER + json.dumps(output)


def _read(path: Path, names: set[str]) -> dict[str, Any]:
    try:
        values = yaml.load(path.read_bytes(), _TextLoader) or {}
    except FileNotFoundError:
        raise UserError(f"--config {path}: no such file. Check the path.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read as YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold one `flag: value` a line, such as `lr: 0.0001`.")
    if "distributed_type" in values:
        raise UserError(f"{path} is accelerate's: pass it as `accelerate launch --config_file {path} RECIPE`.")
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for name in values:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            way_out = f"Did you mean `{close[0]}`, or is" if close else "--help lists the flags. Is"
            raise UserError(f"--config {path} has the unknown key `{name}`. {way_out} the file for another recipe?")
    return values


def _for_its_own_run(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A run's config.yaml continues the run that it lies in, not the one that it was copied from."""
    if not isinstance(output := values.get("output"), str) or os.path.realpath(output) == os.path.realpath(path.parent):
        return values
    first_line = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    unedited, in_a_run = first_line == _header(output), (path.parent / "run.json").is_file()
    # Earlier releases wrote no header.
    if in_a_run and (unedited or (path.name == "config.yaml" and not first_line.startswith(_HEADER))):
        console.say(f"{path} was written in {output}. This run uses {path.parent}, where it is now.")
        return relocated(values, path.parent) | {"output": str(path.parent)}
    if unedited and os.path.isfile(os.path.join(output, "run.json")):
        raise UserError(
            f"--config {path} is a copy of the settings of the run {output}, and would train that run. Pass --output "
            "with a new folder, or with that one to continue it."
        )
    return values


def _words(path: Path, name: str, value: Any, hint: Any) -> list[str]:
    kinds, where = _alternatives(hint), f"--config {path}: `{name}`"
    several = any(get_origin(kind) in (tuple, list) for kind in kinds)
    if isinstance(value, dict) or (isinstance(value, list) and not several):
        shape = "a value or a list" if several or isinstance(value, dict) else "one value"
        raise UserError(f"{where} must be {shape}. Quote text that has a colon or brackets.")
    if value is None:
        if NoneType in kinds:
            return [f"{flag(name)}=None"]
        if str in kinds or takes_list(hint):
            return [f"{flag(name)}=" if str in kinds else flag(name)]
        raise UserError(f"{where} has no value. Give it one, or remove the line.")
    if isinstance(value, list):
        return [flag(name), *_flatten(value, where)]
    if bool in kinds and (truth := _TextLoader.bool_values.get(value.lower())) is not None:
        return [flag(name if truth else f"no_{name}")] if hint is bool else [f"{flag(name)}={truth}"]
    return [f"{flag(name)}={'inf' if float in kinds and value.lower() == '.inf' else value}"]


def _flatten(values: list[Any], where: str) -> Iterator[str]:
    """A list's words. A mapping in it, such as a source with its own settings, is one word of JSON."""
    for value in values:
        if value is None:
            raise UserError(f"{where} has an empty item. Give it a value, or remove it.")
        if isinstance(value, list):
            yield from _flatten(value, where)
        else:
            yield json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
