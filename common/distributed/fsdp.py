"""What FSDP1 and FSDP2 share. Both are set up from accelerate's plugin, with each transformer block as one FSDP unit.

`Accelerator.prepare` wants the whole model in memory first. Here each block is read and sharded before the next.
"""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor

from reeltune.common import console
from reeltune.common.distributed.backend import Backend, BlockModel, ParameterShard, UpdateConfig, largest_gather
from reeltune.common.distributed.startup import Setup


class FSDP(Backend):
    """Base class of the two versions of fully sharded data parallelism."""

    def __init__(self, model: BlockModel, setup: Setup, cfg: UpdateConfig) -> None:
        super().__init__(model, setup, cfg)
        self._largest_gather = largest_gather(model)

    @classmethod
    def check(cls, setup: Setup, cfg: UpdateConfig) -> None:
        plugin, overrides = fsdp_plugin(setup), []
        by_block = plugin.auto_wrap_policy is transformer_auto_wrap_policy and not plugin.ignored_modules
        by_block &= all(name.endswith("Block") for name in plugin.transformer_cls_names_to_wrap or ())
        if not by_block:
            overrides.append("each transformer block is one FSDP unit, because its fused code reads all its weights")
        if setup.kind == "fsdp1" and not plugin.use_orig_params:
            overrides.append("use_orig_params is true")
        if overrides:
            console.say(f"Overriding the accelerate config: {'; '.join(overrides)}.")

    def headroom(self) -> int:
        trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        total = sum(map(math.prod, self.shapes.values()))
        # The root, the running block and the next one gathered, and a staging copy.
        gathered = 4 * self._largest_gather + (total if self._stays_gathered() else 0)
        # fp32 gradients: this rank's shards, and those of the blocks that are still being reduced.
        sharded = sum(self._local_shard(name)[1].nbytes for name in trained)
        unreduced = 3 * 4 * self._largest_gather * sum(math.prod(self.shapes[name]) for name in trained) // total
        return gathered * self.setup.dtype.itemsize + sharded + unreduced

    @abstractmethod
    def _local_shard(self, name: str) -> tuple[int, Tensor]:
        """Where this rank's part of a parameter starts, and a flat view of it."""

    @abstractmethod
    def _stays_gathered(self) -> bool:
        """Whether the config keeps every block gathered from its forward to its backward pass."""

    def _flatten(self, names: list[str]) -> list[ParameterShard]:
        """FSDP owns the memory of the shards, so each is a flat parameter by itself."""
        shards = []
        for name in names:
            start, values = self._local_shard(name)
            self.members[values] = [self.parameters[name]]
            if values.numel():
                shards.append(ParameterShard(name, start, start + values.numel(), values))
        return shards

    def _gradient(self, flat: Tensor) -> Tensor:
        grad = self.members[flat][0].grad
        if grad is None:
            return torch.zeros_like(flat)
        return (grad.to_local() if isinstance(grad, DTensor) else grad).reshape(-1)

    def _gather_dtype(self) -> torch.dtype | None:
        """A fully trained model is stored in fp32 and gathered in the compute dtype; others are gathered as stored."""
        return self.setup.dtype if all(p.requires_grad for p in self.raw.parameters()) else None


def fsdp_plugin(setup: Setup) -> Any:
    """The FSDP settings of the accelerate config."""
    return setup.accelerator.state.fsdp_plugin
