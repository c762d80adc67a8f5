"""The forward pass of Kong et al., "HunyuanVideo: A Systematic Framework For Large Video Generative Models"."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import HunyuanVideoTransformer3DModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reeltune.common.attention import Dense, Grid
from reeltune.common.models.hunyuan.block import EPS, BlockContext, DualBlock, SingleBlock
from reeltune.common.models.hunyuan.key_map import KEY_MAP
from reeltune.common.models.hunyuan.stock import HunyuanStock
from reeltune.common.models.layers import Adapters, linear, linears, rope_table
from reeltune.common.models.spec import Tensors
from reeltune.common.models.transformer import FusedTransformer, WithFeatures
from reeltune.kernels.gate_residual import gate_residual
from reeltune.kernels.norm_modulate import norm_modulate

_GRAPH_TEXT_TOKENS = 64
"""Under CUDA graphs the text is padded to a multiple of this, so that a few graphs serve captions of every length."""


class HunyuanTransformer(FusedTransformer, HunyuanVideoTransformer3DModel):
    """HunyuanVideo's transformer, with a fused and sequence-parallel forward pass."""

    naming = KEY_MAP
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")
    supports_cuda_graphs = True
    stock_class = HunyuanStock

    x_embedder: Any
    context_embedder: Any
    transformer_blocks: Any
    single_transformer_blocks: Any
    norm_out: Any
    proj_out: Any

    def patch_architecture(self) -> None:
        for block in self.transformer_blocks:
            block.__class__ = DualBlock
        for block in self.single_transformer_blocks:
            block.__class__ = SingleBlock

    def block_list(self) -> list[DualBlock | SingleBlock]:
        return [*self.transformer_blocks, *self.single_transformer_blocks]

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        *,
        features: Sequence[int] | None = None,
    ) -> Any:
        """The fp32 velocity at `sigma` [batch].

        `conditioning` has right-padded `text` with its `text_lengths`, CLIP's `pooled`, and optionally `guidance`
        [batch], the embedded guidance scale, which is otherwise 1. `features` counts the dual-stream blocks first, and
        gives only the video's tokens.
        """
        self.check_hooks()
        indices = self.check_features(features)
        adapters = self.adapters if adapters is None else adapters
        lengths = conditioning["text_lengths"].tolist()
        guidance = conditioning.get("guidance", torch.ones_like(sigma))
        inputs = [latents, sigma, guidance, conditioning["text"][:, : max(lengths)], conditioning["pooled"]]
        with torch.autocast(latents.device.type, enabled=False):
            if lengths == sorted(lengths):
                velocity, hidden = self._forward_sorted(inputs, lengths, adapters, indices, slice(None))
            else:  # samples with equally long captions share their attention calls, so they are put side by side
                order = torch.tensor(lengths).argsort(stable=True).to(latents.device)
                velocity, hidden = self._forward_sorted(inputs, sorted(lengths), adapters, indices, order)
                inverse = order.argsort()
                velocity, hidden = velocity[inverse], tuple(x[inverse] for x in hidden)
        return velocity if features is None else (velocity, hidden)

    def _forward_sorted(
        self, inputs: list[Tensor], lengths: list[int], adapters: Adapters, features: tuple[int, ...],
        order: Tensor | slice,
    ) -> WithFeatures:  # fmt: skip
        """The forward pass of the batch in `order`, which sorts it by caption length."""
        latents, sigma, guidance, text, pooled = (x[order] for x in inputs)
        patches = self._patchify(latents.to(self.compute_dtype))
        grid = patches.shape[1], patches.shape[2], patches.shape[3]
        weight, bias = self.x_embedder.proj.weight.flatten(1), self.x_embedder.proj.bias
        video = F.linear(
            self.sequence.split(patches.flatten(1, 3), 1), weight.to(patches.dtype), bias.to(patches.dtype)
        )
        text = self._refine(text, lengths, sigma, adapters)
        time = self._embed(self.time_text_embed, sigma, pooled, guidance, adapters)

        angles = rope_table(grid, tuple(self.config.rope_axes_dim), self.config.rope_theta, video.device)
        angles, tokens = self.sequence.split(angles, 0), math.prod(grid)
        draws = self.draw_tiles(len(video), grid, video.device)
        if draws is None and self.cuda_graphs and self.cuda_graphs.takes(video):
            text, bias = _padded_text(text, lengths, tokens)
            run_blocks = partial(self._run_blocks, grid, None, [(len(text), text.shape[1])], adapters, features)
            key, count = (tuple(adapters), features), 1 + len(features)
            video, *outputs = self.cuda_graphs(run_blocks, key, video, text, time, angles, bias, outputs=count)
        else:
            captions = [(len(list(run)), length) for length, run in groupby(lengths)]
            run_blocks = partial(self._run_blocks, grid, None if draws is None else draws[order], captions)
            video, *outputs = run_blocks(adapters, features, video, text, time, angles, None)

        scale, shift = linear(time, self.norm_out.linear, adapters).float().chunk(2, -1)
        video = linear(norm_modulate(video, 1 + scale, shift, EPS), self.proj_out, adapters)
        velocity = self._unpatchify(self.sequence.gather(video, 1, tokens).unflatten(1, grid))
        velocity = velocity.to(torch.float32, copy=True)  # FSDP's hook on the result must not sit on a view
        return velocity, self.gather_features(outputs, tokens)

    def _run_blocks(
        self, grid: Grid, draws: Tensor | None, captions: list[tuple[int, int]], adapters: Adapters,
        features: tuple[int, ...],
        video: Tensor, text: Tensor, time: Tensor, angles: Tensor, bias: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """The video's tokens after the last block, and then after the blocks `features`."""
        dense = self.dense(video.device)
        context = partial(
            BlockContext, grid=grid, rope=angles, captions=captions, sequence=self.sequence, adapters=adapters
        )
        runs = [None] * len(captions) if draws is None else draws.split([samples for samples, _ in captions])
        policies = self.checkpoint_policies(len(video) * (video.shape[1] + text.shape[1]), features)
        outputs = {}
        for index, (block, policy) in enumerate(zip(self.block_list(), policies, strict=True)):
            attention = [self.sampled_backward.attention(dense, run, index) for run in runs]
            if bias is not None:
                attention = [partial(_masked_attention, dense, bias)]
            video, text = block(video, text, time, context(attention=attention), policy)
            if index in features:
                outputs[index] = video
        return video, *(outputs[index] for index in features)

    def _embed(
        self, embedder: Any, sigma: Tensor, pooled: Tensor, guidance: Tensor | None, adapters: Adapters
    ) -> Tensor:
        """The modulation layers' input [batch, 1, width]: noise level, caption and guidance, summed in fp32."""
        parts = [
            (embedder.timestep_embedder, embedder.time_proj(1000 * sigma.float())),
            (embedder.text_embedder, pooled),
        ]
        if guidance is not None and embedder.guidance_embedder is not None:
            parts.append((embedder.guidance_embedder, embedder.time_proj(1000 * guidance.float())))
        embedded = [linear(F.silu(linear(x.float(), m.linear_1, adapters)), m.linear_2, adapters) for m, x in parts]
        return F.silu(torch.stack(embedded).sum(0))[:, None].to(self.compute_dtype)

    def _refine(self, text: Tensor, lengths: list[int], sigma: Tensor, adapters: Adapters) -> Tensor:
        """The token refiner: a few blocks of bidirectional attention over Llama's tokens, at the model's width."""
        refiner = self.context_embedder
        counts = torch.tensor(lengths).to(text.device, non_blocking=True)[:, None]
        real = torch.arange(text.shape[1], device=text.device) < counts
        time = self._embed(
            refiner.time_text_embed, sigma, (text.float() * real[..., None]).sum(1) / counts, None, adapters
        )
        x = linear(text.to(self.compute_dtype), refiner.proj_in, adapters)
        for block in refiner.token_refiner.refiner_blocks:
            attn, ff = block.attn, block.ff.net
            gate, ff_gate = linear(time, block.norm_out.linear, adapters).chunk(2, -1)
            normed = norm_modulate(x, block.norm1.weight, block.norm1.bias, EPS)
            qkv = linears(normed, (attn.to_q, attn.to_k, attn.to_v), adapters)
            q, k, v = (y.unflatten(2, (attn.heads, -1)).transpose(1, 2) for y in qkv)
            with sdpa_kernel(SDPBackend.MATH):  # 256 tokens at most; cuDNN would build a plan for each caption length
                attended = F.scaled_dot_product_attention(q, k, v, real[:, None, None]).transpose(1, 2).flatten(2)
            x = gate_residual(x, linear(attended, attn.to_out[0], adapters), gate)
            hidden = linear(norm_modulate(x, block.norm2.weight, block.norm2.bias, EPS), ff[0].proj, adapters)
            x = gate_residual(x, linear(F.silu(hidden), ff[2], adapters), ff_gate)
        return x

    def _patchify(self, latents: Tensor) -> Tensor:
        """[batch, *grid, channels * patch]. The input convolution and the output layer both use this order."""
        batch, channels, frames, height, width = latents.shape
        pt, p = self.config.patch_size_t, self.config.patch_size
        cells = latents.reshape(batch, channels, frames // pt, pt, height // p, p, width // p, p)
        return cells.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)

    def _unpatchify(self, x: Tensor) -> Tensor:
        pt, p = self.config.patch_size_t, self.config.patch_size
        cells = x.unflatten(4, (-1, pt, p, p)).permute(0, 4, 1, 5, 2, 6, 3, 7)
        return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def _padded_text(text: Tensor, lengths: list[int], video_tokens: int) -> tuple[Tensor, Tensor]:
    """The text with padding, and a bias [batch, keys] for the attention logits that masks each sample's padding."""
    text = F.pad(text, (0, 0, 0, -text.shape[1] % _GRAPH_TEXT_TOKENS))
    padding = torch.arange(-video_tokens, text.shape[1]) >= torch.tensor(lengths)[:, None]
    return text, torch.where(padding, -math.inf, 0.0).to(text.device, text.dtype, non_blocking=True)


def _masked_attention(dense: Dense, bias: Tensor, q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
    if len(bias) == 1:
        return dense(q, k, v, bias=bias[0])
    return torch.cat(
        [dense(*qkv, bias=own) for own, *qkv in zip(bias, q.split(1), k.split(1), v.split(1), strict=True)]
    )
