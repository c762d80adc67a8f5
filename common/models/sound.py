"""Sound as the samplers of models that make it hand it to the video writer."""

from typing import NamedTuple

from torch import Tensor


class VideoWithSound(NamedTuple):
    """A decoded sample. `data.write_video` takes it in place of bare frames."""

    frames: Tensor
    """uint8 [frames, height, width, 3]."""
    sound: Tensor
    """fp32 [channels, samples] in [-1, 1], mono or stereo. It starts with the first frame."""
    rate: int
    """Samples a second."""
