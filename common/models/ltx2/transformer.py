"""LTX-2's forward pass (HaCohen et al., "LTX-2: Efficient Joint Audio-Visual Foundation Model")."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import LTX2VideoTransformer3DModel
from torch import Tensor

from reeltune.common.attention import Grid
from reeltune.common.memory import planner
from reeltune.common.models.layers import Adapters, linear
from reeltune.common.models.ltx2.block import BlockContext, Ltx2Block
from reeltune.common.models.ltx2.encoder import TEXT_TOKENS
from reeltune.common.models.ltx2.key_map import KEY_MAP
from reeltune.common.models.ltx2.spec import Ltx2Spec
from reeltune.common.models.ltx2.stock import Ltx2Stock
from reeltune.common.models.spec import Tensors
from reeltune.common.models.transformer import FusedTransformer
from reeltune.kernels.norm_modulate import norm_modulate

_TEXT_SHARE = 5  # this many tokens of text hold as many activations in a block as one token of video


class Ltx2Transformer(FusedTransformer, LTX2VideoTransformer3DModel):
    """The transformer of LTX-2, 2.3 and 2.5, with a fused, sequence-parallel forward pass.

    It calls no module but the blocks, and takes the others' `forward` directly. ZeRO-3 needs the same calls on every
    rank, and in evaluation one rank's clip may have sound while another's is silent.
    """

    naming = KEY_MAP
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0")
    stock_class = Ltx2Stock
    spec: Ltx2Spec

    # diffusers' layers, which it leaves untyped
    transformer_blocks: Any
    rope: Any
    audio_rope: Any
    cross_attn_rope: Any
    cross_attn_audio_rope: Any

    def patch_architecture(self) -> None:
        for block in self.transformer_blocks:
            block.__class__ = Ltx2Block

    def block_list(self) -> list[Ltx2Block]:
        return list(self.transformer_blocks)

    def estimate_memory(
        self, latent_shape: tuple[int, ...], state: int = 0, takes_turns: bool = False
    ) -> planner.Estimate:
        """The text and the audio count too, and every rank holds them whole."""
        estimate = super().estimate_memory(latent_shape, state, takes_turns)
        audio_tokens, _ = self.spec.audio_shape(latent_shape[-3])
        others = math.prod(latent_shape[:-4]) * (TEXT_TOKENS // _TEXT_SHARE + audio_tokens)
        return replace(estimate, token_bytes=estimate.token_bytes + others * self.compute_dtype.itemsize)

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        *,
        isolated: bool = False,
        skip_attention: Collection[int] = (),
        features: Sequence[int] | None = None,
    ) -> Any:
        """The fp32 velocity of the video at `sigma`: [batch], or [batch, frames] where a given frame has 0.

        `conditioning` has `text` and `audio_text`. If it also has noisy `audio` [batch, tokens, channels] and its
        `audio_sigma` [batch], the velocity is a pair: the video's and the audio's. If not, the audio's layers do not
        run. `isolated` and the blocks in `skip_attention` are for guidance: see `BlockContext`.

        With `features`, the result is the velocity and those blocks' video outputs.
        """
        self.check_hooks()
        indices = self.check_features(features)
        adapters = self.adapters if adapters is None else adapters
        grid: Any = tuple(latents.shape[2:])
        tokens, sigma = math.prod(grid), sigma.float().reshape(len(latents), -1)
        level = sigma[:, -1:]  # that of the frames which are not given
        audio = conditioning.get("audio")
        audio_level = level if audio is None else conditioning["audio_sigma"].float()[:, None]

        with torch.autocast(latents.device.type, enabled=False):
            x = self.sequence.split(latents.flatten(2).transpose(1, 2), 1)
            if sigma.shape[1] > 1:  # a row for each of some equal groups of this rank's tokens, within one frame each
                per_frame = grid[1] * grid[2]
                sigma = self.sequence.split(sigma.repeat_interleave(per_frame, 1), 1)
                sigma = sigma[:, :: math.gcd(per_frame, x.shape[1])]
            x, text = self._embed("", x, conditioning["text"], adapters)
            time, block_time = self._embed_time("video", sigma, level, audio_level, adapters)
            y = audio_text = audio_time = audio_block_time = None
            if audio is not None:
                y, audio_text = self._embed("audio_", audio, conditioning["audio_text"], adapters)
                audio_time, audio_block_time = self._embed_time("audio", audio_level, audio_level, level, adapters)
            elif torch.is_grad_enabled() and not self._trains_video():
                x.requires_grad_()  # no trained weight acts on a silent clip, yet every backend needs a backward pass

            dense, draws = self.dense(x.device), self.draw_tiles(len(x), grid, x.device)
            context = partial(
                BlockContext,
                grid=grid,
                ropes=self._ropes(grid, None if audio is None else audio.shape[1], x.device),
                dense=dense,
                sequence=self.sequence,
                adapters=adapters,
                isolated=isolated,
            )
            others = text.shape[1] // _TEXT_SHARE + (0 if y is None else y.shape[1])
            policies, outputs = self.checkpoint_policies(len(x) * (x.shape[1] + others), indices), {}
            for index, (block, policy) in enumerate(zip(self.transformer_blocks, policies, strict=True)):
                attention = self.sampled_backward.attention(dense, draws, index)
                own = context(attention=attention, skip_attention=index in skip_attention)
                x, *rest = block(x, y, block_time, audio_block_time, text, audio_text, own, policy)
                y = rest[0] if rest else None
                if index in indices:
                    outputs[index] = x

            x = self.sequence.gather(self._project_out("", x, time, adapters), 1, tokens)
            velocity: Any = x.transpose(1, 2).unflatten(2, grid).to(torch.float32, copy=True)
            if y is not None and audio_time is not None:
                velocity = velocity, self._project_out("audio_", y, audio_time, adapters).to(torch.float32, copy=True)
        return velocity if features is None else (velocity, self.gather_features((outputs[i] for i in indices), tokens))

    def _trains_video(self) -> bool:
        return any(weight.requires_grad for name, weight in self.named_parameters() if "audio" not in name)

    def _embed(self, prefix: str, x: Tensor, text: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor]:
        """A stream's tokens and its text. From 2.3, the connectors have already projected the text."""
        text = text.to(self.compute_dtype)
        if self.config.use_prompt_embeddings:
            layers = getattr(self, f"{prefix}caption_projection")
            text = linear(
                F.gelu(linear(text, layers.linear_1, adapters), approximate="tanh"), layers.linear_2, adapters
            )
        return linear(x.to(self.compute_dtype), getattr(self, f"{prefix}proj_in"), adapters), text

    def _embed_time(
        self, stream: str, sigma: Tensor, level: Tensor, other_level: Tensor, adapters: Adapters
    ) -> tuple[Tensor, Tensor]:
        """A stream's time embedding [batch, rows, width], and the blocks' modulations [batch, rows, count, width].

        `sigma` is each row's noise level, `level` the whole stream's, and `other_level` the other stream's.
        """
        config, prefix = self.config, "audio_" if stream == "audio" else ""

        def embed(name: str, timestep: Tensor) -> tuple[Tensor, Tensor]:
            layers = getattr(self, name)
            sinusoids = (
                layers.emb.time_proj.forward(timestep.flatten()).unflatten(0, timestep.shape).to(self.compute_dtype)
            )
            hidden = F.silu(linear(sinusoids, layers.emb.timestep_embedder.linear_1, adapters))
            time = linear(hidden, layers.emb.timestep_embedder.linear_2, adapters)
            modulations = linear(F.silu(time), layers.linear, adapters).unflatten(2, (-1, time.shape[-1]))
            return time, modulations.expand(-1, sigma.shape[1], -1, -1)

        time, own = embed(f"{prefix}time_embed", 1000 * sigma)
        # From 2.3, attention between the streams is modulated by the other stream's noise level.
        cross = 1000 * (other_level if config.cross_attn_mod else sigma)
        gate_scale = config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier
        gate = "av_cross_attn_video_a2v_gate" if stream == "video" else "av_cross_attn_audio_v2a_gate"
        parts = [own, embed(f"av_cross_attn_{stream}_scale_shift", cross)[1], embed(gate, cross * gate_scale)[1]]
        if hasattr(self, f"{prefix}prompt_adaln"):
            parts.append(embed(f"{prefix}prompt_adaln", 1000 * level)[1])
        else:
            parts.append(torch.zeros_like(own[:, :, :2]))
        return time, torch.cat(parts, 2)

    def _ropes(self, grid: Grid, audio_tokens: int | None, device: torch.device) -> dict[str, Tensor]:
        """The tables that `BlockContext.ropes` describes. Positions are in seconds and pixels."""

        def table(embedding: Any, positions: Tensor) -> Tensor:
            return torch.cat([part[0].transpose(0, 1) for part in embedding.forward(positions)], -1)

        video = self.sequence.split(self.rope.prepare_video_coords(1, *grid, device, self.spec.fps), 2)
        ropes = {"video": table(self.rope, video)}
        if audio_tokens:
            audio = self.audio_rope.prepare_audio_coords(1, audio_tokens, device)
            ropes["audio"] = table(self.audio_rope, audio)
            ropes["video_time"] = table(self.cross_attn_rope, video[:, :1])
            ropes["audio_time"] = table(self.cross_attn_audio_rope, audio)
        return ropes

    def _project_out(self, prefix: str, x: Tensor, time: Tensor, adapters: Adapters) -> Tensor:
        shift, scale = (getattr(self, f"{prefix}scale_shift_table").float() + time[:, :, None]).unbind(2)
        x = norm_modulate(x, 1 + scale, shift, getattr(self, f"{prefix}norm_out").eps)
        return linear(x, getattr(self, f"{prefix}proj_out"), adapters)
