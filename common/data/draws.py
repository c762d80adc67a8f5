"""Random numbers by key and slot, from SplitMix64 (Steele, Lea and Flood, 2014).

Any of its outputs can be computed without those before it. So a whole batch is drawn in a few operations on its own
device, and every device and every way to split a batch gets the same bits; torch's generators offer neither.
"""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from reeltune.common import rng

Key = tuple[int | str, ...]
Array = TypeVar("Array", np.ndarray, Tensor)

_CPU = torch.device("cpu")
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_PARTS = 2**23  # a draw is the midpoint of one of this many equal parts of (0, 1), which fp32 holds exactly


def uniform(key: Key, first_slot: int, count: int, device: torch.device = _CPU) -> Tensor:
    """One number a slot, strictly between 0 and 1."""
    parts = (_slots(key, first_slot, count) >> 41) & (_PARTS - 1)
    return _send(((parts + 0.5) / _PARTS).astype(np.float32), device)


def normal(key: Key, first_slot: int, shape: torch.Size, device: torch.device) -> Tensor:
    """Standard normal noise, with a slot for each index of the first dimension."""
    seeds = _send(_slots(key, first_slot, shape[0]), device)
    bits = _mix(torch.arange(1, shape[1:].numel() + 1, device=device).mul_(_STRIDE) + seeds[:, None])
    radius, turn = ((bits >> shift).bitwise_and_(_PARTS - 1).float().add_(0.5).div_(_PARTS) for shift in (41, 9))
    return radius.log_().mul_(-2).sqrt_().mul_(turn.mul_(2 * math.pi).cos_()).view(shape)  # Box-Muller


def _slots(key: Key, first: int, count: int) -> np.ndarray:
    """In NumPy: for so few numbers, a dozen kernel launches would cost more than one copy."""
    return _stream(rng.generator(*key).initial_seed(), first, count)


def _stream(seed: int, first: int, count: int) -> np.ndarray:
    return _mix(np.arange(first + 1, first + count + 1, dtype=np.int64) * _STRIDE + seed)


def _mix(x: Array) -> Array:
    """In place, on int64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None)):
        high = x >> shift
        high &= 2 ** (64 - shift) - 1  # the mask makes the shift a logical one
        x ^= high
        if factor:
            x *= factor
    return x


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
