"""An optimizer's state in a form that does not depend on the layout, and its learning-rate schedule.

State comes in three kinds: tensors with a value for each weight, such as Adam's moments, which are saved in shards like
the weights; other state of a parameter, such as a step count or Adafactor's factors; and shared values, such as
Prodigy's step size, which an optimizer keeps in its groups or attributes.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from reeltune.common.distributed.backend import ParameterShard, TrainedWeights

SharedValues = dict[tuple[int | str, str], Any]
"""By (place, key), where the place is a group's index, "attribute" or "state"."""


class OptimizerState:
    """The state of one role's optimizer on this rank."""

    def __init__(
        self, weights: TrainedWeights, parameters: Mapping[str, Tensor], groups: list[list[str]], state_bytes: float
    ) -> None:
        """`state_bytes` for each weight are set aside until the optimizer creates its state."""
        self._weights, self._optimizer, self._parameters = weights, weights.optimizer, parameters
        self._group_index = {name: index for index, names in enumerate(groups) for name in names}
        self._initial = copy.deepcopy(shared_values(self._optimizer))
        # Optimizers allocate in their first step, which is too late for the memory plan and the memory probe.
        self._reserved = [flat.new_empty(int(state_bytes * len(flat)), dtype=torch.uint8) for flat in weights.flats]

    def release_reserved(self) -> None:
        """Free the memory that was set aside, just before the optimizer needs it."""
        self._reserved.clear()

    def elementwise(self) -> Iterator[tuple[str, ParameterShard, Tensor]]:
        """The state that has a value for each weight, as (key, shard, that shard's flat values)."""
        for shard in self._weights.shards:
            stepped = self._stepped(shard)
            for key, value in self._optimizer.state.get(stepped, {}).items():
                if _is_elementwise(value, stepped):
                    yield key, shard, self._part(value, shard)

    def describe(self) -> dict[str, Any]:
        """All other state of the shards that this rank owns, on the CPU, and the dtypes of the elementwise state."""
        dtypes: dict[str, dict[str, torch.dtype]] = {}
        others: dict[str, dict[str, Any]] = {}
        for shard in self._weights.shards:
            if shard.flat in self._weights.owned:
                stepped = self._stepped(shard)
                state = self._optimizer.state.get(stepped, {})
                dtypes[shard.name] = {k: v.dtype for k, v in state.items() if _is_elementwise(v, stepped)}
                others[shard.name] = {k: v for k, v in state.items() if not _is_elementwise(v, stepped)}
        shared = changed_values(self._optimizer, self._initial)
        return moved({"dtypes": dtypes, "others": others, "shared": shared}, torch.device("cpu"))

    def load(self, saved: Mapping[str, Any], read: Callable[[str, ParameterShard, Tensor], None]) -> None:
        """Restore what all ranks' `describe` gave. `read(key, shard, out)` fills in a shard's elementwise state.

        `Optimizer.load_state_dict` is not used: it casts state to the weights' dtype, and overwrites new settings.
        """
        states: dict[Tensor, dict[str, Any]] = {}
        for shard in self._weights.shards:
            stepped = self._stepped(shard)
            dtypes, others = saved["dtypes"][shard.name], saved["others"][shard.name]
            if not (dtypes or others):  # the role had made no update yet
                continue
            self.release_reserved()
            if stepped not in states:
                states[stepped] = self._placed(others, shard)
                states[stepped] |= {key: torch.zeros_like(stepped, dtype=dtype) for key, dtype in dtypes.items()}
            for key in dtypes:
                read(key, shard, self._part(states[stepped][key], shard))
        self._optimizer.state.update(states)
        if self._weights.flats:
            assign_values(self._optimizer, moved(saved["shared"], self._weights.flats[0].device))

    def _stepped(self, shard: ParameterShard) -> Tensor:
        """The tensor by which the optimizer knows `shard`."""
        return self._parameters[shard.name] if self._weights.whole else shard.flat

    def _part(self, state: Tensor, shard: ParameterShard) -> Tensor:
        return state.detach().reshape(-1) if self._weights.whole else shard.within(state)

    def _placed(self, others: Mapping[str, Any], shard: ParameterShard) -> dict[str, Any]:
        """State on the weights' device. As in torch, only fused and capturable optimizers count their steps there."""
        group = self._optimizer.param_groups[self._group_index[shard.name]]
        on_cpu = () if group.get("fused") or group.get("capturable") else ("step",)
        cpu, device = torch.device("cpu"), shard.flat.device
        return {key: moved(value, cpu if key in on_cpu else device) for key, value in others.items()}


@contextmanager
def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Multiply each group's own learning rate by the schedule's `factor` inside the block."""
    groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
    rates = [(group["lr"], group["lr"] * factor) for group in groups]
    for group, (_, scaled) in zip(groups, rates, strict=True):
        group["lr"] = scaled
    yield
    for group, (rate, scaled) in zip(groups, rates, strict=True):
        group["lr"] = rate if group["lr"] is scaled else group["lr"] / factor  # some optimizers adapt their own rate


def shared_values(optimizer: Optimizer) -> SharedValues:
    """The numbers and tensors that an optimizer keeps outside the state of its parameters."""
    values: SharedValues = {}
    for index, group in enumerate(optimizer.param_groups):
        values |= {(index, key): value for key, value in group.items() if key != "params" and _is_data(value)}
    for key, value in vars(optimizer).items():
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.ndim == 0):
            values["attribute", key] = value
    entries: Mapping[Any, Any] = optimizer.state
    return values | {("state", key): value for key, value in entries.items() if isinstance(key, str)}


def changed_values(optimizer: Optimizer, initial: SharedValues) -> SharedValues:
    """The shared values that training has changed. The rest are settings, which a resume takes from the recipe."""
    values = shared_values(optimizer)
    return {key: value for key, value in values.items() if key not in initial or not _equal(value, initial[key])}


def assign_values(optimizer: Optimizer, values: SharedValues) -> None:
    """Put shared values back into an optimizer."""
    entries: dict[Any, Any] = optimizer.state
    for (place, key), value in values.items():
        if isinstance(place, int):
            optimizer.param_groups[place][key] = value
        elif place == "attribute":
            setattr(optimizer, key, value)
        else:
            entries[key] = value


def moved(value: Any, device: torch.device) -> Any:
    """A copy of nested lists, tuples and dicts, with each tensor copied to `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    return value


def _is_elementwise(value: Any, stepped: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == stepped.shape


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | Tensor | None)


def _equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return torch.equal(a.cpu(), b.cpu())
    if isinstance(a, dict):
        return _equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return a == b
