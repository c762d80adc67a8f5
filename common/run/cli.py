"""The command line: parsing flags and --config, grouping --help, and showing a user's mistake without a traceback."""

import difflib
import errno
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

import torch
import torch.distributed as dist
import tyro
import yaml
from tyro.conf import OmitArgPrefixes, Suppress

from reeltune.common import console
from reeltune.common.data import DataConfig
from reeltune.common.distributed.world import RanksDisagree
from reeltune.common.errors import UserError, out_of_memory
from reeltune.common.flags import flag
from reeltune.common.memory import devices
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import global_rng
from reeltune.common.run.config import TrainConfig

Config = TypeVar("Config")

_HELP_GROUPS = {ModelConfig: "model", DataConfig: "data", TrainConfig: "training"}
_NO_HINT = tyro.conf.arg(help_behavior_hint="")  # where the default is None, the flag's own text says what that means


def launch(main: Callable[[Config], None], config_class: type[Config]) -> None:
    """Run `main` on the command line's flags."""
    devices.avoid_fragmentation()
    try:
        cfg = parse(config_class, sys.argv[1:])
        if isinstance(cfg, TrainConfig):  # for modules that the recipe builds before its run begins
            global_rng.seed_default(torch.device("cpu"), cfg.seed, "launch")
        main(cfg)
    except (UserError, RanksDisagree) as error:
        _fail(str(error))
    except torch.OutOfMemoryError as error:  # outside a run, which knows better what would help
        _fail(str(out_of_memory(error, ["lower --frames, --height or --width", "raise --memory-gb if you set it"])))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        _fail(f"{error}. Make room or mend the permissions, then run the same command again.")
    except KeyboardInterrupt:
        console.warn("interrupted")
        sys.exit(130)
    if dist.is_initialized():
        dist.destroy_process_group()


def parse(config_class: type[Config], args: Sequence[str]) -> Config:
    """Build a config from command-line words. Flags override the file named by --config, then the defaults."""
    if issubclass(config_class, TrainConfig) and {"-h", "--help"} & set(args):
        _show_help(config_class)
    names = _flag_names(config_class)
    words = [word[2:].partition("=")[0].replace("-", "_") for word in args if word.startswith("--")]
    given = {word if word in names else word.removeprefix("no_") for word in words}
    from_file: list[str] = []
    if "config" in names and (path := _config_path(args)):
        for name, value in _read_config(path, names).items():
            if name not in given:
                given.add(name)
                from_file += _as_arguments(name, value)
    try:
        cfg: Any = tyro.cli(config_class, args=[*from_file, *args], console_outputs=console.is_first_process())
    except SystemExit as stop:
        if stop.code and from_file:
            console.warn(f"the keys of {path} count as flags, so the mistake may be there")
        if stop.code:
            _wait_for_first_process()
        raise
    values = {name: _expand_user(getattr(cfg, name)) for name in names}
    return replace(cfg, **values, **({"given": frozenset(given)} if hasattr(cfg, "given") else {}))


def _expand_user(value: Any) -> Any:
    """Expand a path's ~, which no shell does in a YAML file or after `--flag=`."""
    if isinstance(value, tuple):
        return tuple(map(_expand_user, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value


def _flag_names(config_class: Any) -> set[str]:
    return {entry.name for entry in fields(config_class)} - {"given"}


def _config_path(args: Sequence[str]) -> Path | None:
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    paths = [value for word, value in pairwise(words) if word == "--config"]
    return _expand_user(Path(paths[-1])) if paths else None


def _read_config(path: Path, names: set[str]) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8-sig")) or {}
    except FileNotFoundError:
        raise UserError(f"--config {path}: no such file. Check the path.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read as YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold one `flag: value` a line, such as `lr: 0.0001`.")
    if "distributed_type" in values:
        raise UserError(f"{path} is accelerate's: pass it as `accelerate launch --config_file {path} RECIPE`.")
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for name, value in values.items():
        if name not in names - {"config"}:
            close = difflib.get_close_matches(name, names - {"config"}, n=1)
            way_out = f"Did you mean `{close[0]}`, or is" if close else "--help lists the flags. Is"
            raise UserError(f"--config {path} has the unknown key `{name}`. {way_out} the file for another recipe?")
        if isinstance(value, dict):
            raise UserError(f"--config {path}: `{name}` must be a value or a list. Quote text that has a colon.")
    return values


def _as_arguments(name: str, value: Any) -> list[str]:
    """A YAML entry as command-line words, so that one parser checks both."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *_flatten(value)] if isinstance(value, list) else [f"{flag(name)}={value}"]


def _flatten(values: list[Any]) -> Iterator[str]:
    for value in values:
        yield from _flatten(value) if isinstance(value, list) else [str(value)]


def _show_help(config_class: type) -> None:
    """Print a training recipe's flags in groups, one for each config class that declares some, and exit."""
    classes = [cls for cls in config_class.__mro__ if is_dataclass(cls)]
    owners = {name: cls for cls in reversed(classes) for name in inspect.get_annotations(cls)}
    groups: dict[str, type] = {}
    for cls in dict.fromkeys([*_HELP_GROUPS, *classes]):
        title = _HELP_GROUPS.get(cls) or cls.__name__.removesuffix("Config").lower() or "recipe"
        groups[f"more_{title}" if title in groups else title] = _only_own_flags(cls, owners)
    tyro.cli(
        make_dataclass("Flags", groups.items()),
        args=["--help"],
        description=config_class.__doc__,
        config=(OmitArgPrefixes,),
        console_outputs=console.is_first_process(),
    )


def _only_own_flags(cls: Any, owners: dict[str, Any]) -> type:
    """A subclass of `cls` that hides the flags which another class declared."""
    types = get_type_hints(cls, include_extras=True)
    changed: list[Any] = []
    for entry in fields(cls):
        if owners[entry.name] is not cls:
            changed.append((entry.name, Suppress[object], field(default=None, kw_only=True)))
        elif entry.default is None:
            changed.append((entry.name, Annotated[types[entry.name], _NO_HINT], field(default=None)))
    return make_dataclass(cls.__name__, changed, bases=(cls,), frozen=True, namespace={"__doc__": " "})


def _fail(message: str) -> NoReturn:
    _wait_for_first_process()
    where = "" if console.is_first_process() else f" on rank {os.environ['RANK']}"
    print(f"error{where}: {console.plain(message)}", file=sys.stderr, flush=True)
    sys.exit(1)


def _wait_for_first_process() -> None:
    """Let rank 0 print its error and exit first. The launcher then ends the others, so a shared error appears once."""
    if not console.is_first_process():
        time.sleep(5)
