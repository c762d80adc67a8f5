"""The block arithmetic of multi-shot clips: which frames of which shots fill the blocks, and with which captions."""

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
    """How a causal model divides a clip into blocks, the units that it generates at once."""

    frames: int
    """Latent frames a block."""
    lone_first: bool = False
    """Whether the clip's first latent frame is a block of its own."""

    def covering(self, frames: int, spec: Spec) -> tuple[int, ...]:
        """The sizes of the fewest blocks that decode to at least `frames` video frames."""
        latents = -(-(frames - 1) // spec.temporal_scale) + 1
        return (1,) * self.lone_first + (self.frames,) * -(-(latents - self.lone_first) // self.frames)


def video_frames(latent_frames: int, spec: Spec) -> int:
    """How many video frames that many latent frames decode to."""
    return spec.temporal_scale * (latent_frames - 1) + 1


@dataclass(frozen=True)
class ShotConfig(DataConfig):
    """The data flags of a causal run."""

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
    """Cache no latents: draw a new start at each visit, and let each process of --sp-size encode its own part."""
    sample_frames: Annotated[int | None, Range(at_least=1)] = None
    """The length of sample videos, rounded up to whole blocks. Default: twice --frames."""

    @property
    def blocks(self) -> Blocks:
        """The block layout that the flags ask for."""
        return Blocks(self.block_frames, self.independent_first_frame)

    def sizes(self, spec: Spec) -> tuple[int, ...]:
        """The latent frames of each block of a training clip."""
        return self.blocks.covering(self.clip_size(spec)[0], spec)

    def check(self, spec: Spec) -> None:
        """Check the flags without opening the data. Here --prompts may be a folder too."""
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
        for source in self.source_list():
            if (own := self.resolve(source, spec)).size != self.clip_size(spec) or own.buckets:
                raise UserError(f"A causal run trains at one size, and {source.path} sets its own. Leave that out.")


class ShotSegment(NamedTuple):
    """Consecutive frames of one shot, and the number of blocks that they fill."""

    shot: int
    start: int
    frames: int
    blocks: int


@dataclass(frozen=True)
class SceneCutter:
    """Cuts a scene into windows of blocks. It counts video frames, or latent frames if the shots are latents."""

    lengths: Sequence[int]
    """The frames of each shot."""
    block_lengths: Sequence[int]
    """The frames that each block takes."""
    max_blocks: int = 0
    """The most blocks in one segment; 0 for no limit."""
    skip: int = 0
    """The frames left out after a segment that reaches the limit."""

    def window_from(self, shot: int = 0, start: int = 0) -> tuple[ShotSegment, ...]:
        """Fill as many blocks as possible from here on. A block never spans two shots: a remainder is dropped."""
        segments, block = [], 0
        while block < len(self.block_lengths) and shot < len(self.lengths):
            stop = block + self.max_blocks if self.max_blocks else None
            ends = list(itertools.accumulate(self.block_lengths[block:stop]))
            if count := bisect.bisect_right(ends, self.lengths[shot] - start):
                segments.append(ShotSegment(shot, start, ends[count - 1], count))
                block += count
            if count and count == self.max_blocks:
                start += ends[-1] + self.skip
            else:
                shot, start = shot + 1, 0
        return tuple(segments)

    def fills(self, segments: Sequence[ShotSegment]) -> bool:
        """Whether a window fills all the blocks."""
        return sum(segment.blocks for segment in segments) == len(self.block_lengths)

    def windows(self) -> list[tuple[ShotSegment, ...]]:
        """Back-to-back windows from the scene's start. Only the first may be short."""
        found = [self.window_from()]
        while self.fills(found[-1]):
            last = found[-1][-1]
            found.append(self.window_from(last.shot, last.start + last.frames))
        return found[:-1] or found

    def random_window(self, draw: float) -> tuple[ShotSegment, ...]:
        """One of the windows that fill all blocks, chosen by `draw` in [0, 1); failing that, the first window."""

        def count_starts(shot: int) -> int:
            frames = range(self.lengths[shot] - self.block_lengths[0] + 1)
            return bisect.bisect_left(frames, True, key=lambda start: not self.fills(self.window_from(shot, start)))

        ends = list(itertools.accumulate(map(count_starts, range(len(self.lengths))), initial=0))
        index = int(draw * ends[-1])
        shot = bisect.bisect_right(ends, index) - 1
        segments = self.window_from(shot, index - ends[shot])
        return segments if self.fills(segments) else self.window_from()


def allocate_blocks(durations: Sequence[int | None], blocks: int) -> list[int]:
    """Divide the blocks among shots: each gets its duration, or an even part of the rest. The last gets any left."""
    rest, open_shots = max(0, blocks - sum(filter(None, durations))), sum(not duration for duration in durations)
    parts = iter(-(-(rest - n) // open_shots) for n in range(open_shots))
    ends = [min(blocks, end) for end in itertools.accumulate(duration or next(parts) for duration in durations)]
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

    A causal VAE encodes its first frame alone as a latent frame, so a window inside the clip starts one frame early.
    """
    return range(scale * max(0, first - halo - 1), scale * (stop - 1) + 1)
