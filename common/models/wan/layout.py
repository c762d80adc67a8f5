"""The attention layout: how causal training and sampling describe a pass that is not one clip under one prompt."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

from reeltune.common.attention import Attention, Dense
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.models.layers import rope_table


@cache  # a CUDA graph reads the table, so it is never freed
def time_shift(frames: int, head_size: int, device: torch.device) -> Tensor:
    """The RoPE table [head size] that moves keys forward in time by this many latent frames."""
    spatial = 2 * (head_size // 6)
    return rope_table((1, 1, 1), (head_size - 2 * spatial, spatial, spatial), 10000.0, device, (frames,))[0]


class AttentionLayout:
    """Each frame's position in time and its prompt, and each block's self-attention. This base class attends densely.

    It is not a dataclass or tuple, because FSDP copies those.
    """

    def __init__(self, times: Sequence[int], prompts: Sequence[int]) -> None:
        self.times = tuple(times)
        """Each frame's position for RoPE. Two frames may share one."""
        self.prompts = tuple(prompts)
        """Each frame's prompt, as an index into a text of [batch, prompts, tokens, width]."""

    @property
    def graph_key(self) -> Hashable:
        """A key that is equal for layouts which one CUDA graph can serve. None means: use no CUDA graph."""
        return "dense" if type(self) is AttentionLayout else None

    def rope(self, table: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """The RoPE table of all tokens. `table` makes one from the frames' positions."""
        return table(self.times)

    def layer(self, index: int, dense: Dense) -> Attention:
        """The self-attention of one transformer block."""
        return dense

    def text_runs(self, per_frame: int, sequence: SequenceGroup) -> tuple[list[int], list[int]]:
        """The prompts that this rank's tokens attend to, in order, and how many tokens attend to each."""
        local = -(-len(self.prompts) * per_frame // sequence.size)
        first, last = sequence.rank * local, (sequence.rank + 1) * local
        prompts, counts, start = [], [], 0
        for prompt, frames in itertools.groupby(self.prompts):
            stop = start + per_frame * len(list(frames))
            stop = last if stop == len(self.prompts) * per_frame else stop  # the last run takes the group's padding
            if (count := min(stop, last) - max(start, first)) > 0:
                prompts.append(prompt)
                counts.append(count)
            start = stop
        return prompts, counts
