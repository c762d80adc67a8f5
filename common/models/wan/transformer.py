"""Wan's forward pass (Wan team, "Wan: Open and Advanced Large-Scale Video Generative Models")."""

import math

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor

from reeltune.common.attention import Attention
from reeltune.common.models import rope
from reeltune.common.models.layers import Adapters, linear
from reeltune.common.models.spec import Tensors
from reeltune.common.models.transformer import Transformer
from reeltune.common.models.wan import names
from reeltune.common.models.wan.block import Pass, WanBlock
from reeltune.kernels.norm_modulate import norm_modulate

TEXT_TOKENS = 512
"""Wan attends to this many text tokens, the zero padding included."""


class WanTransformer(Transformer, WanTransformer3DModel):
    naming = names.NAMING
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
    fp32_weights = tuple(WanTransformer3DModel._keep_in_fp32_modules)

    def adopt(self) -> None:
        for block in self.blocks:
            block.__class__ = WanBlock

    def units(self) -> list[WanBlock]:
        return list(self.blocks)

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        attention: Attention | None = None,
    ) -> Tensor:
        """The fp32 velocity at `sigma`, which is [batch] or, a level for each frame, [batch, frames].

        `conditioning` has `text`, and for image-to-video either `condition` (extra input channels, beside CLIP's
        `image_embeds` on Wan 2.1) or `first_frame` (TI2V-5B: a clean latent that takes the place of frame 0).
        """
        adapters = self.adapters if adapters is None else adapters
        sigma = sigma.reshape(len(latents), -1)
        if "first_frame" in conditioning:
            latents = torch.cat([conditioning["first_frame"], latents[:, :, 1:]], 2)
            sigma = F.pad(sigma.expand(-1, latents.shape[2])[:, 1:], (1, 0))
        if "condition" in conditioning:
            latents = torch.cat([latents, conditioning["condition"]], 1)

        with torch.autocast(latents.device.type, enabled=False):
            patches = self._patchify(latents.to(self.compute_dtype))
            grid = patches.shape[1], patches.shape[2], patches.shape[3]
            tokens = math.prod(grid)
            weight, bias = self.patch_embedding.weight.flatten(1), self.patch_embedding.bias
            x = F.linear(
                self.sequence.split(patches.flatten(1, 3), 1), weight.to(patches.dtype), bias.to(patches.dtype)
            )
            time, block_time = self._embed_time(self._local_sigmas(sigma, tokens, x.shape[1]), adapters)
            text, text_bias = self._embed_text(conditioning["text"], adapters)
            image = self._embed_image(conditioning["image_embeds"], adapters) if self.config.image_dim else None

            dense = self.dense(x.device)
            angles = rope.table(grid, (self.rope.t_dim, self.rope.h_dim, self.rope.w_dim), 10000.0, x.device)
            shared = Pass(
                grid=grid,
                rope=self.sequence.split(angles, 0),
                text_bias=text_bias,
                attention=attention or dense,
                dense=dense,
                sequence=self.sequence,
                adapters=adapters,
            )
            for block, keep in zip(self.blocks, self.keeps(x.shape[0] * x.shape[1]), strict=True):
                x = block(x, block_time, text, image, shared, keep)

            shift, scale = (self.scale_shift_table.to(time.dtype) + time[:, :, None]).unbind(2)
            x = linear(norm_modulate(x, 1 + scale, shift, self.norm_out.eps), self.proj_out, adapters)
            return self._unpatchify(self.sequence.gather(x, 1, tokens).unflatten(1, grid)).float()

    def _patchify(self, latents: Tensor) -> Tensor:
        """[batch, *grid, channels * patch], in the order of the patch convolution's weights."""
        batch, channels, frames, height, width = latents.shape
        pt, ph, pw = self.config.patch_size
        cells = latents.reshape(batch, channels, frames // pt, pt, height // ph, ph, width // pw, pw)
        return cells.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)

    def _unpatchify(self, x: Tensor) -> Tensor:
        cells = x.unflatten(4, (*self.config.patch_size, -1)).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)

    def _local_sigmas(self, sigma: Tensor, tokens: int, local: int) -> Tensor:
        """One sigma for each of the equal runs of this rank's tokens that lie within a frame."""
        if sigma.shape[1] == 1:
            return sigma
        per_frame = tokens // sigma.shape[1]
        return self.sequence.split(sigma.repeat_interleave(per_frame, 1), 1)[:, :: math.gcd(per_frame, local)]

    def _embed_time(self, sigma: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor]:
        """The fp32 embedding [batch, rows, width], and the blocks' six modulations made from it."""
        embedder = self.condition_embedder
        waves = embedder.timesteps_proj(1000 * sigma.float().flatten()).unflatten(0, sigma.shape)
        hidden = F.silu(linear(waves, embedder.time_embedder.linear_1, adapters))
        time = linear(hidden, embedder.time_embedder.linear_2, adapters)
        modulation = linear(F.silu(time).to(self.compute_dtype), embedder.time_proj, adapters)
        return time, modulation.unflatten(2, (6, -1))

    def _embed_text(self, text: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor | None]:
        """The text tokens, and a bias for their logits.

        The n padding tokens are all alike, so one of them with log n added to its logit has the same effect. That
        saves most of a small model's work on a CPU. bf16 would round the bias, and large models would gain nothing.
        """
        padding, bias = TEXT_TOKENS - text.shape[1], None
        if padding > 1 and self.compute_dtype == torch.float32:
            bias = F.pad(text.new_full((1,), math.log(padding), dtype=torch.float32), (text.shape[1], 0))
            padding = 1
        embedder = self.condition_embedder.text_embedder
        hidden = linear(F.pad(text.to(self.compute_dtype), (0, 0, 0, padding)), embedder.linear_1, adapters)
        return linear(F.gelu(hidden, approximate="tanh"), embedder.linear_2, adapters), bias

    def _embed_image(self, image: Tensor, adapters: Adapters) -> Tensor:
        embedder = self.condition_embedder.image_embedder
        first, last = embedder.norm1, embedder.norm2
        x = norm_modulate(image.to(self.compute_dtype), first.weight, first.bias, first.eps)
        x = linear(F.gelu(linear(x, embedder.ff.net[0].proj, adapters)), embedder.ff.net[2], adapters)
        return norm_modulate(x, last.weight, last.bias, last.eps)
