"""Putting models on the devices, where the memory plan wants them."""

import math
from dataclasses import dataclass

import torch

from reeltune.common import console, quant
from reeltune.common.distributed import fsdp, zero
from reeltune.common.distributed.backend import Backend, blank_copy
from reeltune.common.distributed.startup import Setup, sync_errors
from reeltune.common.errors import UserError
from reeltune.common.memory import activations, offload
from reeltune.common.memory.devices import GIB
from reeltune.common.models.transformer import Transformer
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.planner import ONE_DTYPE, Planner, Shape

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
        self._offloader = offload.BlockOffloader(setup.world.device)
        self._planner = Planner(setup, cfg, self._backend.shards(setup), self.blank)
        self.ways_out = self._planner.ways_out
        if cfg.base_precision != "bf16" and not cfg.full and setup.kind in ONE_DTYPE:
            raise UserError(
                f"FSDP1 and DeepSpeed hold all weights in one dtype, so not a base in {cfg.base_precision}. Use "
                "accelerate_configs/fsdp2.yaml or ddp.yaml, or leave out --base-precision."
            )
        self._backend.check(setup, cfg)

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

    def place(self, name: str, model: Transformer, trained: list[str]) -> Backend:
        """The backend through which `name` runs `model` and trains its parameters `trained`."""
        backend = self._backend_for(name, model, trained)
        # The role is about to make a flat copy of its weights, two moments and perhaps a moving average, all in fp32.
        self._offloader.make_room(16 * sum(math.prod(backend.shapes[parameter]) for parameter in trained))
        return backend

    def _backend_for(self, name: str, model: Transformer, trained: list[str]) -> Backend:
        if model in self._placed:
            if self._backend.shares_roles or not trained:
                return self._placed[model].backend
            console.say(f"Under DeepSpeed, {name} has its own copy of the model.")
            return self._load(name, blank_copy(self._placed[model].blank), trained)
        with sync_errors(self._setup.world, "opening the model's weights"), self._setup.world.no_timeout("downloading"):
            model.check_files()
        blank = blank_copy(model)
        self._placed[model] = _Placed(blank, self._load(name, model, trained))
        return self._placed[model].backend

    def announce(self, name: str, model: Transformer, trained: list[str], ema: bool, takes_turns: bool) -> None:
        """Say what trains, with which attention kernel, and what its weights and state will take on each device."""
        shared, blank = model in self._planner.wants, self.blank(model)
        self._configure(blank)
        parameters = dict(blank.named_parameters())
        count = sum(parameters[name].numel() for name in trained)
        weights = sum(p.numel() * blank.stored_dtype(name, p).itemsize for name, p in parameters.items())
        weights //= self._backend.shards(self._setup)[0]
        state = self._planner.add_role(model, count, ema, takes_turns)
        own = "weights that it shares" if shared and (self._backend.shares_roles or not trained) else "weights"
        console.say(
            f"{name}: {count:,} of {sum(map(math.prod, quant.file_shapes(blank).values())):,} parameters train; "
            f"attention {blank.dense(self._setup.world.device)}; per process about {_size(weights)} "
            f"of {own} and {_size(state)} of gradients and optimizer state"
        )
        if blank.base_precision != "bf16":
            console.say(f"{name}: {quant.describe(blank.block_list())}")

    def plan_memory(
        self, latent_shape: Shape | None, sample_shape: Shape | None = None, cached_frames: tuple[int, int] = (0, 0)
    ) -> None:
        """Choose, print and apply the memory plan for batches and samples up to these shapes.

        `cached_frames` counts the latent frames whose keys and values a causal model holds in a step, and in a sample.
        """
        world, cfg = self._setup.world, self._cfg
        spare = self._planner.sample_bytes(sample_shape, cached_frames[1]) if sample_shape else 0
        plan = self._planner.plan(latent_shape, cached_frames[0], spare) if latent_shape else None
        if plan and (world.device.type == "cuda" or cfg.dry_run or cfg.memory_plan != "auto"):
            console.say(str(plan))
        if cfg.dry_run:
            return
        if self._setup.kind == "replicated":
            for index, (model, want) in enumerate(self._planner.wants.items()):
                turns = want.takes_turns and (plan is None or plan.takes_turns)
                self._offloader.stream(model, plan.streamed[index] if plan else 0, takes_turns=turns)
        coming = max((backend.headroom() for backend in self._backends), default=0)  # one role updates at a time
        if world.device.type == "cuda":
            room = activations.available(world.device, cfg.memory_gb, coming + self._offloader.absent_bytes())
            room = min(room, plan.budget) if plan else room
        else:
            room = max(0, int(cfg.memory_gb * GIB if cfg.memory_gb else self._planner.host_room / 2) - coming)
        budget = min(world.gather_objects(room, "planning memory"))  # ranks must agree, to recompute alike
        for backend in self._backends:
            backend.raw.activation_budget = budget if cfg.memory_plan in ("auto", "keep") else 0
            backend.raw.rung = plan.rung if plan else "keep"
        if latent_shape and plan and plan.at_rest and cfg.memory_plan == "auto" and self._setup.kind == "replicated":
            share = (budget - spare) // len(self._backends)  # graphs hold their memory while samples are made
            if sum(backend.raw.use_cuda_graphs(latent_shape, share) for backend in self._backends):
                console.say("The blocks are replayed as CUDA graphs; --memory-plan keep turns that off.")

    def _configure(self, model: Transformer) -> None:
        model.compute_dtype, model.sequence = self._setup.dtype, self._setup.world.sequence
        model.use_precision(self._cfg.base_precision, self._setup.world.device, masters=self._cfg.full)

    def _load(self, name: str, model: Transformer, trained: list[str]) -> Backend:
        world = self._setup.world
        self._configure(model)
        if not trained or not self._backend.shares_roles:
            wanted = set(trained)
            for parameter_name, parameter in model.named_parameters():
                parameter.requires_grad_(parameter_name in wanted)
        backend = self._backend(model, self._setup, self._cfg)
        if self._setup.kind == "replicated":  # the other backends place the weights themselves
            self._offloader.load(model, heartbeat=lambda: world.heartbeat("loading the model"))
        backend.load()
        # Each forward pass is a sign of life, so a long sample never looks like a stall.
        model.register_forward_pre_hook(lambda *_: world.heartbeat(world.watchdog.phase))
        world.barrier(f"loading {name}")
        self._backends.append(backend)
        return backend


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
