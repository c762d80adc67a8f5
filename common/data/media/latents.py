"""Precomputed latents, in files or table cells. They are read in place, and never copied to the cache."""

import io
import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load as load_safetensors

from reeltune.common.data.rows import Cell, Media, Unusable

_FIX = "Store one finite [channels, frames, height, width] tensor, named `latents`."


def load(media: Media) -> np.ndarray:
    """Read latents as fp32 [channels, frames, height, width]."""
    try:
        array = _cell(media) if isinstance(media, Cell) else _file(media)
    except (Unusable, OSError):
        raise
    except Exception as error:  # an unpickler raises whatever a damaged file runs it into
        cause = str(error).partition("\n")[0][:100] or type(error).__name__
        raise Unusable(f"it cannot be read as latents ({cause})", _FIX) from None
    if array.ndim == 5 and len(array) == 1:
        array = array[0]
    if array.ndim != 4 or not array.size or array.dtype.kind != "f":
        raise Unusable(f"it holds {array.dtype} of shape {list(array.shape)}", _FIX)
    return array.astype(np.float32, copy=False)


def _cell(cell: Cell) -> np.ndarray:
    value = cell.column.values[cell.index]
    if cell.layout is None:
        return _file(cell) if isinstance(value, pa.BinaryScalar | pa.StructScalar) else _array(value)
    shape, dtype = cell.layout
    raw = value.as_buffer()
    if len(raw) == 4 * math.prod(shape):  # FastVideo writes float32 whatever its dtype column says
        return np.frombuffer(raw, np.float32).reshape(shape)
    if "bfloat16" in dtype:
        return (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(raw, np.dtype(dtype.removeprefix("torch."))).reshape(shape)


def _array(value: Any) -> np.ndarray:
    """Nested lists, flattened by Arrow: making Python floats of a clip's latents would take a second."""
    if isinstance(value, pa.FixedShapeTensorScalar):
        return value.to_numpy().astype(np.float32)
    items = (value.value if isinstance(value, pa.ExtensionScalar) else value).values
    shape = [len(items)]
    while hasattr(items, "value_lengths"):
        if len(lengths := items.value_lengths().unique()) != 1:
            raise ValueError("its lists differ in length")
        shape, items = [*shape, lengths[0].as_py()], items.flatten()
    return items.to_numpy(zero_copy_only=False).astype(np.float32, copy=False).reshape(shape)


def _file(media: Media) -> np.ndarray:
    with media.open() as stream:
        raw = stream.read()
    if not raw:
        raise Unusable("it is empty", "Copy or save it again.")
    if raw.startswith(b"\x93NUMPY"):
        return np.asarray(np.load(io.BytesIO(raw), allow_pickle=False))
    stored = load_safetensors(raw) if raw[8:9] == b"{" else torch.load(io.BytesIO(raw), "cpu", weights_only=True)
    if isinstance(stored, dict):
        names = [name for name in stored if str(name).startswith("latent")] or list(stored)
        stored = stored.get("latents", stored[names[0]] if len(names) == 1 else None)
    if not isinstance(stored, torch.Tensor):
        raise Unusable("it has no tensor named `latents`", _FIX)
    return (stored.float() if stored.is_floating_point() else stored).detach().numpy()
