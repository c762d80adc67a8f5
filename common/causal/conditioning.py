"""A clip as blocks of latent frames, each with its prompt."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class BlockConditioning:
    """All that a causal model is told about a batch of clips."""

    sizes: tuple[int, ...]
    """Each block's latent frames."""
    text: Tensor
    """[batch, prompts, tokens, width], padded with zeros."""
    prompts: tuple[int, ...]
    """Each block's place in `text`."""
    cuts: frozenset[int] = frozenset()
    """The blocks that open a shot, other than the first."""
    first_frame: Tensor | None = None
    """[batch, channels, 1, height, width]: a latent frame that is given, not predicted."""

    @property
    def spans(self) -> list[slice]:
        """Each block's frames."""
        return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(self.sizes)])))

    @property
    def given(self) -> int:
        """How many frames are given."""
        return int(self.first_frame is not None)

    def per_frame(self, per_block: Tensor) -> Tensor:
        """[batch, blocks], or [batch] for all blocks alike, as [batch, frames]."""
        columns = per_block.reshape(len(per_block), -1).expand(-1, len(self.sizes)).split(1, 1)
        return torch.cat([column.expand(-1, size) for column, size in zip(columns, self.sizes, strict=True)], 1)

    def impose(self, latents: Tensor) -> Tensor:
        """Latents that begin at the clip's first frame, with the given frame in its place."""
        return latents if self.first_frame is None else torch.cat([self.first_frame, latents[:, :, 1:]], 2)

    def saying(self, text: Tensor) -> "BlockConditioning":
        """The same blocks under one prompt [1, tokens, width], such as the negative one."""
        text = text.to(self.text.device)[:, None].expand(len(self.text), -1, -1, -1)
        return replace(self, text=text, prompts=(0,) * len(self.sizes))

    def to(self, device: torch.device) -> "BlockConditioning":
        first_frame = None if self.first_frame is None else self.first_frame.to(device, non_blocking=True)
        return replace(self, text=self.text.to(device, non_blocking=True), first_frame=first_frame)


def make_conditioning(
    sizes: Sequence[int], captions: Sequence[Sequence[str]], embed: Callable[[str], Tensor]
) -> BlockConditioning:
    """From each sample's caption for each block. Blocks in which all samples say the same share their text."""
    columns = list(zip(*captions, strict=True))
    kinds = {column: place for place, column in enumerate(dict.fromkeys(columns))}
    distinct = {caption: place for place, caption in enumerate(dict.fromkeys(itertools.chain(*kinds)))}
    texts = pad_sequence([embed(caption) for caption in distinct], batch_first=True)
    order = torch.tensor([[distinct[caption] for caption in column] for column in kinds]).T
    return BlockConditioning(tuple(sizes), texts[order], tuple(kinds[column] for column in columns))
