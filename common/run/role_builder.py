"""What `Run.train` and `Run.frozen` do: check a model and its optimizer, count their memory, and load them."""

from itertools import chain
from typing import Any

from torch import nn

from reeltune.common import console
from reeltune.common.distributed.backend import Backend
from reeltune.common.distributed.ddp import ReplicatedModule
from reeltune.common.distributed.startup import Setup
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import disk, global_rng, trainable
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.folder import RunFolder
from reeltune.common.run.optimizers import OptimizerFactory, OptimizerPlan, plan_optimizer
from reeltune.common.run.placement import Placement
from reeltune.common.run.role import Export, Role, TrainingState


class RoleBuilder:
    """Makes a run's roles and frozen models. In a dry run it checks and counts them, and loads nothing."""

    def __init__(
        self, cfg: TrainConfig, setup: Setup, placement: Placement, files: RunFolder, training: TrainingState
    ) -> None:
        self._cfg, self._setup, self._placement, self._files, self._training = cfg, setup, placement, files, training
        self._module_weights: dict[nn.Parameter, str] = {}
        self.transformers: dict[Transformer, str] = {}
        """Those that train, each with a role's name."""
        self.sizes: dict[str, disk.RoleSize] = {}
        """By the name of each role."""

    def train(
        self,
        name: str,
        model: nn.Module,
        optimizer: OptimizerFactory,
        adapter: str | None,
        ema_decay: float,
        export: bool,
        takes_turns: bool,
    ) -> Role:
        """See `Run.train`."""
        if name in self.sizes:
            raise UserError(f"run.train was given the name {name} twice. Give each role its own.")
        if isinstance(model, Transformer):
            plan = self._plan_transformer(name, model, optimizer, adapter, ema_decay > 0, takes_turns)
        elif adapter or takes_turns:
            raise UserError(f"{name} is a plain module. `adapter` and `takes_turns` are for transformers only.")
        else:
            plan = self._plan_module(name, model, optimizer, ema_decay > 0)
        if self._files.resumed:
            self._files.resumed.check_role(name, plan)
        self.sizes[name] = disk.RoleSize.of(plan, ema_decay > 0, export)
        if self._cfg.dry_run:
            return Role.unloaded(name, model, plan, ema_decay)

        if isinstance(model, Transformer):
            backend = self._place(name, model, list(plan.shapes), plan.state_bytes)
            meta_model = self._placement.meta_model(model)
            exported = Export(meta_model, trainable.exported_adapters(meta_model, plan.shapes))
        else:
            backend, exported = self._replicate(model), Export()
        role = Role(name, backend, plan, self._cfg, self._training, ema_decay, exported if export else None)
        self._training.roles.append(role)
        # Loading may have drawn numbers, differently on each backend.
        global_rng.seed_default(self._setup.world.device, self._cfg.seed, "after", name)
        return role

    def frozen(self, name: str, model: nn.Module, takes_turns: bool) -> Any:
        """See `Run.frozen`."""
        if isinstance(model, Transformer):
            trainable.check_transformer(name, self._placement.meta_model(model))
            self._placement.announce(name, model, [], ema=False, takes_turns=takes_turns, state_bytes=0)
            return model if self._cfg.dry_run else self._place(name, model, [], 0).model
        trainable.check_module(name, model, self._module_weights)
        self._placement.reserve(sum(x.nbytes for x in chain(model.parameters(), model.buffers())))
        return model if self._cfg.dry_run else self._replicate(model.requires_grad_(False).eval()).model

    def _plan_transformer(
        self, name: str, model: Transformer, factory: OptimizerFactory, adapter: str | None, ema: bool, turns: bool
    ) -> OptimizerPlan:
        meta_model, backend = self._placement.meta_model(model), self._placement.backend_class
        trainable.check_transformer(name, meta_model)
        self.transformers[model] = name
        shapes = trainable.of_transformer(name, meta_model, adapter, first_role=meta_model is model)
        sharded_by = None if backend.keeps_whole(meta_model) else backend.describe(self._setup)
        plan = plan_optimizer(name, factory, shapes, self._setup.world.device, sharded_by, backend.steps_in_parts)
        self._placement.announce(name, model, list(shapes), ema, turns, state_bytes=plan.state_bytes)
        return plan

    def _plan_module(self, name: str, module: nn.Module, factory: OptimizerFactory, ema: bool) -> OptimizerPlan:
        trainable.check_module(name, module, self._module_weights)
        shapes = trainable.of_module(name, module)
        plan = plan_optimizer(name, factory, shapes, self._setup.world.device, sharded_by=None, steps_in_parts=False)
        trained = [p for p in module.parameters() if p.requires_grad]
        self._module_weights |= dict.fromkeys(trained, name)
        count = sum(p.numel() for p in trained)
        stored = sum(x.nbytes for x in chain(module.parameters(), module.buffers()))
        self._placement.reserve(stored + int(count * (4 + plan.state_bytes + 4 * ema)))  # gradient, state and EMA
        console.say(f"{name}: {count:,} parameters train with {plan.name}; every process holds all of them")
        return plan

    def _place(self, name: str, model: Transformer, trained: list[str], state_bytes: float) -> Backend:
        backend = self._placement.place(name, model, trained, state_bytes=state_bytes)
        self._files.check_hub_weights(name, model)
        return backend

    def _replicate(self, module: Any) -> Backend:
        backend = ReplicatedModule(module, self._setup, self._cfg)
        backend.load()
        return backend
