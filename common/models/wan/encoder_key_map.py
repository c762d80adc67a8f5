"""The names of Wan's VAE, UMT5 and CLIP in its authors' `.pth` files. ComfyUI's VAE files have the same."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from reeltune.common.weights.component_files import Component, StoredTensors, renamed
from reeltune.common.weights.tensor_files import Stored

_UMT5 = {
    r"^token_embedding\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.(\d+)\.norm1\.": r"encoder.block.\1.layer.0.layer_norm.",
    r"^blocks\.(\d+)\.attn\.": r"encoder.block.\1.layer.0.SelfAttention.",
    r"^blocks\.(\d+)\.pos_embedding\.embedding\.": r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias.",
    r"^blocks\.(\d+)\.norm2\.": r"encoder.block.\1.layer.1.layer_norm.",
    r"^blocks\.(\d+)\.ffn\.gate\.0\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_0.",
    r"^blocks\.(\d+)\.ffn\.fc1\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_1.",
    r"^blocks\.(\d+)\.ffn\.fc2\.": r"encoder.block.\1.layer.1.DenseReluDense.wo.",
}
_CLIP = {
    r"^visual\.cls_embedding$": "embeddings.class_embedding",
    r"^visual\.pos_embedding$": "embeddings.position_embedding.weight",
    r"^visual\.patch_embedding\.": "embeddings.patch_embedding.",
    r"^visual\.pre_norm\.": "pre_layrnorm.",
    r"^visual\.post_norm\.": "post_layernorm.",
    r"^visual\.transformer\.(\d+)\.norm([12])\.": r"encoder.layers.\1.layer_norm\2.",
    r"^visual\.transformer\.(\d+)\.attn\.proj\.": r"encoder.layers.\1.self_attn.out_proj.",
    r"^visual\.transformer\.(\d+)\.attn\.": r"encoder.layers.\1.self_attn.",
    r"^visual\.transformer\.(\d+)\.mlp\.0\.": r"encoder.layers.\1.mlp.fc1.",
    r"^visual\.transformer\.(\d+)\.mlp\.2\.": r"encoder.layers.\1.mlp.fc2.",
}
_VAE = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"^(encoder|decoder)\.conv1\.": r"\1.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
    # Wan 2.2's VAE nests each stage's layers, and ends them with the resampler.
    r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.": r".\1_blocks.\2.\1sampler.\3.",
    r"\.(down|up)samples\.(\d+)\.\1samples\.": r".\1_blocks.\2.resnets.",
    r"\.downsamples\.": ".down_blocks.",
}


def _rename_vae(stored: StoredTensors, config: Mapping[str, Any]) -> StoredTensors:
    resnets = config.get("num_res_blocks", 2) + 1

    def stage(match: re.Match[str]) -> str:
        """Wan 2.1's decoder is one flat list, which diffusers groups into stages of resnets and an upsampler."""
        block, layer = divmod(int(match[1]), resnets + 1)
        return f".up_blocks.{block}.{f'resnets.{layer}' if layer < resnets else 'upsamplers.0'}."

    return renamed(stored, {**_VAE, r"\.upsamples\.(\d+)\.": stage})


def _rename_umt5(stored: StoredTensors, config: Mapping[str, Any]) -> StoredTensors:
    return renamed(stored, _UMT5)


def _rename_clip(stored: StoredTensors, config: Mapping[str, Any]) -> StoredTensors:
    result = renamed(stored, _CLIP)
    for name in [name for name in result if ".self_attn.to_qkv." in name]:
        fused = result.pop(name)
        shape = (fused.shape[0] // 3, *fused.shape[1:])
        for index, part in enumerate(("q_proj", "k_proj", "v_proj")):
            result[name.replace("to_qkv", part)] = replace(fused, shape=shape, load=partial(_third, fused, index))
    return result


def _third(fused: Stored, index: int) -> Tensor:
    return fused.load().chunk(3)[index]


VAE = Component("vae", "--vae", "diffusers:AutoencoderKLWan", _rename_vae)
UMT5 = Component(
    "text_encoder", "--text-encoder", "transformers:UMT5EncoderModel", _rename_umt5, ("encoder.embed_tokens.weight",)
)
CLIP = Component("image_encoder", "--image-encoder", "transformers:CLIPVisionModel", _rename_clip)
