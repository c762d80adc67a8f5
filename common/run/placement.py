"""Putting models on the devices, and sharing out the memory that is left."""

import math
from dataclasses import dataclass, replace

import torch

from reeltune.common import card, console, ladder, memory, offload, quant
from reeltune.common.card import GIB
from reeltune.common.errors import UserError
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
_ONE_DTYPE = ("fsdp1", "deepspeed")
_STREAM_DECODE = 14 * 2**10  # bytes for each pixel of the picture: a causal sample's decoder cannot work in tiles

Shape = tuple[int, ...]


@dataclass
class _Placed:
    blank: Transformer
    """The model as the recipe built it, still without weights."""
    backend: Backend


@dataclass
class _Want:
    """What the roles on one model ask for besides its weights."""

    takes_turns: bool
    state: int = 0
    """Bytes of moments and moving averages on one device, and of the gradients that a sharding backend holds."""
    gradients: int = 0
    """Otherwise those of its largest role: one updates at a time."""


class Placement:
    def __init__(self, setup: Setup, cfg: TrainConfig) -> None:
        self._setup, self._cfg, self._backend = setup, cfg, _BACKENDS[setup.kind]
        self._placed: dict[Transformer, _Placed] = {}
        self._backends: list[Backend] = []
        self._shuttle = offload.Shuttle(setup.world.device)
        self._wants: dict[Transformer, _Want] = {}
        self._host_room = card.host_limit()
        self._planned = self._leanest = False
        if cfg.base_precision != "bf16" and not cfg.full and setup.kind in _ONE_DTYPE:
            raise UserError(
                f"FSDP1 and DeepSpeed hold all weights in one dtype, so not a base in {cfg.base_precision}. Use "
                "accelerate_configs/fsdp2.yaml or ddp.yaml, or leave out --base-precision."
            )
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
            return self._load(name, blank_copy(self._placed[model].blank), trained)
        with together(self._setup.world, "opening the model's weights"), self._setup.world.unhurried("downloading"):
            model.check_files()
        blank = blank_copy(model)
        self._placed[model] = _Placed(blank, self._load(name, model, trained))
        return self._placed[model].backend

    def announce(self, name: str, model: Transformer, trained: list[str], ema: bool, takes_turns: bool) -> None:
        """Say what trains, with which attention kernel, and what its weights and state will take on each device."""
        shared, want = model in self._wants, self._wants.setdefault(model, _Want(takes_turns))
        model = self.blank(model)
        self._configure(model)
        parameters = dict(model.named_parameters())
        count = sum(parameters[name].numel() for name in trained)
        weight_shards, state_shards = self._backend.shards(self._setup)
        weights = sum(p.numel() * model.stored_dtype(name, p).itemsize for name, p in parameters.items())
        state = 4 * count * (4 if ema else 3)
        passing = 4 * count if self._setup.kind == "replicated" else 0
        want.state, want.gradients = want.state + state // state_shards - passing, max(want.gradients, passing)
        own = "weights that it shares" if shared and (self._backend.shares_roles or not trained) else "weights"
        console.say(
            f"{name}: {count:,} of {sum(map(math.prod, quant.file_shapes(model).values())):,} parameters train; "
            f"attention {model.dense(self._setup.world.device)}; per process about {_size(weights / weight_shards)} "
            f"of {own} and {_size(state / state_shards)} of gradients and optimizer state"
        )
        if model.base_precision != "bf16":
            console.say(f"{name}: {quant.describe(model.units())}")

    def plan_memory(
        self, latent_shape: Shape | None, sample_shape: Shape | None = None, cached_frames: tuple[int, int] = (0, 0)
    ) -> None:
        """Choose, print and apply the memory plan for batches and samples up to these shapes.

        `cached_frames` counts the latent frames whose keys and values a causal model holds in a step, and in a sample.
        """
        world, cfg = self._setup.world, self._cfg
        spare = self._sample_bytes(sample_shape, cached_frames[1]) if sample_shape else 0
        plan = self._plan(latent_shape, cached_frames[0], spare) if latent_shape else None
        self._planned = True
        if plan and (world.device.type == "cuda" or cfg.dry_run or cfg.memory_plan != "auto"):
            console.say(str(plan))
        if cfg.dry_run:
            return
        if self._setup.kind == "replicated":
            for index, (model, want) in enumerate(self._wants.items()):
                turns = want.takes_turns and (plan is None or plan.takes_turns)
                self._shuttle.stream(model, plan.streamed[index] if plan else 0, turns)
        coming = max((backend.headroom() for backend in self._backends), default=0)  # one role updates at a time
        if world.device.type == "cuda":
            room = memory.activation_budget(world.device, cfg.memory_gb, coming + self._shuttle.absent_bytes())
            room = min(room, plan.budget) if plan else room
        else:
            room = max(0, int(cfg.memory_gb * GIB if cfg.memory_gb else self._host_room / 2) - coming)
        budget = min(world.gather_objects(room, "planning memory"))  # ranks must agree, to recompute alike
        for backend in self._backends:
            backend.raw.activation_budget = budget if cfg.memory_plan in ("auto", "keep") else 0
            backend.raw.rung = plan.rung if plan else "keep"
        if latent_shape and plan and plan.at_rest and cfg.memory_plan == "auto" and self._setup.kind == "replicated":
            share = (budget - spare) // len(self._backends)  # graphs hold their memory while samples are made
            if sum(backend.raw.use_replays(latent_shape, share) for backend in self._backends):
                console.say("The blocks are replayed as CUDA graphs; --memory-plan keep turns that off.")

    def ways_out(self) -> list[str]:
        """What the user can still change when the GPU runs out of memory."""
        cfg, planned, loading = self._cfg, self._planned, bool(self._wants)
        ways = {
            "raise --memory-gb": cfg.memory_gb,
            "pass --memory-plan lean, which needs the least": planned and not self._leanest,
            **dict.fromkeys(self._narrower(), loading),
            "train a LoRA: leave out --full": loading and cfg.full,
            "lower --batch-size and raise --grad-accum": planned and cfg.batch_size > 1,
            "lower --frames, --height or --width": planned or not loading,
            "on several GPUs, shard the weights with accelerate_configs/fsdp2.yaml": (
                loading and self._setup.kind == "replicated"
            ),
            "on several GPUs, split each clip over more of them with --sp-size": planned,
        }
        return [way for way, helps in ways.items() if helps]

    def _narrower(self) -> list[str]:
        """The advice to store the frozen weights in fewer bits, where that can be done."""
        narrower = {"bf16": "fp8", "fp8": "nvfp4"}.get(self._cfg.base_precision)
        possible = narrower and not self._cfg.full and self._setup.kind not in _ONE_DTYPE
        return [f"pass --base-precision {narrower}, which halves the frozen weights"] if possible else []

    def _demand(self, model: Transformer, shape: Shape, cached_frames: int) -> ladder.Demand:
        want, model = self._wants[model], self.blank(model)
        demand = replace(
            model.demand(shape, want.state, want.takes_turns),
            gradients=want.gradients,
            accumulates=self._cfg.grad_accum > 1,
            cached=model.demand(_with_frames(shape, cached_frames)).cache_bytes if want.state else 0,
        )
        if self._setup.kind == "replicated":
            return demand
        weights = demand.fixed - want.state + sum(demand.movable)  # the other backends place them themselves
        fixed = weights // self._backend.shards(self._setup)[0] + want.state
        return replace(demand, fixed=fixed, movable=[0] * len(demand.movable), takes_turns=False)

    def _sample_bytes(self, shape: Shape, cached_frames: int) -> int:
        """The most that a sample takes beside the weights. Frozen models make none unless they are experts."""
        models = [self.blank(model) for model, want in self._wants.items() if want.state or want.takes_turns]
        if not cached_frames:
            return max((model.demand(shape).sample_bytes for model in models), default=0)
        window = models[0].demand(_with_frames(shape, cached_frames))
        pixels = math.prod(shape[-2:]) * models[0].spec.spatial_scale ** 2
        return max(window.cache_bytes + window.forward_bytes, pixels * _STREAM_DECODE)

    def _plan(self, latent_shape: Shape, cached_frames: int, spare: int) -> ladder.Plan:
        world, cfg = self._setup.world, self._cfg
        demands = [self._demand(model, latent_shape, cached_frames) for model in self._wants]
        named = None if cfg.memory_plan == "auto" else cfg.memory_plan
        if world.device.type == "cuda":
            limit = card.limit(world.device)
        elif cfg.dry_run and cfg.memory_gb:  # plan for a card of that size
            limit = int(cfg.memory_gb * GIB)
        else:  # on a CPU there is nowhere to offload to
            return ladder.choose(demands, self._host_room // 2, self._host_room, named or "keep")
        rooms = world.gather_objects((int(card.USABLE * limit), self._host_room), "measuring memory")
        room, host_room = (min(sizes) for sizes in zip(*rooms, strict=True))
        plan = ladder.choose(demands, room, host_room, named, spare)
        self._leanest = plan.device_bytes <= ladder.choose(demands, room, host_room, "lean").device_bytes
        if plan.host_bytes > host_room and world.device.type == "cuda" and not cfg.dry_run:
            ways = ", or ".join([*self._narrower(), "lower --frames, --height, --width or --batch-size"])
            raise UserError(f"{plan} The host has only {host_room / GIB:.0f} GiB free. To fit, {ways}.")
        if plan.device_bytes > room or plan.budget < spare or plan.host_bytes > host_room:
            console.warn(
                f"The plan may not fit: there are {_size(limit)} of GPU and {_size(host_room)} of host memory."
            )
        return plan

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
            self._shuttle.load(model, alive=lambda: world.alive("loading the model"))
        backend.load()
        # Each forward pass is a sign of life, so a long sample never looks like a stall.
        model.register_forward_pre_hook(lambda *_: world.alive(world.watchdog.phase))
        world.barrier(f"loading {name}")
        self._backends.append(backend)
        return backend


def _with_frames(shape: Shape, frames: int) -> Shape:
    return *shape[:-3], frames, *shape[-2:]


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
