"""HunyuanVideo's VAE and text encoders (Llama and CLIP), used as diffusers' pipeline uses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models.pipeline import BaseVae, check_embeddings
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub

LLAMA_TOKENS, CLIP_TOKENS = 256, 77


class Vae(BaseVae):
    """HunyuanVideo's VAE. It works on blended tiles of 17 frames by 256 pixels, so its memory is constant."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(AutoencoderKLHunyuanVideo, spec, device, encoder_dtype(device))
        self.model.enable_tiling()
        self.scale = scaling_factor(spec)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.model.encode(pixels).latent_dist.mode().float() * self.scale

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.model.decode((latents / self.scale).to(self.dtype)).sample


class Encoder:
    """Encodes captions and clips for HunyuanVideo. It implements `spec.Encoder`."""

    required_media: tuple[str, ...] = ()
    optional_media: tuple[str, ...] = ()

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._scale = scaling_factor(spec)
        text_parts = ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
        self.text_identity = f"hunyuan-1 {hub.component_identity(spec, *text_parts)}"
        self.video_identity = f"hunyuan-1 {hub.component_identity(spec, 'vae')}"

    @contextmanager
    def text(self, device: torch.device) -> Iterator[Callable[[list[str]], list[Tensors]]]:
        """Load both text encoders. `text` is Llama's hidden states for the templated caption; `pooled` is CLIP's."""
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
        from transformers import AutoTokenizer, CLIPTextModel, LlamaModel

        template, crop = DEFAULT_PROMPT_TEMPLATE["template"], DEFAULT_PROMPT_TEMPLATE["crop_start"]
        llama_tokenizer = hub.load_tokenizer(self.spec)
        clip_tokenizer = AutoTokenizer.from_pretrained(hub.fetch(self.spec, "tokenizer_2"))
        if len(llama_tokenizer(template.format("")).input_ids) <= crop:
            raise UserError(
                f"{self.spec.folder / 'tokenizer'} spells the prompt template in fewer than the {crop} tokens that "
                "the pipeline cuts off, so captions would lose their start. Use HunyuanVideo's own tokenizer."
            )
        llama = hub.load_component(LlamaModel, self.spec, "text_encoder", encoder_dtype(device))
        clip = hub.load_component(CLIPTextModel, self.spec, "text_encoder_2", encoder_dtype(device)).to(device)
        for name, model in (("text_encoder", llama), ("text_encoder_2", clip)):
            check_embeddings(model.get_input_embeddings().weight, hub.weights_path(self.spec, name))
        devices.place_encoder(llama, device)

        @torch.no_grad()
        def encode(captions: list[str]) -> list[Tensors]:
            options = {"truncation": True, "return_tensors": "pt"}
            prompts = [template.format(caption) for caption in captions]
            tokens = llama_tokenizer(prompts, padding=True, max_length=crop + LLAMA_TOKENS, **options)
            ids, mask = tokens.input_ids.to(device), tokens.attention_mask.to(device)
            hidden = llama(ids, mask, output_hidden_states=True, use_cache=False).hidden_states[-3]
            ids = clip_tokenizer(captions, padding="max_length", max_length=CLIP_TOKENS, **options).input_ids
            pooled = clip(ids.to(device)).pooler_output
            ends = tokens.attention_mask.sum(1).tolist()
            return [{"text": hidden[i, crop:end].clone(), "pooled": pooled[i].clone()} for i, end in enumerate(ends)]

        with devices.freeing(llama), devices.freeing(clip):
            yield encode

    @contextmanager
    def video(self, device: torch.device) -> Iterator[Callable[[Tensors], Tensors]]:
        """Load the VAE. A clip becomes `latents`, with no other conditioning."""
        vae = Vae(self.spec, device)
        with devices.freeing(vae.model):
            yield lambda media: {"latents": vae.encode(media["video"])} if "video" in media else {}

    def normalise(self, latents: Tensor) -> Tensor:
        """Scale raw VAE latents."""
        return latents * self._scale


def scaling_factor(spec: Spec) -> float:
    """The factor from the VAE's latents to the transformer's."""
    return hub.read_config(spec, "vae")["scaling_factor"]


def encoder_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the VAE and both text encoders: fp16 on a GPU, as is usual for sampling."""
    return torch.float16 if device.type == "cuda" else torch.float32
