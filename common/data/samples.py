"""What a slot of a batch is filled with: a window of a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from reeltune.common.data import cache
from reeltune.common.data.jobs import Excerpt, Job, Size
from reeltune.common.data.media import latents
from reeltune.common.data.rows import MediaInfo, Row

_TRAINING_SAMPLES_EVALUATED = 8


class Bucket(NamedTuple):
    """Samples can share a batch if they agree in all of this."""

    frames: int
    height: int
    width: int
    media: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}" + "".join(f" + {name}" for name in self.media)


@dataclass(frozen=True, slots=True)
class Sample:
    row: Row
    bucket: Bucket
    media: dict[str, MediaInfo]
    key: str
    """A hash of all that decides its latents."""
    start: int = 0
    """The window's first frame, at the model's frame rate."""
    entry: str | None = None
    """Where the result of `job` is cached. None for precomputed latents and for a bare prompt."""

    @property
    def name(self) -> str:
        return f"{self.row.name} from frame {self.start}" if self.start else self.row.name

    @property
    def rows(self) -> tuple[Row, ...]:
        """All that share its fate."""
        return (self.row,)

    @property
    def content(self) -> str:
        """Equal for the windows and the copies of one clip."""
        return next(iter(self.media.values())).digest if self.media else cache.key(self.row.captions)

    @property
    def job(self) -> Job:
        return Excerpt(self.media, self.bucket.size, self.start)

    def precomputed(self) -> np.ndarray:
        [seen] = self.media.values()
        return latents.load(seen.media)


S = TypeVar("S", bound=Sample)


def fingerprint(samples: Sequence[Sample]) -> str:
    """Changes when the training samples do, and not when they are moved or stored in another layout."""
    return cache.key([(s.key, s.row.captions, s.row.repeats) for s in samples if not s.row.held_out])


def spread(samples: Sequence[S], count: int) -> list[S]:
    """At most `count` samples, evenly spaced."""
    count = min(count, len(samples))
    return [samples[n * len(samples) // count] for n in range(count)]


def evaluated(samples: Sequence[S]) -> list[S]:
    """Those that the fixed-noise loss is taken on."""
    return [sample for sample in samples if sample.row.held_out] or spread(samples, _TRAINING_SAMPLES_EVALUATED)
