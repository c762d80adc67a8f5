"""DeepSpeed ZeRO. accelerate's config chooses stage and offloading; the flags choose the rest.

The EMA and checkpoints need writable views of the fp32 master weights, which DeepSpeed's public `safe_get_*` functions
do not give. Its internal attributes are read only in this file.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from reeltune.common import console
from reeltune.common.distributed.backend import (
    Backend,
    BlockModel,
    BuildOptimizer,
    ParameterShard,
    TrainedWeights,
    UpdateConfig,
    Wrapped,
    largest_gather,
)
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError

_BUCKET = 5 * 10**7  # values; DeepSpeed's own default holds several GiB
_UNSUPPORTED = {
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.zenflow": None,
    "zero_optimization.reflow": None,
    "tensor_parallel.autotp_size": 0,
}
"""Settings that must keep these values: any other changes where DeepSpeed keeps the weights, or who steps them."""


class ZeRO(Backend):
    """A DeepSpeed engine at ZeRO stage 1, 2 or 3. The engine reduces, clips and steps the optimizer itself."""

    shares_roles = False  # an engine has one optimizer
    steps_in_parts = True

    def __init__(self, model: BlockModel, setup: Setup, cfg: UpdateConfig) -> None:
        super().__init__(model, setup, cfg)
        self._largest_gather = largest_gather(model)
        self.stage = _zero(setup)["stage"]
        self.config = self._config()

    @classmethod
    def check(cls, setup: Setup, cfg: UpdateConfig) -> None:
        plugin = setup.accelerator.deepspeed_plugin
        if _zero(setup).get("stage") not in (1, 2, 3):
            raise UserError(
                "DeepSpeed without a ZeRO stage is plain data parallelism: use accelerate_configs/ddp.yaml."
            )
        if "nvme" in (_offload(setup, "optimizer"), _offload(setup, "param")):
            raise UserError("Offloading to NVMe is not supported. Set the accelerate config's offload devices to cpu.")
        for key, default in _UNSUPPORTED.items():
            if plugin.get_value(key) not in (None, "auto", default):
                raise UserError(f"{key} is not supported. Remove it from the DeepSpeed config.")
        replaced = ("optimizer", "scheduler", "gradient_clipping")
        if unused := [key for key in replaced if plugin.get_value(key, "auto") != "auto"]:
            console.say(f"Overriding the DeepSpeed config: the recipe's flags replace its {' and '.join(unused)}.")

    @classmethod
    def describe(cls, setup: Setup) -> str:
        names = {"optimizer": "optimizer", "param": "weights"}
        offloaded = " and ".join(name for part, name in names.items() if _offload(setup, part) != "none")
        text = f"DeepSpeed ZeRO-{_zero(setup)['stage']}, {setup.world.size} shards"
        return f"{text}, {offloaded} on the CPU" if offloaded else text

    @classmethod
    def shards(cls, setup: Setup) -> tuple[int, int]:
        return setup.world.size if _zero(setup)["stage"] == 3 else 1, setup.world.size

    def load(self) -> None:
        import deepspeed

        for block in (*self.raw.block_list(), None):
            self._load_block(block)
            module = block or self.raw
            unsharded = [p for p in module.parameters() if not hasattr(p, "ds_id")]
            for parameter in unsharded:
                parameter.data = parameter.data.to(self.setup.dtype)
            if self.stage == 3:
                deepspeed.zero.Init(module=module, config_dict_or_path=self.config, dtype=self.setup.dtype)
        self.parameters = dict(self.raw.named_parameters())
        if self.stage == 3:
            # Fused code reads its sub-modules' weights without calling them, so they are fetched with their block.
            deepspeed.utils.set_z3_leaf_modules(self.raw, list({type(block) for block in self.raw.block_list()}))
            for parameter in unsharded:
                deepspeed.zero.register_external_parameter(self.raw, parameter)
            if any(p.requires_grad for p in self.parameters.values()):
                for block in self.raw.block_list():
                    block.register_forward_pre_hook(_demand_input_gradient)
            else:
                # Its hooks gather the weights. A call through the engine would refuse another role's backward pass.
                self._start_engine()

    def train(self, groups: list[list[str]], build: BuildOptimizer, whole: bool) -> TrainedWeights:
        self._start_engine(build([[self.parameters[name] for name in names] for names in groups]))
        self.model = Wrapped(self.engine, self.raw)
        self._any_trained = self.parameters[groups[0][0]]
        found = (self._shard(name, group) for group, names in enumerate(groups) for name in names)
        shards = [shard for shard in found if shard]
        for shard in shards:  # the engine made its fp32 masters from rounded weights
            shard.within(shard.flat).copy_(self.raw.initial_value(shard.name)().flatten()[shard.start : shard.stop])
            self.world.heartbeat("loading the model")
        # The engine has put its flat parameters into the optimizer's groups, and it rebuilds an Adagrad altogether.
        return self._assign_owners(self.engine.optimizer.optimizer, groups, shards, whole=False)

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.stage < 3:  # these fail on a loss that reaches none of their weights, such as one on a head alone
            loss = loss + 0 * self._any_trained.flatten()[0]
        self.engine.set_gradient_accumulation_boundary(last)  # its own count allows one pass for each micro-batch
        self.engine.backward(loss)
        if not last:
            self.engine.step()  # only counts the micro-batch

    def step(self, weights: TrainedWeights, apply: bool) -> float:
        with nullcontext() if apply else _step_disabled(weights.optimizer):
            self.engine.step()  # on a norm that is not finite, all ranks drop their gradients and report infinity
        return float(self.engine.get_global_grad_norm())

    def refresh(self, shards: list[ParameterShard]) -> None:
        if self.stage < 3:
            self.engine.optimizer.update_lp_params()
            return
        self.engine.empty_partition_cache()
        for shard in shards:
            parameter: Any = self.parameters[shard.name]
            parameter.ds_tensor.detach()[: shard.stop - shard.start].copy_(shard.within(shard.flat))

    def headroom(self) -> int:
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        trained = sum(sizes[name] for name, p in self.parameters.items() if p.requires_grad)
        zero, width = self.config["zero_optimization"], self.setup.dtype.itemsize
        gradients = 0 if _offload(self.setup, "optimizer") != "none" else 2 * 4 * trained // self.world.size
        gradients += 3 * 4 * min(trained, max(zero["reduce_bucket_size"], self._largest_gather))
        if self.stage < 3:
            return gradients + (width * trained if self.stage == 1 else 0)
        gathered = 3 * self._largest_gather + zero["stage3_prefetch_bucket_size"] + zero["stage3_max_reuse_distance"]
        return gradients + width * min(gathered, sum(sizes.values()))

    def _start_engine(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        import deepspeed

        self.engine = deepspeed.initialize(model=self.raw, optimizer=optimizer, config=self.config)[0]

    def _shard(self, name: str, group: int) -> ParameterShard | None:
        """This rank's part of a parameter of the optimizer's group number `group`, if it has one."""
        parameter: Any = self.parameters[name]
        zero = self.engine.optimizer
        if self.stage == 3:  # each parameter is divided
            sub_group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            flat, start = zero.fp32_partitioned_groups_flat[sub_group], self.world.rank * size
            stop = min(start + size, parameter.ds_numel)
        else:
            # Each group's flat tensor is divided. DeepSpeed's own map of it ignores round_robin_gradients.
            flat, unsharded = zero.single_partition_of_fp32_groups[group], zero.bit16_groups_flat[group]
            position = parameter.storage_offset() - unsharded.storage_offset() - self.world.rank * len(flat)
            offset, start, stop = max(position, 0), max(-position, 0), min(len(flat) - position, parameter.numel())
        return ParameterShard(name, start, stop, flat, offset) if stop > start else None

    def _config(self) -> dict[str, Any]:
        config = _without_auto(self.setup.accelerator.deepspeed_plugin.deepspeed_config)
        for key in ("optimizer", "scheduler", "torch_autocast", "data_types", "managed_gradient_accumulation"):
            config.pop(key, None)
        zero = config["zero_optimization"]
        zero["compute_grad_norm"] = True
        zero.setdefault("reduce_bucket_size", _BUCKET)
        zero.setdefault("allgather_bucket_size", _BUCKET)
        zero.setdefault("stage3_prefetch_bucket_size", self._largest_gather)
        zero.setdefault("stage3_max_reuse_distance", 0)
        if self.stage > 1:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return config | {
            "train_micro_batch_size_per_gpu": self.cfg.batch_size,
            "gradient_accumulation_steps": self.cfg.grad_accum,
            "train_batch_size": self.cfg.batch_size * self.cfg.grad_accum * self.world.size,
            "gradient_clipping": self.cfg.max_grad_norm,
            "bf16": {"enabled": self.setup.dtype == torch.bfloat16, "check_grad_overflow": True},
            "fp16": {"enabled": False},
            "communication_data_type": "fp32",
            "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the CPU too, and needs no compiler
            "zero_allow_untested_optimizer": True,  # the run has checked that it is elementwise
        }


@contextmanager
def _step_disabled(optimizer: Any) -> Iterator[None]:
    """Make `optimizer.step` do nothing. The engine has no other way to discard finite gradients."""
    step, optimizer.step = optimizer.step, lambda *args, **kwargs: None
    try:
        yield
    finally:
        optimizer.step = step


def _demand_input_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 collects a block's gradients when its inputs' arrive. With none to wait for, it would collect zeros."""
    if torch.is_grad_enabled() and not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return inputs[0].detach().requires_grad_(), *inputs[1:]
    return inputs


def _zero(setup: Setup) -> dict[str, Any]:
    return setup.accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"]


def _offload(setup: Setup, part: str) -> str:
    return (_zero(setup).get(f"offload_{part}") or {}).get("device", "none")


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in config.items() if v != "auto"}
