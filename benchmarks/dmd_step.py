"""A five-step DMD cycle from clips: one base with switched adapters, against three stock diffusers + peft models.

    python -m benchmarks.dmd_step --attention-backward 1 0.25
    python -m benchmarks.dmd_step --model wan-14b --no-stock --memory-gb 75

Both run the same losses and the same forward passes: five critic updates, and one student update with a guided
teacher. The exit status is 1 if the target is missed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import diffusers
import torch
import torch.nn.functional as F
import tyro
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from benchmarks import full_size, lora_step, timing
from reeltune.common import distill, schedulers
from reeltune.common.memory import devices
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec, Tensors

TARGETS = {1: 1.5, lora_step.SAMPLED_SHARE: 1.9}
"""For the default settings, by the share of the attention backward: the least speed against stock."""

Network = Callable[[Tensor, Tensor, Tensors], Tensor]


@dataclass(frozen=True)
class Config:
    model: Literal["wan-1.3b", "wan-14b"] = "wan-1.3b"
    frames: int = 61
    height: int = 448
    width: int = 832
    memory_gb: float = 20
    attention_backward: tuple[float, ...] = (1,)
    """Time ours at each of these shares. 1 is exact."""
    stock: bool = True
    repeats: int = 2
    generator_every: int = 5
    profile: bool = False
    """List the kernels in one of our cycles."""


def cycle(
    cfg: Config, spec: Spec, student: Network, critic: Network, teacher: Network, trained: list[list[nn.Parameter]]
) -> timing.Step:
    """`trained` has the student's parameters, then the critic's. The first call warms up with one step of each."""
    device = trained[0][0].device
    generator = torch.Generator(device).manual_seed(0)
    shape = (1, *spec.latent_shape(cfg.frames, cfg.height, cfg.width))
    normal = partial(torch.randn, generator=generator, device=device)
    latents, sigma = normal(shape), torch.tensor([0.8], device=device)
    text, negative = ({"text": normal(1, lora_step.TEXT_TOKENS, 4096)} for _ in range(2))
    optimizers = [torch.optim.AdamW(parameters, lr=1e-4, fused=True) for parameters in trained]
    real, fake = schedulers.guided(teacher, text, negative, 4.5), lambda x, sigma: critic(x, sigma, text)
    lengths = iter([1])

    def sample() -> Tensor:
        return distill.denoiser(lambda _: student, text)(torch.lerp(latents, normal(shape), 0.757), 0.757)

    def update(role: int, loss: Tensor) -> Tensor:
        loss.backward()
        norm = nn.utils.clip_grad_norm_(trained[role], 1.0)
        optimizers[role].step()
        optimizers[role].zero_grad()
        return torch.stack([loss.detach(), norm])

    def steps() -> Tensor:
        outputs = update(0, distill.generator_loss(sample(), normal(shape), sigma, real, fake))
        for _ in range(next(lengths, cfg.generator_every)):
            with torch.no_grad():
                clip = sample()
            update(1, distill.critic_loss(clip, normal(shape), sigma, fake))
        return outputs

    return steps


def ours(cfg: Config, spec: Spec, device: torch.device) -> Callable[[float], timing.Step]:
    """Makes a cycle for a share of the attention backward."""
    model = full_size.meta_model(wan.WanTransformer, spec, device)
    for role in ("student", "critic"):
        lora.make_trainable(model, ModelConfig(), role)
    full_size.load(model, spec.latent_shape(cfg.frames, cfg.height, cfg.width), device, cfg.memory_gb)
    student, critic, teacher = (partial(model, adapters=adapters) for adapters in (("student",), ("critic",), ()))
    trained = [[p for name, p in model.named_parameters() if f".{role}." in name] for role in ("student", "critic")]
    return lambda share: partial(
        lora_step.with_share(model, cycle(cfg, spec, student, critic, teacher, trained)), share
    )


def stock(cfg: Config, spec: Spec, device: torch.device) -> timing.Step:
    models = [full_size.stock(diffusers.WanTransformer3DModel, dict(spec.config), device) for _ in range(3)]
    for model in models[:2]:
        model.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=list(wan.WanTransformer.lora_targets)))
        cast_training_params(model)
        model.enable_gradient_checkpointing()

    def call(model: nn.Module, x: Tensor, sigma: Tensor, conditioning: Tensors) -> Tensor:
        text = F.pad(conditioning["text"], (0, 0, 0, 512 - lora_step.TEXT_TOKENS))
        with torch.autocast(device.type, torch.bfloat16):
            return model(x.bfloat16(), 1000 * sigma, text.bfloat16()).sample.float()

    student, critic, teacher = (partial(call, model) for model in models)
    trained = [[p for p in model.parameters() if p.requires_grad] for model in models[:2]]
    return cycle(cfg, spec, student, critic, teacher, trained)


def main(cfg: Config) -> bool:
    devices.avoid_fragmentation()
    device, spec = torch.device("cuda"), lora_step.read_spec(lora_step.Config(cfg.model))
    print(f"{cfg}: {torch.cuda.get_device_name()}, torch {torch.__version__}")
    peer = timing.measure(partial(stock, cfg, spec, device), cfg.repeats) if cfg.stock else None
    if peer:
        timing.report("stock", peer, peer)
    usual = cfg == Config(attention_backward=cfg.attention_backward, repeats=cfg.repeats, profile=cfg.profile)
    cycle_at, missed = timing.in_empty_gpu(partial(ours, cfg, spec, device)), 0
    for share in cfg.attention_backward:
        result = timing.time_step(cycle_at(share), cfg.repeats, cfg.profile)
        timing.report(f"ours within {cfg.memory_gb:g} GiB, {lora_step.describe(share)}", result, peer)
        if peer and usual and share in TARGETS:
            met = peer.seconds / result.seconds >= TARGETS[share] and result.peak_gib <= cfg.memory_gb
            print(f"Target, {TARGETS[share]}x stock: {'met' if met else 'MISSED'}")
            missed += not met
    return not missed


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
