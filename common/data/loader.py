"""What a run needs to know of its data, be it clips or scenes."""

from typing import Protocol


class Loader(Protocol):
    rehearsing: bool
    """While set, every step has the largest batch."""

    @property
    def largest_shape(self) -> tuple[int, ...]:
        """The latents of a micro-batch that memory is planned for. It needs nothing encoded."""

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """The latents that making a sample holds at once, if samples are made."""
