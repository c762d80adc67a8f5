"""A media file's content hash, and the check that it was not edited between being hashed and being decoded."""

import functools
from typing import NamedTuple

import xxhash

from reeltune.common.data import cache
from reeltune.common.data.rows import File, Media, MediaInfo, Unusable, file_stamp, frame_files, is_folder


def stamp(media: Media) -> str:
    """A hash of the path, size and times, which changes whenever the content may have. It reads no content."""
    return cache.key(media.stamp())


def digest(media: Media) -> str:
    """A hash of the content: for a folder, of its frames in order."""
    parts = map(File, frame_files(media.path)) if is_folder(media) else [media]
    state = xxhash.xxh3_128()
    for part in parts:
        with part.open() as stream:
            while block := stream.read(2**20):
                state.update(block)
    return state.hexdigest()


def check_unchanged(file: MediaInfo) -> None:
    """Refuse a file whose content is no longer what was hashed. Another stamp may be just another node's copy."""
    media, probed_stamp = file.media, file.info.stamp
    now = list_frames(media, probed_stamp).stamp if is_folder(media) else stamp(media)
    if now != probed_stamp and _digest_at(media, now) != file.digest:
        raise _edited()


class FrameList(NamedTuple):
    """The files of a folder of frames and their stamps, as they were when it was listed."""

    paths: list[str]
    stamps: list[str]
    stamp: str

    def check_unchanged(self, number: int) -> None:
        """Refuse a frame that was edited since it was listed."""
        if file_stamp(self.paths[number]) != self.stamps[number]:
            raise _edited()


@functools.lru_cache(64)
def list_frames(folder: File, probed_stamp: str) -> FrameList:
    """A folder's frames. `probed_stamp` keys the cache, so that it is listed once and not for each of its windows."""
    paths = frame_files(folder.path)
    return FrameList(paths, list(map(file_stamp, paths)), stamp(folder))


@functools.lru_cache(64)
def _digest_at(media: Media, stamp: str) -> str:
    return digest(media)


def _edited() -> Unusable:
    return Unusable("it was changed after this run had checked it", "Run the same command again to use it.")
