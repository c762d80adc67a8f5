"""Linear layers in fp8 and NVFP4: how their weights are stored, and how they multiply."""

from reeltune.common.quant.formats import RoundingSeeds
from reeltune.common.quant.layer import (
    Linear,
    Precision,
    convert,
    describe,
    file_shapes,
    is_stored,
    linears,
    scratch_share,
)

__all__ = [
    "Linear",
    "Precision",
    "RoundingSeeds",
    "convert",
    "describe",
    "file_shapes",
    "is_stored",
    "linears",
    "scratch_share",
]
