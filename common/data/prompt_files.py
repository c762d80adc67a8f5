"""Reading a --prompts file: a line or a table's row for each sample video."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reeltune.common import console
from reeltune.common.data.config import check_size
from reeltune.common.data.jobs import Excerpt, Size
from reeltune.common.data.layouts import arrow, index, tables
from reeltune.common.data.layouts.columns import CAPTION_COLUMNS, spellings
from reeltune.common.data.layouts.paths import Finder
from reeltune.common.data.media import probe
from reeltune.common.data.rows import Unusable, naming, suffix
from reeltune.common.data.store import Store
from reeltune.common.errors import UserError

_CAPTIONS = sum(CAPTION_COLUMNS, ())
_SIZE = (("num_frames", "frames"), ("height",), ("width",))
_STEPS = ("num_inference_steps", "steps")


@dataclass(frozen=True)
class Request:
    """A prompt before it is encoded."""

    caption: str
    job: Excerpt
    steps: int | None = None


def read_requests(path: Path, store: Store, size: Size, taken: Sequence[str]) -> list[Request]:
    """`size` is for the prompts that have none of their own. `taken` are the columns of media that the model takes."""
    spec, name = store.encoder.spec, os.path.abspath(path)
    media_columns = {column: spellings(column) for column in taken}
    if spec.needs_image:
        media_columns["image"] = (*spellings("image"), *spellings("video"))
    known = {*_CAPTIONS, *sum(_SIZE, ()), *_STEPS, *(s for c in ("image", "video", *taken) for s in spellings(c))}
    if suffix(name) in arrow.SUFFIXES:
        with naming(path):
            records = arrow.read_table(name, known, store.cache.folder)
    else:
        records = tables.read(name, known) if suffix(name) in tables.SUFFIXES else tables.read_prompts(name)
    columns = tables.columns(records)
    caption_column = next((column for column in _CAPTIONS if column in columns), None)
    if caption_column is None:
        raise UserError(f"--prompts {path} has no prompts. Write one a line, or a table with a `caption` column.")
    if "image" not in taken and any(tables.first_filled(record, spellings("image")) for record in records):
        console.warn(f"{path} names start images, which this model does not take; only the captions are used.")

    find, requests = Finder(os.path.dirname(name), "."), []
    for number, record in enumerate(records, 1):
        with naming(f"{path}, prompt {number}"):
            tables.check(record)
            if not (captions := tables.captions_in(record, caption_column)):
                raise Unusable("it has no caption", "Write one, or remove the row.")
            media = {
                column: probe.look(index.media(record[given], find), spec.fps)
                for column, names in media_columns.items()
                if (given := tables.first_filled(record, names))
            }
            frames, height, width = (_number(record, names) or usual for names, usual in zip(_SIZE, size, strict=True))
            steps = _number(record, _STEPS)
        check_size(spec, frames, height, width, prefix=f"{path}, prompt {number}: ")
        requests.append(Request(captions[0], Excerpt(media, (frames, height, width)), steps))
    return requests


def _number(record: tables.Record, names: Sequence[str]) -> int | None:
    if (name := tables.first_filled(record, names)) is None:
        return None
    written = str(record[name])
    with suppress(ValueError):
        if float(written) >= 1 and float(written).is_integer():
            return int(float(written))
    raise Unusable(f"{name} is {written[:40]!r}", "Write a positive whole number, or leave it empty.")
