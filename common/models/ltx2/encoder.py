"""LTX-2's VAEs and text encoders (Gemma and the connectors), used as diffusers' pipeline uses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import AutoencoderKLLTX2Video, LTX2TextConnectors
from torch import Tensor

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, preflight
from reeltune.common.models.ltx2.sound import AudioVae
from reeltune.common.models.ltx2.spec import Ltx2Spec
from reeltune.common.models.pipeline import BaseVae, check_embeddings
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub

TEXT_TOKENS = 1024
"""Captions are padded to this length, or to the tokenizer's if that is less. The connectors fill the padding in."""


class Vae(BaseVae):
    """LTX-2's video VAE. A clip that does not fit the device whole is coded in overlapping tiles."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(AutoencoderKLLTX2Video, spec, device, encoder_dtype(device))
        self.mean = self.model.latents_mean.float().view(-1, 1, 1, 1)
        self.std = self.model.latents_std.float().view(-1, 1, 1, 1) / self.model.config.scaling_factor

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return (self._whole_or_tiled(self.model.encode, pixels).latent_dist.mode() - self.mean) / self.std

    def decode_latents(self, latents: Tensor) -> Tensor:
        raw = (latents * self.std + self.mean).to(self.dtype)
        timestep = raw.new_zeros(len(raw)) if self.model.config.timestep_conditioning else None
        return self._whole_or_tiled(self.model.decode, raw, timestep).sample

    def _whole_or_tiled(self, method: Callable[..., Any], *arguments: Tensor | None) -> Any:
        try:
            return method(*arguments)
        except torch.OutOfMemoryError:
            if self.model.use_tiling:
                raise
        console.warn("The VAE does not fit a whole clip on this GPU, so it works in tiles.")
        self.model.enable_tiling()
        return method(*arguments)


class Encoder:
    """Encodes captions, clips, their sound and start images for LTX-2. It implements `spec.Encoder`."""

    required_media: tuple[str, ...] = ()
    optional_media: tuple[str, ...] = ()

    def __init__(self, spec: Ltx2Spec) -> None:
        self.spec = spec
        self.text_identity = f"ltx2-1 {hub.component_identity(spec, 'text_encoder', 'tokenizer', 'connectors')}"
        self.video_identity = f"ltx2-1 {hub.component_identity(spec, 'vae', 'audio_vae')}"

    @contextmanager
    def text(self, device: torch.device) -> Iterator[Callable[[list[str]], list[Tensors]]]:
        """Load Gemma and the connectors, which turn all of its hidden states into `text` and `audio_text`."""
        tokenizer = hub.load_tokenizer(self.spec)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        options = {"padding": "max_length", "max_length": min(TEXT_TOKENS, tokenizer.model_max_length)}

        with text_models(self.spec, device) as (gemma, connectors):

            @torch.no_grad()
            def encode(caption: str) -> Tensors:  # one at a time: a caption's hidden states take 385 MB
                tokens = tokenizer(caption.strip(), truncation=True, return_tensors="pt", **options).to(device)
                inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
                hidden = gemma.base_model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
                text, audio_text, _ = connectors(torch.stack(hidden, -1).to(connectors.dtype), tokens.attention_mask)
                return {"text": text[0].cpu(), "audio_text": audio_text[0].cpu()}

            yield lambda captions: list(map(encode, captions))

    @contextmanager
    def video(self, device: torch.device) -> Iterator[Callable[[Tensors], Tensors]]:
        """Load both VAEs. A clip becomes `latents` and, if it has sound, `audio`; a start image, `first_frame`."""
        vae, audio_vae = Vae(self.spec, device), AudioVae(self.spec, device)

        def encode(media: Tensors) -> Tensors:
            if "video" not in media:
                return {"first_frame": vae.encode(media["image"])} if "image" in media else {}
            encoded = {"latents": vae.encode(media["video"])}
            if "audio" in media:
                tokens, _ = self.spec.audio_shape(encoded["latents"].shape[1])
                encoded["audio"] = audio_vae.encode(media["audio"], tokens)
            return encoded | ({"tiled": torch.tensor(True)} if vae.model.use_tiling else {})

        with devices.freeing(vae.model), devices.freeing(audio_vae.model):
            yield encode

    def normalise(self, latents: Tensor) -> Tensor:
        """Raw latents are refused: LTX-2 keeps their statistics among the VAE's weights."""
        raise UserError("LTX-2 cannot read latents that are not normalised. Give it the videos as --data.")


@contextmanager
def text_models(spec: Spec, device: torch.device) -> Iterator[tuple[Any, Any]]:
    """Load Gemma, of the class that the pipeline names, and the connectors. They are freed afterwards."""
    import transformers

    name = hub.read_json(spec.folder / "model_index.json")["text_encoder"][1]
    if not hasattr(transformers, name):
        raise UserError(f"This model's text encoder, {name}, needs a newer transformers. Upgrade that package.")
    gemma = hub.load_component(getattr(transformers, name), spec, "text_encoder", encoder_dtype(device))
    check_embeddings(gemma.get_input_embeddings().weight, spec.folder / "text_encoder")
    connectors = hub.load_component(LTX2TextConnectors, spec, "connectors", encoder_dtype(device)).to(device)
    devices.place_encoder(gemma, device)
    with devices.freeing(gemma), devices.freeing(connectors):
        yield gemma, connectors


def encoder_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the video VAE and the text models. Gemma overflows in fp16."""
    return torch.bfloat16 if preflight.has_bf16(device) else torch.float32
