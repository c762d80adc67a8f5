"""Hashing and probing every file once. What is learnt is remembered by path, size and time."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from reeltune.common.data import cache, workers
from reeltune.common.data.media import latents, pictures, video
from reeltune.common.data.rows import (
    LATENT_COLUMNS,
    File,
    Media,
    MediaInfo,
    Row,
    Unusable,
    as_fault,
    frame_files,
    naming,
    rejecting,
)


def look(media: Media, fps: float, is_latents: bool = False) -> MediaInfo:
    media.stamp()  # refuses pipes and devices
    if is_latents:
        array = np.ascontiguousarray(latents.load(media))
        if not np.isfinite(array).all():
            raise Unusable("its latents hold NaN or infinity", "Encode the clip again, in fp32 or bf16.")
        return MediaInfo(media, xxhash.xxh3_128_hexdigest(array.data), array.shape)
    info = video.probe(media, fps)
    digest = xxhash.xxh3_128()
    folder = isinstance(media, File) and pictures.is_folder(media) and media.path
    for part in map(File, frame_files(folder)) if folder else [media]:
        with part.open() as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return MediaInfo(media, digest.hexdigest(), info)


def look_at(path: Path | str, fps: float) -> MediaInfo:
    """A file that a flag names."""
    with naming(path):
        return look(File(os.path.abspath(path)), fps)


def survey(rows: Sequence[Row], source: str, store: cache.Cache, fps: float, heartbeat: Callable[[], None]) -> None:
    """Fill in each row's `seen`, or else its fault."""
    name = cache.key(source, fps)
    known = store.recall(name)
    current, new = {}, []
    for row in rows:
        with rejecting(row):
            for column, media in row.media.items() if row.fault is None else ():
                stamp = cache.key(media.stamp(), column in LATENT_COLUMNS)
                if stamp in known:
                    digest, *info = current[stamp] = known[stamp]
                    row.seen[column] = MediaInfo(
                        media, digest, tuple(info) if column in LATENT_COLUMNS else video.Info(*info)
                    )
                else:
                    new.append((row, column, stamp))
        heartbeat()

    def learn(chunk: list[tuple[Row, str, str]]) -> tuple[int, dict[str, Any]]:
        learnt = {}
        for row, column, stamp in chunk:
            try:
                seen = row.seen[column] = look(row.media[column], fps, column in LATENT_COLUMNS)
                learnt[stamp] = [seen.digest, *seen.info]
            except (Unusable, OSError) as error:
                own = column in ("video", *LATENT_COLUMNS)
                row.fault = as_fault(error) if own else as_fault(error).about(f"its {column}")
            heartbeat()
        return len(chunk), learnt

    size = min(64, len(new) // 256 + 1)
    chunks = (new[at : at + size] for at in range(0, len(new), size))
    threads = workers.thread_count() if any(column == "video" for _, column, _ in new) else 1
    saved, remembered = time.monotonic(), len(current)
    try:
        with workers.progress("Checking files", len(new), "file") as bar:
            for count, learnt in workers.ahead(learn, chunks, threads):
                current |= learnt
                bar.update(count)
                if time.monotonic() > saved + 60:
                    store.remember(name, current)
                    saved = time.monotonic()
    finally:
        if len(current) > remembered:
            store.remember(name, current)
