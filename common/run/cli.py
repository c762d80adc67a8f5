"""The command line: flags and --config in; a short message, never a traceback, for a user's mistake."""

import difflib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
import tyro
import yaml

from reeltune.common import console
from reeltune.common.distributed.world import RanksDisagree
from reeltune.common.errors import UserError, out_of_memory
from reeltune.common.memory import devices
from reeltune.common.run import usage
from reeltune.common.run.config import TrainConfig, flag

Config = TypeVar("Config")


def launch(main: Callable[[Config], None], config_class: type[Config]) -> None:
    """Run `main` on the command line's flags."""
    devices.avoid_fragmentation()
    try:
        main(parse(config_class, sys.argv[1:]))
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
    """Flags override the file named by --config, which overrides the dataclass's defaults."""
    if issubclass(config_class, TrainConfig) and {"-h", "--help"} & set(args):
        usage.show(config_class)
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
            _let_first_process_speak()
        raise
    values = {name: _at_home(getattr(cfg, name)) for name in names}
    return replace(cfg, **values, **({"given": frozenset(given)} if hasattr(cfg, "given") else {}))


def _at_home(value: Any) -> Any:
    """No shell expands the ~ of a path in a YAML file, or after `--flag=`."""
    if isinstance(value, tuple):
        return tuple(map(_at_home, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value


def _flag_names(config_class: Any) -> set[str]:
    return {field.name for field in fields(config_class)} - {"given"}


def _config_path(args: Sequence[str]) -> Path | None:
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    paths = [value for word, value in pairwise(words) if word == "--config"]
    return _at_home(Path(paths[-1])) if paths else None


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
    return [flag(name), *_flat(value)] if isinstance(value, list) else [f"{flag(name)}={value}"]


def _flat(values: list[Any]) -> Iterator[str]:
    for value in values:
        yield from _flat(value) if isinstance(value, list) else [str(value)]


def _fail(message: str) -> NoReturn:
    _let_first_process_speak()
    where = "" if console.is_first_process() else f" on rank {os.environ['RANK']}"
    print(f"error{where}: {console.plain(message)}", file=sys.stderr, flush=True)
    sys.exit(1)


def _let_first_process_speak() -> None:
    """Most mistakes hit all ranks, and the launcher ends them all when one exits: so the message appears once."""
    if not console.is_first_process():
        time.sleep(5)
