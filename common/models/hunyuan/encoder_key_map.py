"""HunyuanVideo's VAE and text encoders as single files. Only ComfyUI's VAE has other names than diffusers'."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reeltune.common.weights.component_files import Component, StoredTensors, read_names, renamed

_VAE = {
    r"\.down\.(\d+)\.": r".down_blocks.\1.",
    r"\.block\.": ".resnets.",
    r"\.(down|up)sample\.": r".\1samplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.norm_out\.": ".conv_norm_out.",
    r"\.mid\.block_1\.": ".mid_block.resnets.0.",
    r"\.mid\.block_2\.": ".mid_block.resnets.1.",
    r"\.mid\.attn_1\.([qkv])\.": r".mid_block.attentions.0.to_\1.",
    r"\.mid\.attn_1\.proj_out\.": ".mid_block.attentions.0.to_out.0.",
    r"\.mid\.attn_1\.norm\.": ".mid_block.attentions.0.group_norm.",
}


def _rename_vae(stored: StoredTensors, config: Mapping[str, Any]) -> StoredTensors:
    def stage(match: re.Match[str]) -> str:
        """ComfyUI numbers the decoder's stages from the pixels, and diffusers from the latents."""
        return f".up_blocks.{len(config['block_out_channels']) - 1 - int(match[1])}."

    return renamed(stored, {**_VAE, r"\.up\.(\d+)\.": stage})


VAE = Component("vae", "--vae", "diffusers:AutoencoderKLHunyuanVideo", _rename_vae)
LLAMA = Component("text_encoder", "--text-encoder", "transformers:LlamaModel")
CLIP = Component("text_encoder_2", "--text-encoder", "transformers:CLIPTextModel")


def text_encoder_in(path: Path) -> Component:
    """Which of the two text encoders a file holds."""
    return CLIP if "embeddings.token_embedding.weight" in read_names(path, CLIP.flag) else LLAMA
