"""Which frames of which shots make up a causal model's training clip, and which prompt each block gets."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from reeltune.common.data.config import DataConfig
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models.spec import Spec

SCENE_CUT_PREFIX = "The scene transitions. "


@dataclass(frozen=True)
class Blocks:
    frames: int
    """Latent frames a block."""
    lone_first: bool = False
    """Whether the clip's first latent frame is a block of its own."""

    def covering(self, frames: int, spec: Spec) -> tuple[int, ...]:
        """The sizes of the fewest blocks that decode to at least `frames` video frames."""
        latents = -(-(frames - 1) // spec.temporal_scale) + 1
        return (1,) * self.lone_first + (self.frames,) * -(-(latents - self.lone_first) // self.frames)


def video_frames(latent_frames: int, spec: Spec) -> int:
    return spec.temporal_scale * (latent_frames - 1) + 1


@dataclass(frozen=True)
class ShotConfig(DataConfig):
    block_frames: Annotated[int, Range(at_least=1)] = 3
    """Latent frames in a block, the unit that is generated at once."""
    independent_first_frame: bool = False
    """The first latent frame is a block of its own."""
    start_image: bool = False
    """Image-to-video: each clip's first frame is given."""
    scene_cut_prefix: str = SCENE_CUT_PREFIX
    """Goes before the prompt of the first block of each shot but the first."""
    max_blocks_per_shot: Annotated[int, Range(at_least=0)] = 0
    """After this many blocks of one shot, skip a second of it and call that a cut; 0 never does."""
    min_blocks: Annotated[int, Range(at_least=1)] = 1
    """Samples with fewer blocks are rejected. Those short of --frames are padded, and the padding has no loss."""
    encode_on_the_fly: bool = False
    """Cache no latents: draw a new start at each visit, and let each process of --sp-size encode its own stretch."""
    sample_frames: Annotated[int | None, Range(at_least=1)] = None
    """The length of sample videos, rounded up to whole blocks. Default: twice --frames."""

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.block_frames, self.independent_first_frame)

    def sizes(self, spec: Spec) -> tuple[int, ...]:
        """The blocks of a training clip."""
        return self.blocks.covering(self.clip_size(spec)[0], spec)

    def check(self, spec: Spec) -> None:
        folder = self.prompts is not None and Path(self.prompts).is_dir()
        DataConfig.check(replace(self, prompts=None) if folder else self, spec)
        frames, sizes = self.clip_size(spec)[0], self.sizes(spec)
        if frames != video_frames(sum(sizes), spec):
            near = [str(video_frames(sum(some), spec)) for some in (sizes[:-1], sizes) if some]
            raise UserError(
                f"--frames {frames} is not a whole number of blocks of {self.block_frames} latent frames. "
                f"Use {' or '.join(near)}, or another --block-frames."
            )
        if self.min_blocks > len(sizes):
            raise UserError(f"--min-blocks is {self.min_blocks}, but --frames {frames} has {len(sizes)}. Lower it.")
        if self.start_image and frames == 1:
            raise UserError("With --start-image, a clip of one frame leaves nothing to learn. Raise --frames.")
        if self.buckets:
            raise UserError("A causal run trains at one size, and cuts long clips into windows anyway. Drop --buckets.")


class ShotSegment(NamedTuple):
    """An unbroken stretch of one shot."""

    shot: int
    start: int
    frames: int
    blocks: int


@dataclass(frozen=True)
class Cutter:
    """Cuts one scene. Frames are the source's: video frames, or latent frames if the shots are latents."""

    lengths: Sequence[int]
    """Of each shot."""
    needs: Sequence[int]
    """The frames that each block takes."""
    most: int = 0
    """Blocks in one take, if there is a limit."""
    skip: int = 0
    """The frames left out after a take that reaches the limit."""

    def walk(self, shot: int = 0, start: int = 0) -> tuple[ShotSegment, ...]:
        """Fill as many blocks as possible from here on. A block never spans two shots: a short rest is dropped."""
        takes, block = [], 0
        while block < len(self.needs) and shot < len(self.lengths):
            ends = list(itertools.accumulate(self.needs[block : block + self.most if self.most else None]))
            if count := bisect.bisect_right(ends, self.lengths[shot] - start):
                takes.append(ShotSegment(shot, start, ends[count - 1], count))
                block += count
            if count and count == self.most:
                start += ends[-1] + self.skip
            else:
                shot, start = shot + 1, 0
        return tuple(takes)

    def fills(self, takes: Sequence[ShotSegment]) -> bool:
        return sum(take.blocks for take in takes) == len(self.needs)

    def windows(self) -> list[tuple[ShotSegment, ...]]:
        """Back to back from the scene's start. Only the first may be short."""
        found = [self.walk()]
        while self.fills(found[-1]):
            last = found[-1][-1]
            found.append(self.walk(last.shot, last.start + last.frames))
        return found[:-1] or found

    def anywhere(self, draw: float) -> tuple[ShotSegment, ...]:
        """From one of the starts that fill all blocks, chosen by `draw` in [0, 1); failing that, from the first."""

        def starts(shot: int) -> int:
            frames = range(self.lengths[shot] - self.needs[0] + 1)
            return bisect.bisect_left(frames, True, key=lambda start: not self.fills(self.walk(shot, start)))

        ends = list(itertools.accumulate(map(starts, range(len(self.lengths))), initial=0))
        place = int(draw * ends[-1])
        shot = bisect.bisect_right(ends, place) - 1
        takes = self.walk(shot, place - ends[shot])
        return takes if self.fills(takes) else self.walk()


def share_out(wishes: Sequence[int | None], blocks: int) -> list[int]:
    """Each shot's blocks: what it asks for, or an even part of the rest. The last one takes what is still left."""
    rest, open_shots = max(0, blocks - sum(filter(None, wishes))), sum(not wish for wish in wishes)
    parts = iter(-(-(rest - n) // open_shots) for n in range(open_shots))
    ends = [min(blocks, end) for end in itertools.accumulate(wish or next(parts) for wish in wishes)]
    return [stop - start for start, stop in itertools.pairwise([0, *ends[:-1], blocks])]


def block_captions(shots: Sequence[tuple[str, int]], blocks: int, prefix: str) -> tuple[list[str], frozenset[int]]:
    """Each block's caption from (caption, blocks) pairs, and the blocks that follow a cut. Padding repeats the last."""
    captions: list[str] = []
    cuts = set()
    shots = [shot for shot in shots if shot[1]]
    for caption, count in shots:
        if captions:
            cuts.add(len(captions))
        captions += [prefix + caption if captions else caption, *[caption] * (count - 1)]
    return captions + [shots[-1][0]] * (blocks - len(captions)), frozenset(cuts)


def halo_window(first: int, stop: int, halo: int, scale: int) -> range:
    """The video frames whose encoding ends with the whole clip's latent frames `first` to `stop`.

    A causal VAE takes its first frame for a whole latent frame, so a window inside the clip starts one frame early.
    """
    return range(scale * max(0, first - halo - 1), scale * (stop - 1) + 1)
