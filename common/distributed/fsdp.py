"""FSDP2 (with HSDP) and FSDP1, set up from accelerate's plugin.

`Accelerator.prepare` wants the whole model in memory first. Here each block is read and sharded before the next.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor

from reeltune.common import console
from reeltune.common.distributed.backend import Backend, ParameterShard, Wrapped
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError
from reeltune.common.run.config import TrainConfig


class _Sharded(Backend):
    @classmethod
    def check(cls, setup: Setup, cfg: TrainConfig) -> None:
        plugin = _plugin(setup)
        if setup.kind == "fsdp1" and plugin.cpu_offload.offload_params and cfg.full and cfg.grad_accum > 1:
            raise UserError(
                "With fsdp_offload_params, FSDP1 keeps only the last micro-batch's gradients. Use fsdp_version 2, or "
                "--grad-accum 1."
            )
        by_block = plugin.auto_wrap_policy is transformer_auto_wrap_policy and not plugin.ignored_modules
        by_block &= all(name.endswith("Block") for name in plugin.transformer_cls_names_to_wrap or ())
        changes = {
            "each transformer block is one FSDP unit, because its fused code reads all its weights": not by_block,
            "use_orig_params is true": setup.kind == "fsdp1" and not plugin.use_orig_params,
        }
        if any(changes.values()):
            console.say(f"Overriding the accelerate config: {'; '.join(filter(changes.get, changes))}.")

    def local(self, name: str) -> tuple[int, Tensor]:
        """Where this rank's part of a parameter starts, and a flat view of it."""
        raise NotImplementedError

    def hold(self, names: list[str]) -> list[ParameterShard]:
        """FSDP owns the memory of the shards, so each is its own holder."""
        pieces = []
        for name in names:
            start, values = self.local(name)
            self.members[values] = [self.parameters[name]]
            if values.numel():
                pieces.append(ParameterShard(name, start, start + values.numel(), values))
        return pieces

    def gradient(self, holder: Tensor) -> Tensor:
        grad = self.members[holder][0].grad
        if grad is None:
            return torch.zeros_like(holder)
        return (grad.to_local() if isinstance(grad, DTensor) else grad).reshape(-1)

    def gather_dtype(self) -> torch.dtype | None:
        """A fully trained model is stored in fp32 and gathered in the compute dtype; others travel as stored."""
        return self.setup.dtype if all(p.requires_grad for p in self.raw.parameters()) else None

    def headroom(self) -> int:
        # The root, the running block and the next one gathered, a staging copy, and two blocks' fp32 gradients.
        trained = sum(self.local(name)[1].nbytes for name, p in self.parameters.items() if p.requires_grad)
        whole = sum(map(math.prod, self.shapes.values())) if self.stays_gathered() else 0
        share = sum(math.prod(self.shapes[name]) for name, p in self.parameters.items() if p.requires_grad)
        gradients = 3 * 4 * self.unit_size * share // sum(map(math.prod, self.shapes.values()))
        return trained + (4 * self.unit_size + whole) * self.setup.dtype.itemsize + gradients

    def stays_gathered(self) -> bool:
        """Whether the config keeps every block whole from its forward to its backward pass."""
        raise NotImplementedError


class Fsdp2(_Sharded):
    @classmethod
    def describe(cls, setup: Setup) -> str:
        shards = cls.shards(setup)[0]
        name = f"HSDP, {setup.world.size // shards} replicas of" if shards < setup.world.size else "FSDP2,"
        offloaded = isinstance(_plugin(setup).cpu_offload, CPUOffloadPolicy)
        return f"{name} {shards} shards" + (", offloaded to the CPU" if offloaded else "")

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        layout = setup.accelerator.parallelism_config
        return (layout.dp_shard_size,) * 2 if layout else (setup.world.size,) * 2

    def load(self) -> None:
        self.mesh = self._mesh()
        options: dict[str, Any] = {
            "mesh": self.mesh,
            "mp_policy": MixedPrecisionPolicy(self.gather_dtype(), torch.float32, cast_forward_inputs=False),
            "offload_policy": _plugin(self.setup).cpu_offload,
        }
        for unit in self.raw.block_list():
            self.load_part(unit)
            fully_shard(unit, reshard_after_forward=not self.stays_gathered(), **options)
        self.load_part(None)
        fully_shard(self.raw, **options)
        self.parameters = dict(self.raw.named_parameters())

    def local(self, name: str) -> tuple[int, Tensor]:
        rows, *rest = self.shapes[name]
        shards, shard = self.mesh.size(self.mesh.ndim - 1), self.mesh.get_local_rank(self.mesh.ndim - 1)
        parameter: Any = self.parameters[name]
        return shard * math.ceil(rows / shards) * math.prod(rest), parameter.detach().to_local().view(-1)

    def backward(self, loss: Tensor, last: bool) -> None:
        self.model.set_requires_all_reduce(last)  # HSDP's replicas meet once a step, not once a micro-batch
        super().backward(loss, last)

    def refresh(self, pieces: list[ParameterShard]) -> None:
        for module in (self.model, *self.raw.block_list()):
            module.reshard()  # a forward pass with no backward pass leaves some units gathered

    def stays_gathered(self) -> bool:
        return _plugin(self.setup).reshard_after_forward is False

    def _mesh(self) -> DeviceMesh:
        shards, size, kind = self.shards(self.setup)[0], self.world.size, self.world.device.type
        if shards == size:
            return init_device_mesh(kind, (size,))
        if shards > 1:  # accelerate's, so that all models share its communicators
            return self.setup.accelerator.torch_device_mesh["dp_replicate", "dp_shard"]
        return init_device_mesh(kind, (size, 1), mesh_dim_names=("dp_replicate", "dp_shard"))


class Fsdp1(_Sharded):
    """A flat parameter has one dtype. So beside a frozen base, the few fp32 weights (adapters) stay whole."""

    @classmethod
    def describe(cls, setup: Setup) -> str:
        return f"FSDP1 {_strategy(setup).name}, {cls.shards(setup)[0]} shards"

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        if _strategy(setup) in (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2):
            return (int(os.environ.get("LOCAL_WORLD_SIZE", setup.world.size)),) * 2
        return (1, 1) if _strategy(setup) == ShardingStrategy.NO_SHARD else (setup.world.size,) * 2

    def load(self) -> None:
        plugin, dtype = _plugin(self.setup), self.gather_dtype()
        shards, size = self.shards(self.setup)[0], self.world.size
        hybrid = "HYBRID" in _strategy(self.setup).name
        options: dict[str, Any] = {
            "sharding_strategy": _strategy(self.setup),
            "device_mesh": init_device_mesh(self.world.device.type, (size // shards, shards)) if hybrid else None,
            "cpu_offload": plugin.cpu_offload,
            "backward_prefetch": plugin.backward_prefetch,
            "forward_prefetch": plugin.forward_prefetch,
            "limit_all_gathers": plugin.limit_all_gathers,
            "mixed_precision": MixedPrecision(dtype, torch.float32, cast_root_forward_inputs=False) if dtype else None,
            "use_orig_params": True,
            "device_id": self.world.device,
        }
        self.whole: set[nn.Parameter] = set()

        def wrap(module: nn.Module) -> FullyShardedDataParallel:
            kept = [p for p in module.parameters() if not dtype and (p.requires_grad or p.dtype != self.setup.dtype)]
            self.whole.update(kept)
            return FullyShardedDataParallel(module, ignored_states=kept or None, **options)

        wrappers = {}
        for unit in self.raw.block_list():
            self.load_part(unit)
            wrappers[unit] = wrap(unit)
        self.load_part(None)
        self.parameters = dict(self.raw.named_parameters())
        for name, module in list(self.raw.named_modules()):
            if module in wrappers:
                self.raw.set_submodule(name, wrappers[module])
        root = wrap(self.raw)
        root.check_is_root()  # finishes FSDP's lazy set-up, which may move the shards
        self.model = Wrapped(root, self.raw)
        self.units: list[Any] = [unit for unit in FullyShardedDataParallel.fsdp_modules(root) if unit._handle]
        self.ranges: dict[nn.Parameter, tuple[int, Tensor]] = {}
        for flat in (unit._flat_param for unit in self.units):
            for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True):
                values = flat._local_shard.detach().narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0)
                self.ranges[parameter] = info.intra_param_start_idx or 0, values

    def local(self, name: str) -> tuple[int, Tensor]:
        return self.ranges.get(self.parameters[name]) or (0, self.parameters[name].detach().view(-1))

    def hold(self, names: list[str]) -> list[ParameterShard]:
        return super().hold(names) if self.gather_dtype() else Backend.hold(self, names)

    def gradient(self, holder: Tensor) -> Tensor:
        return Backend.gradient(self, holder) if self.members[holder][0] in self.whole else super().gradient(holder)

    def step(self, optimizer: torch.optim.Optimizer, owned: set[Tensor]) -> float:
        norm = super().step(optimizer, owned)
        for unit in self.units:
            unit._flat_param.grad = None
        return norm

    def refresh(self, pieces: list[ParameterShard]) -> None:
        for unit in self.units:
            if unit._handle.uses_sharded_strategy and not unit._handle.needs_unshard():
                _reshard(unit, unit._handle, True)  # a forward pass with no backward pass left it gathered

    def stays_gathered(self) -> bool:
        return _strategy(self.setup) not in (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)


def _plugin(setup: Setup) -> Any:
    return setup.accelerator.state.fsdp_plugin


def _strategy(setup: Setup) -> ShardingStrategy:
    return _plugin(setup).sharding_strategy
