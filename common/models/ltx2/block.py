"""LTX-2's transformer block: diffusers' weights, run by the fused kernels.

It has two streams. Under sequence parallelism the video's tokens are divided among the ranks, and every rank has all of
the audio's, of which there are a hundred times fewer.
"""

import math
from types import SimpleNamespace
from typing import Any

from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from torch import Tensor

from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.memory import checkpointing
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy, SelectiveCheckpoint
from reeltune.common.models.layers import Adapters, feed_forward, linear, linears
from reeltune.kernels.gate_residual import gate_residual
from reeltune.kernels.norm_modulate import norm_modulate
from reeltune.kernels.qk_norm_rope import qk_norm_rope
from reeltune.kernels.qk_norm_split_rope import qk_norm_split_rope


class BlockContext(SimpleNamespace):
    """The arguments that all blocks of one forward pass share, other than the tensors that take gradients.

    It is not a dataclass or tuple, because FSDP casts the tensors in those, and the RoPE tables must stay fp32.
    """

    grid: Grid
    ropes: dict[str, Tensor]
    """The tables of `video` and `audio`, and for attention between them, by time alone: `video_time`, `audio_time`."""
    attention: Attention
    """The video's self-attention."""
    dense: Dense
    sequence: SequenceGroup
    adapters: Adapters
    isolated: bool
    """For modality guidance: the streams do not attend to each other."""
    skip_attention: bool
    """For spatio-temporal guidance: self-attention passes its values straight through."""


class Ltx2Block(LTX2VideoTransformerBlock):
    """For each stream: self-attention, attention to the text and to the other stream, and a feed-forward network."""

    def forward(
        self,
        video: Tensor,
        audio: Tensor | None,
        time: Tensor,
        audio_time: Tensor | None,
        text: Tensor,
        audio_text: Tensor | None,
        context: BlockContext,
        policy: CheckpointPolicy,
    ) -> tuple[Tensor, ...]:
        """Each stream is [batch, tokens, width]. Without `audio`, the result has the video alone.

        Each row of a `time` [batch, rows, modulations, width] serves an equal share of the stream's tokens.
        """
        return checkpointing.checkpointed(self._run, policy, video, audio, time, audio_time, text, audio_text, context)

    @property
    def activation_sizes(self) -> ActivationSizes:
        """The activation memory of the video's ops in `_run`, for the memory planner."""
        width, narrow, hidden = self.attn1.inner_dim, self.audio_attn1.inner_dim, self.ff.net[2].in_features
        gated = 0 if self.attn1.to_gate_logits is None else 2 * width + narrow
        branch = width if self.scale_shift_table.requires_grad else 0  # a trained gate's gradient needs its branch
        outputs = dict.fromkeys(("attention_out", "cross_out"), width + branch)
        return ActivationSizes(
            width=width,
            required={"attention": width, "ffn_out": width + branch},
            optional=outputs | {"cross_q": width, "qkv": 3 * width, "ffn_in": hidden, "cross_attention": width},
            whole=18 * width + 6 * narrow + gated + 4 * branch + 2 * hidden,
            scratch=3 * width + hidden,
            feed_forward=3 * hidden,
        )

    def _run(
        self,
        sac: SelectiveCheckpoint,
        video: Tensor,
        audio: Tensor | None,
        time: Tensor,
        audio_time: Tensor | None,
        text: Tensor,
        audio_text: Tensor | None,
        context: BlockContext,
    ) -> tuple[Tensor, ...]:
        seen = _Stream(self, "video", time, sac, context)
        video = seen.attend_to_text(seen.attend_to_itself(video), text)
        if audio is None:
            return (seen.feed_forward(video),)

        assert audio_time is not None and audio_text is not None
        heard = _Stream(self, "audio", audio_time, SelectiveCheckpoint(frozenset(), 1, []), context)  # all recomputed
        audio = heard.attend_to_text(heard.attend_to_itself(audio), audio_text)
        if not context.isolated:
            audio, video = heard.attend_to_other(audio, seen, video), seen.attend_to_other(video, heard, audio)
        audio = heard.feed_forward(audio)
        return seen.feed_forward(video), audio


class _Stream:
    """One stream's layers and modulations, for one pass through a block."""

    def __init__(self, block: Any, name: str, time: Tensor, sac: SelectiveCheckpoint, context: BlockContext) -> None:
        self.name, self.sac, self.context, self.eps = name, sac, context, block.norm1.eps
        prefix = "audio_" if name == "audio" else ""
        self.attn1, self.attn2, self.ff = (getattr(block, prefix + layer) for layer in ("attn1", "attn2", "ff"))
        self.cross_attn = block.video_to_audio_attn if name == "audio" else block.audio_to_video_attn
        own = getattr(block, f"{prefix}scale_shift_table").float()
        cross = getattr(block, f"{name}_a2v_cross_attn_scale_shift_table").float()
        own_time, cross_time, text_time = time.float().split([len(own), len(cross), 2], 2)
        self.own = (own + own_time).unbind(2)
        """Shift, scale and gate: of self-attention, the feed-forward network and, from 2.3, attention to the text."""
        self.cross = (cross + cross_time).unbind(2)
        """Scale and shift for audio-to-video, the same for video-to-audio, and this stream's gate."""
        text = getattr(block, f"{prefix}prompt_scale_shift_table", None)
        self.text = None if text is None else (text.float() + text_time[:, :1]).unbind(2)
        """From 2.3, the shift and scale of the text."""

    def attend_to_itself(self, x: Tensor) -> Tensor:
        attn, context, (shift, scale, gate) = self.attn1, self.context, self.own[:3]
        layers = attn.to_q, attn.to_k, attn.to_v
        q, k, v, *logits = self._project("qkv", self._norm(x, scale, shift), attn, *layers)
        if context.skip_attention:
            return self._add("attention_out", attn, x, v, logits, gate)
        q, k = _rotated(q, attn.norm_q, context.ropes[self.name]), _rotated(k, attn.norm_k, context.ropes[self.name])

        def attend(*whole: Tensor) -> Tensor:
            return self.sac("attention", lambda *qkv: context.attention(*qkv, grid=context.grid), *whole)

        if self.name == "video":
            attended = context.sequence.attend(attend, q, k, v, length=math.prod(context.grid))
        else:
            attended = context.dense(q, k, v)
        return self._add("attention_out", attn, x, attended, logits, gate)

    def attend_to_text(self, x: Tensor, text: Tensor) -> Tensor:
        attn = self.attn2
        zeros = self.own[0].new_zeros(x.shape[-1])
        shift, scale, gate = self.own[6:] or (zeros, zeros, zeros + 1)
        if self.text:
            text = (text * (1 + self.text[1]) + self.text[0]).to(x.dtype)
        q, *logits = self._project("cross_q", self._norm(x, scale, shift), attn, attn.to_q)
        k, v = self._keys_and_values(text, attn)
        q, k = (qk_norm_rope(y, norm.weight, None, norm.eps) for y, norm in ((q, attn.norm_q), (k, attn.norm_k)))
        return self._add("cross_out", attn, x, self.sac("cross_attention", self.context.dense, q, k, v), logits, gate)

    def attend_to_other(self, x: Tensor, other: "_Stream", source: Tensor) -> Tensor:
        attn, context = self.cross_attn, self.context
        pair = slice(0, 2) if self.name == "video" else slice(2, 4)
        q, *logits = self._project("other_q", self._norm(x, *self.cross[pair]), attn, attn.to_q)
        k, v = self._keys_and_values(self._norm(source, *other.cross[pair]), attn)
        q = _rotated(q, attn.norm_q, context.ropes[f"{self.name}_time"])
        k = _rotated(k, attn.norm_k, context.ropes[f"{other.name}_time"])
        if self.name == "video":
            attended = context.dense(q, k, v)
        else:  # a rank attends to the whole video with its share of the heads, and sends the result to all
            ranks = context.sequence
            attended = context.dense(ranks.split(q, 2), *ranks.to_heads(k, v, length=math.prod(context.grid)))
            attended = ranks.to_tokens(attended.repeat(1, ranks.size, 1, 1), attn.heads)
        return self._add("other_out", attn, x, attended, logits, self.cross[4])

    def feed_forward(self, x: Tensor) -> Tensor:
        (shift, scale, gate), (up, _, down) = self.own[3:6], self.ff.net
        return feed_forward(self.sac, up.proj, down, self.context.adapters, x, self._norm(x, scale, shift), gate)

    def _norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return norm_modulate(x, 1 + scale, shift, self.eps, rms=True)

    def _project(self, op: str, x: Tensor, attn: Any, *layers: Any) -> list[Tensor]:
        """The layers' outputs by head, and then the logits of the heads' gates if `attn` has them."""
        layers += () if attn.to_gate_logits is None else (attn.to_gate_logits,)
        outputs = self.sac(op, lambda x: linears(x, layers, self.context.adapters), x)
        return [y.unflatten(2, (attn.heads, -1)) for y in outputs]

    def _keys_and_values(self, source: Tensor, attn: Any) -> list[Tensor]:
        return [
            y.unflatten(2, (attn.heads, -1)) for y in linears(source, (attn.to_k, attn.to_v), self.context.adapters)
        ]

    def _add(self, op: str, attn: Any, x: Tensor, attended: Tensor, logits: list[Tensor], gate: Tensor) -> Tensor:
        """Gate the heads, project them out, and add that to the stream."""
        if logits:
            attended = attended * (2 * logits[0].sigmoid())

        def add(x: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
            return gate_residual(x, linear(attended, attn.to_out[0], self.context.adapters), gate)

        return self.sac(op, add, x, attended.flatten(2), gate)


def _rotated(x: Tensor, norm: Any, rope: Tensor) -> Tensor:
    return qk_norm_split_rope(x, norm.weight, rope, norm.eps)
