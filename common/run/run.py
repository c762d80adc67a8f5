"""`Run`: what a recipe's training loop calls to set up roles, count steps, log, sample and save."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn

from reeltune.common import attention, console, data
from reeltune.common.distributed import startup
from reeltune.common.distributed.backend import Backend
from reeltune.common.distributed.ddp import ReplicatedModule
from reeltune.common.errors import UserError, out_of_memory
from reeltune.common.models import user_code
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints, global_rng, report, samples, trainable
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.folder import RunFolder, run_identity
from reeltune.common.run.lock import locked
from reeltune.common.run.metrics import MetricsLogger, Tracker, peak_gib
from reeltune.common.run.optimizers import OptimizerFactory, OptimizerPlan, plan_optimizer
from reeltune.common.run.placement import Placement
from reeltune.common.run.role import Export, Loss, Role, Stateful, TrainingState
from reeltune.common.run.signals import Signals


class Run:
    """One training run. Entering it connects the processes and locks --output, before any long work.

    Every rank makes the same calls, in the same order. torch's global generator is seeded from --seed on entering,
    after each `train` and at each step, so modules start alike in every run. A recipe's own `manual_seed` is respected.
    """

    def __init__(self, cfg: TrainConfig, spec: Spec, *, recipe: str, inputs: Mapping[str, str] | None = None) -> None:
        """`inputs` identifies, by flag, further files that must be the same when the run resumes."""
        self.cfg, self.spec, self.recipe, self.folder = cfg, spec, recipe, Path(cfg.output)
        self.metadata: dict[str, Any] = {}
        """JSON values that every export carries."""
        self._inputs, self._training = dict(inputs or {}), TrainingState()
        self._role_names: set[str] = set()
        self._transformers: dict[Transformer, str] = {}
        self._module_weights: dict[nn.Parameter, str] = {}
        self._seeded_setup = ExitStack()
        self._tracker: Tracker | None = None
        self._metrics: MetricsLogger | None = None

    def __enter__(self) -> Self:
        self._context = self._open()
        self._context.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._context.__exit__(kind, error, traceback)

    @property
    def probing(self) -> bool:
        """Whether the current step is the memory probe; see `steps`."""
        return self._training.probing

    def train(
        self,
        name: str,
        model: nn.Module,
        *,
        optimizer: OptimizerFactory | None = None,
        adapter: str | None = None,
        lr: float | None = None,
        ema_decay: float | None = None,
        export: bool = True,
        takes_turns: bool = False,
    ) -> Role:
        """Put `model` on the device, and give its trainable weights an optimizer. `None` means the flag's value.

        A transformer is loaded and sharded. Roles that pass the same one, each with its own `adapter`, share its frozen
        weights where the backend can. Of transformers that pass `takes_turns` and do not fit together, only the one
        last called is on the GPU. Any other module is replicated, and exported to extras/NAME.safetensors.

        `optimizer` makes a `torch.optim.Optimizer` from the trained parameters by name; the default is AdamW at `lr`.
        It is called several times, also with meta tensors, to check it before the weights load.
        """
        if name in self._role_names:
            raise UserError(f"run.train was given the name {name} twice. Give each role its own.")
        if optimizer and lr is not None:
            raise UserError(f"run.train got both `optimizer` and `lr` for {name}. Set the rate in the optimizer.")
        optimizer = optimizer or partial(_adamw, self.cfg, self.cfg.lr if lr is None else lr)
        ema_decay = self.cfg.ema_decay if ema_decay is None else ema_decay
        if isinstance(model, Transformer):
            plan = self._plan_transformer(name, model, optimizer, adapter, ema_decay > 0, takes_turns)
        elif adapter or takes_turns:
            raise UserError(f"{name} is a plain module. `adapter` and `takes_turns` are for transformers only.")
        else:
            plan = self._plan_module(name, model, optimizer, ema_decay > 0)
        if self._files.resumed:
            self._files.resumed.check_role(name, plan)
        self._role_names.add(name)
        if self.cfg.dry_run:
            return Role.unloaded(name, model, plan, ema_decay)

        if isinstance(model, Transformer):
            backend = self._place(name, model, list(plan.shapes), plan.state_bytes)
            meta_model = self._placement.meta_model(model)
            exported = Export(meta_model, trainable.exported_adapters(meta_model, plan.shapes))
        else:
            backend, exported = self._replicate(model), Export()
        role = Role(name, backend, plan, self.cfg, self._training, ema_decay, exported if export else None)
        self._training.roles.append(role)
        # Loading may have drawn numbers, differently on each backend.
        global_rng.seed_default(self.world.device, self.cfg.seed, "after", name)
        return role

    def frozen(self, name: str, model: nn.Module, *, takes_turns: bool = False) -> Any:
        """Put a model that never trains, such as a teacher, on the device. Returns what to call in its place."""
        if isinstance(model, Transformer):
            trainable.check_transformer(name, self._placement.meta_model(model))
            self._placement.announce(name, model, [], ema=False, takes_turns=takes_turns, state_bytes=0)
            return model if self.cfg.dry_run else self._place(name, model, [], 0).model
        trainable.check_module(name, model, self._module_weights)
        self._placement.reserve(sum(x.nbytes for x in chain(model.parameters(), model.buffers())))
        return model if self.cfg.dry_run else self._replicate(model.requires_grad_(False).eval()).model

    def keep(self, name: str, stateful: Stateful) -> None:
        """Save this rank's `stateful` in every checkpoint, and restore it on a resume and after the memory probe."""
        self._training.kept[name] = stateful

    def steps(
        self,
        clips: data.Loader | None = None,
        probe_steps: Sequence[int] = (1,),
        cached_frames: tuple[int, int] = (0, 0),
    ) -> Iterator[int]:
        """The steps still to do. A new run starts with 0, where nothing trains. The last is always saved.

        Memory is planned for the largest of `clips`, and for a causal model's KV cache of `cached_frames` latent frames
        in a step and in a sample.

        Given `clips`, the memory probe comes first, on every device and at every start: the loop's body runs for
        `probe_steps`, which between them should update every role, on the largest batch and with `run.probing` set.
        Nothing is applied, logged or saved, and modules' buffers and objects given to `keep` are put back afterwards.
        Any other state that the body changes stays changed: give it to `keep`, or test `run.probing`.
        """
        for model, name in self._transformers.items():  # a module may have been attached since `train`
            trainable.check_transformer(name, model)
        if not global_rng.seeded_by_recipe():
            self._seeded_setup.close()  # brings back any seed that the recipe set before the run
        largest, sample = (None, None) if clips is None else (clips.largest_shape, clips.sample_shape)
        self._placement.plan_memory(largest, sample, cached_frames)
        if self.cfg.dry_run:
            return
        self._begin()
        steps = range(self._files.saved + 1, self.cfg.steps + 1)
        if clips is not None and probe_steps and any(steps):
            yield from self._probe_memory(clips, probe_steps)
        if self._files.resumed:  # after the probe, which then copies these objects while they are still small
            self._files.resumed.restore_kept(self._training, self.world)
        with self._signals.deferred(), global_rng.fork(self.world.device):
            for step in steps:
                global_rng.seed_default(self.world.device, self.cfg.seed, "step", step, self.world.dp_rank)
                self.world.heartbeat(f"step {step}")
                self._started = time.perf_counter()
                yield step
                self._end(step)

    def due(self, step: int, every: int) -> bool:
        """Whether to act at `step`: at multiples of `every`, 0 among them, and at the last; never if `every` is 0."""
        if self.probing:  # a new run evaluates and samples at step 0 anyway
            return every > 0 and self._files.resumed is not None
        return every > 0 and (step % every == 0 or step == self.cfg.steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the step's line in metrics.jsonl. `seconds` runs from the step's start to its last update."""
        if self._metrics and not self.probing:
            update = any(name.endswith("grad_norm") for name in values)
            if update:
                seconds = time.perf_counter() - self._started
                values = {**values, "seconds": seconds, "memory_gib": peak_gib(self.world.device)}
            self._metrics.log(step, values, notable=not update)

    def mean(self, losses: Iterable[Loss]) -> float:
        """The mean of all ranks' losses."""
        self.world.heartbeat("evaluating")
        values = torch.stack([loss.value.detach() for loss in islice(losses, 1 if self.probing else None)]).tolist()
        return fmean(value for theirs in self.world.gather_objects(values, "evaluating") for value in theirs)

    def sample(
        self,
        step: int,
        sampler: samples.Sampler,
        prompts: Sequence[data.Prompt],
        measure: samples.Measure | None = None,
        *,
        suffix: str = "",
        latents: bool = False,
    ) -> dict[str, float]:
        """Write a video, or its `latents`, for each prompt, from the same noise at every step.

        `suffix` is added to the names of a second set of samples. Logs and returns the means of what `measure` gives.
        """
        if self.probing:
            return samples.probe_memory(sampler, prompts, self.world)
        folder = self.folder / "samples" / checkpoints.step_name(step)
        writer = samples.SampleWriter(folder, sampler, self.cfg.seed, self.spec.fps, measure, suffix, latents)
        made = writer.run(prompts, self.world, self._signals)
        if means := writer.means(made):
            self.log(step, means)
        if self._tracker and made and not latents:
            self._tracker.videos(step, f"samples{suffix}", {sample.path: sample.caption for sample in made})
        return means

    def save(self, step: int) -> None:
        """Write a checkpoint with that step's exports, publish those in the run folder, and drop the oldest."""
        if step in (0, self._files.saved) or self.probing:
            return
        if self._metrics:
            self._metrics.sync()
        self._files.save(step, self._training, self.metadata)
        self._report()

    def export(self, step: int) -> None:
        """Write the weights alone to exports/, where they stay, and publish them in the run folder."""
        if step > 0 and not self.probing:
            self._files.export(step, self._training, self.metadata)

    @contextmanager
    def _open(self) -> Iterator[None]:
        cfg, setup = self.cfg, startup.start(self.cfg)
        self._setup, self.world, self._signals = setup, setup.world, Signals(setup.world)
        with ExitStack() as stack:
            stack.callback(self.world.watchdog.stop)
            if head_dim := self.spec.config.get("attention_head_dim"):  # refuses an --attention that cannot run
                attention.choose(cfg.attention, head_dim, setup.dtype, self.world.device)
            self._placement = Placement(setup, cfg)
            console.say(f"{self.recipe}: {self._placement.describe()}")
            if cfg.model and not cfg.data and "demo" not in self.spec.defaults:
                console.warn(f"there is no --data, so {cfg.model} trains on the bundled demo of moving shapes")
            stack.enter_context(locked(self.folder, self.world))
            identity = run_identity(self.recipe, cfg, self.spec, self._inputs, self.world.dp_size)
            self._files = RunFolder(cfg, self.world, identity)

            def connect_tracker() -> None:
                self._tracker = stack.enter_context(Tracker(cfg, self._files.id))

            if cfg.wandb and not cfg.dry_run:
                self._files.on_first_rank("connecting to Weights & Biases", connect_tracker)
            stack.enter_context(self._seeded_setup).enter_context(global_rng.fork(self.world.device))
            global_rng.seed_default(self.world.device, cfg.seed, force=True)
            try:
                with startup.explaining_lost_contact(self.world):
                    yield
                    self._report()
            except torch.OutOfMemoryError as error:
                raise out_of_memory(error, self._placement.ways_out()) from None
            finally:
                if self._metrics:
                    self._metrics.close()
            self.world.watchdog.stop()  # the tracker may upload for a long time
        if cfg.dry_run:
            console.say("Dry run: no weights were loaded, and nothing was trained.")
        elif self._metrics:
            console.say(f"Done. Curves and samples: {self.folder / 'report.html'}")

    def _plan_transformer(
        self, name: str, model: Transformer, factory: OptimizerFactory, adapter: str | None, ema: bool, turns: bool
    ) -> OptimizerPlan:
        meta_model, backend = self._placement.meta_model(model), self._placement.backend_class
        trainable.check_transformer(name, meta_model)
        self._transformers[model] = name
        shapes = trainable.of_transformer(name, meta_model, adapter, first_role=meta_model is model)
        sharded_by = None if backend.keeps_whole(meta_model) else backend.describe(self._setup)
        plan = plan_optimizer(name, factory, shapes, self.world.device, sharded_by, backend.steps_in_parts)
        self._placement.announce(name, model, list(shapes), ema, turns, state_bytes=plan.state_bytes)
        return plan

    def _plan_module(self, name: str, module: nn.Module, factory: OptimizerFactory, ema: bool) -> OptimizerPlan:
        trainable.check_module(name, module, self._module_weights)
        shapes = trainable.of_module(name, module)
        plan = plan_optimizer(name, factory, shapes, self.world.device, sharded_by=None, steps_in_parts=False)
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
        backend = ReplicatedModule(module, self._setup, self.cfg)
        backend.load()
        return backend

    def _begin(self) -> None:
        for role in self._training.roles:
            role.begin()
        code = user_code.record(self.spec, {role.name: role.model for role in self._training.module_roles})
        self._files.begin(self._training, {"recipe": self.recipe, "launch": self._placement.describe(), "code": code})

        def open_metrics() -> None:
            self._metrics = MetricsLogger(self.cfg, max(self._files.saved, 0), self._tracker)

        self._files.on_first_rank("opening metrics.jsonl", open_metrics)
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def _probe_memory(self, clips: data.Loader, steps: Sequence[int]) -> Iterator[int]:
        """Yield steps whose results are discarded, so that a lack of memory shows before the long work."""
        training = self._training
        buffers = training.copy_buffers()
        kept = {name: {k: v.clone() for k, v in stateful.state().items()} for name, stateful in training.kept.items()}
        training.probing = True
        try:
            with clips.probe(), global_rng.fork(self.world.device):
                yield from steps
        finally:
            training.probing = False
        training.restore_buffers(buffers)
        for name, stateful in training.kept.items():
            stateful.restore(kept[name])
        console.say(
            f"Memory probe: ran the loop for step {' and '.join(map(str, steps))} on the largest batch, and discarded "
            f"the result; {peak_gib(self.world.device):.1f} GiB at the peak."
        )

    def _end(self, step: int) -> None:
        if self._metrics:
            self._metrics.show(step)
        stop = self._signals.received(f"the end of step {step}")
        if stop or step == self.cfg.steps:
            self.save(step)
        if stop and step < self.cfg.steps:
            self._report()
            console.say(f"Stopped by {stop.name} at step {step}. The same command continues.")
            raise SystemExit(128 + stop)

    def _report(self) -> None:
        def write() -> None:
            if self._metrics:
                report.write(self.folder)

        self._files.on_first_rank("writing the report", write)


def _adamw(cfg: TrainConfig, lr: float, named: dict[str, Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(named.values(), lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)
