"""The parts of the toy Wan pipeline, before training."""

import string
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify, unpatchify
from torch import Tensor, nn
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from toy import clips, head_start, vae

RECIPE = "wan_lora"
TEXT_WIDTH = 32
# Arbitrary, but as far from 0 and 1 as a released VAE's, so that code which mishandles them fails on the toy too.
LATENTS_MEAN = (-0.8, 1.5, 0.6, -1.2, 0.9, -0.5, 1.1, -1.6)
LATENTS_STD = (2.5, 1.5, 2.0, 3.0, 1.75, 2.25, 1.25, 2.75)
SHIFT = 3.0
VAE = AutoencoderKLWan
STAGES = (  # how often each set of clips is repeated, and the recipe's flags
    (
        {"clips": 1, "stills": 1},
        "--steps 2200 --batch-size 128 --lr 5e-3 --min-lr-ratio 0.4 --caption-dropout 0.1 --precision fp32",
    ),
    ({"clips": 1, "stills": 2, "large": 3}, "--steps 3200 --batch-size 64 --lr 2.5e-3 --caption-dropout 0.1"),
    ({"clips": 1, "stills": 1, "large": 6}, "--steps 3400 --batch-size 64 --lr 3e-3 --caption-dropout 0.1"),
)
HINTS: dict[str, Any] = {"shift": SHIFT, "sample_steps": 20, "guidance": 2.0}
_FEW_STEPS = {"steps": 100, "lr": 2e-4, "betas": [0.9, 0.98], "guidance": 2.0, "solver_steps": 12}
DEFAULTS: dict[str, Any] = {
    "steps": 300,
    "lr": 2e-3,
    "lr_schedule": "cosine",
    "batch_size": 8,
    "eval_every": 50,
    "sample_every": 100,
    "save_every": 100,
    "demo": {"holdout": 8},
    # At sigma 1 the toy ignores its noise. The student must learn to use it, and at a lower rate it stays less varied.
    "dmd_distill": {"steps": 1200, "batch_size": 4, "lr": 7e-4, "critic_lr": 1e-3, "min_lr_ratio": 0.1}
    | {"betas": [0.0, 0.99], "ema_decay": 0.95, "generator_every": 4, "guidance": 1.25}
    # The toy settles where a shape starts above sigma 0.8, and its edges below 0.4.
    | {"timesteps": [1000, 940, 300], "shift": 8.0, "sigma_clamp": [0.02, 0.99]}
    | {"eval_every": 1200, "sample_every": 1200, "save_every": 400},
    "causal_teacher": {"solver_steps": 12},
    "causal_ode": _FEW_STEPS | {"ode_clips": 256},
    "causal_consistency": _FEW_STEPS | {"ema_decay": 0.9},
    "causal_dmd": _FEW_STEPS | {"lr": 5e-5, "critic_lr": 2e-4, "betas": [0.0, 0.99], "generator_every": 2},
}


class Codec:
    """diffusers walks through a clip four frames at a time. These passes give the same result all at once."""

    batches = ((32, 17, 48), (12, 33, 64), (32, 9, 48), (8, 21, 96), (16, 21, 64))

    def __init__(self) -> None:
        self.vae = AutoencoderKLWan(
            base_dim=32,
            z_dim=vae.CHANNELS,
            dim_mult=[1, 1, 1],
            num_res_blocks=0,
            temperal_downsample=[True, True],
            patch_size=2,
            in_channels=12,
            out_channels=12,
            latents_mean=list(LATENTS_MEAN),
            latents_std=list(LATENTS_STD),
        )
        # Without its attention the VAE is a convolution, which works at any size.
        for half in (self.vae.encoder, self.vae.decoder):
            attention = half.mid_block.attentions[0].requires_grad_(False)
            nn.init.zeros_(attention.proj.weight)
            nn.init.zeros_(attention.proj.bias)

    def encode(self, pixels: Tensor) -> Tensor:
        encoder = self.vae.encoder
        x = encoder.conv_in(_channels_last(patchify(pixels, 2)))
        for block in encoder.down_blocks:
            x = _channels_last(block(x))
            x = torch.cat([x[:, :, :1], block.time_conv(x)], 2) if x.shape[2] > 1 else x
        for block in encoder.mid_block.resnets:
            x = block(x)
        return self.vae.quant_conv(encoder.conv_out(encoder.nonlinearity(encoder.norm_out(x))))[:, : vae.CHANNELS]

    def decode(self, latents: Tensor) -> Tensor:
        decoder = self.vae.decoder
        x = decoder.conv_in(self.vae.post_quant_conv(_channels_last(latents)))
        for block in decoder.mid_block.resnets:
            x = block(x)
        for block in decoder.up_blocks:
            x = block.resnets[0](x)
            if block.upsamplers:
                x = _channels_last(block.upsamplers[0](_double_frames(block.upsamplers[0], x)))
        return unpatchify(decoder.conv_out(decoder.nonlinearity(decoder.norm_out(x))).contiguous(), 2)

    def finish(self) -> AutoencoderKLWan:
        self.vae.cpu()
        mean, std = torch.tensor(LATENTS_MEAN), torch.tensor(LATENTS_STD)
        vae.denormalise(self.vae.quant_conv, self.vae.post_quant_conv, mean, std)
        return self.vae


def encode(trained_vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """Normalised latents, from diffusers' own encoder."""
    mean, std = (pixels.new_tensor(values).view(-1, 1, 1, 1) for values in (LATENTS_MEAN, LATENTS_STD))
    return (trained_vae.encode(pixels).latent_dist.mean - mean) / std


@torch.no_grad()
def decode(trained_vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """A batch of normalised latents as uint8 [batch, frames, height, width, 3] on the CPU."""
    mean, std = (latents.new_tensor(values).view(-1, 1, 1, 1) for values in (LATENTS_MEAN, LATENTS_STD))
    pixels = trained_vae.decode(latents * std + mean).sample
    return ((pixels + 1) * 127.5).round().byte().permute(0, 2, 3, 4, 1).cpu()


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)


def _double_frames(upsampler: WanResample, x: Tensor) -> Tensor:
    """Each frame but the first becomes two."""
    if x.shape[2] == 1:
        return x
    pairs = upsampler.time_conv(x[:, :, 1:]).unflatten(1, (2, -1))
    return torch.cat([x[:, :, :1], pairs.permute(0, 2, 3, 1, 4, 5).flatten(2, 3)], 2)


def pipeline(trained_vae: AutoencoderKLWan, layers: int = 5) -> WanPipeline:
    """The whole pipeline around a trained VAE, with an untrained transformer."""
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((f"▁{word}", -1.0) for word in clips.WORDS)]
    pieces += [(letter, -10.0) for letter in "▁" + string.ascii_letters + string.digits + string.punctuation]
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SHIFT)
    return WanPipeline(
        tokenizer=T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512),
        text_encoder=_text_encoder(len(pieces)),
        vae=trained_vae,
        scheduler=scheduler,
        transformer=_transformer(layers),
    )


@torch.no_grad()
def _text_encoder(vocabulary: int) -> UMT5EncoderModel:
    """Never trained: the toy's words get orthogonal embeddings, which a faint random layer mixes a little."""
    sizes: dict[str, Any] = {"d_model": TEXT_WIDTH, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=vocabulary, dropout_rate=0.0, **sizes))
    nn.init.orthogonal_(encoder.get_input_embeddings().weight[:TEXT_WIDTH], TEXT_WIDTH**0.5)
    for name, weight in encoder.named_parameters():
        if name.endswith((".o.weight", ".wo.weight")):
            weight *= 0.1
    return encoder.eval()


@torch.no_grad()
def _transformer(layers: int) -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=64,
        in_channels=vae.CHANNELS,
        out_channels=vae.CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=384,
        num_layers=layers,
    )
    head_start.quiet_ends(model.patch_embedding, model.proj_out)
    text = model.condition_embedder.text_embedder
    for linear in (text.linear_1, text.linear_2):
        nn.init.kaiming_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
    for index, block in enumerate(model.blocks):
        block.scale_shift_table[:, [2, 5]] += 1  # open gates
        head_start.attend_nearby(block.attn1, index)
        # Opposite biases keep 500 tokens of padding, whose keys are the bias alone, from drowning out six words.
        away = torch.randn(128).sign()
        block.attn2.to_q.bias.copy_(away)
        block.attn2.to_k.bias.copy_(-0.2 * away)
    return model
