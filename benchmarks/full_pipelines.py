"""Whole pipeline folders of released size with random weights, text encoders included.

    python -m benchmarks.full_pipelines wan-1.3b /some/folder --text-layers 1

It needs no GPU and little memory: the weights go to disk shard by shard.
"""

import json
import math
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import diffusers
import torch
import transformers
import tyro
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks import full_size
from reeltune import ASSETS

UMT5_XXL: dict[str, Any] = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64}
LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128320,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
CLIP_L: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_SHARD = 2**29  # values
_NOISE = 16_777_259  # values; a prime, so that no row of a weight repeats another

Name = Literal["wan-1.3b", "wan-14b", "hunyuan"]


def write(name: Name, folder: Path, /, text_layers: int | None = None, text_from: Path | None = None) -> None:
    """Write one pipeline.

    Args:
        text_layers: Makes the large text encoder shallower.
        text_from: A pipeline of the same family, whose text encoders this one links to.
    """
    torch.manual_seed(0)
    if name == "hunyuan":
        full_size.write_hunyuan_configs(folder)
        with init_empty_weights():
            llama = transformers.LlamaModel(transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=text_layers or 32))
            clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L))
        encoders, dtype = {"text_encoder": llama, "text_encoder_2": clip}, torch.float16
        vae, transformer = diffusers.AutoencoderKLHunyuanVideo, diffusers.HunyuanVideoTransformer3DModel
    else:
        full_size.write_configs(name, folder)
        with init_empty_weights():
            config = transformers.UMT5Config(**UMT5_XXL, num_layers=text_layers or 24)
            encoders, dtype = {"text_encoder": transformers.UMT5EncoderModel(config)}, torch.bfloat16
        vae, transformer = diffusers.AutoencoderKLWan, diffusers.WanTransformer3DModel

    for tokenizer in (ASSETS / f"toy-{name.split('-')[0]}").glob("tokenizer*"):  # small, but of the right kind
        shutil.copytree(tokenizer, folder / tokenizer.name)
    for component, encoder in encoders.items():
        if text_from:
            (folder / component).symlink_to((text_from / component).resolve())
        else:
            encoder.config.save_pretrained(folder / component)
            _write_weights(encoder, folder / component / "model", dtype)
    vae().save_pretrained(folder / "vae")
    with init_empty_weights():
        empty = transformer.from_config(transformer.load_config(folder / "transformer"))
    _write_weights(empty, folder / "transformer" / "diffusion_pytorch_model", torch.bfloat16)


def _write_weights(model: nn.Module, stem: Path, dtype: torch.dtype) -> None:
    shards: list[dict[str, tuple[int, ...]]] = []
    size = _SHARD
    for name, parameter in model.named_parameters():
        if name == "encoder.embed_tokens.weight":  # UMT5's second name for `shared`
            continue
        if size >= _SHARD:
            shards.append({})
            size = 0
        shards[-1][name] = tuple(parameter.shape)
        size += parameter.numel()
    noise = torch.randn(_NOISE)
    files = [f"{stem.name}-{number:05}.safetensors" for number in range(len(shards))]

    def write_shard(file: str, shapes: dict[str, tuple[int, ...]]) -> None:
        weights = {name: _weight(name, shape, noise, dtype) for name, shape in shapes.items()}
        save_file(weights, stem.with_name(file), {"format": "pt"})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_shard, files, shards))
    index = {name: file for file, shapes in zip(files, shards, strict=True) for name in shapes}
    stem.with_suffix(".safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _weight(name: str, shape: tuple[int, ...], noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Scaled like `full_size.random_weight`, but cut from repeats of `noise`: a CPU takes minutes to draw 14B."""
    if len(shape) == 1:
        return full_size.random_weight(name, shape, noise.device).to(dtype)
    count, start = math.prod(shape), zlib.crc32(name.encode()) % len(noise)
    period = torch.cat([noise[start : start + count], noise[: max(0, min(start, start + count - len(noise)))]])
    period = period.div_(math.sqrt(count // shape[0])).to(dtype)
    return torch.cat([period[: count - done] for done in range(0, count, len(period))]).view(shape)


if __name__ == "__main__":
    tyro.cli(write)
