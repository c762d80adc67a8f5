"""Wan's VAE, text encoder (UMT5) and image encoder (CLIP), used as diffusers' pipelines use them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any, Literal

import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import Tensor

from reeltune.common import console
from reeltune.common.memory import devices
from reeltune.common.models.pipeline import BaseVae, check_embeddings, to_pixels
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.models.wan.encoder_key_map import UMT5
from reeltune.common.models.wan.spec import WanSpec
from reeltune.common.models.wan.transformer import TEXT_TOKENS
from reeltune.common.weights import hub


class Vae(BaseVae):
    """Wan's VAE, in fp32. It turns to tiling only when it runs out of memory."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(AutoencoderKLWan, spec, device)
        self.mean, self.std = (values.to(device) for values in statistics(spec))

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return (self._run("encode", pixels).latent_dist.mode() - self.mean) / self.std

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self._run("decode", latents * self.std + self.mean).sample

    @torch.no_grad()
    def encode_ends(self, first: Tensor, last: Tensor, frames: int) -> Tensor:
        """`encode` for a clip that is mid-grey between two frames, each uint8 [1, height, width, 3]."""
        pixels = torch.zeros(3, frames, *first.shape[1:3], device=self.device)
        pixels[:, -1:], pixels[:, :1] = to_pixels(last, self.device), to_pixels(first, self.device)
        return self.encode_pixels(pixels[None].to(self.dtype))[0].float()

    def _run(self, task: Literal["encode", "decode"], clip: Tensor) -> Any:
        """The VAE's memory grows with a frame's area, not with the clip's length, so spatial tiles bound it."""
        method = getattr(self.model, task)
        try:
            return method(clip)
        except torch.OutOfMemoryError:
            if self.model.use_tiling:
                raise
        _warn_of_tiles(task)
        self.model.enable_tiling()
        return method(clip)


class Encoder:
    """Encodes captions, clips, start images and control videos for Wan. It implements `spec.Encoder`."""

    required_media: tuple[str, ...] = ()
    optional_media: tuple[str, ...] = ()

    def __init__(self, spec: WanSpec) -> None:
        self.spec = spec
        if spec.control:
            self.required_media, self.optional_media = ("control_video",), ("reference_image", "image")
        self._uses_clip = bool(spec.config.get("image_dim"))
        clip = ("image_encoder", "image_processor") if self._uses_clip else ()
        task = "i2v" if spec.image_channels else "first-frame" if spec.needs_image else "t2v"
        if spec.control:
            task = "control+image" if spec.needs_image else "control"
        if spec.needs_last_image:
            task += "+last"
        self.text_identity = f"wan-1 {hub.component_identity(spec, 'text_encoder', 'tokenizer')}"
        self.video_identity = f"wan-1 {task} {hub.component_identity(spec, 'vae', *clip)}"

    @contextmanager
    def text(self, device: torch.device) -> Iterator[Callable[[list[str]], list[Tensors]]]:
        """Load UMT5. A caption becomes `text`, the last hidden state of its real tokens."""
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean
        from transformers import UMT5EncoderModel

        tokenizer = hub.load_tokenizer(self.spec)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        # Files store the embedding table once. Some versions of transformers leave its second name unfilled.
        model = hub.load_component(UMT5EncoderModel, self.spec, "text_encoder", dtype, may_lack=UMT5.tied)
        model.encoder.embed_tokens = model.shared
        check_embeddings(model.shared.weight, hub.weights_path(self.spec, "text_encoder"))
        devices.place_encoder(model, device)

        @torch.no_grad()
        def encode(captions: list[str]) -> list[Tensors]:
            cleaned = [prompt_clean(caption) for caption in captions]
            tokens = tokenizer(cleaned, padding=True, truncation=True, max_length=TEXT_TOKENS, return_tensors="pt")
            hidden = model(tokens.input_ids.to(device), tokens.attention_mask.to(device)).last_hidden_state
            lengths = tokens.attention_mask.sum(1).tolist()
            return [{"text": states[:length].clone()} for states, length in zip(hidden, lengths, strict=True)]

        with devices.freeing(model):
            yield encode

    @contextmanager
    def video(self, device: torch.device) -> Iterator[Callable[[Tensors], Tensors]]:
        """Load the VAE, and CLIP if the model takes it. `WanTransformer.forward` describes the conditioning."""
        vae = Vae(self.spec, device)

        def encode(media: Tensors) -> Tensors:
            encoded: Tensors = {}
            if "video" in media:
                encoded["latents"] = vae.encode(media["video"])
            if self.spec.control:
                return encoded | self._control(vae, media)
            if not self.spec.needs_image:
                return encoded
            image = media["video" if "video" in media else "image"][:1]
            frames = len(media["video"]) if "video" in media else int(media["frames"])
            last = self._last_image(media)
            if self.spec.image_channels:
                encoded["condition"] = self._image_channels(vae, image, last, frames)
            elif frames > 1:  # a still that is its own first frame would leave nothing to learn
                encoded["first_frame"] = vae.encode(image)
            if embed_image is not None:
                encoded["image_embeds"] = embed_image(image[0])
                if last is not None and self.spec.config.get("pos_embed_seq_len"):  # only FLF2V tells two images apart
                    encoded["image_embeds"] = torch.cat([encoded["image_embeds"], embed_image(last[0])])
            return encoded

        with devices.freeing(vae.model), self._clip(device) if self._uses_clip else nullcontext() as embed_image:
            yield lambda media: encode(media) | ({"tiled": torch.tensor(True)} if vae.model.use_tiling else {})

    def normalise(self, latents: Tensor) -> Tensor:
        """Normalise raw VAE latents by each channel's mean and standard deviation."""
        mean, std = self._statistics
        return (latents - mean.to(latents.device)) / std.to(latents.device)

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        return statistics(self.spec)

    def _last_image(self, media: Tensors) -> Tensor | None:
        if not self.spec.needs_last_image:
            return None
        return media["video" if "video" in media else "last_image"][-1:]

    def _image_channels(self, vae: Vae, image: Tensor, last: Tensor | None, frames: int) -> Tensor:
        """The extra input channels: a mask of the given frames, and the latents of a clip that is grey elsewhere."""
        latents = vae.encode(image, pad_to=frames) if last is None else vae.encode_ends(image, last, frames)
        mask = latents.new_zeros(self.spec.temporal_scale, *latents.shape[1:])
        mask[:, 0] = 1
        if last is not None:
            mask[-1, -1] = 1  # a latent frame has a channel for each of the frames that it covers
        return torch.cat([mask, latents])

    def _control(self, vae: Vae, media: Tensors) -> Tensors:
        """The control video's latents, then the start image's channels, which are zero without one."""
        control = vae.encode(media["control_video"])
        image = media.get("image", media.get("video") if self.spec.needs_image else None)
        if image is None:
            start = control.new_zeros(self.spec.temporal_scale + len(control), *control.shape[1:])
        else:
            start = self._image_channels(vae, image[:1], self._last_image(media), len(media["control_video"]))
        encoded = {"condition": torch.cat([control, start])}
        if "reference_image" in media:
            encoded["reference"] = vae.encode(media["reference_image"])
        return encoded

    @contextmanager
    def _clip(self, device: torch.device) -> Iterator[Callable[[Tensor], Tensor]]:
        """Load CLIP, which gives the second-to-last hidden state of one frame, for Wan 2.1 image-to-video."""
        from transformers import CLIPImageProcessor, CLIPVisionModel

        processor = CLIPImageProcessor.from_pretrained(hub.fetch(self.spec, "image_processor"))
        model = hub.load_component(CLIPVisionModel, self.spec, "image_encoder", torch.float32).to(device)

        @torch.no_grad()
        def embed_image(frame: Tensor) -> Tensor:
            pixels = processor(images=Image.fromarray(frame.cpu().numpy()), return_tensors="pt").pixel_values
            return model(pixel_values=pixels.to(device), output_hidden_states=True).hidden_states[-2][0]

        with devices.freeing(model):
            yield embed_image


def statistics(spec: Spec) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each latent channel, [channels, 1, 1, 1]."""
    config = hub.read_config(spec, "vae")
    return torch.tensor(config["latents_mean"]).view(-1, 1, 1, 1), torch.tensor(config["latents_std"]).view(-1, 1, 1, 1)


@cache  # warn once, though each sample loads the VAE anew
def _warn_of_tiles(task: str) -> None:
    console.warn(f"The VAE has too little memory to {task} whole frames. It uses blended tiles, which differ slightly.")
