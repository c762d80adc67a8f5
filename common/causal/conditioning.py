"""Block conditioning: how a clip is split into blocks of latent frames, and which prompt each block reads."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class BlockConditioning:
    """The conditioning of a causal model for a batch of clips. All clips share one layout of blocks."""

    sizes: tuple[int, ...]
    """The number of latent frames in each block."""
    text: Tensor
    """The distinct prompts' embeddings [batch, prompts, tokens, width], padded with zeros."""
    prompts: tuple[int, ...]
    """For each block, the index of its prompt in `text`."""
    cuts: frozenset[int] = frozenset()
    """The blocks that follow a scene cut."""
    first_frame: Tensor | None = None
    """For image-to-video: the first latent frame [batch, channels, 1, height, width], which is not predicted."""

    @property
    def spans(self) -> list[slice]:
        """The slice of latent frames that each block covers."""
        edges = itertools.accumulate(self.sizes, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def given_frames(self) -> int:
        """The number of leading frames that are given and not predicted: 1 with a start image, else 0."""
        return int(self.first_frame is not None)

    def per_frame(self, per_block: Tensor) -> Tensor:
        """Repeat values [batch, blocks], or [batch] for all blocks alike, to [batch, frames]."""
        columns = per_block.reshape(len(per_block), -1).expand(-1, len(self.sizes)).split(1, 1)
        return torch.cat([column.expand(-1, size) for column, size in zip(columns, self.sizes, strict=True)], 1)

    def apply_first_frame(self, latents: Tensor) -> Tensor:
        """Replace frame 0 of `latents` with the given first frame, if there is one."""
        return latents if self.first_frame is None else torch.cat([self.first_frame, latents[:, :, 1:]], 2)

    def with_prompt(self, text: Tensor) -> "BlockConditioning":
        """A copy in which every block reads one prompt [1, tokens, width], such as the negative prompt."""
        text = text.to(self.text.device)[:, None].expand(len(self.text), -1, -1, -1)
        return replace(self, text=text, prompts=(0,) * len(self.sizes))

    def from_block(self, first: int) -> "BlockConditioning":
        """The conditioning of the blocks from `first` on."""
        if first == 0:
            return self
        cuts = frozenset(block - first for block in self.cuts if block >= first)
        return BlockConditioning(self.sizes[first:], self.text, self.prompts[first:], cuts)

    def to(self, device: torch.device) -> "BlockConditioning":
        """A copy with its tensors on `device`."""
        first_frame = None if self.first_frame is None else self.first_frame.to(device, non_blocking=True)
        return replace(self, text=self.text.to(device, non_blocking=True), first_frame=first_frame)


def make_conditioning(
    sizes: Sequence[int], captions: Sequence[Sequence[str]], embed: Callable[[str], Tensor]
) -> BlockConditioning:
    """Build the conditioning from `captions[sample][block]`, embedding each distinct caption once.

    Two blocks share an entry of `text` if every sample has the same caption in both.
    """
    by_block = list(zip(*captions, strict=True))
    prompt_index = {batch: index for index, batch in enumerate(dict.fromkeys(by_block))}
    caption_index = {caption: index for index, caption in enumerate(dict.fromkeys(itertools.chain(*prompt_index)))}
    embeddings = pad_sequence([embed(caption) for caption in caption_index], batch_first=True)
    rows = torch.tensor([[caption_index[caption] for caption in batch] for batch in prompt_index]).T
    return BlockConditioning(tuple(sizes), embeddings[rows], tuple(prompt_index[batch] for batch in by_block))
