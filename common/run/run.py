"""`Run`: what a recipe's training loop calls to set up roles, count steps, log, sample and save."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from reeltune.common import attention, console, data
from reeltune.common.distributed import startup
from reeltune.common.errors import UserError, out_of_memory
from reeltune.common.models import user_code
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import disk, global_rng, report, samples, sharing, timing, trainable
from reeltune.common.run.config import FineTuneConfig, TrainConfig
from reeltune.common.run.folder import RunFolder, run_identity
from reeltune.common.run.lock import locked
from reeltune.common.run.metrics import MetricsLogger, Tracker, peak_gib
from reeltune.common.run.optimizers import OptimizerFactory
from reeltune.common.run.placement import Placement
from reeltune.common.run.role import Loss, Role, Stateful, TrainingState
from reeltune.common.run.role_builder import RoleBuilder
from reeltune.common.run.signals import Signals
from reeltune.common.run.verify import verify
from reeltune.common.weights import hub


class Run:
    """One training run. Entering it connects the processes and locks --output, before any long work.

    Every rank makes the same calls, in the same order. torch's global generator is seeded from --seed on entering,
    after each `train` and at each step, so modules start alike in every run. A recipe's own `manual_seed` is respected.
    """

    def __init__(self, cfg: TrainConfig, spec: Spec, *, recipe: str, inputs: Mapping[str, str] | None = None) -> None:
        """`inputs` identifies, by flag, further files that must be the same when the run resumes."""
        self.cfg, self.spec, self.recipe, self.folder = cfg, spec, recipe, Path(cfg.output)
        self.metadata: dict[str, Any] = {}
        """JSON values that every export carries, beside `trigger`, `base_model` and `step`."""
        self._inputs, self._training = dict(inputs or {}), TrainingState()
        self._clock = timing.Stopwatch("preparing data")
        self._held_out: dict[str, float] = {}
        self._seeded_setup, self._verify_called = ExitStack(), False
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

    def verify(self, clips: data.Loader, *models: Transformer) -> None:
        """With --verify, compare a new run's encoders and `models` with stock diffusers. Call it before `train`."""
        self._verify_called, device = True, self.world.device
        if self.cfg.verify and not self.cfg.dry_run and not self._files.resumed:
            with self._clock.phase("verifying"), global_rng.fork(device):
                work = partial(verify, self.cfg, clips, models, device, self._placement.dtype)
                self._files.on_first_rank("verifying", work)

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
        if optimizer and lr is not None:
            raise UserError(f"run.train got both `optimizer` and `lr` for {name}. Set the rate in the optimizer.")
        optimizer = optimizer or _default_optimizer(self.cfg, model, self.cfg.lr if lr is None else lr)
        ema_decay = self.cfg.ema_decay if ema_decay is None else ema_decay
        with self._clock.phase("loading"):
            return self._builder.train(name, model, optimizer, adapter, ema_decay, export, takes_turns)

    def frozen(self, name: str, model: nn.Module, *, takes_turns: bool = False) -> Any:
        """Put a model that never trains, such as a teacher, on the device. Returns what to call in its place."""
        with self._clock.phase("loading"):
            return self._builder.frozen(name, model, takes_turns)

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
        Any other state that the body changes stays changed: give it to `keep`, or test `run.probing`. If a stop cut a
        step's samples short, the resume runs that step in the same way, except that it does make the samples.
        --attention-backward auto now and then runs a few earlier steps again in this way too, on their own batches.
        """
        self._clock.switch("loading")
        for model, name in self._builder.transformers.items():  # a module may have been attached since `train`
            trainable.check_transformer(name, model)
        self._count_epochs(clips)
        if self.cfg.full and self._builder.sizes and self._files.saved < self.cfg.steps:
            keeps_best = self._keeps_best and clips is not None and clips.eval_name == "val_loss"
            sizes = self._builder.sizes.values()
            self._files.on_first_rank("measuring the disk", partial(disk.check, self.cfg, sizes, keeps_best))
        if self.cfg.verify and not self._verify_called:
            console.warn("--verify checks nothing: the recipe must call run.verify(clips, model) before run.train.")
        if not global_rng.seeded_by_recipe():
            self._seeded_setup.close()  # brings back any seed that the recipe set before the run
        largest, sample = (None, None) if clips is None else (clips.largest_shape, clips.sample_shape)
        self._placement.plan_memory(largest, sample, cached_frames)
        if self.cfg.dry_run:
            return
        self._begin()
        steps = range(self._files.saved + 1, self.cfg.steps + 1)
        if clips is not None and probe_steps and any(steps):
            with self._clock.phase("memory probe"):
                yield from self._probe_memory(clips, probe_steps)
        if self._files.resumed:  # after the probe, which then copies these objects while they are still small
            self._files.resumed.restore_kept(self._training, self.world)
        with self._signals.deferred(), global_rng.fork(self.world.device):
            if self.cfg.sample_every and self._samples.were_cut_short(self._files.saved):
                yield from self._finish_samples(clips, self._files.saved)
            self._clock.switch("steps")
            for step in steps:
                for earlier in self._training.replays():
                    with self._clock.phase("measuring variance"), self._discarding():
                        global_rng.seed_default(self.world.device, self.cfg.seed, "step", earlier, self.world.dp_rank)
                        yield earlier
                global_rng.seed_default(self.world.device, self.cfg.seed, "step", step, self.world.dp_rank)
                self.world.heartbeat(f"step {step}")
                self._started = time.perf_counter()
                yield step
                self._end(step)
        self._clock.switch("finishing")

    def due(self, step: int, every: int) -> bool:
        """Whether to act at `step`: at multiples of `every`, 0 among them, and at the last; never if `every` is 0."""
        if self.probing and not self._samples.finishing:  # a new run evaluates and samples at step 0 anyway
            return every > 0 and self._files.resumed is not None and not self._training.replay
        return every > 0 and (step % every == 0 or step == self.cfg.steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the step's line in metrics.jsonl. `seconds` runs from the step's start to its last update."""
        if self.probing:
            return
        self._held_out |= {name: float(value) for name, value in values.items() if name.endswith("val_loss")}
        if self._metrics:
            update = any(name.endswith("grad_norm") for name in values)
            if update:
                seconds = time.perf_counter() - self._started
                values = {**values, "seconds": seconds, "memory_gib": peak_gib(self.world.device)}
            self._metrics.log(step, values, notable=not update)

    def mean(self, losses: Iterable[Loss]) -> float:
        """The mean of all ranks' losses."""
        self.world.heartbeat("evaluating")
        if not self.probing and "evaluation" not in self._clock.totals():
            console.say("Evaluating the loss at fixed noise levels; --eval-every 0 turns that off.")
        with nullcontext() if self.probing else self._clock.phase("evaluation"):
            values = [loss.value.detach() for loss in islice(losses, 1 if self.probing else None)]
            gathered = self.world.gather_objects(torch.stack(values).tolist(), "evaluating")
        return fmean(value for theirs in gathered for value in theirs)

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
        if self.probing and not self._samples.finishing:
            return self._samples.probe_memory(sampler, prompts)
        with self._clock.phase("samples"):
            made = self._samples.write(step, samples.Request(sampler, prompts, measure, suffix, latents))
        means = samples.means(made, suffix)
        if means and self._metrics:
            self._metrics.log(step, means, notable=True)
        if self._tracker and made and not latents:
            self._tracker.videos(step, f"samples{suffix}", {sample.path: sample.caption for sample in made})
        return means

    def save(self, step: int) -> None:
        """Write a checkpoint with that step's exports, publish those in the run folder, and drop the oldest."""
        self._store(step, checkpoint=True)

    def export(self, step: int) -> None:
        """Write the weights alone to exports/, where they stay, and publish them. --export-every needs no call."""
        self._store(step, export=True)

    @property
    def _keeps_best(self) -> bool:
        return isinstance(self.cfg, FineTuneConfig) and self.cfg.keep_best

    @contextmanager
    def _open(self) -> Iterator[None]:
        cfg, setup = self.cfg, startup.start(self.cfg)
        self.world, self._signals = setup.world, Signals(setup.world)
        with ExitStack() as stack:
            stack.enter_context(console.ignoring_lost_output())
            stack.callback(self.world.watchdog.stop)
            if head_dim := self.spec.config.get("attention_head_dim"):  # refuses an --attention that cannot run
                attention.choose(cfg.attention, head_dim, setup.dtype, self.world.device)
            self._placement = Placement(setup, cfg)
            console.say(f"{self.recipe}: {self._placement.describe()}")
            if downloads := hub.download_summary(self.spec):
                console.say(downloads)
            self._placement.check_host(self.spec)
            if cfg.model and not cfg.data and "demo" not in self.spec.defaults:
                console.warn(f"there is no --data, so {cfg.model} trains on the bundled demo of moving shapes")
            stack.enter_context(locked(self.folder, self.world))
            identity = run_identity(self.recipe, cfg, self.spec, self._inputs, self.world.dp_size)
            with self._clock.phase("loading"):
                self._files = RunFolder(cfg, self.world, identity)
            self._builder = RoleBuilder(cfg, setup, self._placement, self._files, self._training)
            self._samples = samples.SampleWriter(cfg, self.spec, setup, self._signals)
            self._clock.earlier = timing.read(self.folder) if self._files.resumed else {}

            def connect_tracker() -> None:
                self._tracker = stack.enter_context(Tracker(cfg, self._files.id))

            if cfg.wandb and not cfg.dry_run:
                self._files.on_first_rank("connecting to Weights & Biases", connect_tracker)
            if repository := not cfg.dry_run and cfg.push_to_hub:
                repository = self.world.on_first_rank("reaching the Hub", partial(sharing.open_repository, cfg))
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
            if repository and self._metrics:  # the first rank alone, which no other waits for
                sharing.push(self.folder, cfg, repository)
        if cfg.dry_run:
            console.say("Dry run: no weights were loaded, and nothing was trained.")
        elif self._metrics:
            console.say(timing.summary(self._clock.totals()))
            console.say(f"Done. Curves and samples: {self.folder / 'report.html'}")

    def _count_epochs(self, clips: data.Loader | None) -> None:
        if isinstance(cfg := self.cfg, FineTuneConfig) and (epochs := cfg.epochs):
            if clips is None:
                raise UserError("--epochs needs the data: pass the clips to run.steps, or use --steps.")
            # In place, since the recipe and its roles hold this config, and only the data could say how long it is.
            vars(cfg).update(steps=clips.steps_for(epochs), epochs=None)
            console.say(f"--epochs {epochs} is {cfg.steps} steps.")

    def _begin(self) -> None:
        for role in self._training.roles:
            role.begin()
        code = user_code.record(self.spec, {role.name: role.model for role in self._training.module_roles})
        facts = {"recipe": self.recipe, "family": self.spec.family, "launch": self._placement.describe(), "code": code}
        self._files.begin(self._training, facts)

        def open_metrics() -> None:
            checksum = self._files.resumed and self._files.resumed.manifest.get("metrics")
            self._metrics = MetricsLogger(self.cfg, max(self._files.saved, 0), self._tracker, checksum)

        self._files.on_first_rank("opening metrics.jsonl", open_metrics)
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def _probe_memory(self, clips: data.Loader, steps: Sequence[int]) -> Iterator[int]:
        """Yield steps whose results are discarded, so that a lack of memory shows before the long work."""
        with self._discarding(), clips.probe():
            yield from steps
        console.say(
            f"Memory probe: ran the loop for step {' and '.join(map(str, steps))} on the largest batch, and discarded "
            f"the result; {peak_gib(self.world.device):.1f} GiB at the peak."
        )

    def _finish_samples(self, clips: data.Loader | None, step: int) -> Iterator[int]:
        """Only the recipe's loop knows how to sample, so it runs once more for a step whose samples are incomplete."""
        with self._samples.finish(step), self._discarding(), clips.probe() if clips else nullcontext():
            yield step
        self._stop_if_asked(step)

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        training = self._training
        buffers = training.copy_buffers()
        kept = {name: {k: v.clone() for k, v in stateful.state().items()} for name, stateful in training.kept.items()}
        training.probing = True
        try:
            with global_rng.fork(self.world.device):
                yield
        finally:
            training.probing = False
        training.restore_buffers(buffers)
        for name, stateful in training.kept.items():
            stateful.restore(kept[name])

    def _end(self, step: int) -> None:
        cfg = self.cfg
        if self._metrics:
            self._metrics.show(step)
        if step == cfg.steps:
            self.save(step)
        self._stop_if_asked(step)
        self._store(step)
        self._clock.forecast("evaluation", cfg.times_due(cfg.eval_every, step), "--eval-every")
        self._clock.forecast("samples", cfg.times_due(cfg.sample_every, step), "--sample-every, --sample-steps")

    def _stop_if_asked(self, step: int) -> None:
        stop = self._signals.received(f"the end of step {step}")
        if stop and (step < self.cfg.steps or self._samples.were_cut_short(step)):
            self.save(step)
            self._report()
            console.say(timing.summary(self._clock.totals()))
            console.say(f"Stopped by {stop.name} at step {step}. The same command continues.")
            raise SystemExit(128 + stop)

    def _store(self, step: int, checkpoint: bool = False, export: bool = False) -> None:
        """Write what is asked for, and with it an export that is due and weights that are the best so far."""
        held_out, self._held_out = self._held_out, {}
        if step == 0 or self.probing:
            return
        loss = fmean(held_out.values()) if held_out and self._keeps_best else None
        wanted = self._files.still_to_store(step, checkpoint, export or self.due(step, self.cfg.export_every), loss)
        if any(wanted):
            with self._clock.phase("saving"):
                notes = {"metrics": self._metrics.sync()} if self._metrics else {}
                about = {"trigger": self.cfg.triggers(), "base_model": self.spec.name}
                self._files.store(step, self._training, about | self.metadata | {"step": step}, wanted, notes)
                self._report()

    def _report(self) -> None:
        def write() -> None:
            if self._metrics:
                self._clock.write(self.folder)
                report.write(self.folder)
                sharing.write_card(self.folder, self.cfg, self.spec, self.metadata)

        self._files.on_first_rank("writing the report", write)


def _default_optimizer(cfg: TrainConfig, model: nn.Module, lr: float) -> OptimizerFactory:
    """What --optimizer names, or AdamW. Muon takes matrices only, so a plain module beside it gets AdamW too."""
    kind: Any = partial(torch.optim.AdamW, fused=True)
    if isinstance(cfg, FineTuneConfig) and (cfg.optimizer != "muon" or isinstance(model, Transformer)):
        kind = cfg.optimizer_class
    return lambda named: kind(named.values(), lr=lr, betas=cfg.betas, eps=cfg.eps, weight_decay=cfg.weight_decay)
