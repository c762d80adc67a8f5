"""One Wan block on diffusers' weights and the fused kernels."""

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
from reeltune.common.models.feed_forward import feed_forward
from reeltune.common.models.layers import Adapters, linear, linears
from reeltune.kernels.gate_residual import gate_residual
from reeltune.kernels.norm_modulate import norm_modulate
from reeltune.kernels.qk_norm_rope import qk_norm_rope


class Pass(SimpleNamespace):
    """What all blocks share in one forward pass, besides the tensors that take gradients.

    It is no dataclass or tuple because FSDP casts the tensors in those, and `rope` must stay fp32.
    """

    grid: Grid
    rope: Tensor
    """For this rank's tokens."""
    text_bias: Tensor | None
    text_runs: list[int]
    """Where the text holds several prompts end to end: how many of this rank's tokens read each."""
    attention: Attention | Sparse
    dense: Dense
    sequence: SequenceGroup
    adapters: Adapters


class WanBlock(WanTransformerBlock):
    def forward(
        self,
        x: Tensor,
        time: Tensor,
        text: Tensor,
        image: Tensor | None,
        shared: Pass,
        keep: checkpointing.CheckpointPolicy,
    ) -> Tensor:
        """x is [batch, tokens, width]; each row of `time` [batch, rows, 6, width] serves an equal run of them."""
        return checkpointing.checkpointed(self._run, keep, x, time, text, image, shared)

    @property
    def activation_sizes(self) -> checkpointing.ActivationSizes:
        width, hidden = self.attn1.to_q.in_features, self.ffn.net[2].in_features
        cross = width if self.attn2.add_k_proj is None else 2 * width
        branch = width if self.scale_shift_table.requires_grad else 0  # a trained gate's gradient needs its branch
        sparse = width if hasattr(self, "to_gate_compress") else 0
        # Sparse attention holds twice as much as dense and costs a fraction, so it may give way when memory is short.
        attention = {"attention": width + sparse}
        return checkpointing.ActivationSizes(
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
        once: checkpointing.SelectiveCheckpoint,
        x: Tensor,
        time: Tensor,
        text: Tensor,
        image: Tensor | None,
        shared: Pass,
    ) -> Tensor:
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table.float() + time.float()).unbind(2)

        def add(name: str, layer: nn.Module, x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
            return once(name, lambda x, y, g: gate_residual(x, linear(y, layer, shared.adapters), g), x, branch, gate)

        attended = self._self_attention(once, norm_modulate(x, 1 + scale, shift, self.norm1.eps), shared)
        x = add("attention_out", self.attn1.to_out[0], x, attended, gate)

        norm = self.norm2
        normed = x if isinstance(norm, nn.Identity) else norm_modulate(x, norm.weight, norm.bias, norm.eps)
        attended = self._cross_attention(once, normed, text, image, shared)
        x = once("cross_out", lambda x, y: x + linear(y, self.attn2.to_out[0], shared.adapters), x, attended)

        normed = norm_modulate(x, 1 + ffn_scale, ffn_shift, self.norm3.eps)
        return feed_forward(once, self.ffn.net[0].proj, self.ffn.net[2], shared.adapters, x, normed, ffn_gate)

    def _self_attention(self, once: checkpointing.SelectiveCheckpoint, x: Tensor, shared: Pass) -> Tensor:
        attn = self.attn1
        layers = [attn.to_q, attn.to_k, attn.to_v]
        if isinstance(shared.attention, Sparse):
            layers.append(self.to_gate_compress)
        q, k, *v_and_gate = once("qkv", lambda x: linears(x, layers, shared.adapters), x)
        q, k = self._normed(q, attn.norm_q, shared.rope), self._normed(k, attn.norm_k, shared.rope)

        def attend(*whole: Tensor) -> Tensor:
            return once("attention", lambda *qkv: shared.attention(*qkv, grid=shared.grid), *whole)

        tensors = q, k, *map(self._heads, v_and_gate)
        return shared.sequence.attend(attend, *tensors, length=math.prod(shared.grid)).flatten(2)

    def _cross_attention(
        self, once: checkpointing.SelectiveCheckpoint, x: Tensor, text: Tensor, image: Tensor | None, shared: Pass
    ) -> Tensor:
        attn = self.attn2
        q = self._normed(once("cross_q", lambda x: linear(x, attn.to_q, shared.adapters), x), attn.norm_q)

        def attend(context: Tensor, layers: list[nn.Module], norm: nn.Module, runs: list[int], bias: Any) -> Tensor:
            def by_prompt(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
                if len(runs) < 2:
                    return [shared.dense(q, k, v, bias=bias)]
                parts = zip(q.split(runs, 1), k.chunk(len(runs), 1), v.chunk(len(runs), 1), strict=True)
                return [shared.dense(*qkv, bias=bias) for qkv in parts]

            k, v = linears(context, layers, shared.adapters)
            parts = once("cross_attention", by_prompt, q, self._normed(k, norm), self._heads(v))
            # Attention saves its parts, so joining them inside the step would keep them twice.
            return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(2)

        attended = attend(text, [attn.to_k, attn.to_v], attn.norm_k, shared.text_runs, shared.text_bias)
        if image is not None:
            attended = attended + attend(image, [attn.add_k_proj, attn.add_v_proj], attn.norm_added_k, [], None)
        return attended

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.attn1.heads, -1))

    def _normed(self, x: Tensor, norm: Any, rope: Tensor | None = None) -> Tensor:
        return qk_norm_rope(self._heads(x), norm.weight, rope, norm.eps)
