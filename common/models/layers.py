"""The layers of the fused forward passes, on diffusers' and peft's weights: linear with LoRA, feed-forward and RoPE."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import quant
from reeltune.common.attention import Grid
from reeltune.common.memory.checkpointing import SelectiveCheckpoint
from reeltune.kernels.gate_residual import gate_residual

Adapters = tuple[str, ...]
"""The adapters that act in one forward pass. It is an argument, not model state, so recomputation sees the same."""


def linear(x: Tensor, layer: nn.Module, adapters: Adapters) -> Tensor:
    """`layer(x)` with the LoRA updates of `adapters`, in x's dtype whatever the dtype of the weights."""
    return linears(x, (layer,), adapters)[0]


def linears(x: Tensor, layers: Sequence[nn.Module], adapters: Adapters) -> tuple[Tensor, ...]:
    """Apply several layers to one input. Their LoRA down-projections run as one matmul, forward and backward."""
    weights: list[Tensor | None] = []
    downs: list[Tensor] = []
    for layer in layers:
        base: Any = getattr(layer, "base_layer", layer)
        if isinstance(base, quant.Linear):
            return _quantised_linears(x, layers, adapters)
        down, up = _lora_factors(layer, adapters) if base is not layer else ([], [])
        downs += down
        weights += [base.weight, base.bias, _join(up, 1)]
    if not downs:
        return tuple(F.linear(x, _cast(w, x), _cast(b, x)) for w, b in zip(weights[::3], weights[1::3], strict=True))
    return _LoraLinears.apply(x, _join(downs, 0), *weights)


def feed_forward(
    sac: SelectiveCheckpoint,
    up: nn.Module,
    down: nn.Module,
    adapters: Adapters,
    x: Tensor,
    normed: Tensor,
    gate: Tensor,
    *extra: Tensor,
) -> Tensor:
    """The gated feed-forward residual `x + gate * down(cat(*extra, gelu(up(normed))))`, whole or in chunks.

    To selective checkpointing it is the ops `ffn_in` and `ffn_out`.
    """

    def expand(normed: Tensor, *extra: Tensor) -> Tensor:
        hidden = F.gelu(sac("ffn_in", lambda y: linear(y, up, adapters), normed), approximate="tanh")
        return torch.cat([*extra, hidden], -1) if extra else hidden

    def whole(x: Tensor, gate: Tensor, hidden: Tensor) -> Tensor:
        return gate_residual(x, linear(hidden, down, adapters), gate)

    def chunked(x: Tensor, gate: Tensor, *inputs: Tensor) -> Tensor:
        return gate_residual(x, sac.in_chunks(lambda *chunk: linear(expand(*chunk), down, adapters), *inputs), gate)

    if sac.chunks > 1:
        return sac("ffn_out", chunked, x, gate, normed, *extra)
    return sac("ffn_out", whole, x, gate, expand(normed, *extra))


@lru_cache(maxsize=8)
def rope_table(
    grid: Grid, sizes: tuple[int, int, int], base: float, device: torch.device, times: tuple[int, ...] | None = None
) -> Tensor:
    """The cosines and sines of 3D RoPE (Su et al., "RoFormer"), as fp32 [tokens, head size] for `qk_norm_rope`.

    Time, height and width take `sizes` channels of a head. `times` gives the frames other positions than 0, 1, 2...
    """
    with torch.inference_mode(False):
        axes = [torch.arange(n, dtype=torch.float64, device=device) for n in grid]
        if times is not None:
            axes[0] = torch.tensor(times, dtype=torch.float64).to(device, non_blocking=True)
        positions = torch.meshgrid(*axes, indexing="ij")
        angles = torch.cat(
            [
                position.reshape(-1, 1) * base ** (-torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
                for position, size in zip(positions, sizes, strict=True)
            ],
            dim=1,
        )
        return torch.stack([angles.cos(), angles.sin()], -1).flatten(1).float()


def _quantised_linears(x: Tensor, layers: Sequence[nn.Module], adapters: Adapters) -> tuple[Tensor, ...]:
    bases: list[Any] = [getattr(layer, "base_layer", layer) for layer in layers]
    if not all(isinstance(base, quant.Linear) and base.format == bases[0].format for base in bases):
        return tuple(linear(x, layer, adapters) for layer in layers)
    updates = [([], []) if isinstance(layer, quant.Linear) else _lora_factors(layer, adapters) for layer in layers]
    down = _join([down for downs, _ in updates for down in downs], 0)
    return quant.linears(x, bases, down, [_join(ups, 1) for _, ups in updates])


def _lora_factors(layer: Any, adapters: Adapters) -> tuple[list[Tensor], list[Tensor]]:
    """The down matrices (A) of the layer's active adapters, and their up matrices (B) times alpha / rank."""
    names = [name for name in adapters if name in layer.lora_A]
    ups = [(layer.lora_B[name].weight, layer.scaling[name]) for name in names]
    return [layer.lora_A[name].weight for name in names], [up if scale == 1 else up * scale for up, scale in ups]


def _join(parts: list[Tensor], dim: int) -> Tensor | None:
    return None if not parts else parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _cast(weight: Any, like: Tensor) -> Any:
    return weight if weight is None or weight.dtype == like.dtype else weight.to(like.dtype)


class _LoraLinears(torch.autograd.Function):
    """Fused LoRA layers: y = x W' + b + (x A') B' for each (W, b, B), with all the A stacked in `down`.

    The LoRA product is written first and the base matmul accumulates into it, which saves a separate addition's two
    passes over the activations. B A is never merged into a bf16 W, where rounding would lose a small update.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        rows = x.reshape(-1, x.shape[-1])
        low = rows @ _cast(down, x).T
        outputs, start = [], 0
        for weight, bias, up in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            if up is None:
                y = F.linear(rows, _cast(weight, x), _cast(bias, x))
            else:
                y = F.linear(low[:, start : start + up.shape[1]], _cast(up, x), _cast(bias, x))
                y.addmm_(rows, _cast(weight, x).T)
                start += up.shape[1]
            outputs.append(y.view(*x.shape[:-1], -1))
        ctx.save_for_backward(x, low, down, *weights)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, *weights = ctx.saved_tensors
        rows = x.reshape(-1, x.shape[-1])
        dys = [dy.reshape(-1, dy.shape[-1]) for dy in d_outputs]
        d_weights: list[Tensor | None] = []
        d_lows, start = [], 0
        for i, (dy, up) in enumerate(zip(dys, weights[2::3], strict=True)):
            wants_weight, wants_bias, wants_up = ctx.needs_input_grad[2 + 3 * i : 5 + 3 * i]
            rank = 0 if up is None else up.shape[1]
            d_weights += [
                dy.T @ rows if wants_weight else None,
                dy.sum(0) if wants_bias else None,
                dy.T @ low[:, start : start + rank] if wants_up else None,
            ]
            d_lows += [dy @ _cast(up, x)] if rank else []
            start += rank
        d_low: Any = _join(d_lows, 1)
        dx = None
        if ctx.needs_input_grad[0]:
            dx = d_low @ _cast(down, x)
            for dy, weight in zip(dys, weights[::3], strict=True):
                dx.addmm_(dy, _cast(weight, x))
            dx = dx.view(x.shape)
        return dx, d_low.T @ rows if ctx.needs_input_grad[1] else None, *d_weights
