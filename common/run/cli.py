"""The command line: parsing flags and --config, grouping --help, and showing a user's mistake without a traceback."""

import errno
import inspect
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

import torch
import torch.distributed as dist
import tyro
from tyro.conf import OmitArgPrefixes, Suppress

from reeltune.common import console
from reeltune.common.data import DataConfig
from reeltune.common.distributed.world import RanksDisagree
from reeltune.common.errors import Stopped, UserError, out_of_memory
from reeltune.common.memory import devices
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import config_file, global_rng, signals
from reeltune.common.run.config import FineTuneConfig, TrainConfig

Config = TypeVar("Config")

_HELP_GROUPS = {ModelConfig: "model", DataConfig: "data", TrainConfig: "training", FineTuneConfig: "fine_tuning"}
_NO_HINT = tyro.conf.arg(help_behavior_hint="")  # where the default is None, the flag's own text says what that means


def launch(main: Callable[[Config], None], config_class: type[Config]) -> None:
    """Run `main` on the command line's flags."""
    devices.avoid_fragmentation()
    with console.ignoring_lost_output():
        try:
            with signals.interrupting():
                cfg = parse(config_class, sys.argv[1:])
                if isinstance(cfg, TrainConfig):  # for modules that the recipe builds before its run begins
                    global_rng.seed_default(torch.device("cpu"), cfg.seed, "launch")
                main(cfg)
        except (UserError, RanksDisagree) as error:
            _fail(str(error))
        except torch.OutOfMemoryError as error:  # outside a run, which knows better what would help
            ways_out = ["lower --frames, --height or --width", "raise --memory-gb if you set it"]
            _fail(str(out_of_memory(error, ways_out)))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
                raise
            _fail(f"{error}. Make room or fix the permissions, then run the same command again.")
        except Stopped as stop:
            console.warn(f"stopped by {stop.signal.name}")
            sys.exit(128 + stop.signal)
        except KeyboardInterrupt:
            console.warn("interrupted")
            sys.exit(130)
    if dist.is_initialized():
        dist.destroy_process_group()


def parse(config_class: type[Config], args: Sequence[str]) -> Config:
    """Build a config from command-line words. Flags override the file named by --config, then the defaults.

    A flag that takes a list may be repeated, and keeps all its values. Any other takes its last.
    """
    if issubclass(config_class, TrainConfig) and {"-h", "--help"} & set(args):
        _show_help(config_class)
    hints = get_type_hints(config_class)
    types = {name: hints[name] for name in _flag_names(config_class)}
    words = [_name(word) for word in args if word.startswith("--")]
    given = {word if word in types else word.removeprefix("no_") for word in words}
    from_file: dict[str, list[str]] = {}
    if "config" in types and (path := _config_path(args)):
        length = {"steps", "epochs"}  # one on the command line replaces the other in the file
        replaces = issubclass(config_class, FineTuneConfig) and given & length
        from_file = config_file.arguments(path, types, given | length if replaces else given)
    lists = {name for name, hint in types.items() if config_file.takes_list(hint)}
    try:
        words = [*chain.from_iterable(from_file.values()), *_join_repeated(args, lists)]
        cfg: Any = tyro.cli(config_class, args=words, console_outputs=console.is_first_process())
    except SystemExit as stop:
        if stop.code and from_file:
            console.warn(f"the keys of {path} count as flags, so the mistake may be there")
        if stop.code:
            _wait_for_first_process()
        raise
    values = {name: _expand_user(getattr(cfg, name)) for name in types}
    return replace(cfg, **values, **({"given": frozenset({*given, *from_file})} if hasattr(cfg, "given") else {}))


def _name(word: str) -> str:
    """The field that a word such as `--save-every=5` sets."""
    return word[2:].partition("=")[0].replace("-", "_")


def _join_repeated(args: Sequence[str], lists: set[str]) -> list[str]:
    """Turn `--data a --data b` into `--data a b`, for the flags in `lists`."""
    groups: list[list[str]] = [[]]
    joined: dict[str, list[str]] = {}
    current = groups[0]
    for word in args:
        if not word.startswith("--"):
            current.append(word)
        elif (name := _name(word)) in joined:
            current = joined[name]
            current[:1] = current[0].split("=", 1)
            current += word.split("=", 1)[1:]
        else:
            groups.append(current := [word])
            if name in lists:
                joined[name] = current
    return list(chain.from_iterable(groups))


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


def _show_help(config_class: type) -> None:
    """Print a training recipe's flags in groups, one for each config class that declares some, and exit."""
    classes = [cls for cls in config_class.__mro__ if is_dataclass(cls)]
    owners = {name: cls for cls in reversed(classes) for name in inspect.get_annotations(cls)}
    groups: dict[str, type] = {}
    for cls in dict.fromkeys([*(cls for cls in _HELP_GROUPS if cls in classes), *classes]):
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
