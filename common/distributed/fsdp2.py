"""FSDP2 (`fully_shard`), and HSDP: FSDP2 within groups of ranks that replicate each other."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from reeltune.common.distributed.backend import ParameterShard
from reeltune.common.distributed.fsdp import FSDP, fsdp_plugin
from reeltune.common.distributed.startup import Setup


class FSDP2(FSDP):
    """Shards every parameter by rows, as a DTensor."""

    @classmethod
    def describe(cls, setup: Setup) -> str:
        shards = cls.shards(setup)[0]
        name = f"HSDP, {setup.world.size // shards} replicas of" if shards < setup.world.size else "FSDP2,"
        offloaded = isinstance(fsdp_plugin(setup).cpu_offload, CPUOffloadPolicy)
        return f"{name} {shards} shards" + (", offloaded to the CPU" if offloaded else "")

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        layout = setup.accelerator.parallelism_config
        return (layout.dp_shard_size,) * 2 if layout else (setup.world.size,) * 2

    def load(self) -> None:
        self.mesh = self._mesh()
        options: dict[str, Any] = {
            "mesh": self.mesh,
            "mp_policy": MixedPrecisionPolicy(self._gather_dtype(), torch.float32, cast_forward_inputs=False),
            "offload_policy": fsdp_plugin(self.setup).cpu_offload,
        }
        for block in self.raw.block_list():
            self._load_block(block)
            fully_shard(block, reshard_after_forward=not self._stays_gathered(), **options)
        self._load_block(None)
        fully_shard(self.raw, **options)
        self.parameters = dict(self.raw.named_parameters())

    def _local_shard(self, name: str) -> tuple[int, Tensor]:
        rows, *rest = self.shapes[name]
        shards, shard = self.mesh.size(self.mesh.ndim - 1), self.mesh.get_local_rank(self.mesh.ndim - 1)
        parameter: Any = self.parameters[name]
        return shard * math.ceil(rows / shards) * math.prod(rest), parameter.detach().to_local().view(-1)

    def backward(self, loss: Tensor, last: bool) -> None:
        self.model.set_requires_all_reduce(last)  # HSDP's replicas all-reduce once a step, not once a micro-batch
        super().backward(loss, last)

    def refresh(self, shards: list[ParameterShard]) -> None:
        for module in (self.model, *self.raw.block_list()):
            module.reshard()  # a forward pass with no backward pass leaves some blocks gathered

    def _stays_gathered(self) -> bool:
        return fsdp_plugin(self.setup).reshard_after_forward is False

    def _mesh(self) -> DeviceMesh:
        shards, size, kind = self.shards(self.setup)[0], self.world.size, self.world.device.type
        if shards == size:
            return init_device_mesh(kind, (size,))
        if shards > 1:  # accelerate's, so that all models share its communicators
            return self.setup.accelerator.torch_device_mesh["dp_replicate", "dp_shard"]
        return init_device_mesh(kind, (size, 1), mesh_dim_names=("dp_replicate", "dp_shard"))
