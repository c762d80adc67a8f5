"""A media file's content hash, and the check that it was not edited between being hashed and being decoded."""

import functools
import os
from typing import NamedTuple

import xxhash

from reeltune.common.data import cache
from reeltune.common.data.rows import File, Media, MediaInfo, Unusable, file_stamp, frame_files


def stamp(media: Media) -> str:
    """A short string that changes whenever the content may have. It reads no content."""
    return cache.key(media.stamp())


def digest(media: Media) -> str:
    """A hash of the content: for a folder, of its frames in order."""
    parts = map(File, frame_files(media.path)) if isinstance(media, File) and os.path.isdir(media.path) else [media]
    state = xxhash.xxh3_128()
    for part in parts:
        with part.open() as stream:
            while block := stream.read(2**20):
                state.update(block)
    return state.hexdigest()


def check_unchanged(file: MediaInfo) -> None:
    """Refuse a file whose content is no longer what was hashed. Another stamp may be just another node's copy."""
    media, probed = file.media, file.info.stamp
    now = listing(media, probed).stamp if isinstance(media, File) and os.path.isdir(media.path) else stamp(media)
    if now != probed and _digest_at(media, now) != file.digest:
        raise _edited()


class Listing(NamedTuple):
    """A folder of frames at one moment."""

    paths: list[str]
    stamps: list[str]
    stamp: str

    def check_unchanged(self, number: int) -> None:
        """Refuse a frame that was edited since that moment."""
        if file_stamp(self.paths[number]) != self.stamps[number]:
            raise _edited()


@functools.lru_cache(64)
def listing(folder: File, probed: str) -> Listing:
    """A folder's frames, listed once for each stamp that it was `probed` with, and not for each of its windows."""
    paths = frame_files(folder.path)
    return Listing(paths, list(map(file_stamp, paths)), stamp(folder))


@functools.lru_cache(64)
def _digest_at(media: Media, stamp: str) -> str:
    return digest(media)


def _edited() -> Unusable:
    return Unusable("it was changed after this run had checked it", "Run the same command again to use it.")
