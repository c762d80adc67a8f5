"""LTX-2's sampler: Euler steps on video and audio together, with three kinds of guidance."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers.pipelines.ltx2.pipeline_ltx2 import rescale_noise_cfg
from torch import Tensor, nn

from reeltune.common.memory import devices
from reeltune.common.models import pipeline
from reeltune.common.models.ltx2.encoder import Vae
from reeltune.common.models.ltx2.sound import AudioVae
from reeltune.common.models.ltx2.spec import Ltx2Spec
from reeltune.common.models.sound import VideoWithSound
from reeltune.common.models.spec import Tensors
from reeltune.common.weights import hub

SKIPPED_BLOCK = 28
"""The block whose self-attention spatio-temporal guidance (Hyung et al.) leaves out."""
AUDIO_GUIDANCE = 3
"""The audio is steered this many times as far from the negative prompt as the video: a scale of 7 where that has 3."""
RESCALE = 0.7
"""How far a guided prediction is brought back to the spread of the unguided one."""


class Latents(NamedTuple):
    """A sample before decoding, or its starting noise."""

    video: Tensor
    audio: Tensor


class Sampler(pipeline.BaseSampler):
    """Samples as diffusers' LTX-2 pipelines do by default. A guidance scale of 1 turns all guidance off."""

    spec: Ltx2Spec

    def __init__(self, spec: Ltx2Spec, dit: nn.Module) -> None:
        super().__init__(spec, dit, Vae)

    def draw_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Latents:
        """The video's noise and then the audio's, in the order and layout in which the stock pipeline draws them."""
        video, spec = super().draw_noise(shape, generator), self.spec
        audio_shape = shape[0], spec.audio_channels, spec.audio_shape(shape[2])[0], spec.audio_bands
        return Latents(video, super().draw_noise(audio_shape, generator).transpose(1, 2).flatten(2))

    def denoise(
        self, noise: Latents, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None
    ) -> Latents:
        """Run the Euler steps. A `first_frame` stays as it is, at noise level 0."""
        video, audio = noise
        batch, _, frames = video.shape[:3]
        moving = video.new_ones(1)
        if "first_frame" in conditioning:
            video = torch.cat([conditioning["first_frame"], video[:, :, 1:]], 2)
            moving = (torch.arange(frames, device=self.device) > 0).float()
        negative = {name: x.to(self.device).expand(batch, *x.shape[1:]) for name, x in negative.items()}
        scale = self.spec.guidance if guidance is None else guidance

        for sigma, next_sigma in pairwise(self._sigmas(steps, video[0, 0].numel())):
            clean = self._predict(Latents(video, audio), sigma, moving, conditioning, negative, scale)
            share = 1 - next_sigma / sigma
            video, audio = video.lerp(clean.video, share * moving.view(-1, 1, 1)), audio.lerp(clean.audio, share)
            pipeline.step_done()
        return Latents(video, audio)

    def decode(self, latents: Any) -> Any:
        """Decode one sample's `Latents` to a `VideoWithSound`."""
        frames, audio_vae = super().decode(latents.video), AudioVae(self.spec, self.device)
        with devices.freeing(audio_vae.model), torch.autocast(self.device.type, enabled=False):
            return VideoWithSound(frames, *audio_vae.decode(latents.audio[0]))

    def _predict(
        self, noisy: Latents, sigma: float, moving: Tensor, conditioning: Tensors, negative: Tensors, scale: float
    ) -> Latents:
        """The clean latents, steered away from what weaker passes predict."""
        level = (sigma * moving).expand(len(noisy.video), -1)
        sound = {"audio": noisy.audio, "audio_sigma": level[:, -1]}

        def clean(conditioning: Tensors, **options: Any) -> list[Tensor]:
            velocities = self.dit(noisy.video, level, conditioning | sound, **options)
            return [x - sigma * velocity for x, velocity in zip(noisy, velocities, strict=True)]

        plain = clean(conditioning)
        if scale <= 1:
            return Latents(*plain)
        weaker = [  # each with its weights for the video and the audio
            (clean(conditioning | negative), (scale - 1, AUDIO_GUIDANCE * (scale - 1))),
            (clean(conditioning, isolated=True), (scale - 1, scale - 1)),
        ]
        if self.spec.config.get("perturbed_attn") and self.spec.config["num_layers"] > SKIPPED_BLOCK:
            weaker.append((clean(conditioning, skip_attention=(SKIPPED_BLOCK,)), (1, 1)))
        guided = [x + sum(weights[i] * (x - other[i]) for other, weights in weaker) for i, x in enumerate(plain)]
        return Latents(*(rescale_noise_cfg(x, unguided, RESCALE) for x, unguided in zip(guided, plain, strict=True)))

    def _sigmas(self, steps: int, tokens: int) -> list[float]:
        """The scheduler's noise levels. Its shift grows with the number of tokens, unless the spec has its own."""
        scheduler = hub.load_scheduler(self.spec, shift=self.spec.shift)
        config = scheduler.config
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        mu = config.base_shift + slope * (tokens - config.base_image_seq_len)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
        return scheduler.sigmas.tolist() if steps > 1 else [1.0, 0.0]  # it cannot stretch a single step
