"""Run a recipe with tiles so small that a toy's clip has many, as a released model's has of 4x4x4 tokens.

    python benchmarks/small_tiles.py --edge 2 --recipe wan_lora --attention-backward auto ...

Such tiles run on the PyTorch reference, which is slow, so `auto` is told that sampling always pays. An edge of 0 is the
control: no gradient at all passes through self-attention.
"""

import argparse
import runpy
import sys
from contextlib import AbstractContextManager
from pathlib import Path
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--edge", type=int, required=True)
    parser.add_argument("--recipe", required=True)
    own, sys.argv[1:] = parser.parse_known_args()
    with tiles_of(own.edge):
        runpy.run_path(str(Path(__file__).resolve().parents[1] / "recipes" / f"{own.recipe}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
