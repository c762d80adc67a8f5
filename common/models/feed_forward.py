"""The last step of every family's blocks: a gated feed-forward branch, whole or in chunks as the memory plan says."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common.memory import checkpointing
from reeltune.common.models.layers import Adapters, linear
from reeltune.kernels.gate_residual import gate_residual


def feed_forward(
    once: checkpointing.SelectiveCheckpoint,
    up: nn.Module,
    down: nn.Module,
    adapters: Adapters,
    x: Tensor,
    normed: Tensor,
    gate: Tensor,
    *beside: Tensor,
) -> Tensor:
    """`x + gate * down([*beside, gelu(up(normed))])`, as the steps `ffn_in` and `ffn_out`."""

    def widen(normed: Tensor, *beside: Tensor) -> Tensor:
        hidden = F.gelu(once("ffn_in", lambda y: linear(y, up, adapters), normed), approximate="tanh")
        return torch.cat([*beside, hidden], -1) if beside else hidden

    def whole(x: Tensor, gate: Tensor, hidden: Tensor) -> Tensor:
        return gate_residual(x, linear(hidden, down, adapters), gate)

    def chunked(x: Tensor, gate: Tensor, *inputs: Tensor) -> Tensor:
        return gate_residual(x, once.in_chunks(lambda *chunk: linear(widen(*chunk), down, adapters), *inputs), gate)

    if once.chunks > 1:
        return once("ffn_out", chunked, x, gate, normed, *beside)
    return once("ffn_out", whole, x, gate, widen(normed, *beside))
