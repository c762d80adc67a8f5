"""One training run, as a recipe sees it. The recipe owns the loop and calls in here."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any, Self

import torch

from reeltune.common import attention, console, data
from reeltune.common.distributed import startup
from reeltune.common.distributed.backend import Backend
from reeltune.common.errors import out_of_memory
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints, identity, report, samples
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.folder import RunFolder
from reeltune.common.run.lock import locked
from reeltune.common.run.metrics import MetricsLogger, peak_gib
from reeltune.common.run.placement import Placement
from reeltune.common.run.role import Export, Loss, Role, trained_names
from reeltune.common.run.signals import Signals
from reeltune.common.run.tracker import Tracker

PROBED_ON = ("cuda",)


class Run:
    """Entering it connects the processes, claims the folder and refuses another run's, all before any long work.

    Every rank makes the same calls, in the same order.
    """

    def __init__(self, cfg: TrainConfig, spec: Spec, *, recipe: str, inputs: Mapping[str, str] | None = None) -> None:
        """`inputs` identifies, by flag, further files that must be the same when the run resumes."""
        self.cfg, self.spec, self.recipe, self.folder = cfg, spec, recipe, Path(cfg.output)
        self.metadata: dict[str, Any] = {}
        """JSON values that every export carries."""
        self.probing = False
        self._inputs, self._state = dict(inputs or {}), checkpoints.State([], {})
        self._tracker: Tracker | None = None
        self._metrics: MetricsLogger | None = None

    def __enter__(self) -> Self:
        self._context = self._open()
        self._context.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._context.__exit__(kind, error, traceback)

    def train(
        self,
        name: str,
        model: Transformer,
        *,
        adapter: str | None = None,
        lr: float | None = None,
        ema_decay: float | None = None,
        export: bool = True,
        takes_turns: bool = False,
    ) -> Role:
        """Load and shard `model`, and give its trainable weights an optimizer. `None` means the flag's value.

        Roles that pass the same model, each with its own `adapter`, share the frozen weights where the backend can.
        Models that may take turns do if they do not fit together: then only the one last called is on the GPU.
        """
        blank = self._placement.blank(model)
        names = trained_names(blank, adapter, first=blank is model)
        if not names:
            raise ValueError(f"{name} has nothing to train: no trainable parameter belongs to the adapter {adapter}")
        ema_decay = self.cfg.ema_decay if ema_decay is None else ema_decay
        self._placement.announce(name, model, names, ema_decay > 0, takes_turns)
        if self.cfg.dry_run:
            return Role.unloaded(name, model)
        backend = self._place(name, model, names)
        exported = Export.of(self._placement.blank(model), names) if export else None
        self._state.roles.append(Role(name, backend, names, self.cfg.lr if lr is None else lr, ema_decay, exported))
        return self._state.roles[-1]

    def frozen(self, name: str, model: Transformer, *, takes_turns: bool = False) -> Any:
        """Load and shard a model that never trains, such as a teacher. Returns what to call in its place."""
        self._placement.announce(name, model, [], False, takes_turns)
        return model if self.cfg.dry_run else self._place(name, model, []).model

    def keep(self, name: str, holder: checkpoints.Kept) -> None:
        """Save this rank's `holder` in every checkpoint, and restore it on a resume."""
        self._state.kept[name] = holder

    def steps(
        self, clips: data.Loader | None = None, rehearse: Sequence[int] = (1,), cached_frames: tuple[int, int] = (0, 0)
    ) -> Iterator[int]:
        """The steps still to do. A new run starts with 0, where nothing trains. The last is always saved.

        Memory is planned for the largest of `clips`, and for a causal model's keys and values of `cached_frames` latent
        frames in a step and in a sample. On a GPU the steps `rehearse`, which between them should update every role,
        first run on those clips and are discarded, so that a lack of memory shows at once.
        """
        largest, sample = (None, None) if clips is None else (clips.largest_shape, clips.sample_shape)
        self._placement.plan_memory(largest, sample, cached_frames)
        if self.cfg.dry_run:
            return
        self._begin()
        steps = range(self._files.saved + 1, self.cfg.steps + 1)
        if clips is not None and self.world.device.type in PROBED_ON and any(steps):
            with self._rehearsal(clips):
                yield from rehearse
        with self._signals.deferred():
            for step in steps:
                self.world.heartbeat(f"step {step}")
                self._started = time.perf_counter()
                yield step
                self._end(step)

    def due(self, step: int, every: int) -> bool:
        """At multiples of `every`, 0 among them, and at the last step; never if `every` is 0."""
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

        `suffix` tells a second set from the first. Logs and returns the means of what `measure` gives.
        """
        if self.probing:
            return samples.rehearse(sampler, prompts, self.world)
        where = self.folder / "samples" / checkpoints.step_name(step)
        job = samples.Job(where, sampler, self.cfg.seed, self.spec.fps, measure, suffix, latents)
        made = job.run(prompts, self.world, self._signals)
        if means := job.means(made):
            self.log(step, means)
        if self._tracker and made and not latents:
            self._tracker.videos(step, f"samples{suffix}", {sample.path: sample.caption for sample in made})
        return means

    def save(self, step: int) -> None:
        """Write a checkpoint with that step's exports, show those in the run folder, and drop the oldest."""
        if step in (0, self._files.saved) or self.probing:
            return
        if self._metrics:
            self._metrics.sync()
        self._files.save(step, self._state, self.metadata)
        self._report()

    def export(self, step: int) -> None:
        """Write the weights alone to exports/, where they stay, and show them in the run folder."""
        if step > 0 and not self.probing:
            self._files.export(step, self._state, self.metadata)

    @contextmanager
    def _open(self) -> Iterator[None]:
        cfg, setup = self.cfg, startup.start(self.cfg)
        self.world, self._signals = setup.world, Signals(setup.world)
        with ExitStack() as stack:
            stack.callback(self.world.watchdog.stop)
            attention.choose(cfg.attention, self.spec.config["attention_head_dim"], setup.dtype, self.world.device)
            self._placement = Placement(setup, cfg)
            console.say(f"{self.recipe}: {self._placement.describe()}")
            if cfg.model and not cfg.data and "demo" not in self.spec.defaults:
                console.warn(f"there is no --data, so {cfg.model} trains on the bundled demo of moving shapes")
            stack.enter_context(locked(self.folder, self.world))
            ours = identity.of(self.recipe, cfg, self.spec, self._inputs, self.world.dp_size)
            self._files = RunFolder(cfg, self.world, ours)
            if cfg.wandb and not cfg.dry_run:
                with self._files.on_first_rank("connecting to Weights & Biases") as first:
                    self._tracker = stack.enter_context(Tracker(cfg, self._files.id)) if first else None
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

    def _report(self) -> None:
        with self._files.on_first_rank("writing the report"):
            if self._metrics:
                report.write(self.folder)

    def _place(self, name: str, model: Transformer, trained: list[str]) -> Backend:
        backend = self._placement.place(name, model, trained)
        self._files.note_weights(name, model)
        return backend

    def _begin(self) -> None:
        self._files.begin(self._state, {"recipe": self.recipe, "launch": self._placement.describe()})
        with self._files.on_first_rank("opening metrics.jsonl") as first:
            self._metrics = MetricsLogger(self.cfg, max(self._files.saved, 0), self._tracker) if first else None
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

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

    @contextmanager
    def _rehearsal(self, clips: data.Loader) -> Iterator[None]:
        """Nothing that the loop does in here is applied, logged or written."""
        actors: list[Any] = [self, clips, *self._state.roles]
        for actor in actors:
            actor.probing = True
        try:
            yield
        finally:
            for actor in actors:
                actor.probing = False
        console.say(f"Rehearsed the largest batch: {peak_gib(self.world.device):.1f} GiB at the peak.")
