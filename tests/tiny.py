"""Tiny random models of the real classes, stored as ordinary diffusers pipelines, and clips to train them on."""

import json
from pathlib import Path

import av
import numpy as np
import torch

WORDS = "a the red green blue square ball moving left right up down clip of video number"
TEXT_WIDTH, CHANNELS = 16, 4


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "</s>", "<unk>", *WORDS.split(), *"0123456789"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def wan_transformer(variant="t2v", **config):
    from diffusers import WanTransformer3DModel

    config = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "ffn_dim": 48, **config}
    if variant == "flf-i2v":
        config["pos_embed_seq_len"] = 10
    if variant in ("i2v", "flf-i2v"):
        width = config["num_attention_heads"] * config["attention_head_dim"]
        config |= {"image_dim": 8, "added_kv_proj_dim": width}
    inputs = 2 * CHANNELS + 4 if variant.endswith("i2v") and variant != "ti2v" else CHANNELS
    model = WanTransformer3DModel(in_channels=inputs, out_channels=CHANNELS, text_dim=TEXT_WIDTH, freq_dim=16, **config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "pos_embed" in name:  # ones and zeros would hide weights that are ignored
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def wan_folder(path: Path, variant="t2v", seed=0, **config) -> Path:
    """`variant` is t2v, i2v (2.1), flf-i2v (FLF2V), ti2v (the 5B), moe or moe-i2v. `config` is the transformer's."""
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanImageToVideoPipeline, WanPipeline
    from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        five_b = {
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 16,
        }
        text = UMT5Config(vocab_size=32, d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        parts = {
            "tokenizer": tokenizer(),
            "text_encoder": UMT5EncoderModel(text),
            "vae": AutoencoderKLWan(
                base_dim=4,
                z_dim=CHANNELS,
                dim_mult=[1, 1, 1, 1],
                num_res_blocks=1,
                latents_mean=[0.1, -0.2, 0.3, 0.0],
                latents_std=[0.5, 0.8, 0.3, 1.2],
                **(five_b if variant == "ti2v" else {}),
            ),
            "scheduler": UniPCMultistepScheduler(
                prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0 if variant == "ti2v" else 3.0
            ),
            "transformer": wan_transformer(variant, **config),
            "expand_timesteps": variant == "ti2v",
        }
        if variant.startswith("moe"):
            parts["transformer_2"] = wan_transformer(variant, **config)
            parts["boundary_ratio"] = 0.875 if variant == "moe" else 0.9
        if variant in ("i2v", "flf-i2v"):
            vision = CLIPVisionConfig(
                hidden_size=8,
                intermediate_size=8,
                num_hidden_layers=2,
                num_attention_heads=2,
                image_size=16,
                patch_size=8,
            )
            parts["image_encoder"] = CLIPVisionModel(vision)
            parts["image_processor"] = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    pipeline = WanImageToVideoPipeline if variant in ("i2v", "flf-i2v", "moe-i2v") else WanPipeline
    pipeline(**parts).save_pretrained(path)
    return path


def clip_folder(path: Path, count=4, frames=9, size=32, fps=16) -> Path:
    """Clips of a square that crosses a gradient, each with a caption of another length."""
    path.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        with av.open(path / f"clip{index}.mp4", "w") as file:
            stream = file.add_stream("libx264", rate=fps, width=size, height=size, pix_fmt="yuv420p")
            stream.options = {"x264-params": "mbtree=0"}  # with it, such small frames encode differently each time
            for time in range(frames):
                frame = np.zeros((size, size, 3), np.uint8) + np.linspace(0, 120, size, dtype=np.uint8)[:, None]
                top, left = (5 * index) % (size - 8), (2 * time) % (size - 8)
                frame[top : top + 8, left : left + 8, index % 3] = 255
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            file.mux(stream.encode())
        caption = f"a {('red', 'green', 'blue')[index % 3]} square moving right{' right' * index}"
        (path / f"clip{index}.txt").write_text(caption)
    return path


def action_clips(path: Path) -> Path:
    """Plain red and plain blue clips under one caption, so that only the `action` column tells them apart."""
    path.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, colour, action in (("red", (200, 30, 30), [1, 0]), ("blue", (30, 30, 200), [0, 1])):
        with av.open(path / f"{name}.mp4", "w") as file:
            stream = file.add_stream("libx264", rate=16, width=32, height=32, pix_fmt="yuv420p")
            for _ in range(9):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), colour, np.uint8), "rgb24")))
            file.mux(stream.encode())
        rows.append({"file_name": f"{name}.mp4", "caption": "a square", "action": action})
    (path / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ltx_folder(path: Path, timestep_conditioning=False, **config) -> Path:
    """LTX-Video with the released scheduler settings, and a VAE that compresses 8 times in space and 4 in time."""
    from diffusers import (
        AutoencoderKLLTXVideo,
        FlowMatchEulerDiscreteScheduler,
        LTXPipeline,
        LTXVideoTransformer3DModel,
    )
    from transformers import T5Config, T5EncoderModel

    config = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, **config}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = AutoencoderKLLTXVideo(
            latent_channels=CHANNELS,
            block_out_channels=(8, 8, 8, 8),
            decoder_block_out_channels=(8, 8, 8, 8),
            layers_per_block=(1, 1, 1, 1, 1),
            decoder_layers_per_block=(1, 1, 1, 1, 1),
            spatio_temporal_scaling=(True, True, False, False),
            decoder_spatio_temporal_scaling=(True, True, False, False),
            patch_size=2,
            scaling_factor=0.8,
            timestep_conditioning=timestep_conditioning,
        )
        vae.latents_mean, vae.latents_std = torch.tensor([0.1, -0.2, 0.3, 0.0]), torch.tensor([0.5, 0.8, 0.3, 1.2])
        LTXPipeline(
            scheduler=FlowMatchEulerDiscreteScheduler(
                use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
            ),
            vae=vae,
            text_encoder=T5EncoderModel(
                T5Config(vocab_size=32, d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
            ),
            tokenizer=tokenizer(),
            transformer=LTXVideoTransformer3DModel(
                in_channels=CHANNELS,
                out_channels=CHANNELS,
                cross_attention_dim=32,
                caption_channels=TEXT_WIDTH,
                **config,
            ),
        ).save_pretrained(path)
    return path
