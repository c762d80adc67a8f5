"""Wan's transformer block: diffusers' weights, run by the fused kernels."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.attention.sparse import Sparse
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.memory import checkpointing
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy, SelectiveCheckpoint
from reeltune.common.models.layers import Adapters, feed_forward, linear, linears
from reeltune.kernels.gate_residual import gate_residual
from reeltune.kernels.norm_modulate import norm_modulate
from reeltune.kernels.qk_norm_rope import qk_norm_rope


class BlockContext(SimpleNamespace):
    """The arguments that all blocks of one forward pass share, other than the tensors that take gradients.

    It is not a dataclass or tuple, because FSDP casts the tensors in those, and `rope` must stay fp32.
    """

    grid: Grid
    rope: Tensor
    """The RoPE table of this rank's tokens."""
    text_bias: Tensor | None
    text_runs: list[int]
    """If the text is several prompts end to end, how many of this rank's tokens attend to each."""
    attention: Attention | Sparse
    dense: Dense
    sequence: SequenceGroup
    adapters: Adapters


class WanBlock(WanTransformerBlock):
    """Self-attention, cross-attention and a feed-forward network, with adaptive layer norm."""

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        text: Tensor,
        image: Tensor | None,
        context: BlockContext,
        policy: CheckpointPolicy,
    ) -> Tensor:
        """x is [batch, tokens, width]. Each row of `time` [batch, rows, 6, width] modulates an equal share of them."""
        return checkpointing.checkpointed(self._run, policy, x, time, text, image, context)

    @property
    def activation_sizes(self) -> ActivationSizes:
        """The activation memory of the ops in `_run`, for the memory planner."""
        width, hidden = self.attn1.to_q.in_features, self.ffn.net[2].in_features
        cross = width if self.attn2.add_k_proj is None else 2 * width
        branch = width if self.scale_shift_table.requires_grad else 0  # a trained gate's gradient needs its branch
        sparse = width if hasattr(self, "to_gate_compress") else 0
        # Sparse attention saves twice as much as dense and is far cheaper to recompute, so saving it is optional.
        attention = {"attention": width + sparse}
        return ActivationSizes(
            width=width,
            required={"ffn_out": width + branch} | ({} if sparse else attention),
            optional=(attention if sparse else {})
            | {"cross_attention": cross, "attention_out": width + branch, "cross_out": width}
            | {"ffn_in": hidden, "qkv": 3 * width + sparse, "cross_q": width},
            whole=13 * width + 2 * cross + 2 * branch + 2 * hidden + 2 * sparse,
            scratch=3 * width + hidden + sparse,
            feed_forward=3 * hidden,
        )

    def _run(
        self,
        sac: SelectiveCheckpoint,
        x: Tensor,
        time: Tensor,
        text: Tensor,
        image: Tensor | None,
        context: BlockContext,
    ) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table.float() + time.float()).unbind(2)

        def add(name: str, layer: nn.Module, x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
            return sac(name, lambda x, y, g: gate_residual(x, linear(y, layer, context.adapters), g), x, branch, gate)

        attended = self._self_attention(sac, norm_modulate(x, 1 + scale, shift, self.norm1.eps), context)
        x = add("attention_out", self.attn1.to_out[0], x, attended, gate)

        norm = self.norm2
        normed = x if isinstance(norm, nn.Identity) else norm_modulate(x, norm.weight, norm.bias, norm.eps)
        attended = self._cross_attention(sac, normed, text, image, context)
        x = sac("cross_out", lambda x, y: x + linear(y, self.attn2.to_out[0], context.adapters), x, attended)

        normed = norm_modulate(x, 1 + ffn_scale, ffn_shift, self.norm3.eps)
        return feed_forward(sac, self.ffn.net[0].proj, self.ffn.net[2], context.adapters, x, normed, ffn_gate)

    def _self_attention(self, sac: SelectiveCheckpoint, x: Tensor, context: BlockContext) -> Tensor:
        attn = self.attn1
        layers = [attn.to_q, attn.to_k, attn.to_v]
        if isinstance(context.attention, Sparse):
            layers.append(self.to_gate_compress)
        q, k, *v_and_gate = sac("qkv", lambda x: linears(x, layers, context.adapters), x)
        q, k = self._normed(q, attn.norm_q, context.rope), self._normed(k, attn.norm_k, context.rope)

        def attend(*whole: Tensor) -> Tensor:
            return sac("attention", lambda *qkv: context.attention(*qkv, grid=context.grid), *whole)

        tensors = q, k, *map(self._heads, v_and_gate)
        return context.sequence.attend(attend, *tensors, length=math.prod(context.grid)).flatten(2)

    def _cross_attention(
        self, sac: SelectiveCheckpoint, x: Tensor, text: Tensor, image: Tensor | None, context: BlockContext
    ) -> Tensor:
        attn = self.attn2
        q = self._normed(sac("cross_q", lambda x: linear(x, attn.to_q, context.adapters), x), attn.norm_q)

        def attend(source: Tensor, layers: list[nn.Module], norm: nn.Module, runs: list[int], bias: Any) -> Tensor:
            def by_prompt(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
                if len(runs) < 2:
                    return [context.dense(q, k, v, bias=bias)]
                parts = zip(q.split(runs, 1), k.chunk(len(runs), 1), v.chunk(len(runs), 1), strict=True)
                return [context.dense(*qkv, bias=bias) for qkv in parts]

            k, v = linears(source, layers, context.adapters)
            parts = sac("cross_attention", by_prompt, q, self._normed(k, norm), self._heads(v))
            # Attention saves its parts, so joining them inside the op would keep them twice.
            return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(2)

        attended = attend(text, [attn.to_k, attn.to_v], attn.norm_k, context.text_runs, context.text_bias)
        if image is not None:
            attended = attended + attend(image, [attn.add_k_proj, attn.add_v_proj], attn.norm_added_k, [], None)
        return attended

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.attn1.heads, -1))

    def _normed(self, x: Tensor, norm: Any, rope: Tensor | None = None) -> Tensor:
        return qk_norm_rope(self._heads(x), norm.weight, rope, norm.eps)
