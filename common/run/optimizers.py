"""Checking a recipe's optimizer before any weights load, by a trial: a few steps on random stand-ins for the weights.

An elementwise optimizer gives the same result however the weights are cut up. It can step flat parameters, which is
fast and works on shards. Any other optimizer steps the parameters in their real shapes, and needs them whole.
"""

import copy
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.run.optimizer_state import assign_values, changed_values, shared_values

OptimizerFactory = Callable[[dict[str, Tensor]], Optimizer]
"""Makes an optimizer from the trained parameters, by name and in their real shapes."""

ELEMENTWISE = (
    *(optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)
"""The classes that are known to be elementwise. Their subclasses are not."""

_GRADIENT_SCALES = (0.01, 1.0, 100.0, 0.1, 10.0, 1.0)
"""One for each step of a trial. They vary widely, so that any clipping inside the optimizer takes effect."""
_STAND_IN_SIZE = 2**16  # values; large enough for the blocks of an 8-bit optimizer


@dataclass(frozen=True)
class OptimizerPlan:
    """What the trial found out about an optimizer, and how to build it."""

    factory: OptimizerFactory
    shapes: dict[str, tuple[int, ...]]
    name: str
    groups: list[list[str]]
    """The names of the parameters in each group."""
    state_keys: list[str]
    state_bytes: float
    """Of state, for each trained value."""
    whole: bool
    """Whether it gets the parameters in their real shapes, instead of flat parameters."""

    def build(self, tensors: list[list[Tensor]]) -> Optimizer:
        """The optimizer over the tensors of each group: its parameters if `whole`, or else any flat parameters."""
        if not self.whole:
            return _over_flats(self.factory, self.shapes, tensors)
        named: dict[str, Tensor] = {}
        for names, parameters in zip(self.groups, tensors, strict=True):
            named |= zip(names, parameters, strict=True)
        return _construct(self.factory, {name: named[name] for name in self.shapes})


def plan_optimizer(
    role: str,
    factory: OptimizerFactory,
    shapes: dict[str, tuple[int, ...]],
    device: torch.device,
    sharded_by: str | None,
    steps_in_parts: bool,
) -> OptimizerPlan:
    """Try out the optimizer of `role`, and refuse it if the backend that `sharded_by` names cannot shard it."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            trial = _Trial(role, factory, shapes, device)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UserError(f"The optimizer of {role} failed in a trial on its weights' shapes: {error}") from error
        name, known = type(trial.optimizer).__name__, type(trial.optimizer) in ELEMENTWISE
        if not known and not trial.resumes_exactly():
            console.warn(
                f"{name} keeps state outside its `state`, its `param_groups` and its numeric attributes. That is not "
                f"checkpointed, so a resume of {role} will not be exact."
            )
        if sharded_by and not known:
            if obstacle := trial.sharding_obstacle(steps_in_parts):
                raise UserError(
                    f"{name} cannot train {role} under {sharded_by}, where each process has a part of each weight: "
                    f"{obstacle}. Use accelerate_configs/ddp.yaml, fsdp1.yaml for a LoRA, or an elementwise optimizer "
                    "such as AdamW."
                )
            console.say(f"{role}: {name} is sharded, since a trial gave the same steps on split and on whole weights.")
    keys = sorted({key for state in trial.states().values() for key in state})
    whole = not (known or sharded_by)
    return OptimizerPlan(factory, shapes, name, trial.groups, keys, trial.state_bytes(), whole)


class _Trial:
    """A few steps on one parameter of each group and number of dimensions, to compare other ways of stepping with."""

    def __init__(
        self, role: str, factory: OptimizerFactory, shapes: dict[str, tuple[int, ...]], device: torch.device
    ) -> None:
        self._factory, self._shapes, self._device = factory, shapes, device
        self.groups = _groups(role, factory, shapes)
        self._chosen = [_representatives(names, shapes) for names in self.groups]
        generator = torch.Generator().manual_seed(0)
        self._start: dict[str, Tensor] = {}
        self._gradients: dict[str, list[Tensor]] = {}
        for name in (name for names in self._chosen for name in names):
            noise = torch.randn(1 + len(_GRADIENT_SCALES), *shapes[name], generator=generator).to(device)
            ramp = torch.linspace(0.3, 3, noise[0].numel(), device=device).view(shapes[name])  # no two parts are alike
            self._start[name] = 0.1 * noise[0]
            self._gradients[name] = [scale * ramp * x for scale, x in zip(_GRADIENT_SCALES, noise[1:], strict=True)]
        self.optimizer, self._weights = self._fresh(self._start)
        self._initial = copy.deepcopy(shared_values(self.optimizer))
        self._run(self.optimizer, self._weights, range(len(_GRADIENT_SCALES)))

    def states(self) -> dict[str, dict[str, Any]]:
        """Each stand-in's state after the last step."""
        return {name: self.optimizer.state.get(weight, {}) for name, weight in self._weights.items()}

    def state_bytes(self) -> float:
        """Bytes of state for each trained value, with each parameter counted like its stand-in."""
        total, states = 0.0, self.states()
        for names, chosen in zip(self.groups, self._chosen, strict=True):
            for stand_in in chosen:
                weight = self._weights[stand_in]
                nbytes = sum(x.nbytes for x in _tensors(states[stand_in]) if x.ndim)
                alike = sum(math.prod(self._shapes[name]) for name in names if len(self._shapes[name]) == weight.ndim)
                total += nbytes / weight.numel() * alike
        return total / sum(map(math.prod, self._shapes.values()))

    def resumes_exactly(self) -> bool:
        """Whether a new optimizer that is given the checkpointed state halfway ends with the same weights."""
        halfway = len(_GRADIENT_SCALES) // 2
        optimizer, weights = self._fresh(self._start)
        self._run(optimizer, weights, range(halfway))
        saved = {name: optimizer.state.get(weight, {}) for name, weight in weights.items()}
        file = io.BytesIO()
        try:
            torch.save((saved, changed_values(optimizer, self._initial)), file)
            saved, shared = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise UserError(
                f"The state of {type(optimizer).__name__} cannot be checkpointed. It may hold only tensors, Python "
                "numbers and strings, and lists, tuples and dicts of those."
            ) from None
        optimizer, weights = self._fresh(weights)
        optimizer.state.update({weights[name]: state for name, state in saved.items()})
        assign_values(optimizer, shared)
        self._run(optimizer, weights, range(halfway, len(_GRADIENT_SCALES)))
        return all(_close(weights[n] - start, self._weights[n] - start) for n, start in self._start.items())

    def sharding_obstacle(self, steps_in_parts: bool) -> str | None:
        """Why the optimizer cannot step shards, if it cannot: two flat parts must end as the whole weights did."""
        try:
            same = self._same_on_part(0) and self._same_on_part(1)
        except Exception as error:  # whatever an optimizer raises for a shape that it does not expect
            return f"it fails on flattened weights ({type(error).__name__}: {error})"
        if not same:
            return "it needs whole matrices or statistics of the whole model, and steps differently on a part"
        if steps_in_parts and (shared := changed_values(self.optimizer, self._initial)):
            return f"it changes `{next(iter(shared))[1]}` in each step, and DeepSpeed takes several for one update"
        return None

    def _same_on_part(self, part: int) -> bool:
        def cut(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat([x.detach().flatten().tensor_split([x.numel() // 3 + 1])[part] for x in tensors])

        buffers = [cut(self._start[name] for name in names) for names in self._chosen]
        flats = [buffer.detach() for buffer in buffers]  # as in a backend, only changes in place reach the buffers
        optimizer = _with_trial_rate(_over_flats(self._factory, self._shapes, [[flat] for flat in flats]))
        for step in range(len(_GRADIENT_SCALES)):
            for flat, names in zip(flats, self._chosen, strict=True):
                flat.grad = cut(self._gradients[name][step] for name in names)
            _seeded_step(optimizer, step)

        states = self.states()
        for buffer, flat, names in zip(buffers, flats, self._chosen, strict=True):
            start, end = (cut(weights[name] for name in names) for weights in (self._start, self._weights))
            if not _close(buffer - start, end - start):
                return False
            for key, value in optimizer.state.get(flat, {}).items():
                wanted = [states[name].get(key) for name in names]
                if isinstance(value, Tensor) and value.shape == flat.shape:
                    wanted = [cut(wanted)]  # type: ignore[arg-type]
                if not all(_close(value, other) for other in wanted):
                    return False
        return _close(changed_values(optimizer, self._initial), changed_values(self.optimizer, self._initial))

    def _fresh(self, values: Mapping[str, Tensor]) -> tuple[Optimizer, dict[str, Tensor]]:
        """A new optimizer, with the recipe's groups, that holds copies of `values` and no other parameters."""
        weights: dict[str, Tensor] = {name: nn.Parameter(value.detach().clone()) for name, value in values.items()}
        optimizer = _construct(self._factory, _on_meta(self._shapes) | weights)
        for group, names in zip(optimizer.param_groups, self._chosen, strict=True):
            _set_parameters(group, [weights[name] for name in names])
        return _with_trial_rate(optimizer), weights

    def _run(self, optimizer: Optimizer, weights: Mapping[str, Tensor], steps: Iterable[int]) -> None:
        for step in steps:
            for name, weight in weights.items():
                weight.grad = self._gradients[name][step].clone()
            _seeded_step(optimizer, step)


def _construct(factory: OptimizerFactory, named: dict[str, Tensor]) -> Optimizer:
    """The recipe's optimizer, without its empty groups."""
    optimizer = factory(dict(named))
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"`optimizer` must return one torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def _over_flats(
    factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]], flats: list[list[Tensor]]
) -> Optimizer:
    """The recipe's optimizer with each group's parameters, which only decided the groups, replaced by `flats`."""
    optimizer = _construct(factory, _on_meta(shapes))
    for group, tensors in zip(optimizer.param_groups, flats, strict=True):
        _set_parameters(group, tensors)
    for key in [key for key in optimizer.state if isinstance(key, Tensor)]:
        del optimizer.state[key]
    return optimizer


def _set_parameters(group: dict[str, Any], tensors: list[Tensor]) -> None:
    group["params"] = tensors
    group.pop("param_names", None)


def _on_meta(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    return {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}


def _groups(role: str, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]]) -> list[list[str]]:
    """The names in each parameter group. Together they must be exactly the role's."""
    named = _on_meta(shapes)
    names = {parameter: name for name, parameter in named.items()}
    groups = [group["params"] for group in _construct(factory, named).param_groups]
    used = {parameter for group in groups for parameter in group}
    if used - names.keys():
        raise UserError(f"The optimizer of {role} must take its parameters from the dict that `optimizer` is given.")
    if missing := [name for name, parameter in named.items() if parameter not in used]:
        raise UserError(
            f"The optimizer of {role} leaves out {len(missing)} trained parameters, such as {missing[0]}. "
            "Put them in a group, or freeze them with requires_grad_(False) before run.train."
        )
    return [[names[parameter] for parameter in group] for group in groups]


def _representatives(names: list[str], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """For each number of dimensions, the parameter whose size is nearest to `_STAND_IN_SIZE`."""
    chosen: dict[int, str] = {}
    for name in sorted(names, key=lambda name: abs(math.log(math.prod(shapes[name]) / _STAND_IN_SIZE))):
        chosen.setdefault(len(shapes[name]), name)
    return list(chosen.values())


def _with_trial_rate(optimizer: Optimizer) -> Optimizer:
    """Raise tiny learning rates, whose steps would be lost in fp32 rounding and so could not differ."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = max(float(group["lr"]), 0.01)
    return optimizer


def _seeded_step(optimizer: Optimizer, step: int) -> None:
    torch.manual_seed(step)
    optimizer.step()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _close(a: Any, b: Any) -> bool:
    """Whether two values, or nested containers of them, are equal but for rounding."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_close(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_close, a, b))
    if isinstance(a, Tensor | float) and isinstance(b, Tensor | float):
        a, b = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (a, b))
        return a.shape == b.shape and bool((a - b).norm() <= 1e-4 * b.norm())
    return type(a) is type(b) and a == b
