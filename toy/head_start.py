"""First weights that put a toy transformer (two heads of 64) where its first thousand steps would have to take it."""

from typing import Any

import torch
from torch import nn


def quiet_ends(patch_embedding: Any, output: Any) -> None:
    # A constant in the stream keeps the layer norms nearly linear, so the noise can pass through unharmed.
    nn.init.normal_(patch_embedding.bias, std=1.0)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)


def attend_nearby(attention: Any, depth: int) -> None:
    """Equal biases on queries and keys turn RoPE into a preference for near tokens."""
    # A head's channels rotate with time (from 0), height (from 24) and width (from 44), fastest first.
    near = torch.zeros(2, 64)
    near[0, 24:28] = near[0, 44:48] = near[0, 2:4] = 1.5  # the same place, at any time
    near[1, 0:4] = 1.5  # the same time, in any place
    if depth % 2:
        near[1, 24:28] = near[1, 44:48] = 1.0  # the nearest tokens
    attention.to_k.bias.copy_(near.flatten())
    if depth % 2:
        # Turning the query makes that head look one frame back or ahead. Without it, left and right look alike.
        turn = torch.polar(torch.ones(2), torch.tensor([1.0, 0.5]) * (depth % 4 - 2))
        torch.view_as_complex(near[1, 0:4].view(2, 2)).mul_(turn)
    attention.to_q.bias.copy_(near.flatten())
