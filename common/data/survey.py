"""Hashing and probing every file once. What is learnt is remembered by path, size and time."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from reeltune.common.data import cache, latents, pictures, video, workers
from reeltune.common.data.rows import File, Media, Row, Unusable, frame_files

LATENT_COLUMNS = ("latents", "raw_latents")


class Seen(NamedTuple):
    media: Media
    digest: str
    info: Any
    """A `video.Info`, or the shape of latents."""


def look(media: Media, fps: float, is_latents: bool = False) -> Seen:
    try:
        media.stamp()
        if is_latents:
            array = np.ascontiguousarray(latents.load(media))
            if not np.isfinite(array).all():
                raise Unusable("its latents hold NaN or infinity", "Encode the clip again, in fp32 or bf16.")
            return Seen(media, xxhash.xxh3_128_hexdigest(array.data), array.shape)
        info = video.probe(media, fps)
        digest = xxhash.xxh3_128()
        folder = isinstance(media, File) and pictures.is_folder(media) and media.path
        for part in map(File, frame_files(folder)) if folder else [media]:
            with part.open() as stream:
                while block := stream.read(2**20):
                    digest.update(block)
        return Seen(media, digest.hexdigest(), info)
    except OSError as error:
        raise unreadable(error) from None


def unreadable(error: OSError) -> Unusable:
    return Unusable(f"it cannot be read ({error.strerror or error})", "Check that it exists, and its permissions.")


def survey(
    rows: Sequence[Row], source: str, store: cache.Cache, fps: float, alive: Callable[[], None]
) -> list[dict[str, Seen]]:
    """Each row's media by column. Sets the fault of rows that have an unusable one."""
    name = cache.key(source, fps)
    known = store.recall(name)
    found: list[dict[str, Seen]] = [{} for _ in rows]
    current, new = {}, []
    for row, seen in zip(rows, found, strict=True):
        for column, media in row.media.items() if row.fault is None else ():
            try:
                stamp = cache.key(media.stamp(), column in LATENT_COLUMNS)
            except (OSError, Unusable) as error:
                row.fault = error if isinstance(error, Unusable) else unreadable(error)
                break
            if stamp in known:
                digest, *info = current[stamp] = known[stamp]
                seen[column] = Seen(media, digest, tuple(info) if column in LATENT_COLUMNS else video.Info(*info))
            else:
                new.append((row, seen, column, stamp))
        alive()

    def look_at(chunk: list[tuple[Row, dict[str, Seen], str, str]]) -> tuple[int, dict[str, Any]]:
        learnt = {}
        for row, seen, column, stamp in chunk:
            try:
                seen[column] = look(row.media[column], fps, column in LATENT_COLUMNS)
                learnt[stamp] = [seen[column].digest, *seen[column].info]
            except Unusable as fault:
                own = column in ("video", *LATENT_COLUMNS)
                row.fault = Unusable(fault.reason, fault.fix) if own else fault.about(f"its {column}")
            alive()
        return len(chunk), learnt

    size = min(64, len(new) // 256 + 1)
    chunks = (new[at : at + size] for at in range(0, len(new), size))
    threads = workers.thread_count() if any(column == "video" for _, _, column, _ in new) else 1
    saved, remembered = time.monotonic(), len(current)
    try:
        with workers.progress("Checking files", len(new), "file") as bar:
            for count, learnt in workers.ahead(look_at, chunks, threads):
                current |= learnt
                bar.update(count)
                if time.monotonic() > saved + 60:
                    store.remember(name, current)
                    saved = time.monotonic()
    finally:
        if len(current) > remembered:
            store.remember(name, current)
    return found
