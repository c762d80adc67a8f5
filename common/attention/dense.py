"""Dense attention, and the choice of its kernel. Tensors are [batch, tokens, heads, head size] throughout."""

import importlib
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reeltune.common.attention import aten
from reeltune.common.errors import UserError
from reeltune.kernels.launch import nvidia_capability

Backend = Literal["auto", "cudnn", "flash", "sdpa"]
Grid = tuple[int, int, int]


class Attention(Protocol):
    """Self-attention over a whole clip, whose tokens lie in raster order on a (frames, height, width) grid."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor: ...


@dataclass(frozen=True)
class Dense:
    """Full attention through cuDNN, FlashAttention, or whichever kernel PyTorch's SDPA picks."""

    backend: Backend = "sdpa"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, *, grid: Grid | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """`bias` [keys] is added to every query's logits."""
        needs_sdpa = bias is not None or k.shape[1] == 1  # flash-attn takes no bias, and cuDNN no single key
        if self.backend == "flash" and not needs_sdpa:
            return importlib.import_module("flash_attn").flash_attn_func(q, k, v)
        cudnn = self.backend == "cudnn" and not needs_sdpa
        in_parts = aten.cudnn_backward_overflows(k.shape[1]) or aten.cudnn_backward_idles(q.shape[1], k.shape[1])
        if cudnn and in_parts and torch.is_grad_enabled():
            return _CudnnInParts.apply(q, k, v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if cudnn else safe_kernels(k.shape[2]):
            return F.scaled_dot_product_attention(q, k, v, None if bias is None else bias[None]).transpose(1, 2)

    def __str__(self) -> str:
        return self.backend


def safe_kernels(keys: int) -> AbstractContextManager[Any]:
    """Inside, PyTorch's SDPA does not pick cuDNN if its gradient could be NaN for this number of keys."""
    if aten.cudnn_backward_overflows(keys) and torch.is_grad_enabled():
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return nullcontext()


class _CudnnInParts(torch.autograd.Function):
    """cuDNN's attention with the backward pass of `aten.attend`, which splits the unsafe and the slow lengths."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse, ctx.gradients = aten.attend("cudnn", q, k, v)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        return tuple(ctx.gradients(d_out, *ctx.saved_tensors))


@cache
def choose(backend: Backend, head_size: int, dtype: torch.dtype, device: torch.device) -> Dense:
    """The kernel that `--attention` names. It is tried at once, so that one that cannot run fails at the start.

    From Hopper on, cuDNN is about 1.7 times as fast as FlashAttention-2; on older GPUs flash-attn goes first.
    """
    if backend == "auto":
        hopper = nvidia_capability(device) >= (9, 0)
        order: tuple[Backend, ...] = ("cudnn", "flash") if hopper else ("flash",)
        return Dense(next((name for name in order if not _why_unavailable(name, head_size, dtype, device)), "sdpa"))
    if reason := _why_unavailable(backend, head_size, dtype, device):
        raise UserError(f"--attention {backend} cannot run here: {reason}. Use --attention auto.")
    return Dense(backend)


def _why_unavailable(backend: Backend, head_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """The reason why a backend cannot run here, or None if a trial call works."""
    if backend == "sdpa":
        return None
    if device.type != "cuda":
        return "it needs a CUDA GPU"
    probe = torch.ones(1, 128, 1, head_size, dtype=dtype, device=device)
    try:
        with warnings.catch_warnings(action="ignore"):
            Dense(backend)(probe, probe, probe)
    except (ImportError, AttributeError) as error:  # flash-attn 4 takes the same name, and has no such function
        return f"{error} (install it with `pip install flash-attn --no-build-isolation`)"
    except RuntimeError as error:
        return f"with heads of {head_size} in {dtype}: {error}"
    return None
