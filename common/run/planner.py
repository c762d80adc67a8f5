"""What a run's roles ask of memory, which plan meets that, and what the user can change when none does."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from reeltune.common import console
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, planner
from reeltune.common.memory.devices import GIB
from reeltune.common.models.transformer import Transformer
from reeltune.common.run.config import TrainConfig

Shape = tuple[int, ...]
"""Of latents: it ends in frames, height and width."""

ONE_DTYPE = ("fsdp1", "deepspeed")
"""The backends that cannot hold a quantised base."""


@dataclass
class Want:
    """What the roles on one model ask of one device, besides its weights."""

    takes_turns: bool
    state: int = 0
    """Bytes of moments and moving averages, and of the gradients that a sharding backend holds."""
    gradients: int = 0
    """Without sharding, those of its largest role: one updates at a time."""


class Planner:
    def __init__(
        self, setup: Setup, cfg: TrainConfig, shards: tuple[int, int], blank: Callable[[Transformer], Transformer]
    ) -> None:
        """`shards` divide the weights and the optimizer's state. `blank` gives a model as it was before loading."""
        self._world, self._kind, self._cfg, self._blank = setup.world, setup.kind, cfg, blank
        self._weight_shards, self._state_shards = shards
        self.wants: dict[Transformer, Want] = {}
        self.host_room = devices.host_limit()
        self._planned = self._leanest = False

    def add_role(self, model: Transformer, trained: int, ema: bool, takes_turns: bool) -> int:
        """Count a role that trains this many values. Returns its bytes of gradients and state on one device."""
        want = self.wants.setdefault(model, Want(takes_turns))
        size = 4 * trained * (4 if ema else 3) // self._state_shards
        gradients = 4 * trained if self._kind == "replicated" else 0
        want.state, want.gradients = want.state + size - gradients, max(want.gradients, gradients)
        return size

    def sample_bytes(self, shape: Shape, cached_frames: int) -> int:
        """The most that a sample takes beside the weights. Of frozen models, only an expert makes any."""
        needs = [0]
        for model in (self._blank(model) for model, want in self.wants.items() if want.state or want.takes_turns):
            demand = model.estimate_memory(shape)
            if cached_frames:
                needs.append(demand.forward_bytes + _cache_bytes(model, shape, cached_frames))
                needs.append(math.prod(shape[-2:]) * model.spec.spatial_scale**2 * model.spec.stream_decoder_bytes)
            else:
                needs.append(demand.sample_bytes)
        return max(needs)

    def plan(self, shape: Shape, cached_frames: int, spare: int) -> planner.Plan:
        """For batches up to `shape`, with `spare` bytes free between steps. All ranks get the same."""
        cfg, on_gpu = self._cfg, self._world.device.type == "cuda"
        demands = [self._demand(model, shape, cached_frames) for model in self.wants]
        named = None if cfg.memory_plan == "auto" else cfg.memory_plan
        self._planned = True
        if on_gpu:
            limit = devices.limit(self._world.device)
        elif cfg.dry_run and cfg.memory_gb:  # plan for a card of that size
            limit = int(cfg.memory_gb * GIB)
        else:  # on a CPU there is nowhere to offload to
            return planner.choose(demands, self.host_room // 2, self.host_room, named or "keep")
        rooms = self._world.gather_objects((int(devices.USABLE * limit), self.host_room), "measuring memory")
        room, host_room = (min(sizes) for sizes in zip(*rooms, strict=True))
        plan = planner.choose(demands, room, host_room, named, spare)
        self._leanest = plan.device_bytes <= planner.choose(demands, room, host_room, "lean").device_bytes
        if plan.host_bytes > host_room and on_gpu and not cfg.dry_run:
            ways = ", or ".join([*self._narrower(), "lower --frames, --height, --width or --batch-size"])
            raise UserError(f"{plan} The host has only {host_room / GIB:.0f} GiB free. To fit, {ways}.")
        if plan.device_bytes > room or plan.budget < spare or plan.host_bytes > host_room:
            sizes = f"{limit / GIB:.1f} GiB of GPU and {host_room / GIB:.1f} GiB of host memory"
            console.warn(f"The plan may not fit: there are {sizes}.")
        return plan

    def ways_out(self) -> list[str]:
        """What can still help when the GPU runs out of memory: in encoding, in loading, or under the plan."""
        cfg, planned, encoded = self._cfg, self._planned, bool(self.wants)
        ways = {
            "raise --memory-gb": cfg.memory_gb,
            "pass --memory-plan lean, which needs the least": planned and not self._leanest,
            **dict.fromkeys(self._narrower(), encoded),
            "train a LoRA: leave out --full": encoded and cfg.full,
            "lower --batch-size and raise --grad-accum": planned and cfg.batch_size > 1,
            "lower --frames, --height or --width": planned or not encoded,
            "on several GPUs, shard the weights with accelerate_configs/fsdp2.yaml": (
                encoded and self._kind == "replicated"
            ),
            "on several GPUs, split each clip over more of them with --sp-size": planned,
            "end other programs that use the GPU": not cfg.memory_gb,
        }
        return [way for way, helps in ways.items() if helps]

    def _narrower(self) -> list[str]:
        """The advice to store the frozen weights in fewer bits, where that can be done."""
        narrower = {"bf16": "fp8", "fp8": "nvfp4"}.get(self._cfg.base_precision)
        possible = narrower and not self._cfg.full and self._kind not in ONE_DTYPE
        return [f"pass --base-precision {narrower}, which halves the frozen weights"] if possible else []

    def _demand(self, model: Transformer, shape: Shape, cached_frames: int) -> planner.Estimate:
        want, model = self.wants[model], self._blank(model)
        demand = replace(
            model.estimate_memory(shape, want.state, want.takes_turns),
            gradients=want.gradients,
            accumulates=self._cfg.grad_accum > 1,
            kv_cache=_cache_bytes(model, shape, cached_frames) if want.state else 0,
        )
        if self._kind == "replicated":
            return demand
        weights = demand.fixed - want.state + sum(demand.streamable)  # the other backends place them themselves
        fixed = weights // self._weight_shards + want.state
        return replace(demand, fixed=fixed, streamable=[0] * len(demand.streamable), takes_turns=False)


def _cache_bytes(model: Transformer, shape: Shape, frames: int) -> int:
    return model.estimate_memory((*shape[:-3], frames, *shape[-2:])).cache_bytes if frames else 0
