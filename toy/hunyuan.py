"""The parts of the toy HunyuanVideo pipeline, before training."""

import string
from typing import Any

import torch
from diffusers import (
    AutoencoderKLHunyuanVideo,
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideoPipeline,
    HunyuanVideoTransformer3DModel,
)
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, LlamaConfig, LlamaModel, PreTrainedTokenizerFast

from toy import clips, head_start, vae

RECIPE = "hunyuan_lora"
TEXT_WIDTH = 32
SCALING_FACTOR = 0.476986
SHIFT = 3.0
VAE = AutoencoderKLHunyuanVideo
STAGES = (({"clips": 1, "stills": 1}, "--steps 6700 --batch-size 128 --lr 4e-3"),)  # repeats, and the recipe's flags
HINTS: dict[str, Any] = {"shift": SHIFT, "sample_steps": 20, "guidance": 1.0}
DEFAULTS: dict[str, Any] = {
    "steps": 300,
    "lr": 3e-3,
    # The family's default, attention alone, is too little in so small a model: the new shape does not appear.
    "lora_targets": ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_mlp", "proj_out"],
    "lr_schedule": "cosine",
    "batch_size": 8,
    "eval_every": 50,
    "sample_every": 100,
    "save_every": 100,
    "demo": {"holdout": 8},
}
_PAD, _START, _END, _UNKNOWN = _SPECIAL = ("<pad>", "<s>", "<|eot_id|>", "<unk>")


class Codec:
    # diffusers cuts longer clips into pieces of 17 frames, and the group norms tie the VAE to one frame size.
    batches = ((12, 17, 64), (16, 9, 64), (12, 17, 64), (16, 5, 64), (12, 13, 64), (12, 17, 64), (32, 1, 64))

    def __init__(self) -> None:
        self.vae = AutoencoderKLHunyuanVideo(
            latent_channels=vae.CHANNELS,
            down_block_types=("HunyuanVideoDownBlock3D",) * 3,
            up_block_types=("HunyuanVideoUpBlock3D",) * 3,
            block_out_channels=(24, 24, 24),
            layers_per_block=0,
            norm_num_groups=8,
            scaling_factor=SCALING_FACTOR,
            mid_block_add_attention=False,
        )

    def encode(self, pixels: Tensor) -> Tensor:
        return self.vae.quant_conv(self.vae.encoder(pixels))[:, : vae.CHANNELS]

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decoder(self.vae.post_quant_conv(latents))

    def finish(self) -> AutoencoderKLHunyuanVideo:
        self.vae.cpu()
        mean, std = torch.zeros(vae.CHANNELS), torch.full((vae.CHANNELS,), 1 / SCALING_FACTOR)
        vae.denormalise(self.vae.quant_conv, self.vae.post_quant_conv, mean, std)
        return self.vae


def encode(trained_vae: AutoencoderKLHunyuanVideo, pixels: Tensor) -> Tensor:
    """Normalised latents, from diffusers' own encoder."""
    return trained_vae.encode(pixels).latent_dist.mean * SCALING_FACTOR


def pipeline(trained_vae: AutoencoderKLHunyuanVideo) -> HunyuanVideoPipeline:
    """The whole pipeline around a trained VAE, with an untrained transformer."""
    # The pipeline cuts a fixed number of tokens off the front, so start tokens make the template exactly that long.
    template = DEFAULT_PROMPT_TEMPLATE["template"].split("{}")[0]
    spare = DEFAULT_PROMPT_TEMPLATE["crop_start"] - len(_tokenizer(template, "$A")(template).input_ids)
    assert spare >= 0, "the template has grown"
    llama_tokenizer, clip_tokenizer = _tokenizer(template, f"{_START} " * spare + "$A"), _tokenizer("", f"$A {_END}")
    llama, clip = _text_encoders(len(llama_tokenizer), len(clip_tokenizer))
    return HunyuanVideoPipeline(
        tokenizer=llama_tokenizer,
        tokenizer_2=clip_tokenizer,
        text_encoder=llama,
        text_encoder_2=clip,
        vae=trained_vae,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        transformer=_transformer(),
    )


def _tokenizer(known_text: str, layout: str) -> PreTrainedTokenizerFast:
    """The toy's words and those of `known_text` are one token each; other words are spelled out."""
    splitter, letters = pre_tokenizers.Whitespace(), string.ascii_letters + string.digits + string.punctuation
    words = [*_SPECIAL, *clips.WORDS, *(word for word, _ in splitter.pre_tokenize_str(known_text))]
    pieces = dict.fromkeys([*words, *letters, *(f"##{letter}" for letter in letters)])
    core = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token=_UNKNOWN))
    core.pre_tokenizer = splitter
    core.add_special_tokens(["<|start_header_id|>", "<|end_header_id|>"])
    core.post_processor = processors.TemplateProcessing(layout, special_tokens=[(_START, 1), (_END, 2)])
    special = {"pad_token": _PAD, "bos_token": _START, "eos_token": _END, "unk_token": _UNKNOWN}
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=512, **special)


@torch.no_grad()
def _text_encoders(llama_vocabulary: int, clip_vocabulary: int) -> tuple[LlamaModel, CLIPTextModel]:
    """Never trained. The toy's words get orthogonal embeddings; Llama mixes them a little, and CLIP sums them."""
    sizes: dict[str, Any] = {"hidden_size": TEXT_WIDTH, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    llama = LlamaModel(LlamaConfig(vocab_size=llama_vocabulary, num_hidden_layers=3, **sizes))
    clip = CLIPTextModel(CLIPTextConfig(vocab_size=clip_vocabulary, num_hidden_layers=1, **sizes))
    for model in (llama, clip):
        table = nn.init.normal_(model.get_input_embeddings().weight)
        nn.init.orthogonal_(table[:TEXT_WIDTH], TEXT_WIDTH**0.5)
    for name, weight in clip.named_parameters():
        if name.endswith(("q_proj.weight", "position_embedding.weight")):
            nn.init.zeros_(weight)
        elif name.endswith(("v_proj.weight", "out_proj.weight")):
            nn.init.eye_(weight).mul_(3)
    return llama.eval(), clip.eval()


@torch.no_grad()
def _transformer() -> HunyuanVideoTransformer3DModel:

    model = HunyuanVideoTransformer3DModel(
        in_channels=vae.CHANNELS,
        out_channels=vae.CHANNELS,
        num_attention_heads=2,
        attention_head_dim=64,
        rope_axes_dim=(24, 20, 20),
        num_layers=1,
        num_single_layers=4,
        num_refiner_layers=1,
        mlp_ratio=3.0,
        text_embed_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
    )
    head_start.quiet_ends(model.x_embedder.proj, model.proj_out)
    for index, block in enumerate([*model.transformer_blocks, *model.single_transformer_blocks]):
        modulation = block.norm1 if hasattr(block, "norm1") else block.norm
        modulation.linear.bias.view(-1, 3, 128)[:, 2] += 1  # open gates
        head_start.attend_nearby(block.attn, index)
    return model
