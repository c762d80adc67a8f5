"""Wan's forward pass (Wan team, "Wan: Open and Advanced Large-Scale Video Generative Models")."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.attention.sparse import Sparse, SparseConfig
from reeltune.common.errors import UserError
from reeltune.common.models.layers import Adapters, linear, rope_table
from reeltune.common.models.spec import Tensors
from reeltune.common.models.transformer import FusedTransformer
from reeltune.common.models.wan.block import BlockContext, WanBlock
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.models.wan.layout import AttentionLayout
from reeltune.common.models.wan.spec import WanSpec
from reeltune.common.models.wan.stock import WanStock
from reeltune.common.weights.weight_files import open_weights
from reeltune.kernels.norm_modulate import norm_modulate

TEXT_TOKENS = 512
"""Wan attends to this many text tokens, the zero padding included."""
GATE = "to_gate_compress"
"""Sparse attention's gate, under the name that FastWan's checkpoints use."""


class WanTransformer(FusedTransformer, WanTransformer3DModel):
    """Wan's transformer. One fused, sequence-parallel forward pass serves dense, sparse and causal attention."""

    naming = KEY_MAP
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")
    fp32_weights = tuple(WanTransformer3DModel._keep_in_fp32_modules)
    supports_cuda_graphs = True
    stock_class = WanStock

    spec: WanSpec
    sparse_neighbours: bool = False
    """As `Sparse.neighbours`, for calls that pass no attention."""
    _final_sparsity: float | None = None
    _dense_only: bool = False
    # diffusers' layers, which it leaves untyped
    blocks: Any
    condition_embedder: Any
    norm_out: Any
    patch_embedding: nn.Conv3d
    proj_out: nn.Linear
    rope: Any
    scale_shift_table: Tensor

    def patch_architecture(self) -> None:
        for block in self.blocks:
            block.__class__ = WanBlock
        if self.spec.entry:
            self.files = cache(partial(open_weights, self.spec.transformers[self.component], KEY_MAP, self.spec.entry))
        if self.spec.control:
            channels, patch = self.spec.latent_channels, tuple(self.config.patch_size[1:])
            self.ref_conv = nn.Conv2d(channels, self.proj_out.in_features, patch, patch, device="meta")

    @property
    def gated(self) -> bool:
        """Whether the blocks have the gate of sparse attention."""
        return GATE in self.always_adapted

    def add_gates(self) -> None:
        """Give each block sparse attention's gate: the checkpoint's, or zeros. A LoRA made afterwards adapts it."""
        if self.gated:
            return
        if self._dense_only:
            raise _needs_sparsity()
        self.always_adapted = (GATE,)
        for number, block in enumerate(self.blocks):
            width = block.attn1.to_q.in_features
            block.add_module(GATE, nn.Linear(width, width, device="meta").requires_grad_(False))
            for name, parameter in block.to_gate_compress.named_parameters(f"blocks.{number}.{GATE}"):
                self.set_initial_value(name, partial(_stored_or_zeros, self.files, name, parameter.shape))

    def use_sparsity(self, sparsity: float | None) -> None:
        SparseConfig(sparsity).check_sparsity()
        self._dense_only = sparsity is None
        if sparsity is not None:
            self.add_gates()
        elif self.gated:
            raise _needs_sparsity()
        self.sparsity = self._final_sparsity = sparsity

    def add_optional_layers(self, names: Iterable[str]) -> None:
        if any(GATE in name for name in names):
            self.add_gates()

    def check_files(self) -> None:
        if not self.gated and any(GATE in name for name in self.files()):  # a Hub model, whose keys show only now
            raise _needs_sparsity()
        super().check_files()

    def block_list(self) -> list[WanBlock]:
        return list(self.blocks)

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        attention: Attention | Sparse | AttentionLayout | None = None,
        *,
        features: Sequence[int] | None = None,
    ) -> Any:
        """The fp32 velocity at `sigma`, which is [batch], or [batch, frames] for a noise level per frame.

        `conditioning` has `text`, and for image-to-video either `condition` (extra input channels, beside CLIP's
        `image_embeds` on Wan 2.1) or `first_frame` (TI2V-5B: a clean latent that takes the place of frame 0).
        Fun-Control has `condition`, and perhaps `reference`: one latent frame, which is prepended to the clip.
        Under an `AttentionLayout`, `text` is [batch, prompts, tokens, width].

        With `features`, the result is the velocity and those blocks' outputs, without the reference frame's tokens.
        """
        self.check_hooks()
        indices = self.check_features(features)
        adapters = self.adapters if adapters is None else adapters
        sigma = sigma.reshape(len(latents), -1)
        if "first_frame" in conditioning:
            latents = torch.cat([conditioning["first_frame"], latents[:, :, 1:]], 2)
            sigma = F.pad(sigma.expand(-1, latents.shape[2])[:, 1:], (1, 0))
        if "condition" in conditioning:
            latents = torch.cat([latents, conditioning["condition"]], 1)
        reference = conditioning.get("reference")
        if reference is not None and sigma.shape[1] > 1:
            sigma = torch.cat([sigma[:, :1], sigma], 1)

        with torch.autocast(latents.device.type, enabled=False):
            x, grid = self._embed_clip(latents, reference)
            tokens = math.prod(grid)
            time, block_time = self._embed_time(self._local_sigmas(sigma, tokens, x.shape[1]), adapters)
            text, text_runs = conditioning["text"], list[int]()
            if isinstance(attention, AttentionLayout):
                prompts, text_runs = attention.text_runs(grid[1] * grid[2], self.sequence)
                text = torch.stack([text[:, prompt] for prompt in prompts], 1)
                angles = attention.rope(partial(self.angles, grid, x.device))
            else:
                angles = self.angles(grid, x.device)
            text, text_bias = self._embed_text(text, adapters)
            image = self._embed_image(conditioning["image_embeds"], adapters) if self.config.image_dim else None

            if attention is None:
                sparsity = self.sparsity
                attention = self.dense(x.device) if sparsity is None else Sparse(sparsity, self.sparse_neighbours)
            run_blocks = partial(self._run_blocks, attention, grid, text_runs, adapters, indices)
            is_dense = isinstance(attention, Dense) or type(attention) is AttentionLayout
            draws = self.draw_tiles(len(x), grid, x.device) if is_dense else None
            inputs = x, block_time, text, image, self.sequence.split(angles, 0), text_bias, draws
            if self.cuda_graphs and (attention_key := self._graph_key(attention, grid, x.device)):
                share = None if draws is None else self.sampled_backward.share
                key = attention_key, share, grid, tuple(text_runs), tuple(adapters), indices
                x, *outputs = self.cuda_graphs(run_blocks, key, *inputs, outputs=1 + len(indices))
            else:
                x, *outputs = run_blocks(*inputs)

            shift, scale = (self.scale_shift_table.to(time.dtype) + time[:, :, None]).unbind(2)
            x = linear(norm_modulate(x, 1 + scale, shift, self.norm_out.eps), self.proj_out, adapters)
            x = self.sequence.gather(x, 1, tokens).unflatten(1, grid)
            velocity = self._unpatchify(x if reference is None else x[:, 1:]).float()
        if features is None:
            return velocity
        hidden = self.gather_features(outputs, tokens)
        if reference is not None:
            hidden = tuple(x[:, grid[1] * grid[2] :].clone() for x in hidden)
        return velocity, hidden

    def angles(self, grid: Grid, device: torch.device, times: tuple[int, ...] | None = None) -> Tensor:
        """The RoPE table of a grid whose frames are at the positions `times`."""
        return rope_table(grid, (self.rope.t_dim, self.rope.h_dim, self.rope.w_dim), 10000.0, device, times)

    def _graph_key(self, attention: Attention | Sparse | AttentionLayout, grid: Grid, device: torch.device) -> Hashable:
        """A key that is equal for attention objects that launch the same kernels. None means: use no CUDA graph."""
        if isinstance(attention, Sparse):  # the sparsities on the way up a ramp never come again
            return attention.graph_key(grid, device) if attention.sparsity == self._final_sparsity else None
        if isinstance(attention, AttentionLayout):
            return attention.graph_key
        return attention if isinstance(attention, Dense) else None

    def _run_blocks(
        self, attention: Attention | Sparse | AttentionLayout, grid: Grid, text_runs: list[int], adapters: Adapters,
        features: tuple[int, ...],
        x: Tensor, time: Tensor, text: Tensor, image: Tensor | None, angles: Tensor, text_bias: Tensor | None,
        draws: Tensor | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """The last block's output, and then the outputs of the blocks `features`."""
        dense = self.dense(x.device)
        context = partial(
            BlockContext,
            grid=grid,
            rope=angles,
            text_bias=text_bias,
            text_runs=text_runs,
            dense=dense,
            sequence=self.sequence,
            adapters=adapters,
        )
        policies = self.checkpoint_policies(x.shape[0] * x.shape[1], features)
        outputs = {}
        for index, (block, policy) in enumerate(zip(self.blocks, policies, strict=True)):
            attend = attention.layer(index, dense) if isinstance(attention, AttentionLayout) else attention
            if isinstance(attend, Dense):
                attend = self.sampled_backward.attention(attend, draws, index)
            x = block(x, time, text, image, context(attention=attend), policy)
            if index in features:
                outputs[index] = x
        return x, *(outputs[index] for index in features)

    def _embed_clip(self, latents: Tensor, reference: Tensor | None) -> tuple[Tensor, Grid]:
        """The patch embedding: this rank's tokens, and the grid of the whole clip."""
        patches = self._patchify(latents.to(self.compute_dtype))
        frames, height, width = patches.shape[1:4]
        if reference is None:
            x = _convolve(self.sequence.split(patches.flatten(1, 3), 1), self.patch_embedding)
            return x, (frames, height, width)
        front = _convolve(self._patchify(reference.to(self.compute_dtype)), self.ref_conv)
        x = torch.cat([front, _convolve(patches, self.patch_embedding)], 1)
        return self.sequence.split(x.flatten(1, 3), 1), (frames + 1, height, width)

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
        """The sigmas of this rank's tokens, one for each of some equal groups that never cross a frame's border."""
        if sigma.shape[1] == 1:
            return sigma
        per_frame = tokens // sigma.shape[1]
        return self.sequence.split(sigma.repeat_interleave(per_frame, 1), 1)[:, :: math.gcd(per_frame, local)]

    def _embed_time(self, sigma: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor]:
        """The fp32 embedding [batch, rows, width], and the blocks' six modulations made from it."""
        embedder = self.condition_embedder
        sinusoids = embedder.timesteps_proj(1000 * sigma.float().flatten()).unflatten(0, sigma.shape)
        hidden = F.silu(linear(sinusoids, embedder.time_embedder.linear_1, adapters))
        time = linear(hidden, embedder.time_embedder.linear_2, adapters)
        modulation = linear(F.silu(time).to(self.compute_dtype), embedder.time_proj, adapters)
        return time, modulation.unflatten(2, (6, -1))

    def _embed_text(self, text: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor | None]:
        """The embedded text, with several prompts end to end, and a bias for its attention logits.

        The n padding tokens are all alike, so one of them with log n added to its logit has the same effect. That
        saves most of a small model's work on a CPU. bf16 would round the bias, and large models would gain nothing.
        """
        padding, bias = TEXT_TOKENS - text.shape[-2], None
        if padding > 1 and self.compute_dtype == torch.float32:
            bias = F.pad(text.new_full((1,), math.log(padding), dtype=torch.float32), (text.shape[-2], 0))
            padding = 1
        embedder = self.condition_embedder.text_embedder
        hidden = linear(F.pad(text.to(self.compute_dtype), (0, 0, 0, padding)), embedder.linear_1, adapters)
        return linear(F.gelu(hidden, approximate="tanh"), embedder.linear_2, adapters).flatten(1, -2), bias

    def _embed_image(self, image: Tensor, adapters: Adapters) -> Tensor:
        embedder = self.condition_embedder.image_embedder
        if embedder.pos_embed is not None:  # it tells the last frame's tokens from the first's
            image = image + embedder.pos_embed
        first, last = embedder.norm1, embedder.norm2
        x = norm_modulate(image.to(self.compute_dtype), first.weight, first.bias, first.eps)
        x = linear(F.gelu(linear(x, embedder.ff.net[0].proj, adapters)), embedder.ff.net[2], adapters)
        return norm_modulate(x, last.weight, last.bias, last.eps)


def _needs_sparsity() -> UserError:
    return UserError(
        f"These weights were trained with sparse attention (they have {GATE}), and dense attention would ignore a part "
        "of them. Pass the --sparsity that they were trained with; FastWan's is 0.8 for 1.3B and 0.9 for 14B. "
        "To sample FastWan, pass --origin fastwan, which sets its steps too."
    )


def _convolve(patches: Tensor, layer: nn.Conv2d | nn.Conv3d) -> Tensor:
    """A convolution whose stride is its size is a linear layer on patches."""
    assert layer.bias is not None
    return F.linear(patches, layer.weight.flatten(1).to(patches.dtype), layer.bias.to(patches.dtype))


def _stored_or_zeros(files: Callable[[], Mapping[str, Tensor]], name: str, shape: torch.Size) -> Tensor:
    return files()[name] if name in files() else torch.zeros(shape)
