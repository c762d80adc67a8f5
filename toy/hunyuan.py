"""The parts of the toy HunyuanVideo pipeline, before training."""

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from toy import vae

RECIPE = "hunyuan_lora"
SCALING_FACTOR = 0.476986


class Codec:
    # diffusers cuts longer clips into pieces of 17 frames, and the group norms tie the VAE to one frame size.
    batches = ((12, 17, 64), (16, 9, 64), (12, 17, 64), (16, 5, 64), (12, 13, 64), (12, 17, 64), (32, 1, 64))

    def __init__(self) -> None:
        self.vae = AutoencoderKLHunyuanVideo(
            latent_channels=vae.CHANNELS,
            down_block_types=("HunyuanVideoDownBlock3D",) * 3,
            up_block_types=("HunyuanVideoUpBlock3D",) * 3,
            block_out_channels=(24, 24, 24),
            layers_per_block=0,
            norm_num_groups=8,
            scaling_factor=SCALING_FACTOR,
            mid_block_add_attention=False,
        )

    def encode(self, pixels: Tensor) -> Tensor:
        return self.vae.quant_conv(self.vae.encoder(pixels))[:, : vae.CHANNELS]

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decoder(self.vae.post_quant_conv(latents))

    def finish(self) -> AutoencoderKLHunyuanVideo:
        self.vae.cpu()
        mean, std = torch.zeros(vae.CHANNELS), torch.full((vae.CHANNELS,), 1 / SCALING_FACTOR)
        vae.denormalise(self.vae.quant_conv, self.vae.post_quant_conv, mean, std)
        return self.vae
