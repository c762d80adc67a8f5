"""HunyuanVideo through stock diffusers, for --verify."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import convert_hunyuan_video_transformer_to_diffusers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from reeltune.common.memory import devices
from reeltune.common.models.hunyuan.encoder import encoder_dtype
from reeltune.common.models.spec import Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.weights import hub, lora_files

_RELEASED_WIDTH = 3072
_COMPONENTS = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "transformer", "vae", "scheduler")


class HunyuanStock(Stock):
    """diffusers converts Tencent's names, but not ComfyUI's other spellings, and only at the released width."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if model.hidden_size == _RELEASED_WIDTH:
            self.lora_files += (lora_files.COMFYUI_FILE,)

    @property
    def pipeline_class(self) -> Any:
        return diffusers.HunyuanVideoPipeline

    def velocity(self, transformer: Callable[..., Any], latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Any:
        text, guidance = conditioning["text"], torch.full_like(sigma, 1000)
        mask = torch.ones_like(text[..., 0])
        return transformer(latents, 1000 * sigma, text, mask, conditioning["pooled"], guidance).sample

    def convert(self, original: Tensors) -> Tensors:
        return convert_hunyuan_video_transformer_to_diffusers(original)

    def read_lora(self, path: Path) -> Tensors:
        """diffusers' LoRA loader takes no block-diagonal fused layers, so each B goes through its weight converter."""
        if path.name != lora_files.COMFYUI_FILE:
            return super().read_lora(path)
        stored, read = load_file(path), {}
        for key in (key for key in stored if key.endswith(".lora_B.weight")):
            layer = key.removeprefix("diffusion_model.").removesuffix(".lora_B.weight")
            for name, up in self.convert({f"{layer}.weight": stored[key]}).items():
                read[name.replace(".weight", ".lora_B.weight")] = up
                read[name.replace(".weight", ".lora_A.weight")] = stored[key.replace("lora_B", "lora_A")]
        return read

    def text(self, caption: str, device: torch.device) -> Tensors:
        from transformers import AutoTokenizer, CLIPTextModel, LlamaModel

        llama = hub.load_component(LlamaModel, self.spec, "text_encoder", encoder_dtype(device))
        clip = hub.load_component(CLIPTextModel, self.spec, "text_encoder_2", encoder_dtype(device)).to(device)
        devices.place_encoder(llama, device)
        with devices.freeing(llama), devices.freeing(clip):
            pipeline = self._pipeline(
                text_encoder=llama,
                text_encoder_2=clip,
                tokenizer=hub.load_tokenizer(self.spec),
                tokenizer_2=AutoTokenizer.from_pretrained(hub.fetch(self.spec, "tokenizer_2")),
            )
            text, pooled, mask = pipeline.encode_prompt(caption, device=device)
        return {"text": text[mask.bool()], "pooled": pooled[0]}

    def latents(self, media: Tensors, device: torch.device) -> Iterator[Tensors]:
        vae = hub.load_component(diffusers.AutoencoderKLHunyuanVideo, self.spec, "vae", encoder_dtype(device))
        with devices.freeing(vae.to(device)):
            vae.enable_tiling()
            frames = [Image.fromarray(frame.numpy()) for frame in media["video"]]
            pixels = self._pipeline(vae=vae).video_processor.preprocess_video(frames, *media["video"].shape[1:3])
            latents = vae.encode(pixels.to(device, vae.dtype)).latent_dist.mode()[0]
            yield {"latents": latents.float() * vae.config.scaling_factor}

    def _pipeline(self, **components: Any) -> Any:
        return self.pipeline_class(**dict.fromkeys(_COMPONENTS) | components)
