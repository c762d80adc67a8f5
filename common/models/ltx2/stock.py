"""LTX-2 through stock diffusers, for --verify."""

from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
from PIL import Image
from torch import Tensor

from reeltune.common import rng
from reeltune.common.memory import devices
from reeltune.common.models.ltx2 import encoder
from reeltune.common.models.ltx2.spec import Ltx2Spec
from reeltune.common.models.spec import Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.weights import hub, lora_files

_COMPONENTS = ("scheduler", "vae", "audio_vae", "text_encoder", "tokenizer", "connectors", "transformer", "vocoder")
_AUDIO_SIGMA = 0.4
_FRAMES = 9  # the VAE is causal, so the first frames' latents do not depend on the others


class Ltx2Stock(Stock):
    """The cached audio latents are not compared: no stock pipeline encodes a waveform."""

    spec: Ltx2Spec
    lora_files = (lora_files.DIFFUSERS_FILE, lora_files.COMFYUI_FILE)

    def inputs(self, encoded: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """A silent clip gets noise for its audio, so that all layers run."""
        latents, sigma, conditioning = super().inputs(encoded)
        noise = torch.randn(1, *self.spec.audio_shape(latents.shape[2]), generator=rng.generator("verify audio"))
        audio = conditioning.get("audio", noise)[:, : noise.shape[1]].lerp(noise, _AUDIO_SIGMA)
        return latents, sigma, conditioning | {"audio": audio, "audio_sigma": torch.tensor([_AUDIO_SIGMA])}

    def velocity(self, transformer: Callable[..., Any], latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Any:
        frames, height, width = latents.shape[2:]
        times = 1000 * sigma, 1000 * conditioning["audio_sigma"]
        video, audio = transformer(
            diffusers.LTX2Pipeline._pack_latents(latents),
            *(conditioning[name] for name in ("audio", "text", "audio_text")),
            *times,
            *times,
            num_frames=frames,
            height=height,
            width=width,
            fps=self.spec.fps,
            audio_num_frames=conditioning["audio"].shape[1],
            use_cross_timestep=self.model.config.cross_attn_mod,
            return_dict=False,
        )
        return diffusers.LTX2Pipeline._unpack_latents(video, frames, height, width), audio

    def text(self, caption: str, device: torch.device) -> Tensors:
        tokenizer = hub.load_tokenizer(self.spec)
        options = {"max_sequence_length": min(encoder.TEXT_TOKENS, tokenizer.model_max_length), "device": device}
        with encoder.text_models(self.spec, device) as (gemma, connectors):
            pipeline = self._pipeline(text_encoder=gemma, tokenizer=tokenizer)
            hidden, mask, _, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False, **options)
            text, audio_text, _ = connectors(hidden, mask)
        return {"text": text[0], "audio_text": audio_text[0]}

    def latents(self, media: Tensors, device: torch.device) -> Iterator[Tensors]:
        vae = hub.load_component(diffusers.AutoencoderKLLTX2Video, self.spec, "vae", encoder.encoder_dtype(device))
        with devices.freeing(vae.to(device)):
            pipeline, frames = self._pipeline(vae=vae), [Image.fromarray(x.numpy()) for x in media["video"][:_FRAMES]]
            pixels = pipeline.video_processor.preprocess_video(frames, *media["video"].shape[1:3]).to(device, vae.dtype)
            for vae.use_tiling in (False, True):
                raw = vae.encode(pixels).latent_dist.mode().float()
                statistics = vae.latents_mean, vae.latents_std, vae.config.scaling_factor
                yield {"latents": pipeline._normalize_latents(raw, *statistics)[0]}

    def _pipeline(self, **components: Any) -> Any:
        return diffusers.LTX2Pipeline(**dict.fromkeys(_COMPONENTS) | components)
