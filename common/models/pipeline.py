"""Base classes for the parts of a pipeline around the transformer: the VAE wrapper and the sampler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console, schedulers
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub

_step_callbacks: list[Callable[[], object]] = []


class NotFinite(UserError):
    """A sample holds NaN or infinity, and would be written as a black video."""


class BaseVae:
    """A diffusers VAE, as a codec between uint8 frames and normalised latents. Making one loads its weights.

    A family implements `encode_pixels` and `decode_latents`, which work on a batch.
    """

    def __init__(self, model_class: Any, spec: Spec, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = device, dtype
        self.model = hub.load_component(model_class, spec, "vae", dtype).to(device)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Encode [batch, 3, frames, height, width] in [-1, 1] to normalised latents."""
        raise NotImplementedError

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode normalised fp32 latents to [batch, 3, frames, height, width] in [-1, 1]."""
        raise NotImplementedError

    @torch.no_grad()
    def encode(self, frames: Tensor, pad_to: int = 0) -> Tensor:
        """Encode uint8 [frames, height, width, 3] to fp32 [channels, frames, height, width], on the device.

        Mid-grey frames are appended until there are `pad_to`.
        """
        pixels = to_pixels(frames, self.device)
        if pad_to > len(frames):
            pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, pad_to - len(frames)))
        return self.encode_pixels(pixels[None].to(self.dtype))[0].float()

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3], on the CPU."""
        check_finite(latents)
        pixels = self.decode_latents(latents.reshape(1, *latents.shape[-4:]).to(self.device))[0]
        check_finite(pixels)
        return to_frames(pixels)


class BaseSampler:
    """What samplers share: the starting noise, the defaults, and decoding. A family implements `denoise`."""

    def __init__(self, spec: Spec, dit: Callable[..., Tensor], vae: Callable[[Any, torch.device], BaseVae]) -> None:
        self.spec, self.dit, self._load_vae = spec, dit, vae
        self.device = devices.in_use()

    @torch.no_grad()
    def __call__(
        self,
        conditioning: Tensors,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """Sample latents [batch, *latent_shape]. `negative` replaces the caption in guidance's unconditional pass."""
        conditioning = {  # reading the lengths from a GPU would stall every step
            name: value.cpu() if name == "text_lengths" else value.to(self.device)
            for name, value in conditioning.items()
        }
        batch = len(next(iter(conditioning.values())))
        noise = self.draw_noise((batch, *latent_shape[-4:]), generator)
        steps = steps or self.spec.sample_steps
        with console.progress("sampling", steps) as advance, after_each_step(advance):
            return self.denoise(noise, conditioning, negative, steps, guidance)

    def draw_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Any:
        """The noise that `denoise` starts from, for video latents of this shape. A model with sound adds its own."""
        return torch.randn(shape, generator=generator).to(self.device)

    def denoise(self, noise: Any, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None) -> Any:
        """Run the denoising loop. `guidance` is None for the model's own scale."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3]. The VAE is loaded for the call, then freed."""
        vae = self._load_vae(self.spec, self.device)
        if torch.is_autocast_enabled(self.device.type):
            _to_autocast_dtype(vae.model, self.device)
        with devices.freeing(vae.model):
            return vae.decode(latents)

    def preview(self, latents: Tensor) -> Tensor:
        """`decode` in bf16, which is faster, for the samples of a run that trains in bf16."""
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.decode(latents)


@contextmanager
def after_each_step(callback: Callable[[], object]) -> Iterator[None]:
    """Inside, samplers call `callback` once for each denoising step. It may raise, to abandon the sample."""
    _step_callbacks.append(callback)
    try:
        yield
    finally:
        _step_callbacks.pop()


def step_done() -> None:
    """Report one denoising step. `guided_velocity` does; a sampler that works without it calls this itself."""
    for callback in _step_callbacks:
        callback()


def guided_velocity(
    dit: Callable[..., Tensor], conditioning: Tensors, negative: Tensors, scale: float
) -> schedulers.Predictor:
    """A transformer under classifier-free guidance, in the form that the denoising loops call."""
    velocity = schedulers.guided(dit, conditioning, negative, scale)

    def predict(latents: Tensor, sigma: float) -> Tensor:
        prediction = velocity(latents, schedulers.batch_sigma(latents, sigma))
        step_done()
        return prediction

    return predict


def check_finite(sample: Tensor) -> None:
    """Refuse a sample's latents or pixels if any is NaN or infinite."""
    if not all(extreme.isfinite() for extreme in (sample.min(), sample.max())):  # allocates no mask of its size
        raise NotFinite(
            "The sample is not finite, so the weights have probably diverged in training. Take an earlier step from "
            "the run's checkpoints/, or train with a lower --lr."
        )


def to_pixels(frames: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 [frames, height, width, 3] to fp32 [3, frames, height, width] in [-1, 1]."""
    return frames.to(device, non_blocking=True).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)


def to_frames(pixels: Tensor) -> Tensor:
    """The inverse of `to_pixels`, with the result on the CPU. It may overwrite `pixels`."""
    return pixels.float().clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().permute(1, 2, 3, 0).contiguous().cpu()


def check_embeddings(table: Tensor, folder: Path) -> None:
    """Refuse a text encoder whose embedding table is all zeros, which would encode every caption alike."""
    if not table.any():
        raise UserError(f"The embedding table in {folder} is all zeros. Download it again.")


def _to_autocast_dtype(vae: torch.nn.Module, device: torch.device) -> None:
    """Cast a VAE once instead of at each call, with its convolutions in the layout that cuDNN's bf16 kernels use."""
    for weight in vae.parameters():
        weight.data = weight.data.to(torch.get_autocast_dtype(device.type))
        if weight.ndim == 5:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last_3d)
