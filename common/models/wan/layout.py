"""How a caller lays out a forward pass that is not one plain clip under one prompt."""

import itertools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from reeltune.common.attention import Attention, Dense
from reeltune.common.distributed.sequence import SequenceGroup


class AttentionLayout:
    """An attention object that also says when each frame is, and which prompt it reads. This one attends densely.

    It is no dataclass or tuple because FSDP copies those.
    """

    def __init__(self, times: Sequence[int], prompts: Sequence[int]) -> None:
        self.times = tuple(times)
        """Each frame's position for RoPE. Two frames may share one."""
        self.prompts = tuple(prompts)
        """Each frame's place in a text of [batch, prompts, tokens, width]."""

    @property
    def kind(self) -> Hashable:
        """Equal for arrangements whose `layer`s do the same, so that one CUDA graph serves them. None: never replay."""
        return "dense" if type(self) is AttentionLayout else None

    def rope(self, table: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """RoPE's table for all tokens. `table` makes one from the frames' positions."""
        return table(self.times)

    def layer(self, index: int, dense: Dense) -> Attention:
        """The self-attention of one transformer block."""
        return dense

    def text_runs(self, per_frame: int, sequence: SequenceGroup) -> tuple[list[int], list[int]]:
        """The prompts that this rank's tokens read, in order, and how many tokens read each."""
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
