"""Putting models on the devices, and sharing out the memory that is left."""

import os
from dataclasses import dataclass

import psutil
import torch

from reeltune.common import console, memory, offload
from reeltune.common.memory import GIB
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import fsdp, zero
from reeltune.common.run.backend import Backend, blank_copy
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.startup import Setup, together

_BACKENDS: dict[str, type[Backend]] = {
    "replicated": Backend,
    "fsdp1": fsdp.Fsdp1,
    "fsdp2": fsdp.Fsdp2,
    "deepspeed": zero.Zero,
}


@dataclass
class _Placed:
    blank: Transformer
    """The model as the recipe built it, still without weights."""
    backend: Backend


class Placement:
    def __init__(self, setup: Setup, cfg: TrainConfig) -> None:
        self._setup, self._cfg, self._backend = setup, cfg, _BACKENDS[setup.kind]
        self._placed: dict[Transformer, _Placed] = {}
        self._backends: list[Backend] = []
        self._turns = offload.Turns(setup.world.device)
        if setup.kind == "deepspeed":
            zero.check(setup)
        elif setup.kind != "replicated":
            fsdp.announce_overrides(setup)

    def describe(self) -> str:
        world, cfg = self._setup.world, self._cfg
        device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else world.device.type.upper()
        parts = [
            f"{world.size} x {device}",
            self._backend.describe(self._setup),
            *([f"each clip split over {cfg.sp_size}"] if cfg.sp_size > 1 else []),
            "bf16" if self._setup.dtype == torch.bfloat16 else "fp32",
            f"global batch {cfg.batch_size * cfg.grad_accum * world.dp_size}",
        ]
        return "; ".join(parts)

    def blank(self, model: Transformer) -> Transformer:
        return self._placed[model].blank if model in self._placed else model

    def place(self, name: str, model: Transformer, trained: list[str], takes_turns: bool = False) -> Backend:
        """The backend through which `name` runs `model` and trains its parameters `trained`."""
        if model in self._placed:
            if self._backend.shares_roles or not trained:
                return self._placed[model].backend
            console.say(f"Under DeepSpeed, {name} has its own copy of the model.")
            return self._load(name, blank_copy(self._placed[model].blank), trained, takes_turns)
        with together(self._setup.world, "opening the model's weights"), self._setup.world.unhurried("downloading"):
            model.check_files()
        blank = blank_copy(model)
        self._placed[model] = _Placed(blank, self._load(name, model, trained, takes_turns))
        return self._placed[model].backend

    def announce(self, name: str, model: Transformer, trained: list[str], ema: bool) -> None:
        """Say what trains, with which attention kernel, and what its weights and state will take on each device."""
        self._configure(model)
        parameters = dict(model.named_parameters())
        count = sum(parameters[name].numel() for name in trained)
        weight_shards, state_shards = self._backend.shards(self._setup)
        weights = sum(p.numel() * model.stored_dtype(name, p).itemsize for name, p in parameters.items())
        state = 4 * count * (4 if ema else 3)
        console.say(
            f"{name}: {count:,} of {sum(p.numel() for p in parameters.values()):,} parameters train; "
            f"attention {model.dense(self._setup.world.device)}; per process about {_size(weights / weight_shards)} "
            f"of weights and {_size(state / state_shards)} of gradients and optimizer state"
        )

    def share_memory(self) -> int:
        """Tell every model how many bytes its activations may take. Ranks must agree, to recompute alike."""
        world, limit = self._setup.world, self._cfg.memory_gb
        coming = max((backend.headroom() for backend in self._backends), default=0)  # one role updates at a time
        if world.device.type == "cuda":
            room = memory.activation_budget(world.device, limit, coming + self._turns.absent_bytes())
        else:
            share = psutil.virtual_memory().available / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            room = max(0, int(limit * GIB if limit else share) - coming)
        budget = min(world.gather_objects(room, "planning memory"))
        for backend in self._backends:
            backend.raw.activation_budget = budget
        return budget

    def _configure(self, model: Transformer) -> None:
        model.compute_dtype, model.sequence = self._setup.dtype, self._setup.world.sequence

    def _load(self, name: str, model: Transformer, trained: list[str], takes_turns: bool) -> Backend:
        world = self._setup.world
        self._configure(model)
        if not trained or not self._backend.shares_roles:
            wanted = set(trained)
            for parameter_name, parameter in model.named_parameters():
                parameter.requires_grad_(parameter_name in wanted)
        backend = self._backend(model, self._setup, self._cfg)
        self._turns.release()
        backend.load()
        if takes_turns and self._setup.kind == "replicated":  # the other backends place the weights themselves
            self._turns.add(model)
        # Each forward pass is a sign of life, so a long sample never looks like a stall.
        model.register_forward_pre_hook(lambda *_: world.alive(world.watchdog.phase))
        world.barrier(f"loading {name}")
        self._backends.append(backend)
        return backend


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
