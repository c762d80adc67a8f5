"""A micro-batch, and its random numbers: a counter-based generator keyed by (seed, step, name) and the sample's slot.

The generator is SplitMix64 (Steele, Lea and Flood, 2014). Any of its outputs can be computed without those before
it. So a whole batch is drawn in a few operations on its own device, and every device and every way to split a batch
gets the same bits; torch's generators offer neither.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.common import rng
from reeltune.common.data.extras import Extras
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Tensors

Key = tuple[int | str, ...]
Array = TypeVar("Array", np.ndarray, Tensor)

_CPU = torch.device("cpu")
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_PARTS = 2**23  # a draw is the midpoint of one of this many equal parts of (0, 1), which fp32 holds exactly


@dataclass(frozen=True)
class Batch:
    """The samples of one forward pass of one process."""

    latents: Tensor
    """fp32 [batch, channels, frames, height, width], normalised."""
    conditioning: Tensors
    """The encoder's tensors. Its `text` is [batch, longest, width], zero-padded, with `text_lengths` on the CPU."""
    names: tuple[str, ...]
    """Each sample's file."""
    key: Key
    """The seed and the step, which key the random numbers."""
    first_slot: int
    """The position of the first sample in the step's global batch."""
    extra: Extras = field(default_factory=dict, kw_only=True)
    """The dataset columns that the recipe asked for: an fp32 tensor [batch, ...], or for text a list of strings."""
    loss_mask: Tensor | None = field(default=None, kw_only=True)
    """fp32 [batch, 1, frames, height, width]: each latent's weight in the loss, 0 to 1. None if all weights are 1."""
    class_conditioning: Tensors | None = field(default=None, kw_only=True)
    """With --preserve: `conditioning` with the class word in place of the trigger word."""
    audio: Tensor | None = field(default=None, kw_only=True)
    """The latents of the sound, for a model that makes it. None for silent clips and stills."""

    def uniform(self, name: str) -> Tensor:
        """Uniform numbers [batch], strictly between 0 and 1. The same name gives the same numbers."""
        return uniform((*self.key, name), self.first_slot, len(self.names), self.latents.device)

    def normal(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """Standard normal noise [batch, ...], by default shaped like the latents. One name gives the same noise."""
        size = self.latents.shape if shape is None else torch.Size(shape)
        return normal((*self.key, name, "normal"), self.first_slot, size, self.latents.device)

    def to(self, device: torch.device) -> Self:
        """The batch on `device`."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self, device: torch.device) -> Self:
        """The batch in pinned memory, so that the host need not wait for its copy to `device`."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # or a new thread would open a context on the first GPU
            return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, move: Callable[[Tensor], Tensor]) -> Self:
        def move_all(tensors: Tensors) -> Tensors:
            return {name: x if name == "text_lengths" else move(x) for name, x in tensors.items()}

        return replace(
            self,
            latents=move(self.latents),
            conditioning=move_all(self.conditioning),
            extra={name: move(x) if isinstance(x, Tensor) else x for name, x in self.extra.items()},
            loss_mask=None if self.loss_mask is None else move(self.loss_mask),
            class_conditioning=self.class_conditioning and move_all(self.class_conditioning),
            audio=None if self.audio is None else move(self.audio),
        )


def collate(items: Sequence[Tensors]) -> Tensors:
    """Stack an encoder's outputs into a batch. A tensor named `text` may vary in length: it is padded with zeros."""
    batch = {}
    for name in items[0]:
        tensors = [item[name] for item in items]
        if name == "text":
            batch[name] = pad_sequence(tensors, batch_first=True)
            batch["text_lengths"] = torch.tensor([len(tensor) for tensor in tensors])
        elif len(shapes := {tensor.shape for tensor in tensors}) == 1:
            batch[name] = torch.stack(tensors)
        else:
            raise UserError(
                f"The encoder's `{name}` has the shapes {sorted(map(list, shapes))} in one batch. Pad it to one "
                "shape in the encoder, or name it `text`, which is padded along its first dimension."
            )
    return batch


def uniform(key: Key, first_slot: int, count: int, device: torch.device = _CPU) -> Tensor:
    """One uniform number for each of `count` slots of the global batch, strictly between 0 and 1."""
    parts = (_slots(key, first_slot, count) >> 41) & (_PARTS - 1)
    return _to_device(((parts + 0.5) / _PARTS).astype(np.float32), device)


def normal(key: Key, first_slot: int, shape: torch.Size, device: torch.device) -> Tensor:
    """Standard normal noise, with a slot for each index of the first dimension."""
    seeds = _to_device(_slots(key, first_slot, shape[0]), device)
    bits = _mix(torch.arange(1, shape[1:].numel() + 1, device=device).mul_(_STRIDE) + seeds[:, None])
    radius, angle = ((bits >> shift).bitwise_and_(_PARTS - 1).float().add_(0.5).div_(_PARTS) for shift in (41, 9))
    return radius.log_().mul_(-2).sqrt_().mul_(angle.mul_(2 * math.pi).cos_()).view(shape)  # Box-Muller


def _slots(key: Key, first: int, count: int) -> np.ndarray:
    """Random bits for each slot. In NumPy: for so few numbers, a dozen kernel launches cost more than a copy."""
    return _splitmix64(rng.generator(*key).initial_seed(), first, count)


def _splitmix64(seed: int, first: int, count: int) -> np.ndarray:
    return _mix(np.arange(first + 1, first + count + 1, dtype=np.int64) * _STRIDE + seed)


def _mix(x: Array) -> Array:
    """SplitMix64's output function, in place, on int64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, None)):
        high = x >> shift
        high &= 2 ** (64 - shift) - 1  # the mask makes the shift a logical one
        x ^= high
        if factor:
            x *= factor
    return x


def _to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
