"""Rotary position embeddings over a video's three axes (Su et al., "RoFormer")."""

from functools import lru_cache

import torch
from torch import Tensor

from reeltune.common.attention import Grid


@lru_cache(maxsize=8)
def table(
    grid: Grid, sizes: tuple[int, int, int], base: float, device: torch.device, times: tuple[int, ...] | None = None
) -> Tensor:
    """fp32 [tokens, head size] for `qk_norm_rope`, where time, height and width take `sizes` channels of a head.

    `times` gives the frames other positions than 0, 1, 2 and so on.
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
