"""musubi-tuner's and diffusion-pipe's dataset.toml, as a list of sources. Keys that are not honoured are named."""

import math
import os
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reeltune.common import console
from reeltune.common.data.layouts.records import PathResolver
from reeltune.common.data.layouts.text import read_text
from reeltune.common.data.rows import Unusable, errors_about
from reeltune.common.data.source import MAX_REPEATS, Source
from reeltune.common.models.spec import Spec

_MUSUBI_PATHS = {
    "video_directory": "videos",
    "image_directory": "pictures",
    "video_jsonl_file": None,
    "image_jsonl_file": None,
}
_OUR_BUCKETS = "buckets have the usual aspect ratios, up to 2.4"
_ALTERNATIVES = {
    "batch_size": "use --batch-size",
    "cache_directory": "use --cache",
    "source_fps": "each clip's own rate is resampled to the model's",
    "bucket_no_upscale": "small clips are scaled up",
    "frame_extraction": "long clips are cut into back-to-back windows",
    "frame_buckets": "only its longest is used; a shorter clip trains at its own length",
    "size_buckets": "its largest is the budget of our buckets",
    "skip_empty_caption": "a clip needs a caption, or --trigger",
    **dict.fromkeys(("min_ar", "max_ar", "num_ar_buckets", "ar_buckets"), _OUR_BUCKETS),
}
"""What happens here in place of a key that is not honoured."""
_ALREADY_MET = {"bucket_no_upscale": False, "skip_empty_caption": True, "shuffle_tags": False, "cache_shuffle_num": 0}
"""Values that ask for what happens anyway, and so need no warning."""


def read_dataset_toml(entry: Source, spec: Spec) -> list[Source]:
    """The sources that the file `entry.path` lists. The entry's own settings override the file's."""
    path = os.path.expanduser(entry.path)
    text = read_text(path)
    with errors_about(path):
        try:
            document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise Unusable(
                f"it is not valid TOML ({error})", "Fix that line. A path with backslashes needs 'single quotes'."
            ) from None
        list_key = "datasets" if "datasets" in document else "directory"
        tables, general = document.pop(list_key, None), document.pop("general", {})
        if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in [*tables, general])):
            raise Unusable(
                "it has neither musubi-tuner's [[datasets]] nor diffusion-pipe's [[directory]]",
                "Give the dataset's file, not that of the training settings.",
            )
        sources: list[Source] = []
        ignored = set()
        resolver = PathResolver(".", os.path.dirname(os.path.abspath(path)))  # both trainers start from the first
        for number, table in enumerate(tables, 1):
            keys = _Keys(document | general | table, resolver)
            with errors_about(f"[[{list_key}]] number {number}"):
                sources += (_musubi if list_key == "datasets" else _diffusion_pipe)(keys, spec)
            ignored |= {key for key, value in keys.unread.items() if _ALREADY_MET.get(key) != value}
    if ignored:
        named = [f"{key} ({_ALTERNATIVES[key]})" if key in _ALTERNATIVES else key for key in sorted(ignored)]
        console.warn(f"{path} has keys that are not honoured: {'; '.join(named)}.")
    overrides = {name: value for name, value in entry.changed().items() if name not in ("path", "repeats")}
    return [replace(source, **overrides, repeats=source.repeats * entry.repeats) for source in sources]


class _Keys:
    """The keys that apply to one dataset. Taking one checks its type; those left in `unread` are not honoured."""

    def __init__(self, values: dict[str, Any], resolver: PathResolver) -> None:
        self.unread, self._resolver = values, resolver

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.unread.pop(key, default)
        if value is not default and type(value) is not kind:
            wanted = {str: "text in quotes", bool: "true or false", list: "a list in brackets"}[kind]
            raise Unusable(f"its {key} is {str(value)[:40]}", f"Write {wanted}.")
        return value

    def path(self, key: str) -> str | None:
        written = self.take(key, str)
        with errors_about(f"its {key}"):
            return self._resolver.resolve(written) if written else None

    def repeats(self) -> int:
        return _positive_integer("num_repeats", self.unread.pop("num_repeats", 1), MAX_REPEATS)

    def items(self, key: str, default: list[Any]) -> list[Any]:
        return list(self.take(key, list, default) or default)


def _musubi(keys: _Keys, spec: Spec) -> Iterator[Source]:
    """A source for each of a dataset's `target_frames`."""
    named = [key for key in _MUSUBI_PATHS if key in keys.unread]
    if len(named) != 1 or not (path := keys.path(named[0])):
        raise Unusable("it does not name one folder or index", f"Give it one of {', '.join(_MUSUBI_PATHS)}.")
    width, height = _pair("resolution", keys.unread.pop("resolution", [960, 544]))
    extraction = keys.take("frame_extraction", str, "head")
    if extraction not in ("head", "chunk", "full"):
        keys.unread["frame_extraction"] = extraction
    if named[0].startswith("image"):
        lengths = [1]
    elif extraction == "full":
        lengths = [_positive_integer("max_frames", keys.unread.pop("max_frames", 129))]
    else:
        lengths = [_positive_integer("target_frames", length) for length in keys.items("target_frames", [1])]
    extension = keys.take("caption_extension", str)
    source = Source(
        path,
        buckets=keys.take("enable_bucket", bool, False),
        repeats=keys.repeats(),
        caption_extension=None if extension == ".txt" else extension,
        control_path=keys.path("control_directory"),
        only=_MUSUBI_PATHS[named[0]],  # type: ignore[arg-type]
        subfolders=False,
    )
    for frames in lengths:
        # Back-to-back windows of one frame are every frame, which only `chunk` asks for.
        windows = extraction == "chunk" or (extraction not in ("head", "full") and frames > 1)
        yield _sized(replace(source, windows=windows), spec, frames, height, width)


def _diffusion_pipe(keys: _Keys, spec: Spec) -> Iterator[Source]:
    """A source for each of a directory's `resolutions`."""
    if not (path := keys.path("path")):
        raise Unusable("it has no path", "Name its folder: path = 'clips'.")
    buckets = keys.take("enable_ar_bucket", bool, False)
    if given := keys.items("size_buckets", []):
        boxes = [_numbers("size_buckets", box, 3) for box in given]
        width, height, _ = max(boxes, key=math.prod)
        sizes, lengths = [(width, height)], [box[2] for box in boxes]
        if buckets := len(boxes) > 1:
            keys.unread["size_buckets"] = given
    else:
        sizes = [_pair("resolutions", size) for size in keys.items("resolutions", [])]
        if not sizes:
            raise Unusable("it has no resolutions", "Write, say, resolutions = [512].")
        if not buckets:  # a resolution is only an area, and without buckets the shape is a square
            sizes = [(math.isqrt(width * height),) * 2 for width, height in sizes]
        lengths = [_positive_integer("frame_buckets", length) for length in keys.items("frame_buckets", [1])]
        if len(set(lengths) - {1}) > 1:
            keys.unread["frame_buckets"] = lengths
    source = Source(
        path,
        buckets=buckets,
        windows=False,
        repeats=keys.repeats(),
        caption_prefix=keys.take("caption_prefix", str, ""),
        mask_path=keys.path("mask_path"),
        default_mask=keys.path("default_mask_file"),
        control_path=keys.path("control_path"),
        only="pictures" if max(lengths) == 1 else None,
        subfolders=False,
    )
    for width, height in sizes:
        yield _sized(source, spec, max(lengths), height, width)


def _sized(source: Source, spec: Spec, frames: int, height: int, width: int) -> Source:
    """The source at this size, rounded down to one that the model takes."""
    height, width = (max(1, side // spec.size_multiple) * spec.size_multiple for side in (height, width))
    return replace(source, frames=frames - (frames - 1) % spec.temporal_scale, height=height, width=width)


def _pair(key: str, value: Any) -> tuple[int, int]:
    """(width, height), from that pair or from the side of a square."""
    width, height = _numbers(key, value if isinstance(value, list) else [value, value], 2)
    return width, height


def _numbers(key: str, value: Any, count: int) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) != count:
        shape = ", ".join(("width", "height", "frames")[:count])
        raise Unusable(f"its {key} has {str(value)[:40]}", f"Write [{shape}].")
    return tuple(_positive_integer(key, number) for number in value)


def _positive_integer(key: str, value: Any, most: int = 10**6) -> int:
    if type(value) not in (int, float) or not 1 <= value <= most or value % 1:
        raise Unusable(f"its {key} has {str(value)[:40]}", f"Write a whole number from 1 to {most}.")
    return int(value)
