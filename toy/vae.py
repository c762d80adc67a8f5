"""Trains a toy VAE.

Left to itself, a small VAE may find a code that is hard for a small transformer. So the encoder is also pulled
toward a guide: a smooth bump at the shape's centre, with the colour and the kind of shape in its channels.
"""

import itertools
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import console, rng
from toy import clips
from toy.muon import Muon

CHANNELS = 4 + len(clips.SHAPES)  # red, green, blue, presence, and one for each shape
SPATIAL_SCALE, TEMPORAL_SCALE = 8, 4
BUMP_HEIGHT, BUMP_WIDTH = 3.0, 7.0  # in normalised latents; in pixels
MAX_NOISE = 0.3  # added to latents in training, so that the decoder forgives the transformer's errors


class Codec(Protocol):
    """A family's VAE as one differentiable pass each way, between pixels in [-1, 1] and normalised latents."""

    vae: nn.Module
    batches: tuple[tuple[int, int, int], ...]
    """The (clips, frames, size) of training batches, taken in turn."""

    def encode(self, pixels: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...

    def finish(self) -> Any:
        """The trained VAE as diffusers should store it."""


def to_pixels(videos: Tensor) -> Tensor:
    """uint8 [batch, frames, height, width, 3] to [batch, 3, frames, height, width] in [-1, 1]."""
    return videos.permute(0, 4, 1, 2, 3) / 127.5 - 1


def guide(scenes: clips.Scenes) -> Tensor:
    """The normalised latents that the encoder should give: [batch, CHANNELS, frames, height, width]."""
    cells = (torch.arange(scenes.size // SPATIAL_SCALE, device=scenes.centre.device) + 0.5) * SPATIAL_SCALE
    x, y = torch.exp(-0.5 * ((cells - scenes.centre[:, ::TEMPORAL_SCALE, :, None]) / BUMP_WIDTH) ** 2).unbind(2)
    kind = scenes.shape[:, None] == torch.arange(len(clips.SHAPES), device=cells.device)
    code = torch.cat([scenes.colour / 160 - 0.75, torch.ones_like(scenes.colour[:, :1]), kind], 1)
    return BUMP_HEIGHT * code[:, :, None, None, None] * (y[..., :, None] * x[..., None, :])[:, None]


def train(codec: Codec, steps: int, seed: int, device: torch.device, lr: float = 0.02) -> None:
    """Every step has fresh scenes."""
    codec.vae.to(device)
    weights = [p for p in codec.vae.parameters() if p.requires_grad]
    muon = Muon([p for p in weights if _is_kernel(p)])
    adam = torch.optim.Adam([p for p in weights if not _is_kernel(p)], betas=(0.9, 0.98), fused=True)
    noise = torch.Generator(device).manual_seed(seed)
    for step, (count, frames, size) in zip(range(1, steps + 1), itertools.cycle(codec.batches)):
        rate = lr * min(step / 30, 1, (1 - (step - 1) / steps) / 0.8)
        adam.param_groups[0]["lr"] = rate / 8
        scenes = clips.anything(count, frames, size, rng.generator(seed, step)).to(device)
        pixels, target = to_pixels(clips.render(scenes)), guide(scenes)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            latents = codec.encode(as_if_compressed(pixels, noise)).float()
            # Half of the batch decodes the guide itself, so the decoder need not wait for the encoder.
            given = torch.cat([latents[: count // 2], target[count // 2 :]])
            gain, level = torch.rand(2, count, 1, 1, 1, 1, generator=noise, device=device)
            jitter = torch.randn(given.shape, generator=noise, device=device)
            decoded = codec.decode(given * (0.85 + 0.35 * gain) + MAX_NOISE * level * jitter).float()
        pixel_error, latent_error = F.mse_loss(decoded, pixels), F.mse_loss(latents, target)
        (pixel_error + 0.1 * F.l1_loss(decoded, pixels) + latent_error).backward()
        nn.utils.clip_grad_norm_(weights, 0.1)
        muon.step(rate)
        adam.step()
        codec.vae.zero_grad()
        if step % (40 * len(codec.batches)) == 1:
            psnr = 10 * torch.log10(4 / pixel_error.detach())
            console.say(f"VAE step {step}/{steps}: PSNR {psnr:.1f} dB, latent error {latent_error.detach():.5f}")


def as_if_compressed(pixels: Tensor, noise: torch.Generator | None) -> Tensor:
    """Clips come from mp4 files, with colour at half the resolution, a little noise and slightly shifted levels."""
    count, device = len(pixels), pixels.device
    blur, level = torch.rand(2, count, 1, 1, 1, 1, generator=noise, device=device)
    chroma = pixels - (0.21 * pixels[:, :1] + 0.72 * pixels[:, 1:2] + 0.07 * pixels[:, 2:])
    coarse = F.interpolate(F.avg_pool2d(chroma.flatten(1, 2), 2), scale_factor=2, mode="bilinear")
    shift = 0.02 * torch.randn(count, 3, 1, 1, 1, generator=noise, device=device)
    grain = 0.04 * torch.randn(pixels.shape, generator=noise, device=device)
    return pixels + (2 * blur - 0.5).clamp(0, 1) * (coarse.unflatten(1, (3, -1)) - chroma) + level**2 * (shift + grain)


def _is_kernel(weight: Tensor) -> bool:
    return weight.ndim >= 4 and weight.shape[2:].numel() > 1


@torch.no_grad()
def denormalise(quant_conv: nn.Conv3d, post_quant_conv: nn.Conv3d, mean: Tensor, std: Tensor) -> None:
    """Fold a mean and spread into the two 1×1 convolutions, so that raw latents need normalising as real ones do."""
    assert quant_conv.bias is not None and post_quant_conv.bias is not None
    quant_conv.weight[:CHANNELS] *= std[:, None, None, None, None]
    quant_conv.bias[:CHANNELS] = quant_conv.bias[:CHANNELS] * std + mean
    quant_conv.weight[CHANNELS:], quant_conv.bias[CHANNELS:] = 0, -12  # the log-variance: a narrow posterior
    post_quant_conv.weight /= std[:, None, None, None]
    post_quant_conv.bias -= post_quant_conv.weight.flatten(1) @ mean
