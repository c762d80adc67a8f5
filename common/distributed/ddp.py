"""Data parallelism without sharding: every rank holds the whole model, and gradients are all-reduced in buckets.

torch's DistributedDataParallel wrapper is not used, because several roles may train adapters on one base.
"""

from collections.abc import Iterator
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors  # as `parameters_to_vector`, without a Python call for each tensor

from reeltune.common.distributed.backend import Backend, ParameterShard, TrainedWeights
from reeltune.common.distributed.startup import Setup

BUCKET = 2**25
"""The most values that small parameters share in one flat parameter, and so in one all-reduce."""


class DDP(Backend):
    """A replicated transformer. It is also the backend of a single process."""

    @classmethod
    def describe(cls, setup: Setup) -> str:
        return "data parallel" if setup.world.size > 1 else "no sharding"

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        return 1, 1

    @classmethod
    def keeps_whole(cls, model: nn.Module) -> bool:
        return True

    def load(self) -> None:
        for block in (*self.raw.block_list(), None):
            self._load_block(block)
        self.parameters = dict(self.raw.named_parameters())

    def headroom(self) -> int:
        trained = sum(p.numel() for p in self.parameters.values() if p.requires_grad)
        return 4 * (trained + min(trained, BUCKET))

    def reattach(self, weights: TrainedWeights) -> None:
        for shard in weights.shards:
            parameter = self.parameters[shard.name]
            if parameter.data_ptr() != shard.flat.data_ptr() + shard.offset * shard.flat.itemsize:
                parameter.data = shard.within(shard.flat).view(parameter.shape).copy_(parameter.detach())

    def _flatten(self, names: list[str]) -> list[ParameterShard]:
        """Move whole parameters into a few flat ones. An update's host time then does not grow with their number."""
        shards = []
        for bucket in self._buckets(names):
            parameters, offset = [self.parameters[name] for name in bucket], 0
            flat = _flatten_dense_tensors([parameter.detach() for parameter in parameters])
            self.members[flat] = parameters
            for name, parameter in zip(bucket, parameters, strict=True):
                shards.append(ParameterShard(name, 0, parameter.numel(), flat, offset))
                parameter.data = shards[-1].within(flat).view(parameter.shape)
                offset += parameter.numel()
        return shards

    def _gradient(self, flat: Tensor) -> Tensor:
        parameters = self.members[flat]
        grad = _flatten_dense_tensors([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
        for parameter in parameters:
            parameter.grad = None
        if self.world.size > 1:
            dist.all_reduce(grad.div_(self.world.size))
        return grad

    def _buckets(self, names: list[str]) -> Iterator[list[str]]:
        flattened = set(chain.from_iterable(self.members.values()))
        bucket: list[str] = []
        size = 0
        for name in names:
            # A parameter that another role has flattened must not move, and alone in a bucket it does not.
            count = BUCKET if self.parameters[name] in flattened else self.parameters[name].numel()
            if bucket and size + count > BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(name)
            size += count
        if bucket:
            yield bucket


class ReplicatedModule(DDP):
    """Any module that already has its weights. It is replicated whichever backend the transformers use."""

    def load(self) -> None:
        """Move the module to the device, with fp32 trained weights and rank 0's values."""
        self.raw.to(self.world.device)
        self.parameters = dict(self.raw.named_parameters())
        for parameter in self.parameters.values():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
            self._broadcast(parameter)
        self.sync_buffers()

    def sync_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, such as running statistics, as torch's DDP does."""
        for buffer in self.raw.buffers():
            self._broadcast(buffer)

    def _broadcast(self, tensor: Tensor) -> None:
        if self.world.size > 1:
            values = tensor.detach().contiguous()
            dist.broadcast(values, 0)
            tensor.detach().copy_(values)
