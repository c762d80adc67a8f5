"""What the rest of the project may know about a model without knowing its family or loading its weights."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    """`wan` or `hunyuan`."""
    folder: Path
    """The local diffusers pipeline folder. A Hub model's weights may not be in it yet: see `sources.fetch`."""
    hub_id: str | None
    config: Mapping[str, Any]
    """The transformer's diffusers config."""
    transformers: Mapping[str, Path]
    """Where each transformer's weights are (a folder or one file), by diffusers component name."""
    identity: str
    """Equal for the same model wherever it is stored; a resume under another identity is refused."""
    needs_image: bool
    """Whether a sample needs a start image."""
    latent_channels: int
    spatial_scale: int
    """Pixels per latent, along height and width."""
    size_multiple: int
    """Height and width are multiples of this."""
    temporal_scale: int
    """A clip has `temporal_scale * n + 1` frames."""
    fps: int
    height: int
    width: int
    frames: int
    shift: float
    sample_steps: int
    guidance: float
    defaults: Mapping[str, Any]
    """Flag defaults that the model folder suggests, from its optional `reeltune.json`."""

    stream_decoder_bytes: ClassVar[int] = 0
    """What decoding a causal stream takes on a GPU, for each pixel of a frame. It cannot work in tiles."""

    def is_on_hub(self, component: str) -> bool:
        """Whether opening that transformer's weights may start a download."""
        return bool(self.hub_id) and self.transformers[component] == self.folder / component

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        scale = self.spatial_scale
        return self.latent_channels, (frames - 1) // self.temporal_scale + 1, height // scale, width // scale


class Encoder(Protocol):
    """A family's VAE and text encoders. Making one loads nothing; each `with` block loads, then frees, one of them."""

    @property
    def spec(self) -> Spec: ...

    text_identity: str
    video_identity: str
    """Change whenever the same input would encode differently."""
    required_media: tuple[str, ...]
    optional_media: tuple[str, ...]
    """Columns beside `video` that the model takes, such as `control_video` and `reference_image`."""

    def text(self, device: torch.device) -> AbstractContextManager[Callable[[list[str]], list[Tensors]]]:
        """Captions to `text` [real tokens, width], without padding, and any fixed-size extras such as `pooled`."""

    def video(self, device: torch.device) -> AbstractContextManager[Callable[[Tensors], Tensors]]:
        """Media by column, each uint8 [frames, height, width, 3], to tensors on `device`.

        With `video`, the result has `latents` (normalised fp32 [channels, frames, height, width]) and the model's
        conditioning. For a sample, pass `image` (one frame) and `frames` (a scalar) instead of `video`, or
        only `frames` beside other media: the result is the conditioning alone.
        """

    def normalise(self, latents: Tensor) -> Tensor:
        """The VAE's raw posterior mean [channels, frames, height, width] as `video` would have returned it."""
