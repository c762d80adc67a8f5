"""What the families' encoders and VAEs have in common."""

from pathlib import Path

import torch
from torch import Tensor

from reeltune.common.errors import UserError


def to_pixels(frames: Tensor, device: torch.device) -> Tensor:
    """uint8 [frames, height, width, 3] as fp32 [3, frames, height, width] in [-1, 1]."""
    return frames.to(device, non_blocking=True).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)


def to_frames(pixels: Tensor) -> Tensor:
    """The reverse, with the result on the CPU. It may overwrite `pixels`."""
    return pixels.float().clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().permute(1, 2, 3, 0).contiguous().cpu()


def check_embeddings(table: Tensor, folder: Path) -> None:
    """With an empty table a text encoder gives every caption the same features, and nothing else would notice."""
    if not table.any():
        raise UserError(f"The embedding table in {folder} is all zeros. Download it again.")
