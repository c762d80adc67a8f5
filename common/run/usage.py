"""--help for a training recipe: its many flags in groups, one for each config class that declares some."""

import inspect
from dataclasses import field, fields, is_dataclass, make_dataclass
from typing import Annotated, Any, get_type_hints

import tyro
from tyro.conf import OmitArgPrefixes, Suppress

from reeltune.common import console
from reeltune.common.data import DataConfig
from reeltune.common.models.config import ModelConfig
from reeltune.common.run.config import TrainConfig

_FIRST = {ModelConfig: "model", DataConfig: "data", TrainConfig: "training"}
_NO_HINT = tyro.conf.arg(help_behavior_hint="")  # where the default is None, the flag's own text says what that means


def show(config_class: type) -> None:
    """Print the help, and exit."""
    classes = [cls for cls in config_class.__mro__ if is_dataclass(cls)]
    owners = {name: cls for cls in reversed(classes) for name in inspect.get_annotations(cls)}
    groups: dict[str, type] = {}
    for cls in dict.fromkeys([*_FIRST, *classes]):
        title = _FIRST.get(cls) or cls.__name__.removesuffix("Config").lower() or "recipe"
        groups[f"more_{title}" if title in groups else title] = _only_own_flags(cls, owners)
    tyro.cli(
        make_dataclass("Flags", groups.items()),
        args=["--help"],
        description=config_class.__doc__,
        config=(OmitArgPrefixes,),
        console_outputs=console.is_first_process(),
    )


def _only_own_flags(cls: Any, owners: dict[str, Any]) -> type:
    types = get_type_hints(cls, include_extras=True)
    changed: list[Any] = []
    for flag in fields(cls):
        if owners[flag.name] is not cls:
            changed.append((flag.name, Suppress[object], field(default=None, kw_only=True)))
        elif flag.default is None:
            changed.append((flag.name, Annotated[types[flag.name], _NO_HINT], field(default=None)))
    return make_dataclass(cls.__name__, changed, bases=(cls,), frozen=True, namespace={"__doc__": " "})
