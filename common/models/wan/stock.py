"""Wan through stock diffusers, for --verify."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from PIL import Image
from torch import Tensor

from reeltune.common.memory import devices
from reeltune.common.models.spec import Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.models.wan.spec import WanSpec
from reeltune.common.weights import hub, lora_files

_TEXT_TOKENS = 512
_FRAMES = 9  # the VAE is causal, so a clip's first latents depend on its first frames alone


class WanStock(Stock):
    """diffusers has no Fun-Control, so its control video's latents and its reference image are not compared."""

    spec: WanSpec
    lora_files = (lora_files.DIFFUSERS_FILE, lora_files.COMFYUI_FILE)

    @property
    def pipeline_class(self) -> Any:
        return diffusers.WanImageToVideoPipeline if self.spec.image_channels else diffusers.WanPipeline

    def inputs(self, encoded: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        return super().inputs({name: x for name, x in encoded.items() if name != "reference"})

    def velocity(self, transformer: Callable[..., Any], latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Any:
        timestep = 1000 * sigma
        if "first_frame" in conditioning:
            latents = torch.cat([conditioning["first_frame"], latents[:, :, 1:]], 2)
            timestep = timestep[:, None, None, None] * torch.ones_like(latents[:, 0, :, ::2, ::2])
            timestep[:, 0] = 0
            timestep = timestep.flatten(1)
        if "condition" in conditioning:
            latents = torch.cat([latents, conditioning["condition"]], 1)
        text = F.pad(conditioning["text"], (0, 0, 0, _TEXT_TOKENS - conditioning["text"].shape[1]))
        image = conditioning.get("image_embeds")
        if image is not None and self.spec.config.get("pos_embed_seq_len"):  # the first and last frame, as a batch
            image = image.reshape(2, -1, image.shape[-1])
        return transformer(latents, timestep, text, image).sample

    def convert(self, original: Tensors) -> Tensors:
        return convert_wan_transformer_to_diffusers(original)

    def text(self, caption: str, device: torch.device) -> Tensors:
        from transformers import UMT5EncoderModel

        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        tied = ("encoder.embed_tokens.weight",)
        model = hub.load_component(UMT5EncoderModel, self.spec, "text_encoder", dtype, may_lack=tied)
        model.encoder.embed_tokens = model.shared
        devices.place_encoder(model, device)
        with devices.freeing(model):
            pipeline = self._pipeline(tokenizer=hub.load_tokenizer(self.spec), text_encoder=model)
            options = {"do_classifier_free_guidance": False, "max_sequence_length": _TEXT_TOKENS, "device": device}
            text = pipeline.encode_prompt(caption, **options)[0][0]
        return {"text": text[text.any(1)]}  # without the zero padding

    def latents(self, media: Tensors, device: torch.device) -> Iterator[Tensors]:
        video = media["video"] if self.spec.needs_last_image else media["video"][:_FRAMES]
        frames = [Image.fromarray(frame.numpy()) for frame in video]
        ends = [frames[0], frames[-1]] if self.spec.config.get("pos_embed_seq_len") else frames[:1]
        embedded = self._image_embeds(ends, device) if self.spec.config.get("image_dim") else {}
        vae = hub.load_component(diffusers.AutoencoderKLWan, self.spec, "vae", torch.float32).to(device)
        with devices.freeing(vae):
            with suppress(torch.OutOfMemoryError):
                yield self._encode(self._pipeline(vae=vae), frames, device) | embedded
            vae.enable_tiling()
            yield self._encode(self._pipeline(vae=vae), frames, device) | embedded

    def _encode(self, pipeline: Any, frames: list[Image.Image], device: torch.device) -> Tensors:
        vae, (width, height) = pipeline.vae, frames[0].size
        pixels = pipeline.video_processor.preprocess_video(frames, height, width).to(device)
        mean, std = (pixels.new_tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        latents = (vae.encode(pixels).latent_dist.mode()[0] - mean) / std
        encoded = {"latents": latents, "first_frame": latents[:, :1]}
        if self.spec.image_channels and not self.spec.control and (len(frames) > 1 or not self.spec.needs_last_image):
            size = vae.config.z_dim, height, width, len(frames)
            last = pixels[:, :, -1] if self.spec.needs_last_image else None
            prepared = pipeline.prepare_latents(pixels[:, :, 0], 1, *size, torch.float32, device, last_image=last)
            encoded["condition"] = prepared[1][0]
        return encoded

    def _image_embeds(self, images: list[Image.Image], device: torch.device) -> Tensors:
        from transformers import CLIPImageProcessor, CLIPVisionModel

        processor = CLIPImageProcessor.from_pretrained(hub.fetch(self.spec, "image_processor"))
        model = hub.load_component(CLIPVisionModel, self.spec, "image_encoder", torch.float32).to(device)
        with devices.freeing(model):
            pipeline = self._pipeline(image_processor=processor, image_encoder=model)
            return {"image_embeds": pipeline.encode_image(images, device).flatten(0, 1)}

    def _pipeline(self, **components: Any) -> Any:
        """A pipeline with only these components, so that one model is loaded at a time."""
        return self.pipeline_class(**dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler")) | components)
