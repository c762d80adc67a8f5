"""`Row`, which every dataset layout is read into: where a clip's bytes are, its captions, and any error."""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple, TypeGuard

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
AUDIO_SUFFIXES = {".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".opus", ".aiff"}

LATENT_COLUMNS = ("latents", "raw_latents")
"""The keys of `Row.media` for precomputed latents: normalised, or as the VAE gives them."""
MASK = "loss_mask"
"""The key of `Row.media` for the picture or video that weighs the loss."""
AUDIO = "audio"
"""The key of a row's sound in its media, of the waveform that an encoder gets, and of the latents that it returns."""


def suffix(name: str) -> str:
    """A file's extension in lower case. Faster than os.path.splitext, since it is asked of every file many times."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") + 1 else ""


class Unusable(UserError):
    """An error in one file, with its reason and its fix. In a dataset it rejects the row; elsewhere it ends the run."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason}. {self.fix}"

    def about(self, name: object) -> "Unusable":
        """The same error, with the name of the file or row in front."""
        return Unusable(f"{name}: {self.reason}", self.fix)


class Uncaptioned(Unusable):
    """A row has no caption. It is the one error that --trigger repairs."""


def as_unusable(error: Unusable | OSError) -> Unusable:
    """A copy of the error to store on a row. It has no traceback, which would keep decoded frames in memory."""
    if isinstance(error, Unusable):
        return type(error)(error.reason, error.fix)
    return Unusable(f"it cannot be read ({error.strerror or error})", "Check that it exists, and its permissions.")


@contextmanager
def errors_about(name: object) -> Iterator[None]:
    """Put `name` in front of any file error that the block raises."""
    try:
        yield
    except (Unusable, OSError) as error:
        raise as_unusable(error).about(name) from None


def file_stamp(path: str) -> str:
    """A string that changes whenever the file may have. Its ctime catches copies that keep the modification time."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        return "|".join([path, *map(file_stamp, frame_files(path))])
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device may never end
        raise Unusable("it is not a regular file", "Name a video or an image.")
    return f"{path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def frame_files(folder: str) -> list[str]:
    """The pictures of a folder of frames, with 2.png before 10.png."""
    names = [name for name in os.listdir(folder) if suffix(name) in PICTURE_SUFFIXES and not name.startswith(".")]
    return [os.path.join(folder, name) for name in sorted(names, key=_natural_order)]


def _natural_order(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", os.path.splitext(name)[0].casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


@dataclass(frozen=True, slots=True)
class File:
    """A local file, a folder of frames, or the `span` (offset, size) of a tar archive that holds one member."""

    path: str
    span: tuple[int, int] | None = None

    def stamp(self) -> str:
        """A string that changes whenever the content may have."""
        return file_stamp(self.path) + (f"|{self.span}" if self.span else "")

    def open(self) -> BinaryIO:
        """The content as a binary stream."""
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
    """Whether the column holds lists, which are then flattened into one sequence of items."""

    @cached_property
    def values(self) -> Any:
        """The memory-mapped Arrow array."""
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
        """A string that changes whenever the content may have."""
        return f"{self.column.stamp}|{self.column.name}|{self.index}"

    def open(self) -> BinaryIO:
        """The content as a binary stream."""
        value = self.column.values[self.index].as_py()
        return io.BytesIO(value["bytes"] if isinstance(value, dict) else value)


Media = File | Cell


def is_folder(media: Media) -> TypeGuard[File]:
    """Whether it is a folder of frames."""
    return isinstance(media, File) and os.path.isdir(media.path)


class MediaInfo(NamedTuple):
    """A probed file: where it is, the hash of its content, and its size."""

    media: Media
    digest: str
    info: Any
    """A `VideoInfo`, or the shape of latents."""


class CsvCell(str):
    """A cell of a CSV file. The format has no types, so the text may stand for a number or a list of numbers."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Row:
    """One clip of a dataset, as a layout's reader found it. Its media have not been opened yet."""

    name: str
    """Its file or table row, for the report."""
    captions: tuple[str, ...] = ()
    """Alternatives: each visit draws one."""
    media: dict[str, Media] = field(default_factory=dict)
    """By column: `video` or latents, the model's other media, `AUDIO` and `MASK`. Empty for a prompt."""
    notes: tuple[str, ...] = ()
    """How training will see something other than the file as it is."""
    error: Unusable | None = None
    """Why the row is rejected, if it is."""
    scene: str | None = None
    """Shared by the shots of one scene, whose rows are consecutive and in order."""
    blocks: int | None = None
    """A shot's length in blocks, where the source gives one."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The cells of the extra columns that the recipe asked for, unchecked. A column that the row lacks has no key."""
    origin: str = ""
    """Where `extra` was read, for messages: `metadata.csv, row 3`."""
