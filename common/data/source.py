"""`Source`: one entry of --data, which is a path, or a mapping of a path and its own settings."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import yaml

from reeltune.common.data import captions
from reeltune.common.errors import UserError

MAX_REPEATS = 10_000
_NUMBERS = ("height", "width", "frames", "repeats")
_SWITCHES = ("buckets", "windows", "regularisation", "subfolders")
_PATHS = ("path", "mask_path", "default_mask", "control_path")
_SPELLINGS = {"regularization": "regularisation"}


@dataclass(frozen=True)
class Source:
    """A folder, index file or Hub dataset, and how to train on it. None means the value of the flag of that name."""

    path: str
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    buckets: bool | None = None
    """Whether clips keep their aspect ratio."""
    windows: bool | None = None
    """Whether a long clip is cut into several samples. None follows `buckets`."""
    repeats: int = 1
    trigger: str | None = None
    class_word: str | None = None
    regularisation: bool = False
    """Whether its clips show what the model should keep. They get no trigger word."""
    caption_prefix: str = ""
    caption_extension: str | None = None
    mask_path: str | None = None
    """A folder of masks that are named as the clips are."""
    default_mask: str | None = None
    """The mask of the clips that have none of their own."""
    control_path: str | None = None
    """A folder of control videos that are named as the clips are."""
    only: Literal["videos", "pictures"] | None = None
    subfolders: bool = True

    @classmethod
    def parse(cls, entry: Any) -> Self:
        """Read a path, a mapping, or a mapping as it is typed on the command line: `{path: stills, repeats: 4}`."""
        if isinstance(entry, cls):
            return entry
        if isinstance(entry, str) and entry.lstrip().startswith("{") and not os.path.exists(entry):
            entry = _parse_mapping(entry)
        if not isinstance(entry, Mapping):
            return cls(str(entry))

        names, values = [field.name for field in fields(cls)], {}
        where = f"--data {entry.get('path') or dict(entry)}"
        for key, value in entry.items():
            name = _SPELLINGS.get(key, str(key).replace("-", "_"))
            if name not in names:
                close = "".join(f" Did you mean `{n}`?" for n in difflib.get_close_matches(name, names, n=1))
                raise UserError(f"{where} has the unknown setting `{key}`.{close} There are: {', '.join(names)}.")
            if value is not None and (value != "" or name in ("trigger", "class_word")):
                values[name] = _parse_value(name, value, where)
        if "path" not in values:
            raise UserError(f"{where} has no `path`. Write it as {{path: clips, repeats: 2}}.")
        if values.get("regularisation") and values.get("trigger"):
            raise UserError(f"{where} is for regularisation, which gets no trigger word. Remove one of the two.")
        return cls(**values)

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults, with the path."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def absolute(self) -> Self:
        """The source with its local paths made absolute. A Hub id stays as it is."""
        paths = {name: os.path.expanduser(path) for name in _PATHS if (path := getattr(self, name))}
        changes: dict[str, Any] = {name: os.path.abspath(path) for name, path in paths.items() if os.path.exists(path)}
        return replace(self, **changes)

    @property
    def size(self) -> tuple[int, int, int]:
        """(frames, height, width), once `DataConfig.resolve` has filled them in."""
        assert self.frames is not None and self.height is not None and self.width is not None
        return self.frames, self.height, self.width

    def class_caption(self, caption: str) -> str:
        """One of its captions with the class word in place of the trigger word."""
        return captions.replace_word(caption, self.trigger, self.class_word or "") if self.trigger else caption


def _parse_mapping(text: str) -> dict[str, Any]:
    try:  # BaseLoader leaves every value as text, so that the trigger word 007 stays 007
        node: Any = yaml.compose(text, yaml.BaseLoader)
        mapping: dict[str, Any] = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        mapping = {}
    if not mapping or len(mapping) < len(node.value):
        raise UserError(
            f"--data {text[:200]} is not a mapping with each key once. Write it as '{{path: clips, repeats: 2}}'."
        )
    return mapping


def _parse_value(name: str, value: Any, where: str) -> Any:
    text = str(value)
    if name in _NUMBERS:
        most = MAX_REPEATS if name == "repeats" else 10**6
        if len(text) < 10 and text.isdecimal() and 1 <= int(text) <= most:
            return int(text)
        wanted = f"a whole number from 1 to {most}"
    elif name in _SWITCHES:
        if text.lower() in ("true", "yes", "on", "false", "no", "off"):
            return text.lower() in ("true", "yes", "on")
        wanted = "true or false"
    elif name == "only" and text not in ("videos", "pictures"):
        wanted = "videos or pictures"
    elif isinstance(value, str | os.PathLike):
        return f".{text}" if name == "caption_extension" and text.isalnum() else text
    else:
        wanted = "text, in quotes"
    raise UserError(f"{where}: its `{name}` is {text[:40]}; it must be {wanted}.")
