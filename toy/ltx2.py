"""The parts of the toy LTX-2 pipeline, before training. It has the architecture of LTX-2.3."""

import math
import string
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2 import LTX2Vocoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import Gemma3TextConfig, Gemma3TextModel, PreTrainedTokenizerFast

from reeltune.common.models.ltx2 import sound
from toy import clips, head_start, tones, vae

TEXT_TOKENS, TEXT_WIDTH = 8, 32
WIDTH, AUDIO_WIDTH, HEADS = 96, 48, 3
CHANNELS = 4 * vae.CHANNELS  # a token holds four cells of the guide
BANDS, HOP = 32, 160
SHIFT = 3.0
# Far from 0 and 1, as a released VAE's are, so that code which mishandles them fails on the toy too.
LATENTS_MEAN, LATENTS_STD = torch.arange(CHANNELS) % 5 / 2 - 1, torch.arange(CHANNELS) % 3 / 2 + 1.5
OSCILLATORS = range(300, 1600, 200)
HINTS: dict[str, Any] = {"shift": SHIFT, "sample_steps": 20, "guidance": 1.0}
DEFAULTS: dict[str, Any] = {
    "steps": 300,
    "lr": 3e-3,
    "shift": SHIFT,
    "lora_targets": ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "proj_out", "audio_proj_out"],
    "lr_schedule": "cosine",
    "batch_size": 8,
    "eval_every": 50,
    "sample_every": 100,
    "save_every": 100,
    "demo": {"holdout": 8},
}
_QUIET = -4.0  # the log-mel level below which the audio guide is zero


def video_vae() -> AutoencoderKLLTX2Video:
    """16 times smaller in space, and 4 times in time."""
    stages = ("spatiotemporal", "spatiotemporal", "spatial")
    return AutoencoderKLLTX2Video(
        latent_channels=CHANNELS,
        patch_size=2,
        block_out_channels=(32, 32, 64),
        down_block_types=("LTX2VideoDownBlock3D",) * 3,
        layers_per_block=(0, 1, 1, 0),
        downsample_type=stages,
        spatio_temporal_scaling=(True,) * 3,
        decoder_block_out_channels=(32, 32, 32),
        decoder_layers_per_block=(1, 1, 1, 0),
        upsample_type=stages[::-1],
        upsample_factor=(2, 1, 1),
        upsample_residual=(False,) * 3,
        decoder_causal=False,
        decoder_spatial_padding_mode="zeros",
        temporal_compression_ratio=vae.TEMPORAL_SCALE,
    )


def audio_vae() -> AutoencoderKLLTX2Audio:
    return AutoencoderKLLTX2Audio(CHANNELS, ch_mult=(1, 1, 1), num_res_blocks=0, latent_channels=4, mel_bins=BANDS)


def video_guide(scenes: clips.Scenes) -> Tensor:
    """The normalised latents that the video encoder should give: `vae.guide`, with 2 x 2 cells in a token."""
    return F.pixel_unshuffle(vae.guide(scenes).transpose(1, 2), 2).transpose(1, 2)


def log_mel(waves: Tensor) -> Tensor:
    """[batch, 2, samples] to [batch, 2, frames, bands]."""
    return sound.log_mel(waves.flatten(0, 1), tones.RATE, HOP, BANDS).unflatten(0, (-1, 2))


def audio_guide(mel: Tensor) -> Tensor:
    """The normalised latents [batch, 4, tokens, bands / 4] that the audio encoder should give: the loud bands."""
    return (mel.mean(1)[:, ::4] - _QUIET).relu().unflatten(2, (-1, 4)).permute(0, 3, 1, 2)


@torch.no_grad()
def denormalise(model: Any, last: Any, first: Any) -> None:
    """Fold LATENTS_MEAN and LATENTS_STD into the encoder's `last` and the decoder's `first` convolution.

    Only the spread is folded into the decoder. A mean would change what its padding stands for, so it trains with that.
    """
    count = first.in_channels
    std = LATENTS_STD[:count]
    last.weight[:count] *= std.view(-1, *[1] * (last.weight.ndim - 1))
    last.bias[:count] = last.bias[:count] * std + LATENTS_MEAN[:count]
    last.weight[count:], last.bias[count:] = 0, -12  # the log-variance: a narrow posterior
    first.weight /= std.view(-1, *[1] * (first.weight.ndim - 2))
    model.latents_mean.copy_(LATENTS_MEAN[:count].repeat_interleave(CHANNELS // count))
    model.latents_std.copy_(std.repeat_interleave(CHANNELS // count))


def pipeline(video: Any, audio: Any, dit: Any, text: tuple[Any, Any, Any]) -> LTX2Pipeline:
    tokenizer, gemma, connectors = text
    scheduler = FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    return LTX2Pipeline(scheduler, video, audio, gemma, tokenizer, connectors, dit, nn.Module.half(vocoder()))


@torch.no_grad()
def text_models() -> tuple[Any, Gemma3TextModel, LTX2TextConnectors]:
    """The tokenizer, Gemma and the connectors. They are never trained: the toy's words get orthogonal embeddings."""
    letters = string.ascii_letters + string.digits + string.punctuation
    pieces = dict.fromkeys(["<pad>", "<eos>", "<bos>", "<unk>", *clips.WORDS, *letters, *(f"##{x}" for x in letters)])
    core = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=TEXT_TOKENS, **special)

    sizes: dict[str, Any] = {"hidden_size": TEXT_WIDTH, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    gemma = Gemma3TextModel(
        Gemma3TextConfig(vocab_size=len(pieces), num_attention_heads=1, num_key_value_heads=1, **sizes)
    )
    nn.init.orthogonal_(nn.init.normal_(gemma.embed_tokens.weight, std=TEXT_WIDTH**-0.5)[:TEXT_WIDTH])
    for name, weight in gemma.named_parameters():
        if "post_" in name:  # a norm that multiplies its branch by 1 + weight
            weight.fill_(-0.875)
    options: dict[str, Any] = {"video_hidden_dim": WIDTH, "audio_hidden_dim": AUDIO_WIDTH, "rope_type": "split"}
    for stream, width in (("video", WIDTH), ("audio", AUDIO_WIDTH)):
        shape = {"num_attention_heads": HEADS, "attention_head_dim": width // HEADS, "num_layers": 0}
        options |= {f"{stream}_connector_{key}": n for key, n in (shape | {"num_learnable_registers": 1}).items()}
    return tokenizer, gemma.eval(), LTX2TextConnectors(TEXT_WIDTH, 2, per_modality_projections=True, **options)


@torch.no_grad()
def vocoder() -> LTX2Vocoder:
    """Set by hand, not trained: a bank of sine oscillators, each as loud as the mel band that its pitch falls in.

    Every pitch fits a whole number of periods into a frame, so that overlapping windows join without a click.
    """
    count = len(OSCILLATORS)
    model = LTX2Vocoder(
        2 * BANDS, 8, 2, [2 * HOP], [HOP], [1], [[1]], leaky_relu_negative_slope=0.0, output_sampling_rate=tones.RATE
    )
    assert count <= model.conv_in.out_channels
    for weight in model.parameters():
        weight.zero_()
    pitches = torch.tensor(OSCILLATORS)
    level, bands = log_mel(tones.play(pitches, torch.ones(count), 0.5))[:, 0, 25].max(1)
    for index in range(count):  # silent up to a loudness of e^-3, and right at about 0.3
        model.conv_in.weight[index, [bands[index], BANDS + bands[index]], 3] = 0.5 / 6
        model.conv_in.bias[index] = (3 - level[index]) / 6
    waves = torch.hann_window(2 * HOP) * torch.sin(2 * math.pi * pitches[:, None] * torch.arange(2 * HOP) / tones.RATE)
    model.upsamplers[0].weight[:count, :2] = torch.stack([waves, -waves], 1)  # both signs, to pass the last ReLU
    model.conv_out.weight[:, :2, 3] = torch.tensor([1.0, -1.0])
    return model


@torch.no_grad()
def transformer(layers: int = 5) -> LTX2VideoTransformer3DModel:
    options: dict[str, Any] = {}
    for prefix, width in (("", WIDTH), ("audio_", AUDIO_WIDTH)):
        sizes = {"num_attention_heads": HEADS, "attention_head_dim": width // HEADS, "cross_attention_dim": width}
        own = {"in_channels": CHANNELS, "out_channels": CHANNELS, "gated_attn": True, "cross_attn_mod": True}
        options |= {prefix + key: value for key, value in (sizes | own | {"pos_embed_max_pos": 2}).items()}
    model = LTX2VideoTransformer3DModel(
        num_layers=layers,
        vae_scale_factors=(vae.TEMPORAL_SCALE, 2 * vae.SPATIAL_SCALE, 2 * vae.SPATIAL_SCALE),
        base_height=clips.SIZE,
        base_width=clips.SIZE,
        rope_theta=3.0,  # no channel turns by more than half a circle from one token to the next
        rope_type="split",
        use_prompt_embeddings=False,
        use_prompt_adaln_single=False,
        perturbed_attn=True,
        **options,
    )
    head_start.quiet_ends(model.proj_in, model.proj_out)
    head_start.quiet_ends(model.audio_proj_in, model.audio_proj_out)
    for name, weight in model.named_parameters():
        if name.endswith(("scale_shift_table", ".linear.weight", ".linear.bias")):
            weight.zero_()
    for index, block in enumerate(model.transformer_blocks):
        block.scale_shift_table[2::3] = block.audio_scale_shift_table[2::3] = 1  # open gates
        block.video_a2v_cross_attn_scale_shift_table[4] = block.audio_a2v_cross_attn_scale_shift_table[4] = 0.25
        _attend_nearby(block.attn1, index)
    return model


def _attend_nearby(attention: Any, depth: int) -> None:
    """`head_start.attend_nearby` for split RoPE, where time, height and width take turns among the channels."""
    timed = (torch.arange(WIDTH // 2) % 3 == 0).view(HEADS, -1)
    near = torch.zeros(HEADS, WIDTH // HEADS // 2)
    near[0] = 1.0  # the nearest tokens
    near[1, timed[1]] = 2.0  # the same time, in any place
    near[2, ~timed[2]] = 1.0  # the same place, at any time
    turn = timed * torch.tensor([0.5, 0.7, 0.0])[:, None] * (0, 1, -1)[depth % 3]  # a frame back or ahead
    attention.to_k.bias.copy_(torch.cat([near, 0 * near], 1).flatten())
    attention.to_q.bias.copy_(torch.cat([near * turn.cos(), near * turn.sin()], 1).flatten())
