"""Run a recipe with tiles so small that a toy's clip has many, as a released model's has of 4x4x4 tokens.

    python benchmarks/small_tiles.py 2 recipes/wan_lora.py --attention-backward auto ...

The first argument is a tile's edge. Such tiles run on the PyTorch reference, which is slow, so `auto` is told that
sampling always pays. An edge of 0 is the control: no gradient at all passes through self-attention.
"""

import runpy
import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from reeltune.common.attention.sampled import SampledBackward


def tiles_of(edge: int) -> AbstractContextManager[Any]:
    """Models made or run inside use tiles of this edge."""
    if edge:
        return mock.patch.multiple(SampledBackward, edge=edge, why_not_faster=lambda *_: None)

    def detached(self: SampledBackward, dense: Any, *_: Any) -> Any:
        return lambda *qkv, grid: dense(*(x.detach() for x in qkv))

    return mock.patch.object(SampledBackward, "attention", detached)


if __name__ == "__main__":
    with tiles_of(int(sys.argv[1])):
        sys.argv = sys.argv[2:]
        runpy.run_path(sys.argv[0], run_name="__main__")
