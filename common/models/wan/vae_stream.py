"""Wan's causal VAE on a piece of a clip: decoding as the latents come, and how far back the encoder looks."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor, nn

from reeltune.common.models.spec import Spec
from reeltune.common.models.wan.vae import Vae
from reeltune.common.weights import hub
from reeltune.kernels.norm_silu import norm_silu


def halo(spec: Spec) -> int:
    """How many latent frames before it a latent frame's pixels reach: 28 in the released VAEs."""
    config = hub.read_json(spec.folder / "vae" / "config.json")
    halvings = config.get("temperal_downsample", [False, True, True])
    frames, stride = 2, 1  # each 3x3x3 convolution looks two of its own frames back
    for level in range(len(config.get("dim_mult", [1, 2, 4, 4]))):
        frames += 4 * config.get("num_res_blocks", 2) * stride
        if any(halvings[level : level + 1]):
            frames, stride = frames + 2 * stride, 2 * stride
    return -(-(frames + 10 * stride) // stride)


class StreamDecoder:
    """Runs diffusers' decoder layer by layer, and keeps each convolution's last two frames from call to call.

    Activations are [batch, frames, height, width, channels], the layout of cuDNN's fastest convolutions. Each norm
    writes behind its convolution's two old frames, which spares a concatenation and a padded copy.
    """

    def __init__(self, vae: Vae, dtype: torch.dtype = torch.float32) -> None:
        self.vae, self.dtype, self.decoder = vae, dtype, vae.model.decoder.to(dtype)
        for module in self.decoder.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = module.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        self._past: dict[nn.Module, Tensor] = {}

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """The next normalised latents [batch, channels, frames, height, width] as uint8 [batch, frames, H, W, 3]."""
        vae = self.vae
        x = vae.model.post_quant_conv(latents.to(vae.device) * vae.std + vae.mean).movedim(1, -1).to(self.dtype)
        pixels = torch.cat([self._frame(frame) for frame in x.split(1, 1)], 1).movedim(-1, 1)
        pixels = unpatchify(pixels, vae.model.config.patch_size or 1).movedim(1, -1)
        return pixels.float().clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().contiguous()

    def _frame(self, x: Tensor) -> Tensor:
        decoder, first = self.decoder, not self._past
        x = self._residual(decoder.mid_block.resnets[0], self._causal(decoder.conv_in, x))
        for attention, block in zip(decoder.mid_block.attentions, decoder.mid_block.resnets[1:], strict=True):
            x = self._residual(block, attention(x.movedim(-1, 1)).movedim(1, -1))
        for stage in decoder.up_blocks:
            before = x
            for block in stage.resnets:
                x = self._residual(block, x)
            if upsampler := getattr(stage, "upsampler", None) or (getattr(stage, "upsamplers", None) or [None])[0]:
                x = self._upsample(upsampler, x, first)
            if shortcut := getattr(stage, "avg_shortcut", None):
                x += shortcut(before.movedim(-1, 1), first_chunk=first).movedim(1, -1)
        return self._causal(decoder.conv_out, x, decoder.norm_out)

    def _residual(self, block: Any, x: Tensor) -> Tensor:
        y = self._causal(block.conv1, x, block.norm1, biased=False)
        y = self._causal(block.conv2, y, block.norm2, owed=block.conv1.bias)
        shortcut = block.conv_shortcut
        return y.add_(
            x if isinstance(shortcut, nn.Identity) else F.linear(x, shortcut.weight.flatten(1), shortcut.bias)
        )

    def _upsample(self, layer: Any, x: Tensor, first: bool) -> Tensor:
        if layer.mode == "upsample3d" and not first:  # a clip's first frame stays one frame
            x = self._causal(layer.time_conv, x).unflatten(4, (2, -1)).movedim(4, 2).flatten(1, 2)
        images = _doubled(x.flatten(0, 1)).movedim(-1, 1)
        return layer.resample[1](images).movedim(1, -1).unflatten(0, x.shape[:2])

    def _causal(
        self, conv: Any, x: Tensor, norm: Any = None, biased: bool = True, owed: Tensor | None = None
    ) -> Tensor:
        """`conv` after `norm` and SiLU. `owed` is a bias that the convolution before left out."""
        frames = x.new_empty(len(x), 2 + x.shape[1], *x.shape[2:])
        frames[:, :2] = self._past.get(conv, 0)
        if norm is None:
            frames[:, 2:] = x
        else:
            norm_silu(x, owed, norm.gamma.flatten(), frames[:, 2:])
        self._past[conv] = frames[:, -2:].clone()  # a view would hold on to all the frames
        padding = (0, *(size // 2 for size in conv.kernel_size[1:]))
        return F.conv3d(frames.movedim(-1, 1), conv.weight, conv.bias if biased else None, 1, padding).movedim(1, -1)


def _doubled(images: Tensor) -> Tensor:
    """[images, height, width, channels] with each pixel four times. F.interpolate moves one number a thread."""
    images, dtype = images.contiguous(), images.dtype
    if images.shape[-1] * dtype.itemsize % 8 == 0:
        images = images.view(torch.int64)
    return images[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).contiguous().flatten(3, 4).flatten(1, 2).view(dtype)
