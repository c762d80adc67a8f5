"""One LoRA step (forward, backward, clipping, AdamW): ours, stock diffusers + peft, and stock with compiled blocks.

    python -m benchmarks.lora_step --model wan-1.3b

All three have the same random weights, adapted layers and inputs, so their first losses agree. The exit status is 1
if a target is missed.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import diffusers
import torch
import torch.nn.functional as F
import tyro
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks import full_size, timing
from reeltune.common import memory, schedulers
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig

TEXT_TOKENS = 60
TARGETS = {("wan-1.3b", 81): (1.6, 16.0), ("wan-14b", 81): (1.35, 70.0)}
"""At 480x832, by model and frames: the least speed against stock, and the most GiB."""

Velocity = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    model: Literal["wan-1.3b", "wan-14b"] = "wan-1.3b"
    frames: int = 81
    height: int = 480
    width: int = 832
    rank: int = 32
    memory_gb: tuple[float, ...] = ()
    """Time ours under each of these caps. Default: the target's, or else 70."""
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
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours(cfg: Config, spec: Any, text: Tensor, cap_gib: float) -> timing.Step:
    model = wan.WanTransformer.skeleton(spec)
    weights = full_size.random_weights(model, text.device)
    model.files, model.compute_dtype = lambda: weights, torch.bfloat16
    lora.make_trainable(model, ModelConfig(rank=cfg.rank)).load_weights(text.device)
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    model.activation_budget = memory.activation_budget(text.device, cap_gib, 3 * trained)
    shape = spec.latent_shape(cfg.frames, cfg.height, cfg.width)
    return training_step(model, lambda x, sigma: model(x, sigma, {"text": text}), shape, text.device)


def stock(cfg: Config, spec: Any, text: Tensor, compiled: bool) -> timing.Step:
    model = full_size.stock(diffusers.WanTransformer3DModel, spec.config, text.device)
    targets = list(wan.WanTransformer.lora_targets)
    model.add_adapter(LoraConfig(r=cfg.rank, lora_alpha=cfg.rank, target_modules=targets))
    cast_training_params(model)
    model.enable_gradient_checkpointing()
    if compiled:
        model.compile_repeated_blocks()
    padded = F.pad(text, (0, 0, 0, 512 - TEXT_TOKENS))

    def velocity(x: Tensor, sigma: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x.bfloat16(), 1000 * sigma, padded).sample

    return training_step(model, velocity, spec.latent_shape(cfg.frames, cfg.height, cfg.width), text.device)


def main(cfg: Config) -> bool:
    memory.avoid_fragmentation()
    device = torch.device("cuda")
    with tempfile.TemporaryDirectory() as folder:
        spec = wan.read_spec(str(full_size.write_configs(cfg.model, Path(folder))))
    text = torch.randn(1, TEXT_TOKENS, 4096, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    target = TARGETS.get((cfg.model, cfg.frames)) if (cfg.height, cfg.width, cfg.rank) == (480, 832, 32) else None
    print(
        f"{cfg.model} at {cfg.frames}x{cfg.height}x{cfg.width}, rank {cfg.rank}: {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )

    peers: dict[str, timing.Result] = {}
    for peer in cfg.peers:
        peers[peer] = timing.measure(partial(stock, cfg, spec, text, peer == "compiled"), cfg.repeats)
        timing.report(peer, peers[peer], peers.get("stock"))
    results = []
    for cap in cfg.memory_gb or (target[1] if target else 70.0,):
        results.append(timing.measure(partial(ours, cfg, spec, text, cap), cfg.repeats, cfg.profile))
        timing.report(f"ours within {cap:g} GiB", results[-1], peers.get("stock"))
    if not target or "stock" not in peers:
        return True
    speed, most = target
    met = any(peers["stock"].seconds / r.seconds >= speed and r.peak_gib <= most for r in results)
    print(f"Target, {speed}x stock in at most {most:g} GiB: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
