"""FSDP1 (`FullyShardedDataParallel`). It has no public view of a rank's shards; its private API is used only here."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp._runtime_utils import _reshard

from reeltune.common.distributed.backend import ParameterShard, TrainedWeights, UpdateConfig, Wrapped
from reeltune.common.distributed.ddp import DDP
from reeltune.common.distributed.fsdp import FSDP, fsdp_plugin
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError


class FSDP1(FSDP, DDP):
    """Shards each block as one FlatParameter.

    A FlatParameter has one dtype. So beside a frozen base, the fp32 adapters stay replicated and train as under DDP.
    """

    @classmethod
    def check(cls, setup: Setup, cfg: UpdateConfig) -> None:
        if fsdp_plugin(setup).cpu_offload.offload_params and cfg.full and cfg.grad_accum > 1:
            raise UserError(
                "With fsdp_offload_params, FSDP1 keeps only the last micro-batch's gradients. Use fsdp_version 2, or "
                "--grad-accum 1."
            )
        super().check(setup, cfg)

    @classmethod
    def describe(cls, setup: Setup) -> str:
        return f"FSDP1 {_strategy(setup).name}, {cls.shards(setup)[0]} shards"

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        if _is_hybrid(setup):
            count = int(os.environ.get("LOCAL_WORLD_SIZE", setup.world.size))
        else:
            count = 1 if _strategy(setup) == ShardingStrategy.NO_SHARD else setup.world.size
        return count, count

    @classmethod
    def keeps_whole(cls, model: nn.Module) -> bool:
        return not all(p.requires_grad for p in model.parameters())

    def load(self) -> None:
        dtype = self._gather_dtype()
        options = self._options(dtype)
        self._replicated: set[nn.Parameter] = set()

        def wrap(module: nn.Module) -> FullyShardedDataParallel:
            kept = [p for p in module.parameters() if not dtype and (p.requires_grad or p.dtype != self.setup.dtype)]
            self._replicated.update(kept)
            return FullyShardedDataParallel(module, ignored_states=kept or None, **options)

        wrappers = {}
        for block in self.raw.block_list():
            self._load_block(block)
            wrappers[block] = wrap(block)
        self._load_block(None)
        self.parameters = dict(self.raw.named_parameters())
        for name, module in list(self.raw.named_modules()):
            if module in wrappers:
                self.raw.set_submodule(name, wrappers[module])
        root = wrap(self.raw)
        root.check_is_root()  # finishes FSDP's lazy set-up, which may move the shards
        self.model = Wrapped(root, self.raw)

        self._wrappers: list[Any] = [m for m in FullyShardedDataParallel.fsdp_modules(root) if m._handle]
        self._ranges: dict[nn.Parameter, tuple[int, Tensor]] = {}
        for flat in (wrapper._flat_param for wrapper in self._wrappers):
            for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True):
                values = flat._local_shard.detach().narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0)
                self._ranges[parameter] = info.intra_param_start_idx or 0, values

    def finish_step(self, weights: TrainedWeights, norm: float, apply: bool) -> None:
        super().finish_step(weights, norm, apply)
        for wrapper in self._wrappers:
            wrapper._flat_param.grad = None

    def reattach(self, weights: TrainedWeights) -> None:
        if self._replicated:
            super().reattach(weights)

    def refresh(self, shards: list[ParameterShard]) -> None:
        for wrapper in self._wrappers:
            if wrapper._handle.uses_sharded_strategy and not wrapper._handle.needs_unshard():
                _reshard(wrapper, wrapper._handle, True)  # a forward pass with no backward pass left it gathered

    def _options(self, dtype: torch.dtype | None) -> dict[str, Any]:
        plugin, shards = fsdp_plugin(self.setup), self.shards(self.setup)[0]
        mesh_shape = self.world.size // shards, shards
        return {
            "sharding_strategy": _strategy(self.setup),
            "device_mesh": init_device_mesh(self.world.device.type, mesh_shape) if _is_hybrid(self.setup) else None,
            "cpu_offload": plugin.cpu_offload,
            "backward_prefetch": plugin.backward_prefetch,
            "forward_prefetch": plugin.forward_prefetch,
            "limit_all_gathers": plugin.limit_all_gathers,
            "mixed_precision": MixedPrecision(dtype, torch.float32, cast_root_forward_inputs=False) if dtype else None,
            "use_orig_params": True,
            "device_id": self.world.device,
        }

    def _local_shard(self, name: str) -> tuple[int, Tensor]:
        return self._ranges.get(self.parameters[name]) or (0, self.parameters[name].detach().view(-1))

    def _stays_gathered(self) -> bool:
        return _strategy(self.setup) not in (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD)

    def _flatten(self, names: list[str]) -> list[ParameterShard]:
        replicated = self.parameters[names[0]] in self._replicated
        return DDP._flatten(self, names) if replicated else FSDP._flatten(self, names)

    def _gradient(self, flat: Tensor) -> Tensor:
        replicated = self.members[flat][0] in self._replicated
        return DDP._gradient(self, flat) if replicated else FSDP._gradient(self, flat)


def _strategy(setup: Setup) -> ShardingStrategy:
    return fsdp_plugin(setup).sharding_strategy


def _is_hybrid(setup: Setup) -> bool:
    return "HYBRID" in _strategy(setup).name
