"""A micro-batch and its random draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.common import rng
from reeltune.common.models.spec import Tensors


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    """fp32 [batch, channels, frames, height, width], normalised."""
    conditioning: Tensors
    """`text` [batch, longest, width], padded with zeros; `text_lengths`, on the CPU; the encoder's other tensors."""
    names: tuple[str, ...]
    key: tuple[int | str, ...]
    """The seed and the step."""
    first_slot: int
    """The place of the first sample in the step's global batch."""

    def uniform(self, name: str) -> Tensor:
        """[batch], strictly between 0 and 1. The same name gives the same numbers."""
        return uniform((*self.key, name), self.first_slot, len(self.names), self.latents.device)

    def normal(self, name: str) -> Tensor:
        """Standard normal noise shaped like the latents. The same name gives the same numbers."""
        slots = _slots((*self.key, name, "normal"), self.first_slot, len(self.names), self.latents.device)
        bits = _stream(slots[:, None], 0, self.latents[0].numel(), slots.device)
        radius, turn = _unit(bits >> 41).log_().mul_(-2).sqrt_(), _unit(bits >> 9)  # Box-Muller
        return (radius * turn.mul_(2 * math.pi).cos_()).view(self.latents.shape)

    def to(self, device: torch.device) -> "Batch":
        moved = {k: v if k == "text_lengths" else v.to(device, non_blocking=True) for k, v in self.conditioning.items()}
        return replace(self, latents=self.latents.to(device, non_blocking=True), conditioning=moved)

    def pinned(self) -> "Batch":
        pinned = {k: v if k == "text_lengths" else v.pin_memory() for k, v in self.conditioning.items()}
        return replace(self, latents=self.latents.pin_memory(), conditioning=pinned)


def uniform(key: tuple[int | str, ...], first_slot: int, count: int, device: torch.device) -> Tensor:
    return _unit(_slots(key, first_slot, count, device) >> 41)


def _slots(key: tuple[int | str, ...], first: int, count: int, device: torch.device) -> Tensor:
    return _stream(rng.generator(*key).initial_seed(), first, count, device)


def _stream(seed: Tensor | int, first: int, count: int, device: torch.device) -> Tensor:
    """Outputs `first` to `first + count` of SplitMix64 (Steele, Lea and Flood, 2014), as int64.

    Any output can be computed without those before it. So a whole batch is drawn in a few operations on its own
    device, and every device and every way to split a batch gets the same bits; torch's generators offer neither.
    """
    x = torch.arange(first + 1, first + count + 1, device=device) * (0x9E3779B97F4A7C15 - 2**64) + seed
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask makes the shift a logical one
        x *= factor
    return x


def _unit(bits: Tensor) -> Tensor:
    """The low 23 bits as the midpoint of one of 2^23 equal parts of (0, 1), which fp32 holds exactly."""
    return (bits & (2**23 - 1)).float().add_(0.5).div_(2**23)


def stack(items: Sequence[Tensors]) -> Tensors:
    """Encoded captions or clips as one batch."""
    stacked = {name: torch.stack([item[name] for item in items]) for name in items[0] if name != "text"}
    if "text" in items[0]:
        stacked["text"] = pad_sequence([item["text"] for item in items], batch_first=True)
        stacked["text_lengths"] = torch.tensor([item["text"].shape[0] for item in items])
    return stacked
