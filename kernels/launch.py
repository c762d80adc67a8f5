"""What the kernels share: when they run, and how a row's width maps to a launch."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor


class _NoTriton:
    """Stands in for Triton where it is not installed, so that decorators such as `triton.jit` still evaluate."""

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self


HAS_TRITON = importlib.util.find_spec("triton") is not None
if TYPE_CHECKING or HAS_TRITON:
    import triton
    import triton.language as tl
else:  # macOS and Windows: kernel files take both names from here, so they still import, and only the references run
    triton = tl = _NoTriton()

__all__ = ["tl", "triton"]

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

SUMMED_ROWS = 32
"""Rows that one program walks when it also sums a parameter's gradient over them."""


def disable_triton() -> None:
    """Take the plain PyTorch references from now on, on a machine where Triton is installed but cannot compile."""
    global HAS_TRITON
    HAS_TRITON = False


def uses_triton(x: Tensor) -> bool:
    """Triton serves GPUs, and its interpreter serves tests. Everything else takes the plain PyTorch references."""
    return HAS_TRITON and (x.is_cuda or INTERPRETED)


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA GPU's compute capability, and (0, 0) for any other device. AMD's MI300 calls itself cuda, and 9.4."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def warps(block: int) -> int:
    """About 16 elements a thread: two 16-byte loads of bf16."""
    return min(max(block // 512, 1), 16)


def row_options(width: int) -> dict[str, int]:
    """Only the width is compiled in, so a new clip size never compiles anything."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps(block)}


def by_group(parameter: Tensor) -> Tensor:
    """A parameter as fp32 [groups, width], where each group serves an equal run of consecutive tokens.

    For tokens [batch, tokens, width], a parameter [width] serves all of them, [batch, 1, width] a sample each and
    [batch, frames, width] a frame each.
    """
    return parameter.reshape(-1, parameter.shape[-1]).float().contiguous()


def per_token(parameter: Tensor, x: Tensor) -> Tensor:
    """For the references: a parameter of one of those shapes in at least fp32, ready to broadcast over x."""
    if parameter.ndim == 3 and parameter.shape[1] > 1:
        parameter = parameter.repeat_interleave(x.shape[1] // parameter.shape[1], 1)
    return parameter.to(torch.promote_types(x.dtype, torch.float32))


def extent(x: Tensor, grouped: Tensor) -> tuple[int, int, int]:
    """The number of groups, the tokens in each, and their width."""
    return len(grouped), x.numel() // grouped.numel(), x.shape[-1]
