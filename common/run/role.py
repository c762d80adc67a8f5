"""A role: one set of trained weights with its optimizer and EMA. `Role.update` is the training step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from reeltune.common import console
from reeltune.common.distributed.backend import Backend, ParameterShard
from reeltune.common.distributed.ddp import BUCKET, ReplicatedModule
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import global_rng
from reeltune.common.run.attention_backward import AttentionBackward, Replay
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.optimizers import ELEMENTWISE, OptimizerPlan, OptimizerState, scaled_rates

MAX_SKIPS = 3
"""This many non-finite updates in a row end the run."""


class Loss(NamedTuple):
    """One micro-batch's mean loss, with the samples and noise levels to report if it is not finite."""

    value: Tensor
    names: Iterable[str] = ()
    sigma: Tensor | None = None


class Stateful(Protocol):
    """An object for `Run.keep`. Its state may differ from rank to rank, and so cannot move to another layout."""

    def state(self) -> Mapping[str, Tensor]:
        """The tensors to save."""

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """Take back saved tensors. `None` if the checkpoint has none for this number of processes and --sp-size."""


@dataclass
class TrainingState:
    """Everything of a run that its steps change, and a resume restores."""

    roles: list["Role"] = field(default_factory=list)
    kept: dict[str, Stateful] = field(default_factory=dict)
    probing: bool = False
    """Whether the current step's updates are discarded: it is the memory probe, or a replay."""
    replay: Replay | None = None
    """The current step, if it is run again for --attention-backward auto."""

    @property
    def module_roles(self) -> list["Role"]:
        """The roles of plain modules, as opposed to transformers."""
        return [role for role in self.roles if isinstance(role.backend, ReplicatedModule)]

    def copy_buffers(self) -> dict[tuple[nn.Module, str], Tensor]:
        """A copy of the plain modules' buffers, for `restore_buffers`."""
        modules = (role.model for role in self.module_roles)
        return {(module, name): buffer.clone() for module in modules for name, buffer in module.named_buffers()}

    def restore_buffers(self, copies: Mapping[tuple[nn.Module, str], Tensor]) -> None:
        """Undo what forward passes have done to the buffers since `copy_buffers`."""
        for (module, name), values in copies.items():
            module.get_buffer(name).detach().copy_(values)

    def replays(self) -> Iterator[int]:
        """The earlier steps that --attention-backward auto wants to be run again and discarded. Mostly none."""
        try:
            for role in self.roles:
                for self.replay in role.attention_backward.measure(role.updates):
                    yield self.replay.step
        finally:
            self.replay = None


@dataclass(frozen=True)
class Export:
    """What a role exports: adapters or whole weights of a transformer, or else a plain module's state dict."""

    meta_model: Transformer | None = None
    """The transformer on the meta device: names, shapes and LoRA scales, but no backend's wrappers."""
    adapters: tuple[str, ...] = ()


class Role:
    """A model that trains, as `Run.train` returns it. Call `role.model`, and pass the losses to `role.update`."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        plan: OptimizerPlan,
        cfg: TrainConfig,
        training: TrainingState,
        ema_decay: float,
        export: Export | None,
    ) -> None:
        self.name, self.backend, self.plan, self.ema_decay, self.export = name, backend, plan, ema_decay, export
        self._cfg, self._world, self._training = cfg, backend.world, training
        self.weights = backend.train(plan.groups, plan.build, plan.whole)
        self.optimizer = self.weights.optimizer
        self.optimizer_state = OptimizerState(self.weights, backend.parameters, plan.groups, plan.state_bytes)
        self.model = backend.model
        self.updates = 0
        """How many updates were applied. Skipped ones do not count."""
        self._ema = {flat: flat.detach().clone() for flat in self.weights.flats} if ema_decay else {}
        self.skipped: list[str] = []
        """Why each update was skipped, since the last that was applied."""
        self.attention_backward = AttentionBackward(
            name, cfg, self._world, getattr(backend.raw, "sampled_backward", None)
        )

    @classmethod
    def unloaded(cls, name: str, model: nn.Module, plan: OptimizerPlan, ema_decay: float) -> "Role":
        """A role for a dry run, whose loop has no steps. Its optimizer holds meta tensors."""
        role = cls.__new__(cls)
        role.name, role.model, role.plan, role.ema_decay, role.updates = name, model, plan, ema_decay, 0
        role.optimizer = plan.build_on_meta()
        return role

    @property
    def probing(self) -> bool:
        """Whether the current step is the memory probe, in which `update` changes nothing."""
        return self._training.probing

    @property
    def lr(self) -> float:
        """The first parameter group's learning rate before the schedule; 0 if it has none. Setting it scales all."""
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    @lr.setter
    def lr(self, value: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.plan.rates, strict=True):
            group["lr"] = value * (rate / self.plan.rates[0]) if self.plan.rates[0] else value

    def begin(self) -> None:
        """Make what the recipe has done to the weights and the optimizer's settings so far the starting point."""
        self.optimizer_state.record_settings()
        self.backend.reattach(self.weights)
        for flat, average in self._ema.items():
            average.copy_(flat.detach())

    def update(
        self, step: int, losses: Iterable[Loss], also: Sequence["Role"] = (), *, terms: int = 1
    ) -> dict[str, float]:
        """One optimizer step from --grad-accum micro-batches. All ranks skip it if anything is not finite.

        A micro-batch's loss is the sum of `terms` consecutive `losses`, so that their activations are not held at once.

        `losses` should be lazy: each loss's backward pass runs before the next is asked for. The plain modules in
        `also` are stepped from the same backward pass, or skipped with it; each role is clipped by its own norm.
        Returns `loss`, `grad_norm` and `lr`, `NAME_grad_norm` for each of `also`, and with --attention-backward,
        `attention_share` and auto's `added_variance`.
        """
        if (replay := self._training.replay) and replay.role != self.name:
            return dict.fromkeys(["loss", "grad_norm", "lr", *(f"{role.name}_grad_norm" for role in also)], 0.0)
        phase = f"step {step}, updating {self.name}"
        roles, modules = [self, *also], self._training.module_roles
        if len(set(roles)) < len(roles) or not all(role in modules for role in also):
            raise UserError(
                "`also` takes the roles of other plain modules, as run.train returns them, each once. With a "
                "transformer, call `update` on its role."
            )
        self._world.barrier(phase)  # ranks that picked different roles stop here, rather than mix their gradients
        buffers = self._training.copy_buffers()
        with global_rng.fork(self._world.device) if modules else nullcontext():
            detached = self._backward(step, losses, terms, phase)
        # The copy has arrived by the time that the norm is read, so it costs no second wait for the GPU.
        on_host = torch.stack([loss.value for loss in detached]).to("cpu", non_blocking=True)
        self._refuse_unused_gradients([role for role in modules if role not in roles], phase)
        for role in modules:
            role.backend.reattach(role.weights)

        lr = self.lr * self._cfg.lr_factor(step)
        norms = self._step(step, also)
        values = on_host.tolist()
        mean = sum(self._world.gather_objects(sum(values) / self._cfg.grad_accum, phase)) / self._world.size
        stats = {"loss": mean, "grad_norm": norms[self], "lr": lr}
        stats |= {f"{role.name}_grad_norm": norms[role] for role in also}
        if self.probing or not all(map(math.isfinite, norms.values())):
            self._training.restore_buffers(buffers)
            if not self.probing:
                self._report_skip(step, detached, values, phase)
            return stats | {"skipped": 1}

        self.skipped.clear()
        for role in roles:
            role.updates += 1
            role._update_ema(step)
        for role in modules:
            assert isinstance(role.backend, ReplicatedModule)
            role.backend.sync_buffers()
        return stats | self.attention_backward.after_update(step, self.updates)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradients, and the EMA, if there is one, in place of the live weights. A plain module is in eval mode."""
        plain = isinstance(self.backend, ReplicatedModule)
        modes = {module: module.training for module in self.model.modules()} if plain else {}
        self.backend.reattach(self.weights)
        with torch.no_grad():
            self._swap_ema()
            if plain:
                self.model.eval()
            yield
            for module, training in modes.items():
                module.training = training
            self._swap_ema()

    def state(self) -> Iterator[tuple[str, ParameterShard, Tensor]]:
        """This rank's weights, EMA and elementwise optimizer state, as (kind, shard, flat values)."""
        yield from self.weights_and_ema()
        for key, shard, values in self.optimizer_state.elementwise():
            yield state_kind(key), shard, values

    def weights_and_ema(self) -> Iterator[tuple[str, ParameterShard, Tensor]]:
        """The part of `state` that exists from the start, as views that may be written to."""
        self.backend.reattach(self.weights)
        for shard in self.weights.shards:
            yield "weight", shard, shard.within(shard.flat)
            if self._ema:
                yield "ema", shard, shard.within(self._ema[shard.flat])

    def _backward(self, step: int, losses: Iterable[Loss], terms: int, phase: str) -> list[Loss]:
        """Accumulate the gradients of all micro-batches. Returns their detached losses."""
        cfg, world, detached = self._cfg, self._world, []
        passes = ((index, term) for index in self._micro_batches(step) for term in range(terms))
        for (index, term), loss in zip(passes, losses, strict=True):
            value = loss.value.detach()
            if isinstance(self.backend, ReplicatedModule):
                self._refuse_transformer_gradients(loss.value)
            else:
                position = index * world.dp_size + world.dp_rank
                self.backend.raw.seed_rounding(cfg.seed, self.name, step, position, world.sequence.rank)
            # The factor is 1, or NaN for a loss that is not finite. So the gradient norm alone decides about a skip.
            self.backend.backward(loss.value * (0 * value + 1), last=(index, term) == (cfg.grad_accum - 1, terms - 1))
            detached.append(loss._replace(value=value))
            world.heartbeat(phase)
        return detached

    def _micro_batches(self, step: int) -> Iterator[int]:
        """Their indices. Dropout in plain modules is seeded by the position in the global batch, as all noise is."""
        for index in range(self._cfg.grad_accum):
            position = index * self._world.dp_size + self._world.dp_rank
            if self._training.module_roles:
                global_rng.seed(self._world.device, self._cfg.seed, self.name, step, position)
            with self.attention_backward.micro_batch(step, position, self.probing, self._training.replay):
                yield index

    def _step(self, step: int, also: Sequence["Role"]) -> dict["Role", float]:
        """Step all optimizers or none. Returns each role's gradient norm, which is the same on all ranks."""
        # DeepSpeed reduces and steps in one call, so the modules' norms must be known before it and acted on after it.
        norms = {role: role.backend.reduce_gradients(role.weights) for role in also}
        apply = not self.probing and all(map(math.isfinite, norms.values()))
        with self._stepping(step):
            if replay := self._training.replay:
                norms[self] = replay.record(self.backend, self.weights, sum(map(math.prod, self.plan.shapes.values())))
            else:
                norms[self] = self.backend.step(self.weights, apply)
        for role in also:
            with role._stepping(step):
                role.backend.finish_step(role.weights, norms[role], apply and math.isfinite(norms[self]))
        return norms

    @contextmanager
    def _stepping(self, step: int) -> Iterator[None]:
        """Prepare the optimizer for a step: its memory, its scheduled rates, and equal random numbers on all ranks."""
        if not self.probing:
            self.optimizer_state.release_reserved()
        device, may_draw = self._world.device, type(self.optimizer) not in ELEMENTWISE
        own_rng = global_rng.fork(device) if may_draw else nullcontext()
        with scaled_rates(self.optimizer, self._cfg.lr_factor(step)), own_rng:
            if may_draw:
                global_rng.seed(device, self._cfg.seed, self.name, step, "optimizer")
            yield

    def _refuse_unused_gradients(self, left_out: list["Role"], phase: str) -> None:
        if not left_out:
            return
        with self._world.sync_errors(phase):
            for role in left_out:
                if any(parameter.grad is not None for parameter in role.model.parameters()):
                    raise UserError(
                        f"The loss of {self.name} gives gradients to {role.name}, which this update does not step. To "
                        f"train it, pass also=[{role.name}]. To hold it still, compute this loss between "
                        f"{role.name}.model.requires_grad_(False) and requires_grad_(True)."
                    )

    def _refuse_transformer_gradients(self, loss: Tensor) -> None:
        """A plain module's backward pass must not reach a transformer, which only its own backend may drive."""
        own = {parameter for role in self._training.module_roles for parameter in role.model.parameters()}
        if any(isinstance(leaf, nn.Parameter) and leaf not in own for leaf in _leaves(loss)):
            raise UserError(
                f"The loss of {self.name} reaches trainable weights outside the run's plain modules. To train the "
                f"transformer too, call its update with also=[{self.name}]. Otherwise, detach its outputs."
            )

    def _update_ema(self, step: int) -> None:
        if self._ema:
            weight = 1 - self.ema_decay if step > self._cfg.ema_start else 1.0
            with torch.no_grad():
                torch._foreach_lerp_(list(self._ema.values()), list(self._ema), weight)

    def _swap_ema(self) -> None:
        if not self.ema_decay:
            return
        for flat, averages in self._ema.items():
            for live, average in zip(flat.detach().split(BUCKET), averages.split(BUCKET), strict=True):
                spare = live.clone()
                live.copy_(average)
                average.copy_(spare)
        self.backend.refresh(self.weights.shards)

    def _report_skip(self, step: int, losses: list[Loss], values: list[float], phase: str) -> None:
        """Warn of a skipped update and name its samples, or end the run after too many in a row."""
        mine = [(math.isfinite(value), _describe(loss)) for loss, value in zip(losses, values, strict=True)]
        batches = [batch for theirs in self._world.gather_objects(mine, phase) for batch in theirs]
        not_finite = [inputs for finite, inputs in batches if not finite]
        suspects = list(dict.fromkeys(not_finite or (inputs for _, inputs in batches)))
        more = f" and {len(suspects) - 8} more" if len(suspects) > 8 else ""
        what = "loss" if not_finite else "gradient"
        reason = f"step {step}: the {what} is not finite on {'; '.join(suspects[:8])}{more}"
        self.skipped.append(reason)
        if len(self.skipped) >= MAX_SKIPS:
            raise UserError(
                f"{MAX_SKIPS} updates of {self.name} in a row were not finite, and none was applied:\n  "
                + "\n  ".join(self.skipped)
                + "\nCheck those samples, or lower --lr. The same command resumes from the last checkpoint; if the "
                "weights have diverged, first delete the checkpoints since then."
            )
        console.warn(f"{reason}. Skipping this update of {self.name}.")


def state_kind(key: str) -> str:
    """The name under which an optimizer's elementwise state is stored beside `weight` and `ema`."""
    return f"optimizer.{key}" if key in ("weight", "ema") else key


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors into which a backward pass from `loss` would accumulate gradients."""
    pending: list[Any] = [loss.grad_fn]
    visited = {None}
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _describe(loss: Loss) -> str:
    names = ", ".join(loss.names) or "unnamed samples"
    if loss.sigma is None:
        return names
    return f"{names} (timestep {', '.join(f'{1000 * sigma:.0f}' for sigma in loss.sigma.flatten().tolist())})"
