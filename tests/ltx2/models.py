"""Tiny LTX-2 pipelines of the real classes, with each version's options, and clips with sound for them."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2 import LTX2Vocoder, LTX2VocoderWithBWE
from peft import LoraConfig
from transformers import (
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    Gemma4UnifiedConfig,
    Gemma4UnifiedForConditionalGeneration,
)

from benchmarks.lora_step_ltx2 import VERSIONS
from reeltune.common import data
from reeltune.common.models.sound import VideoWithSound
from tests.oracles import gradients
from toy import ltx2 as toy

slow = partial(pytest.param, marks=pytest.mark.exhaustive)
FPS, TEXT_TOKENS = 16, toy.TEXT_TOKENS


def pipeline_folder(path: Path, version="2.3", head_sizes=(16, 8), **changes) -> Path:
    """Three heads, which two ranks do not divide. The VAE is 16 times smaller in space and 4 times in time."""
    torch.manual_seed(0)
    width, audio_width = (3 * size for size in head_sizes)
    sizes = {"num_attention_heads": 3, "attention_head_dim": head_sizes[0], "cross_attention_dim": width}
    sizes |= {"audio_num_attention_heads": 3, "audio_attention_head_dim": head_sizes[1]}
    sizes |= {"audio_cross_attention_dim": audio_width, "in_channels": 4}
    sizes |= {"out_channels": 4, "audio_in_channels": 4, "audio_out_channels": 4, "caption_channels": 16}
    dit = LTX2VideoTransformer3DModel(
        **VERSIONS[version] | sizes | {"num_layers": 2, "vae_scale_factors": (4, 16, 16)} | changes
    )
    vae = AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        layers_per_block=(0, 0, 0),
        decoder_layers_per_block=(0, 0, 0),
        downsample_type=("spatiotemporal",) * 2,
        spatio_temporal_scaling=(True, True),
        decoder_spatial_padding_mode="zeros",
        upsample_factor=(1, 1),
        upsample_residual=(False, False),
    )
    audio_vae = AutoencoderKLLTX2Audio(4, ch_mult=(1, 1, 1), num_res_blocks=0, latent_channels=2, mel_bins=8)
    with torch.no_grad():
        for model in (vae, audio_vae):
            model.latents_mean.uniform_(-1, 1)
            model.latents_std.uniform_(0.5, 2)
        for name, weight in dit.named_parameters():
            if ".norm_" in name or "keyframes" in name:
                weight.uniform_(0.5, 1.5)

    tokenizer = toy.text_models()[0]
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = layers | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 8}
    vision = layers | {"image_size": 8, "patch_size": 4}
    gemma = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4))
    if version == "2.5":
        config = Gemma4UnifiedConfig(text_config=text | {"global_head_dim": 8}, vision_config=None, audio_config=None)
        gemma = Gemma4UnifiedForConditionalGeneration(config)
    own = version != "2"
    options = {"per_modality_projections": own, "video_hidden_dim": width, "audio_hidden_dim": audio_width}
    for stream, heads in (("video", width // 8), ("audio", audio_width // 8)):
        shape = {"num_attention_heads": heads if own else 2, "attention_head_dim": 8, "num_layers": 1}
        options |= {f"{stream}_connector_{key}": n for key, n in (shape | {"num_learnable_registers": 4}).items()}
    scheduler = FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
    )
    vocoder = LTX2Vocoder(16, 8, 2, [240], [240], [3], [[1]])
    if own:  # from 16 kHz, with a second generator that extends the bandwidth to 48
        narrow = {"hidden_channels": 8, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]], "in_channels": 16}
        first = narrow | {"upsample_kernel_sizes": [160], "upsample_factors": [160]}
        second = narrow | {"upsample_kernel_sizes": [240], "upsample_factors": [240]}
        vocoder = LTX2VocoderWithBWE(**first, **{f"bwe_{key}": x for key, x in second.items()}, num_mel_channels=8)
    connectors = LTX2TextConnectors(16, 3, rope_type="split", **options)
    LTX2Pipeline(scheduler, vae, audio_vae, gemma, tokenizer, connectors, dit, vocoder).save_pretrained(path)
    hints = {"fps": FPS, "height": 32, "width": 48, "frames": 9, "sample_steps": 2}
    (path / "reeltune.json").write_text(json.dumps(hints))
    return path


def clip_folder(path: Path, count=3, silent=1, size=48) -> Path:
    """Nine frames of noise each. All but the last `silent` clips have a tone."""
    path.mkdir(parents=True)
    for index in range(count):
        frames = np.random.default_rng(index).integers(0, 255, (9, size // 8, size // 8, 3), np.uint8)
        frames = torch.from_numpy(frames.repeat(8, 1).repeat(8, 2))
        tone = 0.3 * torch.sin(torch.arange(9000) * 0.2 * (index + 1))[None]
        clip = VideoWithSound(frames, tone, 16000) if index < count - silent else frames
        data.write_video(path / f"{index}.mp4", clip, FPS)
        (path / f"{index}.txt").write_text(f"a {('red', 'green', 'blue')[index % 3]} square")
    return path


def stock_transformer(folder, ours, rank=None, alpha=None):
    """diffusers' transformer, with peft's adapter if a rank is given, holding the trained weights of `ours`."""
    stock = LTX2VideoTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    if rank:
        stock.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(ours.lora_targets)))
    trained = {name: parameter for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert trained.keys() == gradients(stock).keys()
    for name, parameter in trained.items():
        stock.get_parameter(name).data = parameter.detach().clone()
    return stock.to(ours.proj_out.weight.device)
