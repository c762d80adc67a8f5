"""What it costs for two 14B experts to take turns on one GPU: LoRA steps that follow a switch, against others.

    python -m benchmarks.expert_switch

It needs about 60 GiB of host memory. The exit status is 1 if the target is missed.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from benchmarks import full_size, lora_step, timing
from recipes import wan22_moe_low_high_noise as recipe
from reeltune.common.memory import devices, offload
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig

TARGET = 0.03


@dataclass(frozen=True)
class Config:
    frames: int = 81
    height: int = 480
    width: int = 832
    sparsity: float | None = None
    memory_gb: float = 75.0
    switch_every: int = recipe.Config.switch_every
    switches: int = 2
    """Each is timed together with the step after it."""


def seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def build(cfg: Config, spec: wan.WanSpec, device: torch.device) -> wan.WanTransformer:
    model = full_size.meta_model(wan.WanTransformer, spec, device)
    model.use_sparsity(cfg.sparsity)
    return lora.make_trainable(model, ModelConfig())


def prepare(cfg: Config) -> tuple[offload.BlockOffloader, dict[wan.WanTransformer, timing.Step]]:
    """Both experts, parked on the host, and a training step for each."""
    devices.avoid_fragmentation()
    device = torch.device("cuda")
    with tempfile.TemporaryDirectory() as folder:
        spec = wan.read_spec(str(full_size.write_configs("wan-14b", Path(folder))))
    shape = spec.latent_shape(cfg.frames, cfg.height, cfg.width)
    conditioning = {"text": torch.randn(1, lora_step.TEXT_TOKENS, 4096, device=device)}
    offloader = offload.BlockOffloader(device)

    def step_of(model: wan.WanTransformer) -> timing.Step:
        offloader.load(model, takes_turns=True)
        offloader.stream(model, 0)
        torch.cuda.empty_cache()
        return lora_step.training_step(model, lambda x, sigma: model(x, sigma, conditioning), shape, device)

    models = [build(cfg, spec, device) for _ in range(2)]
    return offloader, {model: step_of(model) for model in models}


def measure(cfg: Config, offloader: offload.BlockOffloader, steps: dict[wan.WanTransformer, timing.Step]) -> bool:
    models = list(steps)
    trained = sum(parameter.nbytes for parameter in models[0].parameters() if parameter.requires_grad)
    coming = offloader.absent_bytes() + 5 * trained  # one expert's gradients, and both experts' two moments
    for model in models:
        model.set_activation_budget(devices.activation_room(offloader.device, cfg.memory_gb, coming))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cfg}")
    print(f"warm-up step: {seconds(steps[models[0]]):.2f} s", flush=True)
    switching, steady = [], []
    for number in range(1, cfg.switches + 1):
        switching.append(seconds(steps[models[number % 2]]))
        steady.append(seconds(steps[models[number % 2]]))
        print(f"with a switch: {switching[-1]:.3f} s; without: {steady[-1]:.3f} s", flush=True)
    peak = torch.cuda.max_memory_reserved() / devices.GIB
    cost = (statistics.mean(switching) / statistics.mean(steady) - 1) / cfg.switch_every
    print(f"Peak {peak:.1f} GiB. Every {cfg.switch_every} steps: {cost:.2%}.")
    met = cost < TARGET and peak <= cfg.memory_gb
    print(f"Target, under {TARGET:.0%} in at most {cfg.memory_gb:g} GiB: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    config = tyro.cli(Config)
    sys.exit(not measure(config, *prepare(config)))
