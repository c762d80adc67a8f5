"""The latent cache: encoded clips and captions on disk, each under a hash of everything that went into it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from reeltune.common import files
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Tensors

VERSION = 1
"""Raise it when the same file would be probed or decoded differently. Each version has a folder of its own."""


def key(*parts: object) -> str:
    """A hash of how the parts print. It is stable across processes and releases."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def unwritable(root: Path, error: OSError) -> UserError:
    """The error to raise when writing to the cache fails."""
    return UserError(
        f"The cache {root} cannot be written ({error}). Free some space, or choose another folder with --cache. "
        "What was encoded so far is kept."
    )


class Cache:
    """A folder of safetensors entries by key, and of JSON indexes that save opening files again."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / f"v{VERSION}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (tag := self.folder / "CACHEDIR.TAG").exists():  # backup tools, and our own folder walk, skip it
                tag.write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
        except OSError as error:
            raise unwritable(self.root, error) from None

    def path(self, key: str) -> str:
        """The file of an entry."""
        return f"{self.folder}/{key[:2]}/{key}.safetensors"

    def missing(self, keys: Iterable[str], heartbeat: Callable[[], None], memory: int = 0) -> set[str]:
        """The keys whose entry is absent, truncated, or was encoded in tiles with less than `memory` bytes.

        Writes are atomic, but a power cut or a partial copy can still leave an entry short. An entry is opened once to
        see that it is whole. After that, its size is enough.
        """
        shards = defaultdict(list)
        for key in keys:
            shards[key[:2]].append(key)
        absent = set()
        for shard, members in shards.items():
            sizes, changed = self.read_index(f"sizes-{shard}"), False
            for key in members:
                try:
                    size = os.stat(path := self.path(key)).st_size
                except OSError:
                    absent.add(key)
                    continue
                if sizes.get(key) != size:
                    metadata = _metadata(path)
                    if metadata is None or int(metadata.get("tiled", memory)) < memory:
                        absent.add(key)
                    elif not metadata:
                        sizes[key], changed = size, True
                heartbeat()
            if changed:
                self.write_index(f"sizes-{shard}", sizes)
        return absent

    def save(self, key: str, tensors: Tensors, tiled: int | None = None) -> None:
        """Write an entry. `tiled` is the device memory that there was, if the VAE had to work in tiles."""
        own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        self._write(Path(self.path(key)), save(own, None if tiled is None else {"tiled": str(tiled)}))

    def load(self, key: str) -> Tensors:
        """Read an entry."""
        try:
            with open(self.path(key), "rb") as file:
                return load(file.read())
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"The cache entry {self.path(key)} is gone or damaged ({error}). "
                "Delete it if it exists and run the same command again."
            ) from None

    def read_index(self, name: str) -> dict[str, Any]:
        """What `write_index` saved. An index that is missing or damaged is empty, and so is made again."""
        try:
            return dict(json.loads((self.folder / "files" / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def write_index(self, name: str, index: dict[str, Any]) -> None:
        """Save results that are slow to compute again, such as the hashes of files."""
        with suppress(UserError):  # it only saves time, and a full cache may be read-only
            self._write(self.folder / "files" / f"{name}.json", json.dumps(index).encode())

    def _write(self, path: Path, content: bytes) -> None:
        try:
            with files.atomic(path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            raise unwritable(self.root, error) from None


def _metadata(path: str) -> dict[str, str] | None:
    """An entry's metadata, or None if it is not as long as its header says."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return None
