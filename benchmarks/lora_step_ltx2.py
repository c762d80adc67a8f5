"""LTX-2's part of `benchmarks.lora_step`: the released architectures, and a step on both streams."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.models import ltx2
from reeltune.common.models.ltx2.encoder import TEXT_TOKENS

_FROM_2_3 = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
VERSIONS: dict[str, dict[str, Any]] = {"2": {"rope_type": "split"}}
VERSIONS["2.3"] = VERSIONS["2"] | dict.fromkeys(_FROM_2_3, True) | {"use_prompt_embeddings": False}
VERSIONS["2.5"] = VERSIONS["2.3"] | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
"""Where each release's transformer differs from the defaults of diffusers' class."""


def write_configs(version: str, folder: Path) -> Path:
    """A pipeline folder without weights: enough to read its spec."""
    with torch.device("meta"):
        parts = {
            "transformer": diffusers.LTX2VideoTransformer3DModel(**VERSIONS[version]),
            "vae": diffusers.AutoencoderKLLTX2Video(temporal_compression_ratio=8, spatial_compression_ratio=32),
            "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        }
    for component, part in parts.items():
        part.save_config(folder / component)
    index = {component: ["diffusers", type(part).__name__] for component, part in parts.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "LTX2Pipeline", **index}))
    return folder


class BothStreams:
    """A model as a function from noisy video to its velocity. `audio_loss` then holds the other stream's loss."""

    def __init__(self, model: Any, spec: Any, latent_frames: int, device: torch.device) -> None:
        self.model, self.fps, config = model, spec.fps, spec.config
        generator = torch.Generator(device).manual_seed(1)
        self.audio, self.target = torch.randn(
            2, 1, *spec.audio_shape(latent_frames), generator=generator, device=device
        )
        own = config["cross_attention_dim"], config["audio_cross_attention_dim"]
        widths = (config["caption_channels"],) * 2 if config["use_prompt_embeddings"] else own
        self.texts = [torch.randn(1, TEXT_TOKENS, n, generator=generator, device=device).bfloat16() for n in widths]

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        if isinstance(self.model, ltx2.Ltx2Transformer):
            conditioning = dict(zip(("text", "audio_text"), self.texts, strict=True))
            video, audio = self.model(x, sigma, conditioning, audio=self.audio, audio_sigma=sigma / 2)
        else:
            video, audio = self._stock(x, 1000 * sigma)
        self.audio_loss = F.mse_loss(audio.float(), self.target)
        return video

    def _stock(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """With one timestep for the clip and no text mask, which is the fastest way to call it."""
        sizes = dict(zip(("num_frames", "height", "width"), x.shape[2:], strict=True))
        options = {"audio_num_frames": self.audio.shape[1], "use_cross_timestep": self.model.config.cross_attn_mod}
        streams = x.flatten(2).mT.bfloat16(), self.audio.bfloat16()
        with torch.autocast(x.device.type, torch.bfloat16):
            out = self.model(*streams, *self.texts, time, time / 2, time, time / 2, fps=self.fps, **sizes, **options)
        return out.sample.mT.reshape(x.shape), out.audio_sample
