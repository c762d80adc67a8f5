"""What every layout is read into: rows that say where a clip is and what it shows."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from reeltune.common.errors import UserError

MAX_PIXELS = 2**27  # a frame; 16K video has 133 million
MAX_CAPTION = 100_000  # characters

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".3gp", ".mxf"),
}
PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic"}
LATENT_SUFFIXES = {".safetensors", ".npy", ".pt"}
MEDIA_SUFFIXES = VIDEO_SUFFIXES | PICTURE_SUFFIXES | LATENT_SUFFIXES


def suffix(name: str) -> str:
    """As os.path.splitext finds it, in lower case, but fast enough to ask of every file several times."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") + 1 else ""


class Unusable(UserError):
    """A fault in one file. In a dataset it rejects that row; anywhere else it ends the run."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason}. {self.fix}"

    def about(self, name: object) -> "Unusable":
        return Unusable(f"{name}: {self.reason}", self.fix)


class Uncaptioned(Unusable):
    """The one fault that --trigger mends."""


def as_fault(error: Unusable | OSError) -> Unusable:
    """Fit to be kept: it holds on to no stack frames, and so to none of their pictures."""
    if isinstance(error, Unusable):
        return type(error)(error.reason, error.fix)
    return Unusable(f"it cannot be read ({error.strerror or error})", "Check that it exists, and its permissions.")


@contextmanager
def naming(name: object) -> Iterator[None]:
    """A fault in here says what it is about."""
    try:
        yield
    except (Unusable, OSError) as error:
        raise as_fault(error).about(name) from None


@contextmanager
def rejecting(*rows: "Row") -> Iterator[None]:
    """A fault in here rejects the rows, and the work goes on after the block."""
    try:
        yield
    except (Unusable, OSError) as error:
        for row in rows:
            row.fault = as_fault(error)


def file_stamp(path: str) -> str:
    """Changes whenever the file may have. The change time catches copies that keep the modification time."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return "|".join([path, *map(file_stamp, frame_files(path))])
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
        raise Unusable("it is not a regular file", "Name a video or an image.")
    return f"{path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def frame_files(folder: str) -> list[str]:
    """The pictures of a folder of frames, with 2.png before 10.png."""
    names = [name for name in os.listdir(folder) if suffix(name) in PICTURE_SUFFIXES and not name.startswith(".")]
    return [os.path.join(folder, name) for name in sorted(names, key=lambda name: (len(name), name))]


@dataclass(frozen=True, slots=True)
class File:
    """A local file, a folder of frames, or the `span` (offset, size) of a tar archive that holds one member."""

    path: str
    span: tuple[int, int] | None = None

    def stamp(self) -> str:
        return file_stamp(self.path) + (f"|{self.span}" if self.span else "")

    def open(self) -> BinaryIO:
        if self.span is None:
            return open(self.path, "rb")
        with open(self.path, "rb") as archive:
            archive.seek(self.span[0])
            return io.BytesIO(archive.read(self.span[1]))


def map_table(paths: tuple[str, ...]) -> pa.Table:
    """Arrow streams, which is how `datasets` stores them, as one memory-mapped table."""
    parts = []
    for path in paths:
        with pa.memory_map(path) as file:
            parts.append(pa.ipc.open_stream(file).read_all())
    return pa.concat_tables(parts)


@dataclass(eq=False)
class Column:
    """A column of a table on disk. It pickles without its values."""

    paths: tuple[str, ...]
    name: str
    stamp: str
    flat: bool = False
    """Whether the column holds lists, whose items are then counted through."""

    @cached_property
    def values(self) -> Any:
        values = map_table(self.paths).column(self.name)
        return pa.chunked_array([c.flatten() for c in values.chunks], values.type.value_type) if self.flat else values

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.paths, self.name, self.stamp, self.flat)


@dataclass(frozen=True, slots=True)
class Cell:
    """Bytes or an array embedded in a table. `layout` is the (shape, dtype) of bytes that are a bare tensor."""

    column: Column
    index: int
    layout: tuple[tuple[int, ...], str] | None = None

    def stamp(self) -> str:
        return f"{self.column.stamp}|{self.column.name}|{self.index}"

    def open(self) -> BinaryIO:
        value = self.column.values[self.index].as_py()
        return io.BytesIO(value["bytes"] if isinstance(value, dict) else value)


Media = File | Cell
LATENT_COLUMNS = ("latents", "raw_latents")


class MediaInfo(NamedTuple):
    """Media that have been hashed and probed."""

    media: Media
    digest: str
    info: Any
    """A `video.Info`, or the shape of latents."""


class CsvCell(str):
    """A cell of a CSV file. The format has no types, so the text may stand for a number or a list of numbers."""

    __slots__ = ()


@dataclass(slots=True)
class Row:
    name: str
    captions: tuple[str, ...] = ()
    """Alternatives: each visit draws one."""
    media: dict[str, Media] = field(default_factory=dict)
    """By column: `video`, `latents` or `raw_latents`, and the model's other media. Empty for a bare prompt."""
    seen: dict[str, MediaInfo] = field(default_factory=dict)
    """The same media after the survey."""
    notes: list[str] = field(default_factory=list)
    """How training will see something other than the file as it is."""
    fault: Unusable | None = None
    repeats: int = 1
    held_out: bool = False
    scene: str | None = None
    """Shared by the shots of one scene, whose rows are consecutive and in order."""
    blocks: int | None = None
    """How long a shot is to last, where the source says."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The cells of the extra columns that the recipe asked for, unchecked. A column that the row lacks has no key."""
    origin: str = ""
    """Where `extra` was read, for messages: `metadata.csv, row 3`."""

    def caption(self, draw: float) -> str:
        return self.captions[int(draw * len(self.captions))]
