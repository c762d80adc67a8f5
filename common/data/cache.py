"""The latent cache: encoded clips and captions on disk, each under a hash of everything that went into it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Tensors

VERSION = 1
"""Raise it when every file would be decoded differently; for some kinds of file, raise `VideoInfo.revision`."""
INDEX_VERSION = 2
"""Raise it when the format of the indexes changes. They are then made again, and the entries stay."""

_VERIFIED = "sound"  # the stored name of the indexes of entries that passed their checks
_DAMAGED = (OSError, SafetensorError, ValueError, RuntimeError, KeyError)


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
    """A folder of safetensors entries by key, and of indexes that save opening files again. Both have checksums."""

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

    def missing(
        self, keys: Iterable[str], heartbeat: Callable[[], None], memory: int = 0, just_written: bool = False
    ) -> set[str]:
        """The keys whose entry is absent, damaged, or was encoded in tiles with less than `memory` bytes.

        Writes are atomic, but a power cut or a partial copy can still leave an entry short or zeroed. So an entry is
        read whole, unless it was `just_written` or has the size and times that it had when it was last verified.
        """
        shards = defaultdict(list)
        for key in keys:
            shards[key[:2]].append(key)
        absent: set[str] = set()
        with console.progress("Checking the cache", sum(map(len, shards.values())), "file") as advance:
            for shard, members in shards.items():
                absent.update(self._missing_of_shard(shard, members, heartbeat, memory, just_written))
                advance(len(members))
        return absent

    def _missing_of_shard(
        self, shard: str, keys: list[str], heartbeat: Callable[[], None], memory: int, just_written: bool
    ) -> Iterator[str]:
        index_name = f"{_VERIFIED}-{shard}"
        verified, changed = self.read_index(index_name), False  # by key, the file's stamp and its `tiled`
        for key in keys:
            try:
                status = os.stat(path := self.path(key))
                stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                if key not in verified or verified[key][0] != stamp:
                    tiled = (_metadata(path) if just_written else _verify(path)).get("tiled")
                    verified[key], changed = [stamp, None if tiled is None else int(tiled)], True
                if verified[key][1] is not None and verified[key][1] < memory:
                    yield key
            except _DAMAGED:
                yield key
            heartbeat()
        if changed:
            self.write_index(index_name, verified)

    def save(self, key: str, tensors: Tensors, tiled: int | None = None) -> None:
        """Write an entry. `tiled` is the device memory that there was, if the VAE had to work in tiles."""
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        metadata = {"checksum": _checksum(copies)} | ({} if tiled is None else {"tiled": str(tiled)})
        self._write(Path(self.path(key)), save(copies, metadata))

    def load(self, key: str) -> Tensors:
        """Read an entry, and check it against its checksum."""
        try:
            return _read(self.path(key))[0]
        except _DAMAGED as error:
            # A power cut seldom damages just one. Without these indexes, the next start reads all that it needs whole.
            if os.path.exists(self.path(key)):
                for index in self.folder.glob(f"files/{_VERIFIED}-*"):
                    with suppress(OSError):
                        index.unlink()
            raise UserError(
                f"The cache entry {self.path(key)} is gone or damaged ({error}). "
                "Run the same command again, which encodes it anew."
            ) from None

    def read_index(self, name: str) -> dict[str, Any]:
        """What `write_index` saved. An index that is missing or damaged is empty, and so is made again."""
        try:
            checksum, _, content = self._index_path(name).read_bytes().partition(b"\n")
        except OSError:
            return {}
        return dict(json.loads(content)) if checksum == xxhash.xxh3_128_hexdigest(content).encode() else {}

    def write_index(self, name: str, index: dict[str, Any]) -> None:
        """Save results that are slow to compute again, such as the hashes of files: a checksum line, then JSON."""
        content = json.dumps(index).encode()
        with suppress(UserError):  # it only saves time, and a full cache may be read-only
            self._write(self._index_path(name), xxhash.xxh3_128_hexdigest(content).encode() + b"\n" + content)

    def _index_path(self, name: str) -> Path:
        return self.folder / "files" / f"{name}.v{INDEX_VERSION}"

    def _write(self, path: Path, content: bytes) -> None:
        try:
            with files.atomic(path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            raise unwritable(self.root, error) from None


def _metadata(path: str) -> dict[str, str]:
    """An entry's metadata, from its header alone. It raises if the file is not as long as the header says."""
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _read(path: str) -> tuple[Tensors, dict[str, str]]:
    """An entry's tensors and metadata. It raises if they do not match their checksum."""
    with open(path, "rb") as file:
        content = file.read()
    tensors = load(content)
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
        raise ValueError("its content does not match its checksum")
    return tensors, metadata


def _verify(path: str) -> dict[str, str]:
    """Read an entry whole, and return its metadata. One from before checksums is searched for a zeroed disk block."""
    tensors, metadata = _read(path)
    if "checksum" in metadata:
        return metadata
    for name, tensor in tensors.items():
        content = _bytes(tensor)
        may_have_gaps = name == "condition"  # Wan's holds a mask of zeros
        if not content.any() or (not may_have_gaps and bytes(512) in content.numpy().tobytes()):
            raise ValueError("it is zeroed")
    return metadata


def _checksum(tensors: Tensors) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(_bytes(tensor).numpy().data)
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
