"""Checksums of what a run stores, so that a damaged file is named instead of trained on, published or sampled."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from reeltune.common.distributed.world import World

Checksums = dict[str, dict[str, int]]
"""File name to its `bytes` and `crc32`."""

LIST_FILE = ".checksums.json"
"""In each folder of exported weights: the checksums of its files. Earlier releases wrote none."""
_FORMAT = 1


def of_file(path: Path) -> dict[str, int]:
    """A file's checksum, in constant memory."""
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def mismatch(path: Path, checksum: Mapping[str, int]) -> str | None:
    """How a file differs from the one that was written, if it does."""
    if not path.is_file():
        return f"{path} is missing"
    if path.stat().st_size != checksum["bytes"]:
        return f"{path} has {path.stat().st_size} bytes of {checksum['bytes']}"
    return None if of_file(path) == checksum else f"{path} is damaged"


def first_mismatch(folder: Path, expected: Checksums, world: World, phase: str) -> str | None:
    """The first `mismatch` among the files. A collective: the ranks share the reading."""
    with world.no_timeout(phase):
        mine = [mismatch(folder / name, expected[name]) for name in list(expected)[world.rank :: world.size]]
    return next((found for theirs in world.gather_objects(mine, phase) for found in theirs if found), None)


def write_verified(path: Path, data: bytes) -> dict[str, int]:
    """Write a file through to the disk, read it back, and return its checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    checksum = {"bytes": len(data), "crc32": zlib.crc32(data)}
    if found := mismatch(path, checksum):
        raise OSError(f"{found} right after it was written")
    return checksum


def write_list(folder: Path, known: Checksums, world: World, phase: str) -> Checksums:
    """Flush a folder's files to the disk, and list their checksums in it. A collective; `known` files are not read."""

    def unknown() -> list[str]:
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        return sorted(set(names) - known.keys())

    mine: Checksums = {}
    names = world.on_first_rank(phase, unknown)[world.rank :: world.size]
    with world.sync_errors(phase), world.no_timeout(phase):
        for name in names:
            if (path := folder / name).stat().st_nlink == 1:  # a linked file is old, and may be read-only
                with path.open("r+b") as file:
                    os.fsync(file.fileno())  # or a power cut could leave an intact checkpoint with an empty export
            mine[name] = of_file(path)
    listed = known | {name: value for theirs in world.gather_objects(mine, phase) for name, value in theirs.items()}
    text = json.dumps({"format": _FORMAT, "files": listed}, sort_keys=True).encode()
    world.on_first_rank(phase, lambda: write_verified(folder / LIST_FILE, text))
    return listed


def read_list(folder: Path) -> Checksums | None:
    """What `write_list` wrote, or None if that is missing or unreadable."""
    try:
        listed = json.loads((folder / LIST_FILE).read_bytes())["files"]
        return {name: {"bytes": entry["bytes"], "crc32": entry["crc32"]} for name, entry in listed.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
