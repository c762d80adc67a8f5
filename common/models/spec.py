"""The interfaces that all model families share: a model's description (`Spec`), its encoder and its sampler."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from reeltune.common.errors import UserError
from reeltune.common.models.user_code import Source
from reeltune.common.weights.component_files import SingleFile

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A model's files, latent geometry and sampling defaults, read from its configs without loading weights."""

    family: str
    """`wan`, `hunyuan`, `ltx2`, or the name of a family outside the package."""
    source: Source | None = None
    """Where an outside family is defined. A run records it for generate.py."""
    folder: Path
    """The local diffusers pipeline folder. A Hub model's weights may not be in it yet: see `hub.fetch`.

    If it has no model_index.json, a --full run exports only `model/transformer/`, without the encoders.
    """
    hub_id: str | None
    config: Mapping[str, Any]
    """The transformer's diffusers config."""
    transformers: Mapping[str, Path]
    """Where each transformer's weights are (a folder or one file), by diffusers component name."""
    single_files: Mapping[str, SingleFile] = field(default_factory=dict)
    """The files of --text-encoder, --vae and --image-encoder, by the component whose weights they replace."""
    identity: str
    """Equal for the same model wherever it is stored. A run refuses to resume with another identity."""
    needs_image: bool
    """Whether a sample needs a start image."""
    needs_last_image: bool = False
    """Whether a sample needs its last frame too."""
    latent_channels: int
    spatial_scale: int
    """Pixels per latent, along height and width."""
    size_multiple: int
    """Height and width are multiples of this."""
    temporal_scale: int
    """A clip has `temporal_scale * n + 1` frames."""
    fps: int
    audio_rate: int = 0
    """Samples a second of the sound that the model trains on; 0 for a silent model.

    With sound, `Encoder.video` also gets `audio`, fp32 [2, samples], and returns its latents under that name.
    """
    height: int
    width: int
    frames: int
    shift: float
    """The timestep shift for sampling."""
    shift_chosen: bool = False
    """Whether `shift` comes from `with_shift`, and so also replaces a scheduler's shift by the number of tokens."""
    sample_steps: int
    guidance: float
    defaults: Mapping[str, Any]
    """Flag defaults that the model folder suggests, from its optional `reeltune.json`."""

    stream_decoder_bytes: ClassVar[int] = 0
    """GPU memory that the streaming VAE decoder takes for each pixel of a frame."""

    def __post_init__(self) -> None:
        if self.source is None and self.family not in ("wan", "hunyuan", "ltx2"):
            raise UserError(
                f"The Spec of {self.family} has no `source`, so generate.py could not sample its runs. In `read_spec`, "
                "pass source=Source.of_class(type(self)), or for a file of functions Source.of_file(__file__)."
            )

    @property
    def name(self) -> str:
        """The model's Hub id, or the name of its folder or file. It shows no local path, so exports can carry it."""
        component, path = next(iter(self.transformers.items()))
        if path == self.folder / component:
            return self.hub_id or self.folder.name
        return path.parent.name if path.is_dir() and len(set(self.transformers.values())) > 1 else path.name

    def is_on_hub(self, component: str) -> bool:
        """Whether opening that transformer's weights may start a download."""
        return bool(self.hub_id) and self.transformers[component] == self.folder / component

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """The [channels, frames, height, width] of a clip's latents."""
        scale = self.spatial_scale
        return self.latent_channels, (frames - 1) // self.temporal_scale + 1, height // scale, width // scale

    def with_shift(self, shift: float) -> Self:
        """This model, sampled with one timestep shift at every size."""
        return replace(self, shift=shift, shift_chosen=True)

    def component_at(self, sigma: float) -> str:
        """The name of the transformer that serves a noise level."""
        return next(iter(self.transformers))

    def lora_subfolder(self, component: str) -> str:
        """The folder under `lora/` for a transformer's files. A model with one transformer needs none."""
        return component if len(self.transformers) > 1 else ""

    def other_expert_named(self, component: str, *names: str) -> str | None:
        """The transformer that these names of a LoRA say it was trained for, if that is not `component`."""
        return None

    def index_entries(self) -> dict[str, Any]:
        """Entries to set in the model_index.json of an exported pipeline."""
        return {}


class Encoder(Protocol):
    """A family's VAE and text encoders. Making one loads nothing; each `with` block loads a model, then frees it."""

    @property
    def spec(self) -> Spec: ...

    text_identity: str
    video_identity: str
    """Cache keys: they change whenever the same input would be encoded differently."""
    required_media: tuple[str, ...]
    optional_media: tuple[str, ...]
    """Columns beside `video` that the model takes, such as `control_video` and `reference_image`."""

    def text(self, device: torch.device) -> AbstractContextManager[Callable[[list[str]], list[Tensors]]]:
        """Load the text encoder, as a function from captions to each one's tensors.

        A tensor named `text` is [tokens, width] without padding: a batch pads it and adds `text_lengths`. Tensors
        with other names must have the same shape for every caption.
        """

    def video(self, device: torch.device) -> AbstractContextManager[Callable[[Tensors], Tensors]]:
        """Load the VAE, as a function from media by column, each uint8 [frames, height, width, 3], to tensors.

        With `video`, the result has `latents` (normalised fp32 [channels, frames, height, width]) and the model's
        conditioning. For a sample, pass `image` (one frame, as is any `last_image`) and `frames` (a scalar) instead of
        `video`, or only `frames` beside other media: the result is the conditioning alone.
        """

    def normalise(self, latents: Tensor) -> Tensor:
        """Normalise the VAE's raw posterior mean [channels, frames, height, width], as `video` does."""


class Sampler(Protocol):
    """A family's denoising loop and VAE decoder."""

    @property
    def device(self) -> torch.device: ...

    def __call__(
        self,
        conditioning: Tensors,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """Sample latents [batch, *latent_shape]. `steps` and `guidance` default to the model's."""

    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3] on the CPU."""
