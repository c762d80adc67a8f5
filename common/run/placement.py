"""Loading a run's transformers onto the devices, and choosing and applying its memory plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from reeltune.common import console, quant
from reeltune.common.distributed import ddp, fsdp1, fsdp2, zero
from reeltune.common.distributed.backend import Backend
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, offload, planner
from reeltune.common.memory.checkpointing import MemoryMode
from reeltune.common.memory.cuda_graphs import GraphMemory
from reeltune.common.memory.devices import GIB
from reeltune.common.models import families, inference
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run.config import TrainConfig

Shape = tuple[int, ...]
"""The shape of latents. It ends in channels, frames, height and width."""

_BACKENDS: dict[str, type[Backend]] = {
    "replicated": ddp.DDP,
    "fsdp1": fsdp1.FSDP1,
    "fsdp2": fsdp2.FSDP2,
    "deepspeed": zero.ZeRO,
}
_ONE_DTYPE = ("fsdp1", "deepspeed")
"""The backends that hold all weights in one dtype, and so cannot hold a quantised base."""
_FP32 = 4


@dataclass
class _Roles:
    """What the roles on one model add to its weights, on one device."""

    meta_model: Transformer
    """The model itself, and once that is loaded, a copy from before."""
    takes_turns: bool
    trains: bool = False
    state: int = 0
    """Bytes of optimizer state and EMA, and of the gradients that a sharding backend always holds."""
    gradients: int = 0
    """Without sharding, bytes of the gradients of its largest role: one role updates at a time."""


class RunPlanner:
    """Adds up the memory that a run's models need, chooses a plan, and says what the user can change if none fits."""

    def __init__(self, setup: Setup, cfg: TrainConfig, shards: tuple[int, int]) -> None:
        """`shards` has the number of shards of the weights, and that of the optimizer's state."""
        self._world, self._kind, self._cfg = setup.world, setup.kind, cfg
        self._weight_shards, self._state_shards = shards
        self.models: dict[Transformer, _Roles] = {}
        self.reserved = 0
        """Bytes on every device that belong to no transformer."""
        self.host_room = devices.host_limit()
        self._planned = self._leanest = False

    def add_role(self, model: Transformer, trained: int, ema: bool, takes_turns: bool, state_bytes: float) -> int:
        """Count a role that trains `trained` values of `model`. Returns its bytes of gradients and state per device."""
        roles = self.models.setdefault(model, _Roles(model, takes_turns))
        size = int(trained * (_FP32 + state_bytes + (_FP32 if ema else 0))) // self._state_shards
        gradients = _FP32 * trained if self._kind == "replicated" else 0
        roles.trains |= trained > 0
        roles.state += size - gradients
        roles.gradients = max(roles.gradients, gradients)
        return size

    def sample_bytes(self, shape: Shape, cached_frames: int) -> int:
        """The most memory that a sample takes beside the weights. Trained models and experts make samples."""
        needs = [0]
        for model in (roles.meta_model for roles in self.models.values() if roles.trains or roles.takes_turns):
            estimate = model.estimate_memory(shape)
            if cached_frames:  # a causal model first denoises beside its KV cache, and then decodes
                needs.append(estimate.forward_bytes + inference.kv_cache_bytes(model, shape, cached_frames))
                needs.append(inference.decoder_bytes(model, shape))
            else:
                needs.append(estimate.sample_bytes)
        return max(needs)

    def plan(self, shape: Shape, cached_frames: int, spare: int) -> planner.Plan:
        """The plan for batches up to `shape`, with `spare` bytes free between steps. All ranks get the same."""
        cfg, on_gpu = self._cfg, self._world.device.type == "cuda"
        estimates = [self._estimate(roles, shape, cached_frames) for roles in self.models.values()]
        estimates[0] = replace(estimates[0], fixed=estimates[0].fixed + self.reserved)
        mode = None if cfg.memory_plan == "auto" else cfg.memory_plan
        self._planned = True
        if on_gpu:
            limit = devices.limit(self._world.device)
        elif cfg.dry_run and cfg.memory_gb:  # plan for a GPU of that size
            limit = int(cfg.memory_gb * GIB)
        else:  # on a CPU there is nowhere to offload to
            self.check_host(estimates)
            return planner.choose(estimates, self.host_room // 2, self.host_room, mode or "keep")
        rooms = self._world.gather_objects((int(devices.USABLE * limit), self.host_room), "measuring memory")
        room, host_room = (min(sizes) for sizes in zip(*rooms, strict=True))
        plan = planner.choose(estimates, room, host_room, mode, spare)
        self._leanest = plan.device_bytes <= planner.choose(estimates, room, host_room, "lean").device_bytes
        if plan.host_bytes > host_room and on_gpu and not cfg.dry_run:
            advice = ", or ".join([*self._precision_advice(), "lower --frames, --height, --width or --batch-size"])
            raise UserError(f"{plan} The host has only {host_room / GIB:.0f} GiB free. To fit, {advice}.")
        if plan.device_bytes > room or plan.budget < spare or plan.host_bytes > host_room:
            sizes = f"{limit / GIB:.1f} GiB of GPU and {host_room / GIB:.1f} GiB of host memory"
            console.warn(f"The plan may not fit: there are {sizes}.")
        return plan

    def check_host(self, estimates: Sequence[planner.Estimate]) -> None:
        """Refuse a run on the CPU that exceeds the host's memory even if it recomputes all that it can."""
        mode: MemoryMode = "lean" if self._cfg.memory_plan == "lean" else "recompute"
        needed = planner.choose(estimates, 0, self.host_room, mode).cpu_bytes
        if needed <= self.host_room:
            return
        problem = f"On the CPU a step takes at least {_size(needed)}, and the host has {_size(self.host_room)} free."
        if not self._cfg.dry_run:
            ways = ["use a GPU", *self._precision_advice(), "lower --frames, --height, --width or --batch-size"]
            raise UserError(f"{problem} To fit, {', or '.join(ways)}.")
        console.warn(f"{problem} --memory-gb plans for a GPU of that size.")

    def ways_out(self) -> list[str]:
        """Advice for when the GPU runs out of memory. It depends on the phase: encoding, loading or training."""
        cfg, training, encoding = self._cfg, self._planned, not self.models
        applies = {
            "raise --memory-gb": cfg.memory_gb,
            "pass --memory-plan lean, which needs the least": training and not self._leanest,
            **dict.fromkeys(self._precision_advice(), not encoding),
            "train a LoRA: leave out --full": cfg.full and not encoding,
            "lower --batch-size and raise --grad-accum": training and cfg.batch_size > 1,
            "lower --frames, --height or --width": training or encoding,
            "on several GPUs, shard the weights with accelerate_configs/fsdp2.yaml": (
                self._kind == "replicated" and not encoding
            ),
            "on several GPUs, split each clip over more of them with --sp-size": training,
            "end other programs that use the GPU": not cfg.memory_gb,
        }
        return [advice for advice, helps in applies.items() if helps]

    def _precision_advice(self) -> list[str]:
        """The advice to store the frozen weights in fewer bits, where that can be done."""
        narrower = {"bf16": "fp8", "fp8": "nvfp4"}.get(self._cfg.base_precision)
        possible = narrower and not self._cfg.full and self._kind not in _ONE_DTYPE
        return [f"pass --base-precision {narrower}, which halves the frozen weights"] if possible else []

    def _estimate(self, roles: _Roles, shape: Shape, cached_frames: int) -> planner.Estimate:
        estimate = replace(
            roles.meta_model.estimate_memory(shape, roles.state, roles.takes_turns),
            trains=roles.trains,
            gradients=roles.gradients,
            accumulates=self._cfg.grad_accum > 1,
            kv_cache=inference.kv_cache_bytes(roles.meta_model, shape, cached_frames) if roles.trains else 0,
        )
        return estimate if self._kind == "replicated" else estimate.sharded(self._weight_shards, roles.state)


class Placement:
    """A run's transformers on their backends.

    For each role, `announce` counts its memory and `place` loads it; a dry run only announces. Then `plan_memory`
    decides for all of them what is recomputed and offloaded.
    """

    def __init__(self, setup: Setup, cfg: TrainConfig) -> None:
        self._setup, self._cfg, self.backend_class = setup, cfg, _BACKENDS[setup.kind]
        self._first_backend: dict[Transformer, Backend] = {}
        self._loaded: dict[Transformer, Backend] = {}
        """Every loaded model, with the copies that DeepSpeed needs for further roles."""
        self._offloader = offload.BlockOffloader(setup.world.device)
        self._planner = RunPlanner(setup, cfg, self.backend_class.shards(setup))
        self.dtype, self.ways_out = setup.dtype, self._planner.ways_out
        if cfg.base_precision != "bf16" and not cfg.full and setup.kind in _ONE_DTYPE:
            raise UserError(
                f"FSDP1 and DeepSpeed hold all weights in one dtype, so not a base in {cfg.base_precision}. Use "
                "accelerate_configs/fsdp2.yaml or ddp.yaml, or leave out --base-precision."
            )
        self.backend_class.check(setup, cfg)

    def describe(self) -> str:
        """The launch in one line: devices, backend, precision and global batch."""
        world, cfg = self._setup.world, self._cfg
        device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else world.device.type.upper()
        parts = [
            f"{world.size} x {device}",
            self.backend_class.describe(self._setup),
            *([f"each clip split over {cfg.sp_size}"] if cfg.sp_size > 1 else []),
            "bf16" if self._setup.dtype == torch.bfloat16 else "fp32",
            f"global batch {cfg.batch_size * cfg.grad_accum * world.dp_size}",
        ]
        return "; ".join(parts)

    def check_host(self, spec: Spec) -> None:
        """On a CPU, check one transformer of a built-in family against the host's memory, before any download."""
        setup, cfg = self._setup, self._cfg
        if setup.world.device.type != "cpu" or setup.kind != "replicated" or cfg.dry_run or spec.source:
            return
        model = families.named(spec.family).build(spec, ModelConfig(full=True)).requires_grad_(cfg.full)
        model.configure(setup.world.device, setup.dtype, base_precision=cfg.base_precision, master_weights=cfg.full)
        frames, height, width = cfg.clip_size(spec)
        shape = cfg.batch_size, *spec.latent_shape(1 if cfg.buckets else frames, height, width)
        gradients = sum(_FP32 * p.numel() for p in model.parameters() if p.requires_grad)
        estimate = model.estimate_memory(shape)
        tokens = -(-estimate.token_bytes // cfg.sp_size)
        self._planner.check_host([replace(estimate, trains=True, gradients=gradients, token_bytes=tokens)])

    def meta_model(self, model: Transformer) -> Transformer:
        """`model` without weights or a backend's wrappers: itself, until it is placed."""
        return self._planner.models[model].meta_model if model in self._first_backend else model

    def announce(
        self, name: str, model: Transformer, trained: list[str], ema: bool, takes_turns: bool, state_bytes: float
    ) -> None:
        """Count the memory of the role `name`, and print it. Its optimizer holds `state_bytes` per trained value."""
        setup, cfg, known = self._setup, self._cfg, model in self._planner.models
        if not known:
            model.configure(
                setup.world.device,
                setup.dtype,
                sequence=setup.world.sequence,
                base_precision=cfg.base_precision,
                master_weights=cfg.full,
            )
        meta = self.meta_model(model)
        parameters = dict(meta.named_parameters())
        count = sum(parameters[key].numel() for key in trained)
        weights = sum(p.numel() * meta.stored_dtype(key, p).itemsize for key, p in parameters.items())
        weights //= self.backend_class.shards(setup)[0]
        state = self._planner.add_role(model, count, ema, takes_turns, state_bytes)
        shared = known and (self.backend_class.shares_roles or not trained)
        console.say(
            f"{name}: {count:,} of {sum(map(math.prod, quant.file_shapes(meta).values())):,} parameters train; "
            f"attention {meta.dense(setup.world.device)}; per process about {_size(weights)} of "
            f"{'weights that it shares' if shared else 'weights'} and {_size(state)} of gradients and optimizer state"
        )
        if meta.base_precision != "bf16":
            console.say(f"{name}: {quant.describe(meta.block_list())}")

    def place(self, name: str, model: Transformer, trained: list[str], state_bytes: float) -> Backend:
        """Load an announced model, unless another role has. Returns the backend that trains its weights `trained`."""
        world = self._setup.world
        if model not in self._first_backend:
            with world.sync_errors("opening the model's weights"), world.no_timeout("downloading"):
                model.check_files()
            self._planner.models[model].meta_model = model.meta_copy()
            backend = self._first_backend[model] = self._load(name, model, trained)
        elif self.backend_class.shares_roles or not trained:
            backend = self._first_backend[model]
        else:
            console.say(f"Under DeepSpeed, {name} has its own copy of the model.")
            backend = self._load(name, self.meta_model(model).meta_copy(), trained)
        # The role is about to allocate a flat copy of its weights, its optimizer's state and perhaps an EMA.
        values = sum(math.prod(backend.shapes[key]) for key in trained)
        self._offloader.make_room(int(values * (2 * _FP32 + state_bytes)))
        return backend

    def reserve(self, nbytes: int) -> None:
        """Count `nbytes` that stay on every device, such as a plain module with its optimizer, and make room."""
        self._planner.reserved += nbytes
        self._offloader.make_room(nbytes)

    def plan_memory(
        self, latent_shape: Shape | None, sample_shape: Shape | None = None, cached_frames: tuple[int, int] = (0, 0)
    ) -> None:
        """Choose, print and apply the memory plan for batches and samples up to these shapes.

        `cached_frames` counts the latent frames in a causal model's KV cache: in a step, and in a sample.
        """
        if not self._planner.models:
            return
        cfg, replicated = self._cfg, self._setup.kind == "replicated"
        spare = self._planner.sample_bytes(sample_shape, cached_frames[1]) if sample_shape else 0
        plan = self._planner.plan(latent_shape, cached_frames[0], spare) if latent_shape else None
        if plan and (self._setup.world.device.type == "cuda" or cfg.dry_run or cfg.memory_plan != "auto"):
            console.say(str(plan))
        if cfg.dry_run:
            return
        if replicated:
            for index, (model, roles) in enumerate(self._planner.models.items()):
                takes_turns = roles.takes_turns and (plan is None or plan.takes_turns)
                self._offloader.stream(model, plan.streamed[index] if plan else 0, takes_turns=takes_turns)
        budget = self._activation_budget(plan)
        allowed = budget if cfg.memory_plan in ("auto", "keep") else 0  # the other modes save the least
        for model in self._loaded:
            model.set_activation_budget(allowed, plan.mode if plan else "keep")
        if latent_shape and plan and plan.all_resident and cfg.memory_plan == "auto" and replicated:
            memory = GraphMemory(budget - max(spare, plan.least_activations))  # what no step and no sample needs
            for model in self._loaded:
                model.use_cuda_graphs(latent_shape, memory)

    def _activation_budget(self, plan: planner.Plan | None) -> int:
        """The bytes that are left for activations now that the models are loaded, on the rank that has the fewest."""
        world, cfg = self._setup.world, self._cfg
        coming = max(backend.headroom() for backend in self._loaded.values())  # one role updates at a time
        if world.device.type == "cuda":
            room = devices.activation_room(world.device, cfg.memory_gb, coming + self._offloader.absent_bytes())
            room = min(room, plan.budget) if plan else room
        else:
            room = max(0, int(cfg.memory_gb * GIB if cfg.memory_gb else self._planner.host_room / 2) - coming)
        return min(world.gather_objects(room, "planning memory"))  # ranks must agree, to recompute alike

    def _load(self, name: str, model: Transformer, trained: list[str]) -> Backend:
        world = self._setup.world
        if not trained or not self.backend_class.shares_roles:
            wanted = set(trained)
            for key, parameter in model.named_parameters():
                parameter.requires_grad_(key in wanted)
        backend = self.backend_class(model, self._setup, self._cfg)
        if self._setup.kind == "replicated":  # the other backends place the weights themselves
            self._offloader.load(model, heartbeat=lambda: world.heartbeat("loading the model"))
        backend.load()
        # Each forward pass is a heartbeat, so a long sample never looks like a stall.
        model.register_forward_pre_hook(lambda *_: world.heartbeat(world.watchdog.phase))
        world.barrier(f"loading {name}")
        self._loaded[model] = backend
        return backend


def _size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"
