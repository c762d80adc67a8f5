"""LTX-2's path between waveforms and audio latents: a log-mel spectrogram, the audio VAE and the vocoder."""

from functools import cache
from typing import Any

import torch
from diffusers import AutoencoderKLLTX2Audio
from torch import Tensor

from reeltune.common.memory import devices
from reeltune.common.models.ltx2.spec import Ltx2Spec
from reeltune.common.weights import hub

_FFT_SIZE = 1024
_FLOOR = 1e-5


def log_mel(sound: Tensor, rate: int, hop: int, bands: int) -> Tensor:
    """The magnitude spectrogram [channels, frames, bands] of [channels, samples], on Slaney's mel scale."""
    window = torch.hann_window(_FFT_SIZE, device=sound.device)
    spectrum = torch.stft(sound, _FFT_SIZE, hop, window=window, pad_mode="reflect", return_complex=True).abs()
    return (spectrum.mT @ mel_filters(rate, bands).to(sound.device)).clamp(min=_FLOOR).log()


@cache
def mel_filters(rate: int, bands: int) -> Tensor:
    """The mel filter bank [frequencies, bands]."""
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(_FFT_SIZE // 2 + 1, bands, 0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters).float()


class AudioVae:
    """The audio VAE in fp32, as a codec between stereo sound and normalised latents. Making one loads its weights."""

    def __init__(self, spec: Ltx2Spec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.model = hub.load_component(AutoencoderKLLTX2Audio, spec, "audio_vae", torch.float32).to(device)

    @torch.no_grad()
    def encode(self, sound: Tensor, tokens: int) -> Tensor:
        """Encode [2, samples] to [tokens, channels]. The VAE is causal, so a token too many can be cut off."""
        vae, config = self.model, self.model.config
        mel = log_mel(sound.to(self.device), config.sample_rate, config.mel_hop_length, config.mel_bins)
        latents = vae.encode(mel[None]).latent_dist.mode()[0].transpose(0, 1).flatten(1)
        return (latents[:tokens] - vae.latents_mean) / vae.latents_std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> tuple[Tensor, int]:
        """Decode [tokens, channels] to fp32 [2, samples] on the CPU, and the vocoder's sample rate."""
        import diffusers.pipelines.ltx2 as vocoders

        raw = latents.to(self.device) * self.model.latents_std + self.model.latents_mean
        mel = self.model.decode(raw.unflatten(1, (-1, self.spec.audio_bands)).transpose(0, 1)[None]).sample
        name = hub.read_config(self.spec, "vocoder")["_class_name"]  # from 2.3, one with bandwidth extension
        vocoder: Any = hub.load_component(getattr(vocoders, name), self.spec, "vocoder", torch.float32)
        with devices.freeing(vocoder):
            return vocoder.to(self.device)(mel)[0].clamp(-1, 1).cpu(), vocoder.config.output_sampling_rate
