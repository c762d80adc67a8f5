"""Roles' tensors on disk, by name and free of any layout: each rank writes its pieces, and anyone reads any range."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from reeltune.common.distributed.world import World

_FILE_BYTES = 2**28  # bounds the host memory of a save, and the time between its signs of life

Files = dict[str, dict[str, int]]
"""File name to its `bytes` and `crc32`."""


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], world: World, phase: str) -> Files:
    """Store named tensors in files that start with `stem`, and read each back."""
    written: Files = {}
    for group in _groups(tensors):
        data, name = save(group), f"{stem}-{len(written):04}.safetensors"
        write_durably(folder / name, data)
        written[name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
        if problem := fault(folder / name, written[name]):
            raise OSError(f"{problem} right after it was written")
        world.heartbeat(phase)
    return written


def write_durably(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def fault(path: Path, expected: Mapping[str, int]) -> str | None:
    """Why a file is not the one that was written, if it is not."""
    if not path.is_file():
        return f"{path.name} is missing"
    if path.stat().st_size != expected["bytes"]:
        return f"{path.name} has {path.stat().st_size} bytes of {expected['bytes']}"
    return None if zlib.crc32(path.read_bytes()) == expected["crc32"] else f"{path.name} is damaged"


class Reader:
    """Reads flat tensors that were written under the keys `name@start`."""

    def __init__(self, folder: Path, files: Iterable[str]) -> None:
        self._parts: dict[str, list[tuple[int, int, Path, str]]] = {}
        self._open: tuple[Path, Any] | None = None
        for path in (folder / name for name in files):
            file = self._file(path)
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name, _, start = key.rpartition("@")
                stop = int(start) + file.get_slice(key).get_shape()[0]
                self._parts.setdefault(name, []).append((int(start), stop, path, key))

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def read_into(self, out: Tensor, name: str, start: int = 0) -> Tensor:
        """Fill the flat `out` with the values of `name` from `start` on."""
        filled = 0
        for first, last, path, key in self._parts.get(name, ()):
            low, high = max(first, start), min(last, start + len(out))
            if low < high:
                out[low - start : high - start].copy_(self._file(path).get_slice(key)[low - first : high - first])
                filled += high - low
        if filled != len(out):
            raise KeyError(f"the files hold {filled} of the {len(out)} values of {name} from {start} on")
        return out

    def whole(self, name: str, shape: Iterable[int]) -> Tensor:
        return self.read_into(torch.empty(math.prod(shape)), name).view(*shape)

    def _file(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            self._open = path, safe_open(path, "pt")
        return self._open[1]


def _groups(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for key, values in tensors:
        group[key] = values.detach().to("cpu", copy=True).contiguous()
        size += values.nbytes
        if size >= _FILE_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group
