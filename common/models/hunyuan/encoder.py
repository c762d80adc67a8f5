"""Captions and clips as HunyuanVideo's transformer takes them, made the way that diffusers' pipeline makes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models import encoding
from reeltune.common.models.hunyuan.vae import Vae, encoder_dtype, scaling_factor
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub

LLAMA_TOKENS, CLIP_TOKENS = 256, 77


class Encoder:
    """See `spec.Encoder` for the contract."""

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
        """`text` is Llama's reading of the caption inside the pipeline's template; `pooled` is CLIP's summary."""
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
        llama = hub.load_whole(LlamaModel, self.spec, "text_encoder", encoder_dtype(device))
        clip = hub.load_whole(CLIPTextModel, self.spec, "text_encoder_2", encoder_dtype(device)).to(device)
        for name, model in (("text_encoder", llama), ("text_encoder_2", clip)):
            encoding.check_embeddings(model.get_input_embeddings().weight, self.spec.folder / name)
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
        vae = Vae(self.spec, device)
        with devices.freeing(vae.model):
            yield lambda media: {"latents": vae.encode(media["video"])} if "video" in media else {}

    def normalise(self, latents: Tensor) -> Tensor:
        return latents * self._scale
