"""A role is one set of trained weights with its optimizer and moving average. `Role.update` alone changes them."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.distributed.backend import BUCKET, Backend, ParameterShard
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer

MAX_SKIPS = 3
"""This many non-finite updates in a row end the run."""

MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAPTER = re.compile(r"\.lora_[AB]\.([^.]+)\.")


class Loss(NamedTuple):
    """One micro-batch's mean loss, and what to name if it is not finite."""

    value: Tensor
    names: Iterable[str] = ()
    sigma: Tensor | None = None


@dataclass(frozen=True)
class Export:
    """How a role's weights leave the run."""

    blank: Transformer
    """The transformer on the meta device: names, shapes and LoRA scales, but no backend's wrappers."""
    adapters: tuple[str, ...]

    @classmethod
    def of(cls, blank: Transformer, trained: list[str]) -> "Export":
        """With every adapter but those that other roles train."""
        others = set(_owners(blank).values()) - {_adapter_of(name) for name in trained}
        return cls(blank, tuple(adapter for adapter in blank.adapters if adapter not in others))


def trained_names(blank: Transformer, adapter: str | None, first: bool) -> list[str]:
    """The trainable weights of `adapter`, or all. The `first` role on a model also gets those of no adapter."""
    return [name for name, owner in _owners(blank).items() if adapter in (None, owner) or (owner is None and first)]


class Role:
    def __init__(
        self, name: str, backend: Backend, names: list[str], lr: float, ema_decay: float, export: Export | None
    ) -> None:
        self.name, self.backend, self.lr, self.ema_decay, self.export = name, backend, lr, ema_decay, export
        self.shapes = {name: backend.shapes[name] for name in names}
        self.updates = 0
        """How many updates were applied. Skipped ones do not count."""
        self._world, self._cfg = backend.world, backend.cfg
        self._skipped: list[str] = []
        self.probing = False
        self.optimizer, self.pieces = backend.train(names, self._adamw)
        self.model = backend.model
        holders = list(dict.fromkeys(piece.holder for piece in self.pieces))
        for holder in holders:  # now, so that a lack of memory shows before step 1
            moments = {moment: torch.zeros_like(holder) for moment in MOMENTS}
            self.optimizer.state[holder] = {"step": torch.zeros((), device=holder.device), **moments}
        self._ema = {holder: holder.detach().clone() for holder in holders} if ema_decay else {}
        self._share_out()
        self._owned = {piece.holder for piece in self.pieces if piece.owned}

    @classmethod
    def unloaded(cls, name: str, model: Any) -> "Role":
        """For a dry run, whose loop has no steps."""
        role = cls.__new__(cls)
        role.name, role.model, role.updates = name, model, 0
        return role

    def update(self, step: int, losses: Iterable[Loss]) -> dict[str, float]:
        """One optimizer update from --grad-accum micro-batches, or none, on all ranks, if anything is not finite.

        `losses` should be lazy: each loss's backward pass runs before the next is asked for.
        """
        phase = f"step {step}, updating {self.name}"
        self._world.barrier(phase)  # ranks that picked different roles stop here, rather than mix their gradients
        seen = []
        for index, loss in zip(range(self._cfg.grad_accum), losses, strict=True):
            value = loss.value.detach()
            # A loss that is not finite spoils its gradient, so the norm, which all ranks share, decides for both.
            spoiler = 0 * value + (math.nan if self.probing else 1)
            place = index * self._world.dp_size + self._world.dp_rank  # in the global batch
            self.backend.raw.draws.start(self._cfg.seed, self.name, step, place, self._world.sequence.rank)
            self.backend.backward(loss.value * spoiler, last=index == self._cfg.grad_accum - 1)
            seen.append(loss._replace(value=value))
            self._world.heartbeat(phase)
        on_host = torch.stack([loss.value for loss in seen]).to("cpu", non_blocking=True)  # there once the norm is

        lr = self.lr * self._cfg.lr_factor(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        norm = self.backend.step(self.optimizer, self._owned)
        values = on_host.tolist()
        mean = sum(self._world.gather_objects(sum(values) / len(values), phase)) / self._world.size
        stats = {"loss": mean, "grad_norm": norm, "lr": lr}
        if not math.isfinite(norm):
            if not self.probing:  # which spoils its gradients on purpose, so that every backend discards them
                self._skip(step, seen, values, phase)
            return stats | {"skipped": 1}
        self._skipped.clear()
        self.updates += 1
        if self._ema:
            weight = 1 - self.ema_decay if step > self._cfg.ema_start else 1.0
            with torch.no_grad():
                torch._foreach_lerp_(list(self._ema.values()), list(self._ema), weight)
        return stats

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradients, and the moving average, if there is one, in place of the live weights."""
        with torch.no_grad():
            self._swap_ema()
            yield
            self._swap_ema()

    def state(self) -> Iterator[tuple[str, ParameterShard, Tensor]]:
        """Everything that this rank holds, as (kind, piece, a flat view that may be written to)."""
        for piece in self.pieces:
            yield "weight", piece, piece.within(piece.holder)
            for moment in MOMENTS:
                yield moment, piece, piece.within(self.optimizer.state[piece.holder][moment])
            if self._ema:
                yield "ema", piece, piece.within(self._ema[piece.holder])

    def resume(self, updates: int) -> None:
        """Go on from the values that were written into `state()`."""
        self.updates = updates
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)
        self.backend.refresh(self.pieces)

    def _adamw(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        cfg = self._cfg
        return torch.optim.AdamW([{"params": parameters}], self.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)

    def _share_out(self) -> None:
        """Give each piece one owner, and check that the owned pieces make up every parameter."""
        ranges = [(piece.name, piece.start, piece.stop) for piece in self.pieces]
        owners: dict[tuple[str, int, int], int] = {}
        for rank, theirs in enumerate(self._world.gather_objects(ranges, f"setting up {self.name}")):
            for key in theirs:
                owners.setdefault(key, rank)
        for piece, key in zip(self.pieces, ranges, strict=True):
            piece.owned = owners[key] == self._world.rank
        held, wanted = sum(stop - start for _, start, stop in owners), sum(map(math.prod, self.shapes.values()))
        assert held == wanted, f"the ranks hold {held} of {self.name}'s {wanted} values"

    def _swap_ema(self) -> None:
        if not self.ema_decay:
            return
        for holder, averages in self._ema.items():
            for live, average in zip(holder.detach().split(BUCKET), averages.split(BUCKET), strict=True):
                spare = live.clone()
                live.copy_(average)
                average.copy_(spare)
        self.backend.refresh(self.pieces)

    def _skip(self, step: int, losses: list[Loss], values: list[float], phase: str) -> None:
        mine = [(math.isfinite(value), _inputs(loss)) for loss, value in zip(losses, values, strict=True)]
        batches = [batch for theirs in self._world.gather_objects(mine, phase) for batch in theirs]
        guilty = [inputs for finite, inputs in batches if not finite]
        suspects = list(dict.fromkeys(guilty or (inputs for _, inputs in batches)))
        more = f" and {len(suspects) - 8} more" if len(suspects) > 8 else ""
        fault = f"step {step}: the {'loss' if guilty else 'gradient'} is not finite on {'; '.join(suspects[:8])}{more}"
        self._skipped.append(fault)
        if len(self._skipped) >= MAX_SKIPS:
            raise UserError(
                f"{MAX_SKIPS} updates of {self.name} in a row were not finite, and none was applied:\n  "
                + "\n  ".join(self._skipped)
                + "\nCheck those samples, or lower --lr. The same command resumes from the last checkpoint."
            )
        console.warn(f"{fault}. Skipping this update of {self.name}.")


def _inputs(loss: Loss) -> str:
    names = ", ".join(loss.names) or "unnamed samples"
    if loss.sigma is None:
        return names
    return f"{names} (timestep {', '.join(f'{1000 * sigma:.0f}' for sigma in loss.sigma.flatten().tolist())})"


def _owners(model: Transformer) -> dict[str, str | None]:
    return {name: _adapter_of(name) for name, parameter in model.named_parameters() if parameter.requires_grad}


def _adapter_of(name: str) -> str | None:
    match = _ADAPTER.search(name)
    return match[1] if match else None
