"""One LoRA step (forward, backward, clipping, AdamW): ours, stock diffusers + peft, and stock with compiled blocks.

    python -m benchmarks.lora_step --model wan-1.3b
    python -m benchmarks.lora_step --model wan-1.3b --attention-backward 1 0.25 0.125
    python -m benchmarks.lora_step --model wan-1.3b --sparsity 0.9 --peers stock
    python -m benchmarks.lora_step --model wan-14b --base-precision fp8 --peers stock
    python -m benchmarks.lora_step --model hunyuan --peers stock
    python -m benchmarks.lora_step --model hunyuan --frames 125 --peers
    python -m benchmarks.lora_step --model ltx-2.3 --peers stock

All three have the same random weights, adapted layers and inputs, so their first losses agree. With --sparsity, ours
also adapts the gates and the peers stay dense. The exit status is 1 if a target is missed.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal

import diffusers
import torch
import torch.nn.functional as F
import tyro
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks import full_size, lora_step_ltx2, timing
from reeltune.common import quant, schedulers
from reeltune.common.memory import devices
from reeltune.common.models import hunyuan, lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer

TEXT_TOKENS = 60
TARGETS: dict[tuple[str, int, float | None, str], dict[float, float | None]] = {
    ("wan-1.3b", 81, None, "bf16"): {16: 1.6, 70: 1.7},
    ("wan-1.3b", 17, None, "bf16"): {70: 1.5},
    ("wan-1.3b", 1, None, "bf16"): {70: 1.5},
    ("wan-1.3b", 81, 0.9, "bf16"): {70: 3.0},
    ("wan-14b", 81, None, "bf16"): {70: 1.4},
    ("wan-14b", 17, None, "bf16"): {70: 1.5},
    ("wan-14b", 1, None, "bf16"): {70: 1.5},
    ("wan-14b", 81, None, "fp8"): {70: 1.55},
    ("hunyuan", 49, None, "bf16"): {48: 1.7},
    ("hunyuan", 125, None, "bf16"): {75: None},
}
"""At 480x832 and rank 32, by model, frames, sparsity and base: within so many GiB, the least speed against stock."""
SAMPLED_SHARE = 0.25
SAMPLED_TARGETS: dict[tuple[str, int, float | None, str], dict[float, float | None]] = {
    ("wan-1.3b", 81, None, "bf16"): {16: 2.3, 70: 2.5},
    ("wan-14b", 81, None, "bf16"): {15: 1.9},
    ("wan-14b", 81, None, "fp8"): {70: 2.3},
    ("hunyuan", 49, None, "bf16"): {48: 2.7},
}
"""The same with `SAMPLED_SHARE` of the attention backward."""
OURS: dict[str, type[Transformer]] = {"wan": wan.WanTransformer, "hunyuan": hunyuan.HunyuanTransformer}
STOCK = {"wan": diffusers.WanTransformer3DModel, "hunyuan": diffusers.HunyuanVideoTransformer3DModel}
_DEPTHS = {"num_layers", "num_single_layers"}

Velocity = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    model: Literal["wan-1.3b", "wan-14b", "hunyuan", "ltx-2", "ltx-2.3", "ltx-2.5"] = "wan-1.3b"
    frames: int | None = None
    """Default: 81 for Wan, 49 for HunyuanVideo, 121 for LTX-2."""
    height: int | None = None
    """Default: 480x832, and 704x1280 for LTX-2."""
    width: int | None = None
    rank: int = 32
    sparsity: float | None = None
    """Give ours sparse attention (Wan only)."""
    attention_backward: tuple[float, ...] = (1,)
    """Time ours at each of these shares, choosing the tiles included. 1 is exact."""
    base_precision: quant.Precision = "bf16"
    """Of our frozen weights. The peers stay in bf16."""
    depth: float = 1.0
    """The share of the blocks to build, for sizes at which the whole model does not fit. Targets need all of them."""
    memory_gb: tuple[float, ...] = ()
    """Time ours under each of these caps. Default: the targets', or else 70."""
    host_gb: float | None = None
    """Plan for a host with this much memory. Default: what is free."""
    peers: tuple[Literal["stock", "compiled"], ...] = ("stock", "compiled")
    repeats: int = 5
    profile: bool = False
    """List the kernels in one of our steps."""


def training_step(model: nn.Module, velocity: Velocity, shape: tuple[int, ...], device: torch.device) -> timing.Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    generator = torch.Generator(device).manual_seed(0)
    latents, noise = torch.randn(2, 1, *shape, generator=generator, device=device)
    sigma = torch.tensor([0.7], device=device)

    def step() -> Tensor:
        loss = F.mse_loss(velocity(schedulers.add_noise(latents, noise, sigma), sigma).float(), noise - latents)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack([loss.detach(), norm])

    return step


def with_share(model: Transformer, step: timing.Step) -> Callable[..., Tensor]:
    """`step` with a share for the attention backward, and new draws at each call, as in a run."""
    calls = count()

    def sampled(share: float = 1) -> Tensor:
        with model.sampled_backward.micro_batch(share, (next(calls),)):
            return step()

    return sampled


def ours(cfg: Config, spec: Spec, text: Tensor, cap_gib: float) -> Callable[..., Tensor]:
    model = full_size.meta_model(OURS[spec.family], spec, text.device)
    if cfg.sparsity is not None:
        model.use_sparsity(cfg.sparsity)
    lora.make_trainable(model, ModelConfig(rank=cfg.rank)).use_precision(cfg.base_precision, text.device)
    full_size.load(model, _shape(cfg, spec), text.device, cap_gib, cfg.host_gb)
    conditioning = {"text": text, "text_lengths": torch.tensor([TEXT_TOKENS]), "pooled": _pooled(text)}
    step = training_step(model, lambda x, sigma: model(x, sigma, conditioning), _shape(cfg, spec), text.device)
    return with_share(model, step)


def stock(cfg: Config, spec: Spec, text: Tensor, compiled: bool) -> timing.Step:
    model = full_size.stock(STOCK[spec.family], dict(spec.config), text.device)
    targets = list(OURS[spec.family].lora_targets)
    model.add_adapter(LoraConfig(r=cfg.rank, lora_alpha=cfg.rank, target_modules=targets))
    cast_training_params(model)
    model.enable_gradient_checkpointing()
    if compiled:
        model.compile_repeated_blocks()
    if spec.family == "wan":  # the text as each stock pipeline passes it
        conditioning = [F.pad(text, (0, 0, 0, 512 - TEXT_TOKENS))]
    else:
        mask = F.pad(torch.ones_like(text[..., 0]), (0, 256 - TEXT_TOKENS))
        guidance = torch.tensor([1000.0], device=text.device)
        conditioning = [F.pad(text, (0, 0, 0, 256 - TEXT_TOKENS)), mask, _pooled(text), guidance]

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x.bfloat16(), 1000 * sigma, *conditioning).sample

    return training_step(model, velocity, _shape(cfg, spec), text.device)


def read_spec(cfg: Config) -> Spec:
    with tempfile.TemporaryDirectory() as folder:
        if cfg.model == "hunyuan":
            spec = hunyuan.read_spec(str(full_size.write_hunyuan_configs(Path(folder))))
        else:
            spec = wan.read_spec(str(full_size.write_configs(cfg.model, Path(folder))))
    depths = {key: max(1, round(cfg.depth * spec.config[key])) for key in spec.config.keys() & _DEPTHS}
    return replace(spec, config={**spec.config, **depths})


def main(cfg: Config) -> bool:
    if not cfg.model.startswith("wan") and cfg.sparsity is not None:
        sys.exit("--sparsity is for Wan only.")
    devices.avoid_fragmentation()
    if cfg.model.startswith("ltx"):
        return lora_step_ltx2.main(cfg)
    device, spec = torch.device("cuda"), read_spec(cfg)
    frames = cfg.frames or spec.frames
    text = torch.randn(1, TEXT_TOKENS, 4096, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    usual = (*_size(cfg), cfg.rank, cfg.depth) == (480, 832, 32, 1)
    row, tables = (cfg.model, frames, cfg.sparsity, cfg.base_precision), {1: TARGETS, SAMPLED_SHARE: SAMPLED_TARGETS}
    targets = {share: tables.get(share, {}).get(row, {}) if usual else {} for share in cfg.attention_backward}
    blocks = sum(spec.config[key] for key in spec.config.keys() & _DEPTHS)
    print(
        f"{cfg.model}, {blocks} blocks, {frames}x{'x'.join(map(str, _size(cfg)))}, rank {cfg.rank}, "
        f"sparsity {cfg.sparsity}, base in {cfg.base_precision}: {torch.cuda.get_device_name()}, "
        f"torch {torch.__version__}"
    )

    peers: dict[str, timing.Result] = {}
    for peer in cfg.peers:
        peers[peer] = timing.measure(partial(stock, cfg, spec, text, peer == "compiled"), cfg.repeats)
        timing.report(peer, peers[peer], peers.get("stock"))
    missed = 0
    for cap in cfg.memory_gb or sorted({cap for caps in targets.values() for cap in caps}) or (70,):
        step = timing.in_empty_gpu(partial(ours, cfg, spec, text, cap))
        for share in cfg.attention_backward:
            result = timing.time_step(partial(step, share), cfg.repeats, cfg.profile)
            timing.report(f"ours within {cap:g} GiB, {describe(share)}", result, peers.get("stock"))
            if cap in targets[share] and (not (speed := targets[share][cap]) or "stock" in peers):
                met = result.peak_gib <= cap and (not speed or peers["stock"].seconds / result.seconds >= speed)
                print(f"Target, {f'{speed}x stock' if speed else 'a step'}: {'met' if met else 'MISSED'}")
                missed += not met
        del step
    return not missed


def describe(share: float) -> str:
    return "exact" if share == 1 else f"share {share:g}"


def _shape(cfg: Config, spec: Spec) -> tuple[int, ...]:
    return spec.latent_shape(cfg.frames or spec.frames, *_size(cfg))


def _size(cfg: Config) -> tuple[int, int]:
    return cfg.height or 480, cfg.width or 832


def _pooled(text: Tensor) -> Tensor:
    """Stands in for CLIP's summary, which only HunyuanVideo reads."""
    return text[:, 0, :768]


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
