"""Files as other programs write them, built from names spelled out here rather than from our tables."""

import importlib
import json
import math
import re
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

# One layer of each kind that trainers adapt: the original name, and its diffusers layers in the order of their rows.
WAN_LAYERS = {
    "blocks.0.self_attn.q": ["blocks.0.attn1.to_q"],
    "blocks.0.self_attn.o": ["blocks.0.attn1.to_out.0"],
    "blocks.1.cross_attn.v": ["blocks.1.attn2.to_v"],
    "blocks.1.cross_attn.k_img": ["blocks.1.attn2.add_k_proj"],
    "blocks.1.ffn.0": ["blocks.1.ffn.net.0.proj"],
    "blocks.1.ffn.2": ["blocks.1.ffn.net.2"],
    "time_projection.1": ["condition_embedder.time_proj"],
    "head.head": ["proj_out"],
}
HUNYUAN_LAYERS = {
    "double_blocks.0.img_attn_qkv": [f"transformer_blocks.0.attn.to_{x}" for x in "qkv"],
    "double_blocks.0.txt_attn_qkv": [f"transformer_blocks.0.attn.add_{x}_proj" for x in "qkv"],
    "double_blocks.0.txt_attn_proj": ["transformer_blocks.0.attn.to_add_out"],
    "double_blocks.0.img_mlp.fc1": ["transformer_blocks.0.ff.net.0.proj"],
    "double_blocks.0.img_mod.linear": ["transformer_blocks.0.norm1.linear"],
    "single_blocks.1.linear1": [
        f"single_transformer_blocks.1.{x}" for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ],
    "single_blocks.1.linear2": ["single_transformer_blocks.1.proj_out"],
}

# The start of a key, the endings of its two matrices, and whether alpha stands beside them.
ORIGINAL_STYLES = {
    "comfyui": ("diffusion_model.", "lora_A.weight", "lora_B.weight", False),
    "comfyui-alpha": ("diffusion_model.", "lora_down.weight", "lora_up.weight", True),
    "kohya": ("lora_unet_", "lora_down.weight", "lora_up.weight", True),
    "diffusion-pipe": ("transformer.", "lora_A.weight", "lora_B.weight", False),
    "diffsynth": ("", "lora_A.default.weight", "lora_B.default.weight", False),
}


def original_lora(path, style, layers, shapes, rank=3, alpha=7.0):
    """Write a random LoRA, and return the change that it means for each diffusers layer."""
    prefix, down_ending, up_ending, has_alpha = ORIGINAL_STYLES[style]
    tensors, changes = {}, {}
    for layer, parts in layers.items():
        rows = [shapes[f"{part}.weight"][0] for part in parts]
        down, up = torch.randn(rank, shapes[f"{parts[0]}.weight"][1]), torch.randn(sum(rows), rank)
        key = prefix + (layer.replace(".", "_") if style == "kohya" else layer)
        tensors |= {f"{key}.{down_ending}": down, f"{key}.{up_ending}": up}
        tensors |= {f"{key}.alpha": torch.tensor(alpha)} if has_alpha else {}
        changes |= dict(zip(parts, ((alpha / rank if has_alpha else 1) * up @ down).split(rows), strict=True))
    (torch.save if path.suffix == ".pt" else save_file)(tensors, path)
    return changes


def original_checkpoint(state, key_map):
    """`state` under original names. The tests check the result with diffusers' own converters."""
    result = {}
    for name in state:
        layer, leaf = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()
        entry = key_map.from_diffusers(layer)
        original = re.sub(r"^(time_in|guidance_in|txt_in\.t_embedder)\.in_layer", r"\1.mlp.0", entry.spellings[0])
        original = re.sub(r"^(time_in|guidance_in|txt_in\.t_embedder)\.out_layer", r"\1.mlp.2", original)
        original = original.replace("c_embedder.in_layer", "c_embedder.linear_1")
        original = original.replace("c_embedder.out_layer", "c_embedder.linear_2")
        result[original + leaf] = entry.reorder(torch.cat([state[part + leaf] for part in entry.parts]))
    return result


def as_comfyui_holds_hunyuan(name):
    for old, new in [
        (r"_attn_(qkv|proj)\.", r"_attn.\1."),
        (r"(_attn)?[._]q_norm\.weight", r"\1.norm.query_norm.scale"),
        (r"(_attn)?[._]k_norm\.weight", r"\1.norm.key_norm.scale"),
        (r"(_mod|modulation)\.linear\.", r"\1.lin."),
        (r"(_in|_embedder)\.(mlp\.0|linear_1)\.", r"\1.in_layer."),
        (r"(_in|_embedder)\.(mlp\.2|linear_2)\.", r"\1.out_layer."),
        (r"mlp\.fc1\.", "mlp.0."),
        (r"mlp\.fc2\.", "mlp.2."),
    ]:
        name = re.sub(old, new, name)
    return f"model.model.{name}"


def diffsynth_module(name):
    """One of DiffSynth-Studio's models, without the packages that it imports for downloads and video files."""
    if not find_spec("diffsynth"):
        pytest.skip("needs `pip install --no-deps diffsynth`")
    from transformers import Wav2Vec2Processor  # noqa: F401  (first, so that transformers sees what is really there)

    absent = [package for package in ("modelscope", "torchvision", "imageio") if not find_spec(package)]
    mocked = [package + part for package in absent for part in ("", ".transforms", ".v3")]
    sys.modules.update(dict.fromkeys(mocked, mock.MagicMock()))
    try:
        return importlib.import_module(f"diffsynth.models.{name}")
    finally:
        for package in mocked:
            del sys.modules[package]


def stamp(version):
    return {"reeltune": json.dumps({"version": version, "metadata": {}})}


def assert_changes(lora, changes):
    assert lora.layers.keys() == changes.keys()
    for layer, (down, up) in lora.layers.items():
        torch.testing.assert_close(up @ down, changes[layer], atol=1e-5, rtol=1e-5)


def as_scaled_fp8(state, scale_key="scale_weight"):
    """A text encoder as ComfyUI's `fp8_e4m3fn_scaled` files hold it, with the tokenizer that they carry."""
    result = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn), "spiece_model": torch.ones(9, dtype=torch.uint8)}
    for name, tensor in state.items():
        if tensor.ndim == 2 and not re.search("shared|embed|relative", name):
            scale = tensor.abs().max() / 448
            result |= {name: (tensor / scale).to(torch.float8_e4m3fn), name.removesuffix("weight") + scale_key: scale}
        else:
            result[name] = tensor.half()
    return result


def as_comfyui_holds_hunyuans_vae(state, stages=4):
    """In the names of latent diffusion's autoencoder, whose attention is made of convolutions."""
    result = {}
    for name, tensor in state.items():
        if ".attentions.0.to_" in name and tensor.ndim == 2:
            tensor = tensor[:, :, None, None, None]
        for stage in range(stages):
            name = name.replace(f"down_blocks.{stage}.", f"down.{stage}.")
            name = name.replace(f"up_blocks.{stage}.", f"up.{stages - 1 - stage}.")
        for old, new in [
            ("mid_block.resnets.0", "mid.block_1"),
            ("mid_block.resnets.1", "mid.block_2"),
            ("mid_block.attentions.0", "mid.attn_1"),
            ("to_out.0", "proj_out"),
            (".to_", "."),
            ("group_norm", "norm"),
            ("resnets", "block"),
            ("samplers.0", "sample"),
            ("conv_shortcut", "nin_shortcut"),
            ("conv_norm_out", "norm_out"),
        ]:
            name = name.replace(old, new)
        result[name] = tensor
    return result


def sparse_file(path, shapes):
    """A safetensors file of zeros with a true header, which takes no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path
