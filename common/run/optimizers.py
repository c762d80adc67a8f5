"""A recipe's own optimizer: checking it before any weights load, scheduling it, and checkpointing its state.

An elementwise optimizer gives the same result however the weights are cut up. It can step flat parameters, which is
fast and works on shards. Any other optimizer steps the parameters in their real shapes, and needs them whole.
"""

import copy
import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from reeltune.common import console
from reeltune.common.distributed.backend import ParameterShard, TrainedWeights
from reeltune.common.errors import UserError
from reeltune.common.run import global_rng

OptimizerFactory = Callable[[dict[str, Tensor]], Optimizer]
"""Makes an optimizer from the trained parameters, by name and in their real shapes."""

ELEMENTWISE = (
    *(optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)
"""The classes that are known to be elementwise. Their subclasses are not."""

SharedValues = dict[tuple[int | str, str], Any]
"""What an optimizer keeps outside its parameters' state, such as Prodigy's step size. By (place, key), where the place
is a group's index, "attribute" or "state"."""

_GRADIENT_SCALES = (0.01, 1.0, 100.0, 0.1, 10.0, 1.0)
"""One for each step of a trial. They vary widely, so that any clipping inside the optimizer takes effect."""


@dataclass(frozen=True)
class OptimizerPlan:
    """An optimizer's groups and state, as a trial found them."""

    factory: OptimizerFactory
    shapes: dict[str, tuple[int, ...]]
    name: str
    groups: list[list[str]]
    """The names of the parameters in each group."""
    rates: list[float]
    """The learning rate of each group; 0 if it has none."""
    state_keys: list[str]
    state_bytes: float
    """Of state, for each trained value."""
    whole: bool
    """Whether it gets the parameters in their real shapes, instead of flat parameters."""

    def build(self, tensors: list[list[Tensor]]) -> Optimizer:
        """The optimizer over the tensors of each group: its parameters if `whole`, or else any flat parameters."""
        if not self.whole:
            return _rebound(self.factory, _on_meta(self.shapes), tensors)
        named: dict[str, Tensor] = {}
        for names, parameters in zip(self.groups, tensors, strict=True):
            named |= zip(names, parameters, strict=True)
        return _construct(self.factory, {name: named[name] for name in self.shapes})

    def build_on_meta(self) -> Optimizer:
        """The optimizer over meta tensors, for a dry run."""
        return _construct(self.factory, _on_meta(self.shapes))


def plan_optimizer(
    role: str,
    factory: OptimizerFactory,
    shapes: dict[str, tuple[int, ...]],
    device: torch.device,
    sharded_by: str | None,
    steps_in_parts: bool,
) -> OptimizerPlan:
    """Step the optimizer on small random stand-ins. If `sharded_by` names a backend, it must prove elementwise."""
    try:
        groups, rates = _groups(role, factory, shapes)
        # For each group and number of dimensions, the size nearest to one that fills an 8-bit optimizer's blocks.
        nearest_last = [sorted(names, key=lambda name: -abs(math.prod(shapes[name]) - 2**16)) for names in groups]
        stand_ins = [list({len(shapes[name]): name for name in names}.values()) for names in nearest_last]
        optimizer, changes, shared = _trial(factory, shapes, stand_ins, device)
        states = {p: state for p, state in optimizer.state.items() if isinstance(p, Tensor)}
        torch.save((list(states.values()), shared), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.PickleError:
        raise UserError(f"To be checkpointed, {role}'s optimizer may keep only tensors and plain values.") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"The optimizer of {role} failed in a trial on its weights' shapes: {error}") from error

    name, known = type(optimizer).__name__, type(optimizer) in ELEMENTWISE
    if not known and not _close(_trial(factory, shapes, stand_ins, device, resumed=True)[1], changes):
        raise UserError(
            f"{name} would not resume {role} correctly: it keeps state outside its `state`, `param_groups` and numeric "
            "attributes. Keep it there. If it wraps other optimizers, share both with them: `inner.state = "
            "self.state`, and their groups in `self.param_groups`."
        )
    if sharded_by and not known:
        obstacle = "it needs whole matrices or statistics of the whole model"
        try:
            _, flat_changes, flat_shared = _trial(factory, shapes, stand_ins, device, sharded=True)
            same = _close(flat_changes, [_shard(change) for change in changes]) and _equal(flat_shared, shared)
        except Exception as error:  # whatever an optimizer raises for a shape that it does not expect
            same, obstacle = False, f"it fails on flattened weights ({type(error).__name__}: {error})"
        if same and shared and steps_in_parts:
            same, obstacle = False, f"it changes `{next(iter(shared))[1]}` in each step, and an update takes several"
        if not same:
            raise UserError(
                f"{name} cannot train {role} under {sharded_by}, where each process has a part of each weight: "
                f"{obstacle}. Use accelerate_configs/ddp.yaml, fsdp1.yaml for a LoRA, or an elementwise optimizer "
                "such as AdamW."
            )
        console.say(f"{role}: {name} is sharded, since a trial gave the same steps on split and on whole weights.")
    keys = sorted({key for state in states.values() for key in state})
    nbytes = sum(x.nbytes for state in states.values() for x in state.values() if isinstance(x, Tensor) and x.ndim)
    state_bytes = nbytes / sum(change.numel() for change in changes)
    return OptimizerPlan(factory, shapes, name, groups, rates, keys, state_bytes, whole=not (known or sharded_by))


class OptimizerState:
    """One role's optimizer state on this rank, in a form that does not depend on the layout.

    Tensors with a value for each weight are saved in shards, like the weights. The rest is saved whole: a parameter's
    other state, such as a step count or Adafactor's factors, and the shared values.
    """

    def __init__(
        self, weights: TrainedWeights, parameters: Mapping[str, Tensor], groups: list[list[str]], state_bytes: float
    ) -> None:
        """`state_bytes` for each weight are set aside until the optimizer creates its state."""
        self._weights, self._optimizer, self._parameters = weights, weights.optimizer, parameters
        self._group_index = {name: index for index, names in enumerate(groups) for name in names}
        self.record_settings()
        # Optimizers allocate in their first step, which is too late for the memory plan and the memory probe.
        self._reserved = [flat.new_empty(int(state_bytes * len(flat)), dtype=torch.uint8) for flat in weights.flats]

    def record_settings(self) -> None:
        """Take the optimizer's shared values as they are now for its settings. Only later changes are checkpointed."""
        self._initial, self._rates = copy.deepcopy(_shared_values(self._optimizer)), _rates(self._optimizer)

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
        shared = _changed_values(self._optimizer, self._initial)
        return moved({"dtypes": dtypes, "others": others, "shared": shared, "rates": self._rates}, torch.device("cpu"))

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
        shared = moved(saved["shared"], self._weights.flats[0].device) if self._weights.flats else {}
        for index, (before, now) in enumerate(zip(saved["rates"], self._rates, strict=False)):
            if before and (index, "lr") in shared:  # a rate that changed in training still follows a new --lr
                shared[index, "lr"] *= now / before
        _assign_values(self._optimizer, shared)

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


def _shared_values(optimizer: Optimizer) -> SharedValues:
    """The numbers and tensors that an optimizer keeps outside the state of its parameters."""
    values: SharedValues = {}
    for index, group in enumerate(optimizer.param_groups):
        values |= {(index, key): value for key, value in group.items() if key != "params" and _is_data(value)}
    for key, value in vars(optimizer).items():
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.ndim == 0):
            values["attribute", key] = value
    entries: Mapping[Any, Any] = optimizer.state
    return values | {("state", key): value for key, value in entries.items() if isinstance(key, str)}


def _changed_values(optimizer: Optimizer, initial: SharedValues) -> SharedValues:
    """The shared values that training has changed. The rest are settings, which a resume takes from the recipe."""
    values = _shared_values(optimizer)
    return {key: value for key, value in values.items() if key not in initial or not _equal(value, initial[key])}


def _assign_values(optimizer: Optimizer, values: SharedValues) -> None:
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


def _trial(
    factory: OptimizerFactory,
    shapes: Mapping[str, tuple[int, ...]],
    stand_ins: list[list[str]],
    device: torch.device,
    sharded: bool = False,
    resumed: bool = False,
) -> tuple[Optimizer, list[Tensor], SharedValues]:
    """A few steps on random weights for each group's names in `stand_ins`, or on a flat shard of each.

    If `resumed`, a new optimizer takes over half-way, with only what a checkpoint would hold.
    Returns the optimizer, the change of each weight, and the shared values that changed.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...], scale: float) -> Tensor:
        ramp = torch.linspace(0.3, 3, math.prod(shape)).view(shape)  # so that a shard's statistics are not the whole's
        values = (scale * ramp * torch.randn(shape, generator=generator)).to(device)
        return _shard(values) if sharded else values

    named: dict[str, Tensor] = {name: nn.Parameter(draw(shapes[name], 0.1)) for names in stand_ins for name in names}
    groups, weights = [[named[name] for name in names] for names in stand_ins], list(named.values())
    starts = [weight.detach().clone() for weight in weights]
    # A backend sees only changes that are made in place, so a shard is read through its first storage.
    ends = [weight.detach() for weight in weights] if sharded else weights

    def build() -> Optimizer:
        optimizer = _rebound(factory, _on_meta(shapes) | ({} if sharded else named), groups)
        for group in optimizer.param_groups:
            if group.get("lr"):
                group["lr"] = max(float(group["lr"]), 0.01)  # smaller steps could be lost in fp32 rounding
        return optimizer

    with global_rng.fork(device):
        optimizer = build()
        initial = copy.deepcopy(_shared_values(optimizer))
        for step, scale in enumerate(_GRADIENT_SCALES):
            if resumed and step == len(_GRADIENT_SCALES) // 2:
                earlier, optimizer = optimizer, build()
                optimizer.state.update({weight: earlier.state.get(weight, {}) for weight in weights})
                _assign_values(optimizer, _changed_values(earlier, initial))
            for name, weight in named.items():
                weight.grad = draw(shapes[name], scale)
            global_rng.seed(device, step)
            optimizer.step()
    changes = [end.detach() - start for end, start in zip(ends, starts, strict=True)]
    return optimizer, changes, _changed_values(optimizer, initial)


def _close(found: list[Tensor], wanted: list[Tensor]) -> bool:
    ours, theirs = (torch.cat([x.flatten() for x in tensors]) for tensors in (found, wanted))
    return bool((ours - theirs).norm() <= 1e-4 * theirs.norm())


def _shard(values: Tensor) -> Tensor:
    return values.flatten()[values.numel() // 3 :].clone()


def _construct(factory: OptimizerFactory, named: dict[str, Tensor]) -> Optimizer:
    """The recipe's optimizer, without its empty groups."""
    with redirect_stdout(io.StringIO()):  # it is made many times, and some, such as Prodigy, print each time
        optimizer = factory(dict(named))
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"`optimizer` must return one torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def _rebound(factory: OptimizerFactory, named: dict[str, Tensor], tensors: list[list[Tensor]]) -> Optimizer:
    """The recipe's optimizer, with the groups that it makes of `named`, but `tensors` in them."""
    optimizer = _construct(factory, named)
    for group, own in zip(optimizer.param_groups, tensors, strict=True):
        group["params"] = own
        group.pop("param_names", None)
    for key in [key for key in optimizer.state if isinstance(key, Tensor) and key.is_meta]:
        del optimizer.state[key]
    return optimizer


def _on_meta(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    return {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}


def _groups(
    role: str, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[list[list[str]], list[float]]:
    """The names in each parameter group, which together must be exactly the role's, and each group's rate."""
    named = _on_meta(shapes)
    names = {parameter: name for name, parameter in named.items()}
    optimizer = _construct(factory, named)
    groups = [group["params"] for group in optimizer.param_groups]
    used = {parameter for group in groups for parameter in group}
    if used - names.keys():
        raise UserError(f"The optimizer of {role} must take its parameters from the dict that `optimizer` is given.")
    if missing := [name for name, parameter in named.items() if parameter not in used]:
        raise UserError(
            f"The optimizer of {role} leaves out {len(missing)} trained parameters, such as {missing[0]}. "
            "Put them in a group, or freeze them with requires_grad_(False) before run.train."
        )
    return [[names[parameter] for parameter in group] for group in groups], _rates(optimizer)


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
