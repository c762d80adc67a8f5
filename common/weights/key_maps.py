"""Translating layer names between diffusers and a family's original code, whose names ComfyUI and kohya use."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Link:
    """One original layer, and the diffusers layers that hold its rows."""

    spellings: tuple[str, ...]
    """The names it goes by. We write the first."""
    parts: tuple[str, ...]
    """More than one where the original fuses layers. All but the last are square."""
    swapped: bool
    """Whether the two halves of the rows are in the other order in diffusers."""

    def rows(self, part: str, weight_shape: Sequence[int]) -> slice:
        """Where `part` lies in the original layer, given the shape of that layer's weight."""
        if len(self.parts) == 1:
            return slice(None)
        start = self.parts.index(part) * weight_shape[1]
        return slice(start, None if part == self.parts[-1] else start + weight_shape[1])

    def reorder(self, tensor: Tensor) -> Tensor:
        """Put rows in the other layout's order; it is its own inverse."""
        return tensor.roll(len(tensor) // 2, 0) if self.swapped else tensor


class Naming:
    """A family's table of names.

    Each entry maps `original | other spelling` to `diffusers layer + next fused layer`; `#` stands for a block's
    number. Layers that the table leaves out have the same name on both sides.
    """

    def __init__(self, table: Mapping[str, str], *, swapped: Sequence[str] = (), unused: Sequence[str] = ()) -> None:
        """`swapped` lists diffusers layers; `unused` ones are in released checkpoints but in no forward pass."""
        links = [
            Link(tuple(originals.split(" | ")), tuple(parts.split(" + ")), parts in swapped)
            for originals, parts in table.items()
        ]
        self._by_original = {name: link for link in links for name in link.spellings}
        self._by_diffusers = {name: link for link in links for name in link.parts}
        self._unused = set(unused)

    def from_original(self, layer: str) -> Link:
        return _find(self._by_original, layer)

    def from_diffusers(self, layer: str) -> Link:
        return _find(self._by_diffusers, layer)

    def is_unused(self, layer: str) -> bool:
        return _pattern(layer)[0] in self._unused


def split_name(parameter: str) -> tuple[str, str]:
    """`a.b.weight` as (`a.b`, `.weight`). A bare parameter, such as a modulation table, counts as a layer."""
    layer, _, leaf = parameter.rpartition(".")
    return (layer, f".{leaf}") if leaf in ("weight", "bias") else (parameter, "")


def _pattern(layer: str) -> tuple[str, str]:
    number = re.search(r"(?<=blocks\.)\d+", layer)
    return (f"{layer[: number.start()]}#{layer[number.end() :]}", number[0]) if number else (layer, "")


def _find(links: Mapping[str, Link], layer: str) -> Link:
    pattern, number = _pattern(layer)
    if (link := links.get(pattern)) is None:
        return Link((layer,), (layer,), swapped=False)
    spellings, parts = (tuple(name.replace("#", number) for name in names) for names in (link.spellings, link.parts))
    return Link(spellings, parts, link.swapped)
