"""LTX-2's `Spec`, read from a pipeline's configs."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKLLTX2Audio, AutoencoderKLLTX2Video

from reeltune import ASSETS
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.weights import hub

CLASS_NAME = "LTX2VideoTransformer3DModel"
_RELEASED = {"fps": 24, "height": 512, "width": 768, "frames": 121, "sample_steps": 30, "guidance": 3.0, "defaults": {}}
# What every release has and our forward pass assumes, each with the class's default.
_ASSUMED = {
    "rope_type": ("split", "interleaved"),
    "patch_size": (1, 1),
    "patch_size_t": (1, 1),
    "activation_fn": ("gelu-approximate", "gelu-approximate"),
    "norm_elementwise_affine": (False, False),
}


@dataclass(frozen=True, kw_only=True)
class Ltx2Spec(Spec):
    """An LTX-2 pipeline. Its audio latents are [tokens, channels * bands], as the transformer takes them."""

    audio_channels: int
    audio_bands: int
    audio_tokens_per_second: float

    def audio_shape(self, latent_frames: int) -> tuple[int, int]:
        """The shape of the audio latents that go with this many latent frames."""
        seconds = ((latent_frames - 1) * self.temporal_scale + 1) / self.fps
        return max(1, round(seconds * self.audio_tokens_per_second)), self.audio_channels * self.audio_bands


def read_spec(model: str | None, base_model: str | None = None, start_image: bool = False) -> Ltx2Spec:
    """Describe the LTX-2 pipeline that --model names, or the bundled toy. Every version can take a start image."""
    if base_model:
        raise UserError("LTX-2 is read from a whole diffusers pipeline, not a single file. Leave out --base-model.")
    model = model or str(ASSETS / "toy-ltx2")
    pipeline = hub.locate(model, None)
    if not (transformers := pipeline.transformers(CLASS_NAME)):
        raise UserError(
            f"{model} is a {pipeline.model_index.get('_class_name')}, not an LTX-2 model. "
            "Pick another model, or the recipe for its family (recipes/wan_lora.py for Wan)."
        )
    config = hub.read_config(pipeline, "transformer")
    for key, (assumed, default) in _ASSUMED.items():
        if (found := config.get(key, default)) != assumed:
            raise UserError(f"{model} has {key}={found!r}, and only {assumed!r} is supported. Use a released LTX-2.")
    with torch.device("meta"):
        vae: Any = AutoencoderKLLTX2Video.from_config(hub.read_config(pipeline, "vae"))
        audio: Any = AutoencoderKLLTX2Audio.from_config(hub.read_config(pipeline, "audio_vae"))
    solver = hub.read_json(pipeline.folder / "scheduler" / "scheduler_config.json")
    settings: dict[str, Any] = _RELEASED | {"shift": solver.get("shift", 1.0)} | hub.read_hints(pipeline.folder)
    rate = audio.config.sample_rate
    return Ltx2Spec(
        family="ltx2",
        folder=pipeline.folder,
        hub_id=pipeline.hub_id,
        config=config,
        transformers=transformers,
        identity=pipeline.hub_id or hub.fingerprint(*transformers.values()),
        needs_image=start_image,
        latent_channels=vae.config.latent_channels,
        spatial_scale=vae.spatial_compression_ratio,
        size_multiple=vae.spatial_compression_ratio,
        temporal_scale=vae.temporal_compression_ratio,
        audio_rate=rate,
        audio_channels=audio.config.latent_channels,
        audio_bands=audio.config.mel_bins // audio.mel_compression_ratio,
        audio_tokens_per_second=rate / audio.config.mel_hop_length / audio.temporal_compression_ratio,
        **settings,
    )
