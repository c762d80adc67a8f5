"""HunyuanVideo's dual-stream and single-stream blocks: diffusers' weights, run by the fused kernels.

Both take video and text as two tensors. Under sequence parallelism a rank has its slice of the video and all the text.
"""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_hunyuan_video import (
    HunyuanVideoSingleTransformerBlock,
    HunyuanVideoTransformerBlock,
)
from torch import Tensor, nn

from reeltune.common.attention import Attention, Grid
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.memory import checkpointing
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy, SelectiveCheckpoint
from reeltune.common.models.layers import Adapters, feed_forward, linear, linears
from reeltune.kernels.gate_residual import gate_residual
from reeltune.kernels.norm_modulate import norm_modulate
from reeltune.kernels.qk_norm_rope import qk_norm_rope

EPS = 1e-6
"""The epsilon of every norm in the model."""


class BlockContext(SimpleNamespace):
    """The arguments that all blocks of one forward pass share. In a dataclass or tuple, FSDP would cast `rope`."""

    grid: Grid
    """Of the whole clip, on all ranks together."""
    rope: Tensor
    """The RoPE table of this rank's video tokens."""
    captions: list[tuple[int, int]]
    """The batch as runs of samples with equally long captions: (samples, text tokens)."""
    attention: list[Attention]
    """One for each of those runs."""
    sequence: SequenceGroup
    adapters: Adapters


class _Stream(NamedTuple):
    """The layers of one stream, video or text, of a dual-stream block."""

    modulation: nn.Module
    qkv: tuple[nn.Module, ...]
    norms: tuple[nn.Module, ...]
    out: nn.Module
    ff: Any


class DualBlock(HunyuanVideoTransformerBlock):
    """An MMDiT block: video and text have their own weights, and attend jointly."""

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: BlockContext, policy: CheckpointPolicy
    ) -> tuple[Tensor, Tensor]:
        return checkpointing.checkpointed(self._run, policy, video, text, time, context)

    @property
    def activation_sizes(self) -> ActivationSizes:
        """The activation memory of the ops in `_run`, for the memory planner."""
        width, hidden = self.attn.to_q.in_features, self.ff.net[2].in_features
        branch = width if _is_trained(self.norm1) else 0  # a trained gate's gradient needs its branch
        return ActivationSizes(
            width=width,
            required={"attention": width, "ffn_out": width + branch},
            optional={"attention_out": width + branch, "ffn_in": hidden, "qkv": 3 * width},
            whole=11 * width + 2 * branch + 2 * hidden,
            scratch=5 * width + hidden,
            feed_forward=3 * hidden,
        )

    def _run(
        self, sac: SelectiveCheckpoint, video: Tensor, text: Tensor, time: Tensor, context: BlockContext
    ) -> tuple[Tensor, Tensor]:
        attn = self.attn
        video_qkv, text_qkv = (attn.to_q, attn.to_k, attn.to_v), (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
        video_norms, text_norms = (attn.norm_q, attn.norm_k), (attn.norm_added_q, attn.norm_added_k)
        streams = (
            _Stream(self.norm1.linear, video_qkv, video_norms, attn.to_out[0], self.ff),
            _Stream(self.norm1_context.linear, text_qkv, text_norms, attn.to_add_out, self.ff_context),
        )
        modulations = [linear(time, stream.modulation, context.adapters).float().chunk(6, -1) for stream in streams]

        def project(x: Tensor, index: int, rope: Tensor | None) -> tuple[Tensor, ...]:
            (shift, scale, *_), stream = modulations[index], streams[index]
            return _qkv(sac, norm_modulate(x, 1 + scale, shift, EPS), stream.qkv, stream.norms, rope, context)

        def finish(x: Tensor, index: int, attended: Tensor) -> Tensor:
            (_, _, gate, shift, scale, mlp_gate), stream = modulations[index], streams[index]
            x = sac("attention_out", partial(_add_branch, stream.out, context.adapters), x, attended, gate)
            normed = norm_modulate(x, 1 + scale, shift, EPS)
            return feed_forward(sac, stream.ff.net[0].proj, stream.ff.net[2], context.adapters, x, normed, mlp_gate)

        attended = _joint_attention(sac, project(video, 0, context.rope), project(text, 1, None), context)
        return finish(video, 0, attended[0]), finish(text, 1, attended[1])


class SingleBlock(HunyuanVideoSingleTransformerBlock):
    """A block in which video and text share weights, with attention and the feed-forward network in parallel."""

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: BlockContext, policy: CheckpointPolicy
    ) -> tuple[Tensor, Tensor]:
        return checkpointing.checkpointed(self._run, policy, video, text, time, context)

    @property
    def activation_sizes(self) -> ActivationSizes:
        """The activation memory of the ops in `_run`, for the memory planner."""
        width, hidden = self.proj_mlp.in_features, self.proj_mlp.out_features
        branch = width if _is_trained(self.norm) else 0
        return ActivationSizes(
            width=width,
            required={"attention": width, "ffn_out": width + branch},
            optional={"ffn_in": hidden, "qkv": 3 * width},
            whole=10 * width + branch + 2 * hidden,
            scratch=4 * width + 2 * hidden,
            feed_forward=4 * hidden,
        )

    def _run(
        self, sac: SelectiveCheckpoint, video: Tensor, text: Tensor, time: Tensor, context: BlockContext
    ) -> tuple[Tensor, Tensor]:
        attn = self.attn
        shift, scale, gate = linear(time, self.norm.linear, context.adapters).float().chunk(3, -1)
        normed = [norm_modulate(x, 1 + scale, shift, EPS) for x in (video, text)]

        def project(x: Tensor, rope: Tensor | None) -> tuple[Tensor, ...]:
            return _qkv(sac, x, (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k), rope, context)

        def finish(x: Tensor, normed: Tensor, attended: Tensor) -> Tensor:
            return feed_forward(sac, self.proj_mlp, self.proj_out, context.adapters, x, normed, gate, attended)

        attended = _joint_attention(sac, project(normed[0], context.rope), project(normed[1], None), context)
        return finish(video, normed[0], attended[0]), finish(text, normed[1], attended[1])


def _joint_attention(
    sac: SelectiveCheckpoint, video: tuple[Tensor, ...], text: tuple[Tensor, ...], context: BlockContext
) -> tuple[Tensor, Tensor]:
    """Attention over [video, text]. Each run of samples has its padded keys cut off, so no kernel needs a mask."""
    length, calls = math.prod(context.grid), [partial(call, grid=context.grid) for call in context.attention]

    def attend(*qkv: Tensor) -> Tensor:
        if len(calls) == 1:
            return sac("attention", calls[0], *qkv)
        runs = zip(*(x.split([samples for samples, _ in context.captions]) for x in qkv), strict=True)
        ends = [length + tokens for _, tokens in context.captions]
        parts = [(q, k[:, :end], v[:, :end]) for (q, k, v), end in zip(runs, ends, strict=True)]
        return torch.cat([sac("attention", call, *part) for call, part in zip(calls, parts, strict=True)])

    for_video, for_text = context.sequence.attend(attend, *video, length=length, replicated=text)
    return for_video.flatten(2), for_text.flatten(2)


def _qkv(
    sac: SelectiveCheckpoint,
    x: Tensor,
    layers: tuple[nn.Module, ...],
    norms: tuple[Any, ...],
    rope: Tensor | None,
    context: BlockContext,
) -> tuple[Tensor, ...]:
    projected = sac("qkv", lambda x: linears(x, layers, context.adapters), x)
    q, k, v = (y.unflatten(2, (-1, len(norms[0].weight))) for y in projected)
    return qk_norm_rope(q, norms[0].weight, rope, EPS), qk_norm_rope(k, norms[1].weight, rope, EPS), v


def _add_branch(layer: nn.Module, adapters: Adapters, x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return gate_residual(x, linear(branch, layer, adapters), gate)


def _is_trained(module: Any) -> bool:
    return module.linear.weight.requires_grad or hasattr(module.linear, "lora_A")
