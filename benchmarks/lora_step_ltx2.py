"""LTX-2's part of `benchmarks.lora_step`: a step on video and audio, at 121x704x1280 unless the flags say otherwise.

python -m benchmarks.lora_step --model ltx-2.3 --peers stock
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks import full_size, timing
from reeltune.common.models import lora, ltx2
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.ltx2.encoder import TEXT_TOKENS

_FROM_2_3 = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
VERSIONS: dict[str, dict[str, Any]] = {"2": {"rope_type": "split"}}
VERSIONS["2.3"] = VERSIONS["2"] | dict.fromkeys(_FROM_2_3, True) | {"use_prompt_embeddings": False}
VERSIONS["2.5"] = VERSIONS["2.3"] | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
"""Where each release's transformer differs from the defaults of diffusers' class."""
SIZE = 121, 704, 1280
LARGE_GIB, LARGE_TARGET = 70, 1.4
"""Within this memory, the least speed against stock."""
SMALL_GIB, SMALL_TARGET = 23, 0.9
"""Within this memory, the least share of that speed."""
CUDA = torch.device("cuda")

Velocities = Callable[[Tensor, Tensor, Tensor, Tensor, list[Tensor]], tuple[Tensor, Tensor]]
"""A model as a function of video, audio, their two sigmas and their two texts."""


def video_vae() -> Any:
    return diffusers.AutoencoderKLLTX2Video(temporal_compression_ratio=8, spatial_compression_ratio=32)


def write_configs(version: str, folder: Path) -> Path:
    """A pipeline folder without weights: enough to read its spec."""
    with torch.device("meta"):
        parts = {
            "transformer": diffusers.LTX2VideoTransformer3DModel(**VERSIONS[version]),
            "vae": video_vae(),
            "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        }
    for component, part in parts.items():
        part.save_config(folder / component)
    index = {component: ["diffusers", type(part).__name__] for component, part in parts.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "LTX2Pipeline", **index}))
    return folder


def training_step(model: nn.Module, velocities: Velocities, spec: Any, shape: tuple[int, ...]) -> timing.Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    normal = partial(torch.randn, generator=torch.Generator(CUDA).manual_seed(0), device=CUDA)
    (video, noise), (audio, audio_noise) = normal(2, 1, *shape), normal(2, 1, *spec.audio_shape(shape[1]))
    own = ("cross_attention_dim", "audio_cross_attention_dim")
    widths = ("caption_channels",) * 2 if spec.config["use_prompt_embeddings"] else own
    texts = [normal(1, TEXT_TOKENS, spec.config[width]).bfloat16() for width in widths]
    sigma, audio_sigma = torch.tensor([[0.7], [0.4]], device=CUDA)

    def step() -> Tensor:
        seen, heard = velocities(video.lerp(noise, 0.7), audio.lerp(audio_noise, 0.4), sigma, audio_sigma, texts)
        loss = F.mse_loss(seen.float(), noise - video) + F.mse_loss(heard.float(), audio_noise - audio)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss.detach(), norm])

    return step


def ours(cfg: Any, spec: Any, shape: tuple[int, ...], cap_gib: float) -> Callable[[float], Tensor]:
    """A step, as a function of the share of its attention backward."""
    model = full_size.meta_model(ltx2.Ltx2Transformer, spec, CUDA)
    lora.make_trainable(model, ModelConfig(rank=cfg.rank)).use_precision(cfg.base_precision, CUDA)
    full_size.load(model, shape, CUDA, cap_gib, cfg.host_gb)

    def velocities(video: Tensor, audio: Tensor, sigma: Tensor, audio_sigma: Tensor, texts: list[Tensor]) -> Any:
        conditioning = {"text": texts[0], "audio_text": texts[1], "audio": audio, "audio_sigma": audio_sigma}
        return model(video, sigma, conditioning)

    step, calls = training_step(model, velocities, spec, shape), count()

    def sampled(share: float) -> Tensor:
        with model.sampled_backward.micro_batch(share, (next(calls),)):
            return step()

    return sampled


def stock(cfg: Any, spec: Any, shape: tuple[int, ...], compiled: bool) -> timing.Step:
    """It gets one timestep for the clip and no text mask, which is the fastest way to call it."""
    model = full_size.stock(diffusers.LTX2VideoTransformer3DModel, dict(spec.config), CUDA)
    targets = list(ltx2.Ltx2Transformer.lora_targets)
    model.add_adapter(LoraConfig(r=cfg.rank, lora_alpha=cfg.rank, target_modules=targets))
    cast_training_params(model)
    model.enable_gradient_checkpointing()
    if compiled:
        model.compile_repeated_blocks()
    options = dict(zip(("num_frames", "height", "width"), shape[1:], strict=True))
    options |= {"fps": spec.fps, "use_cross_timestep": spec.config["cross_attn_mod"]}

    def velocities(video: Tensor, audio: Tensor, sigma: Tensor, audio_sigma: Tensor, texts: list[Tensor]) -> Any:
        streams, times = (video.flatten(2).mT.bfloat16(), audio.bfloat16()), (1000 * sigma, 1000 * audio_sigma)
        with torch.autocast("cuda", torch.bfloat16):
            output = model(*streams, *texts, *times, *times, audio_num_frames=audio.shape[1], **options)
        return output.sample.mT.reshape(video.shape), output.audio_sample

    return training_step(model, velocities, spec, shape)


def main(cfg: Any) -> bool:
    """Time what a `lora_step.Config` asks for, and return whether the targets hold."""
    with tempfile.TemporaryDirectory() as folder:
        spec = ltx2.read_spec(str(write_configs(cfg.model.removeprefix("ltx-"), Path(folder))))
    spec = replace(spec, config={**spec.config, "num_layers": max(1, round(cfg.depth * spec.config["num_layers"]))})
    size = tuple(given or usual for given, usual in zip((cfg.frames, cfg.height, cfg.width), SIZE, strict=True))
    shape = spec.latent_shape(*size)
    print(
        f"{cfg.model}, {spec.config['num_layers']} blocks, {'x'.join(map(str, size))}, rank {cfg.rank}, base in "
        f"{cfg.base_precision}: {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    peers, exact = {}, {}
    for peer in cfg.peers:
        peers[peer] = timing.measure(partial(stock, cfg, spec, shape, peer == "compiled"), cfg.repeats)
        timing.report(peer, peers[peer], peers.get("stock"))
    for cap in cfg.memory_gb or (LARGE_GIB, SMALL_GIB):
        step = timing.in_empty_gpu(partial(ours, cfg, spec, shape, cap))
        for share in cfg.attention_backward:
            result = timing.time_step(partial(step, share), cfg.repeats, cfg.profile)
            timing.report(f"ours within {cap:g} GiB, share {share:g}", result, peers.get("stock"))
            if share == 1 and (size, cfg.rank, cfg.depth, cfg.base_precision) == (SIZE, 32, 1, "bf16"):
                exact[cap] = result
        del step

    missed = 0
    targets = (
        (LARGE_GIB, LARGE_TARGET, peers.get("stock"), "stock"),
        (SMALL_GIB, SMALL_TARGET, exact.get(LARGE_GIB), "that"),
    )
    for cap, speed, baseline, name in targets:
        if baseline and cap in exact:
            met = exact[cap].peak_gib <= cap and baseline.seconds / exact[cap].seconds >= speed
            print(f"Target, {speed}x {name} within {cap} GiB: {'met' if met else 'MISSED'}")
            missed += not met
    return not missed
