"""Probing media files: their content hash, size and length. Results are cached by path, size and time."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from reeltune.common import console
from reeltune.common.data import cache
from reeltune.common.data.media import audio, hashing, latents, video
from reeltune.common.data.rows import (
    AUDIO,
    LATENT_COLUMNS,
    File,
    Media,
    MediaInfo,
    Row,
    Unusable,
    as_unusable,
    errors_about,
)
from reeltune.common.data.store import Store, thread_count, threaded_map

VERSION = 1
"""Raise it when the same file would be probed differently. Files are then probed again, but not encoded again."""

_SAVE_EVERY = 60  # seconds between saves of the results, so that an interrupted start keeps its work

_Pending = tuple[str, str, Media]
"""A file that has not been probed before: its stamp, its column, and the file."""


def probe(media: Media, fps: float, column: str = "video") -> MediaInfo:
    """Hash and measure one file, as what its column holds: pixels, sound or latents."""
    stamp = hashing.stamp(media)  # refuses pipes and devices
    if column in LATENT_COLUMNS:
        array = np.ascontiguousarray(latents.load(media))
        if not np.isfinite(array).all():
            raise Unusable("its latents hold NaN or infinity", "Encode the clip again, in fp32 or bf16.")
        return MediaInfo(media, xxhash.xxh3_128_hexdigest(array.data), array.shape)
    info = audio.probe(media)._replace(stamp=stamp) if column == AUDIO else video.probe(media, fps)
    return MediaInfo(media, hashing.digest(media), info)


def probe_path(path: Path | str, fps: float) -> MediaInfo:
    """Probe a file that a flag names. An error names the file."""
    with errors_about(path):
        return probe(File(os.path.abspath(path)), fps)


def probe_rows(rows: Sequence[Row], source: str, store: Store) -> list[dict[str, MediaInfo] | Unusable]:
    """For each row of a source, its probed media by column, or the reason to reject it."""
    index_name = cache.key(source, store.encoder.spec.fps, VERSION)
    previous = store.cache.read_index(index_name)
    index: dict[str, list[Any]] = {}  # by stamp, the digest and then the fields of the info
    pending: dict[str, _Pending] = {}
    stamps_by_row: list[list[str] | Unusable] = []
    for row in rows:
        stamps = row.error or _stamps(row)
        stamps_by_row.append(stamps)
        if isinstance(stamps, list):
            for stamp, column in zip(stamps, row.media, strict=True):
                if stamp in previous:
                    index[stamp] = previous[stamp]
                else:
                    pending[stamp] = stamp, column, row.media[column]
        store.heartbeat()

    results = _probe_pending(list(pending.values()), index, index_name, store) if pending else index
    return [
        _row_media(row, stamps, results) if isinstance(stamps, list) else stamps
        for row, stamps in zip(rows, stamps_by_row, strict=True)
    ]


def _info_type(column: str) -> Any:
    return tuple if column in LATENT_COLUMNS else audio.AudioInfo if column == AUDIO else video.VideoInfo


def _stamps(row: Row) -> list[str] | Unusable:
    try:
        return [cache.key(media.stamp(), _info_type(column).__name__) for column, media in row.media.items()]
    except (Unusable, OSError) as error:
        return as_unusable(error)


def _row_media(row: Row, stamps: list[str], results: dict[str, Any]) -> dict[str, MediaInfo] | Unusable:
    probed = {}
    for stamp, (column, media) in zip(stamps, row.media.items(), strict=True):
        result = results[stamp]
        if isinstance(result, Unusable):
            is_clip = column in ("video", *LATENT_COLUMNS)
            return result if is_clip else result.about(f"its {column.removeprefix('loss_')}")
        info = tuple(result[1:]) if column in LATENT_COLUMNS else _info_type(column)(*result[1:])
        probed[column] = MediaInfo(media, result[0], info)
    return probed


def _probe_pending(pending: list[_Pending], known: dict[str, Any], index_name: str, store: Store) -> dict[str, Any]:
    """Probe new files in threads, and save the index as it grows. Returns the index with the errors added."""

    def probe_chunk(chunk: list[_Pending]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for stamp, column, media in chunk:
            try:
                probed = probe(media, store.encoder.spec.fps, column)
                results[stamp] = [probed.digest, *probed.info]
            except (Unusable, OSError) as error:
                results[stamp] = as_unusable(error)
            store.heartbeat()
        return results

    size = min(64, len(pending) // 256 + 1)
    chunks = (pending[start : start + size] for start in range(0, len(pending), size))
    threads = thread_count() if any(column == "video" for _, column, _ in pending) else 1
    index = dict(known)
    errors: dict[str, Unusable] = {}
    saved_at = time.monotonic()
    try:
        with console.progress("Checking files", len(pending), "file") as advance:
            for results in threaded_map(probe_chunk, chunks, threads):
                for stamp, result in results.items():
                    (errors if isinstance(result, Unusable) else index)[stamp] = result
                advance(len(results))
                if time.monotonic() > saved_at + _SAVE_EVERY:
                    store.cache.write_index(index_name, index)
                    saved_at = time.monotonic()
    finally:
        if len(index) > len(known):
            store.cache.write_index(index_name, index)
    return index | errors
