"""Reading safetensors files and torch pickles lazily, and writing safetensors with versioned metadata."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from reeltune.common.errors import UserError

VERSION = 1
_STAMP = "reeltune"
_WRAPPERS = ("module", "state_dict", "generator_ema", "generator", "generator_lora", "model")  # by preference
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_UNMAPPABLE = RuntimeError, MemoryError, OSError
"""How mapping a file larger than memory fails. Reading it instead copies every tensor, which is much slower."""
_SHOWN_AS = {"trigger": "modelspec.trigger_phrase", "base_model": "ss_sd_model_name", "step": "ss_steps"}
"""Metadata that is repeated under the header keys that LoRA browsers show."""


@dataclass(frozen=True)
class Stored:
    """A tensor that is still on disk."""

    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it: `F32`, `BF16`, `F8_E4M3`, `U8`."""
    load: Callable[[], Tensor]


class Lazy(Mapping[str, Tensor]):
    """A mapping that reads each tensor on lookup, so that a large model is never all in memory."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def open_file(path: Path, entry: str | None = None) -> tuple[dict[str, Stored], dict[str, str]]:
    """Open a file without reading its tensors. Returns them by name, and the safetensors header.

    Of a pickle that holds several models, `entry` names the one to prefer.
    """
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path, or download the file again.")
    if is_pickle(path):
        return _open_pickle(path, (entry, *_WRAPPERS) if entry else _WRAPPERS), {}
    try:
        try:
            file = safe_open(path, "pt")
        except _UNMAPPABLE:
            file = safe_open(path, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a readable safetensors file ({error}). {_advice(path)}") from None
    views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    tensors = {
        name: Stored(tuple(view.get_shape()), view.get_dtype(), partial(file.get_tensor, name))
        for name, view in views.items()
    }
    return tensors, file.metadata() or {}


def is_pickle(path: Path) -> bool:
    """Whether a file is a torch pickle, judged by content: in the Hub's cache, a file's real name is its hash."""
    start = _first_bytes(path)
    return start[8:9] != b"{" and start.startswith((b"PK", b"\x80"))


def save(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write a safetensors file, with `metadata` as JSON in its header."""
    addresses, separate = set(), {}
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        address = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if address in addresses else tensor).detach().contiguous()
        addresses.add(address)
    path.touch()
    mode = path.stat().st_mode  # what the umask gives; safetensors' own files are for their owner alone
    try:
        save_file(separate, path, _header(metadata))
    except SafetensorError as error:  # its name for a full disk, too
        raise OSError(str(error)) from error
    path.chmod(mode)


def stream(
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], Tensor],
    dtype: torch.dtype,
    metadata: Mapping[str, Any],
) -> None:
    """`save` for a file that may be larger than memory: safetensors' own writer wants all tensors at once."""
    header: dict[str, Any] = {"__metadata__": _header(metadata)}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            values = read(name).detach().to("cpu", dtype).reshape(math.prod(shape)).contiguous()
            file.write(values.view(torch.uint8).numpy().data)


def stamped_metadata(path: Path, header: Mapping[str, str]) -> dict[str, Any]:
    """The metadata that `save` stored in a header. Another program's file has none."""
    if _STAMP not in header:
        return {}
    stamp = json_object(header[_STAMP], path)
    if stamp.get("version") not in range(1, VERSION + 1):
        raise UserError(f"{path} has format version {stamp.get('version')}; this reeltune reads {VERSION}. Upgrade it.")
    return dict(stamp.get("metadata", {}))


def json_object(text: str | bytes, source: Path) -> dict[str, Any]:
    """Parse a JSON object. The error for anything else names `source`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise UserError(f"{source} holds damaged JSON. {_advice(source)}")
    return value


def _header(metadata: Mapping[str, Any]) -> dict[str, str]:
    values = {key: metadata[name] for name, key in _SHOWN_AS.items() if metadata.get(name) not in (None, [])}
    shown = {key: ", ".join(map(str, v)) if isinstance(v, list) else str(v) for key, v in values.items()}
    return {"format": "pt", _STAMP: json.dumps({"version": VERSION, "metadata": dict(metadata)}), **shown}


def _open_pickle(path: Path, wrappers: tuple[str, ...]) -> dict[str, Stored]:
    try:
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except _UNMAPPABLE:
            state = torch.load(path, "meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError, SafetensorError):
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, which could run code when loaded. "
            f"Use a safetensors copy of it. {_advice(path)}"
        ) from None
    while isinstance(state, dict) and (inner := [key for key in wrappers if isinstance(state.get(key), dict)]):
        state = state[inner[0]]
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise UserError(f"{path} is not a table of named tensors. Pass the model's or the LoRA's own weights file.")
    return {
        name: Stored(tuple(t.shape), _dtype_name(t), partial(_read_pickled, path, t) if t.is_meta else t.detach)
        for name, t in state.items()
    }


def _read_pickled(path: Path, meta: Tensor) -> Tensor:
    """Read the values of a tensor that `torch.load` left on the meta device, where it notes their place in the file."""
    if not meta.numel():
        return torch.empty_like(meta, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(meta.shape, meta.stride(), strict=True))
    values = torch.empty(span, dtype=meta.dtype)
    storage: Any = meta.untyped_storage()
    if (start := getattr(storage, "_checkpoint_offset", None)) is None:  # private to torch, which is not capped for it
        raise UserError(f"{path} is too large to map into memory, or holds no values. Use a safetensors copy of it.")
    with path.open("rb") as file:
        file.seek(start + meta.storage_offset() * meta.element_size())
        if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise UserError(f"{path} ends before its tensors do. {_advice(path)}")
    return values.as_strided(meta.shape, meta.stride())


def _dtype_name(tensor: Tensor) -> str:
    return _DTYPES.get(tensor.dtype) or f"{'F' if tensor.is_floating_point() else 'I'}{8 * tensor.element_size()}"


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None


def _advice(path: Path) -> str:
    start = _first_bytes(path)
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    if start.startswith(b"GGUF"):
        return "GGUF is not supported: use the bf16, fp16 or fp8 file."
    return "If a download was cut short, fetch it again."
