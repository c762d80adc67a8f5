"""The released architectures as pipeline folders that take no room: configs, and weight files that are all holes.

The sizes are those in diffusers' script that converted Wan, and the defaults of its HunyuanVideo classes.
"""

import json
import math
from functools import cache

import diffusers
import torch

from benchmarks import lora_step_ltx2
from tests.configs import hub

_14B = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824}
_I2V = _14B | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
_5B = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
TRANSFORMERS = {
    hub.WAN_1_3B: ({"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}, 1_418_996_800),
    hub.WAN_14B: (_14B, 14_288_491_584),
    hub.I2V_480P: (_I2V, 16_394_878_784),
    hub.I2V_720P: (_I2V, 16_394_878_784),
    hub.TI2V_5B: (_5B, 4_999_787_712),
    hub.T2V_A14B: (_14B, 14_288_491_584),
    hub.I2V_A14B: (_14B | {"in_channels": 36}, 14_288_901_184),
    hub.FUN_CONTROL: (_14B | {"in_channels": 52}, 14_289_561_664),
    hub.HUNYUAN: ({}, 12_821_012_544),
    "Lightricks/LTX-2": (lora_step_ltx2.VERSIONS["2"], 18_876_174_592),
    "diffusers/LTX-2.3-Diffusers": (lora_step_ltx2.VERSIONS["2.3"], 18_988_838_144),
    "Lightricks/LTX-2.5-Diffusers": (lora_step_ltx2.VERSIONS["2.5"], 18_987_859_200),
}
"""Each transformer's config and its number of parameters."""

_VAE_5B = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_VAE_5B |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_VAE_5B |= {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
_SHARD_BYTES = 2**30  # a private mapping of a whole 14B would be refused on a small machine


@cache
def transformer(name):
    """Stock diffusers' class on the meta device."""
    cls = diffusers.HunyuanVideoTransformer3DModel if name == hub.HUNYUAN else diffusers.WanTransformer3DModel
    cls = diffusers.LTX2VideoTransformer3DModel if name in hub.LTX2 else cls
    with torch.device("meta"):
        model = cls(**TRANSFORMERS[name][0])
        if name == hub.FUN_CONTROL:
            model.ref_conv = torch.nn.Conv2d(16, 5120, 2, 2)
    return model


def write_pipeline(name, folder):
    """Every part's config, as a dry run finds a Hub model."""
    variant = hub.VARIANTS[name]
    parts = {"transformer": transformer(name)}
    index = {"_class_name": "WanImageToVideoPipeline" if variant in ("i2v", "moe-i2v") else "WanPipeline"}
    others = ["text_encoder", "tokenizer", *["image_encoder", "image_processor"] * (variant == "i2v")]
    if variant == "hunyuan":
        with torch.device("meta"):
            parts["vae"] = diffusers.AutoencoderKLHunyuanVideo()
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)
        index["_class_name"] = "HunyuanVideoPipeline"
        others += ["text_encoder_2", "tokenizer_2"]
    elif variant == "ltx2":
        with torch.device("meta"):
            parts |= {"vae": lora_step_ltx2.video_vae(), "audio_vae": diffusers.AutoencoderKLLTX2Audio()}
        parts["scheduler"], index["_class_name"] = diffusers.FlowMatchEulerDiscreteScheduler(), "LTX2Pipeline"
        others += ["connectors", "vocoder"]
    else:
        with torch.device("meta"):
            parts["vae"] = diffusers.AutoencoderKLWan(**_VAE_5B if variant == "ti2v" else {})
        parts["scheduler"] = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        index["expand_timesteps"] = variant == "ti2v"
    if variant.startswith("moe"):
        parts["transformer_2"], index["boundary_ratio"] = parts["transformer"], 0.875 if variant == "moe" else 0.9
    for component, part in parts.items():
        part.save_config(folder / component)
        index[component] = ["diffusers", type(part).__name__]
    for component in others:
        (folder / component).mkdir()
        (folder / component / ("tokenizer.json" if "tokenizer" in component else "config.json")).write_text("{}")
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_weights(name, folder):
    """bf16 shards with true headers. The rest of each file is a hole."""
    folder.mkdir(parents=True, exist_ok=True)
    shards, sizes = [{}], [0]
    for key, parameter in transformer(name).named_parameters():
        if sizes[-1] > _SHARD_BYTES:
            shards.append({})
            sizes.append(0)
        offsets = [sizes[-1], sizes[-1] + 2 * math.prod(parameter.shape)]
        shards[-1][key], sizes[-1] = {"dtype": "BF16", "shape": [*parameter.shape], "data_offsets": offsets}, offsets[1]
    places = {}
    for number, (shard, size) in enumerate(zip(shards, sizes, strict=True), 1):
        path = folder / f"diffusion_pytorch_model-{number:05}-of-{len(shards):05}.safetensors"
        header = json.dumps(shard).encode()
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + size)
        places |= dict.fromkeys(shard, path.name)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
