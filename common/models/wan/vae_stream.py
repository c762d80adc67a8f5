"""Wan's causal VAE on part of a clip: a streaming decoder, and the encoder's temporal receptive field."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor, nn

from reeltune.common.models.spec import Spec
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.weights import hub
from reeltune.kernels.norm_silu import norm_silu


def encoder_halo(spec: Spec) -> int:
    """The encoder's receptive field: how many earlier latent frames a latent frame depends on. Wan's is 28."""
    config = hub.read_json(spec.folder / "vae" / "config.json")
    halvings = config.get("temperal_downsample", [False, True, True])
    frames, stride = 2, 1  # each 3x3x3 convolution looks two of its own frames back
    for level in range(len(config.get("dim_mult", [1, 2, 4, 4]))):
        frames += 4 * config.get("num_res_blocks", 2) * stride
        if any(halvings[level : level + 1]):
            frames, stride = frames + 2 * stride, 2 * stride
    frames += 10 * stride  # the middle block's four convolutions, and the output's
    return math.ceil(frames / stride)


class StreamDecoder:
    """A streaming VAE decoder: it runs diffusers' layers, and caches each causal convolution's last two input frames.

    Activations are [batch, frames, height, width, channels], the layout of cuDNN's fastest convolutions. Each norm
    writes directly behind the two cached frames, which saves a concatenation and a padded copy.
    """

    def __init__(self, vae: Vae, dtype: torch.dtype = torch.float32) -> None:
        self.vae, self.dtype, self.decoder = vae, dtype, vae.model.decoder.to(dtype)
        for module in self.decoder.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                module.weight.data = module.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        self._conv_cache: dict[nn.Module, Tensor] = {}

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """Decode the next normalised latents [batch, channels, frames, h, w] to uint8 [batch, frames, H, W, 3]."""
        vae = self.vae
        x = vae.model.post_quant_conv(latents.to(vae.device) * vae.std + vae.mean).movedim(1, -1).to(self.dtype)
        pixels = torch.cat([self._decode_frame(frame) for frame in x.split(1, 1)], 1).movedim(-1, 1)
        pixels = unpatchify(pixels, vae.model.config.patch_size or 1).movedim(1, -1)
        return pixels.float().clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().contiguous()

    def _decode_frame(self, x: Tensor) -> Tensor:
        decoder, first = self.decoder, not self._conv_cache
        x = self._residual(decoder.mid_block.resnets[0], self._causal_conv(decoder.conv_in, x))
        for attention, block in zip(decoder.mid_block.attentions, decoder.mid_block.resnets[1:], strict=True):
            x = self._residual(block, attention(x.movedim(-1, 1)).movedim(1, -1))
        for stage in decoder.up_blocks:
            before = x
            for block in stage.resnets:
                x = self._residual(block, x)
            # Wan 2.1's stages have a list of upsamplers, Wan 2.2's a single one, and the last stage none.
            upsamplers = getattr(stage, "upsamplers", None)
            if upsampler := upsamplers[0] if upsamplers else getattr(stage, "upsampler", None):
                x = self._upsample(upsampler, x, first)
            if shortcut := getattr(stage, "avg_shortcut", None):
                x += shortcut(before.movedim(-1, 1), first_chunk=first).movedim(1, -1)
        return self._causal_conv(decoder.conv_out, x, decoder.norm_out)

    def _residual(self, block: Any, x: Tensor) -> Tensor:
        y = self._causal_conv(block.conv1, x, block.norm1, add_bias=False)
        y = self._causal_conv(block.conv2, y, block.norm2, input_bias=block.conv1.bias)
        if not isinstance(shortcut := block.conv_shortcut, nn.Identity):
            x = F.linear(x, shortcut.weight.flatten(1), shortcut.bias)
        return y.add_(x)

    def _upsample(self, layer: Any, x: Tensor, first: bool) -> Tensor:
        if layer.mode == "upsample3d" and not first:  # a clip's first frame stays one frame
            x = self._causal_conv(layer.time_conv, x).unflatten(4, (2, -1)).movedim(4, 2).flatten(1, 2)
        images = _upsample_nearest(x.flatten(0, 1)).movedim(-1, 1)
        return layer.resample[1](images).movedim(1, -1).unflatten(0, x.shape[:2])

    def _causal_conv(
        self, conv: Any, x: Tensor, norm: Any = None, add_bias: bool = True, input_bias: Tensor | None = None
    ) -> Tensor:
        """Apply `norm` with SiLU, then `conv`. The fused norm adds `input_bias`, which the layer before left out."""
        frames = x.new_empty(len(x), 2 + x.shape[1], *x.shape[2:])
        frames[:, :2] = self._conv_cache.get(conv, 0)
        if norm is None:
            frames[:, 2:] = x
        else:
            norm_silu(x, input_bias, norm.gamma.flatten(), frames[:, 2:])
        self._conv_cache[conv] = frames[:, -2:].clone()  # a view would hold on to all the frames
        padding = (0, *(size // 2 for size in conv.kernel_size[1:]))
        return F.conv3d(frames.movedim(-1, 1), conv.weight, conv.bias if add_bias else None, 1, padding).movedim(1, -1)


def _upsample_nearest(images: Tensor) -> Tensor:
    """Nearest-neighbour 2x upsampling of [images, height, width, channels].

    It copies 8 bytes at a time where it can, while F.interpolate copies one number in each thread.
    """
    images, dtype = images.contiguous(), images.dtype
    if images.shape[-1] * dtype.itemsize % 8 == 0:
        images = images.view(torch.int64)
    return images[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).contiguous().flatten(3, 4).flatten(1, 2).view(dtype)
