"""A micro-batch and its random draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.common.data import draws
from reeltune.common.models.spec import Tensors


@dataclass(frozen=True)
class Batch:
    latents: Tensor
    """fp32 [batch, channels, frames, height, width], normalised."""
    conditioning: Tensors
    """`text` [batch, longest, width], padded with zeros; `text_lengths`, on the CPU; the encoder's other tensors."""
    names: tuple[str, ...]
    key: draws.Key
    """The seed and the step."""
    first_slot: int
    """The place of the first sample in the step's global batch."""

    def uniform(self, name: str) -> Tensor:
        """[batch], strictly between 0 and 1. The same name gives the same numbers."""
        return draws.uniform((*self.key, name), self.first_slot, len(self.names), self.latents.device)

    def normal(self, name: str) -> Tensor:
        """Standard normal noise shaped like the latents. The same name gives the same numbers."""
        return draws.normal((*self.key, name, "normal"), self.first_slot, self.latents.shape, self.latents.device)

    def to(self, device: torch.device) -> Self:
        return self._moved(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self, device: torch.device) -> Self:
        """Ready to go to `device` without the host waiting for it."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # or a new thread would open a context on the first card
            return self._moved(Tensor.pin_memory)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        moved = {name: value if name == "text_lengths" else move(value) for name, value in self.conditioning.items()}
        return replace(self, latents=move(self.latents), conditioning=moved)


def stack(items: Sequence[Tensors]) -> Tensors:
    """Encoded captions or clips as one batch."""
    stacked = {name: torch.stack([item[name] for item in items]) for name in items[0] if name != "text"}
    if "text" in items[0]:
        stacked["text"] = pad_sequence([item["text"] for item in items], batch_first=True)
        stacked["text_lengths"] = torch.tensor([item["text"].shape[0] for item in items])
    return stacked
