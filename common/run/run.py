"""One training run: its processes, its roles and its folder. The recipe owns the loop and calls in here."""

import re
import signal
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any, Self

import psutil
import torch

from reeltune.common import attention, console, data
from reeltune.common.card import GIB
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints, folder, report, samples, startup
from reeltune.common.run.config import TrainConfig, flag
from reeltune.common.run.logbook import Logbook
from reeltune.common.run.placement import Placement
from reeltune.common.run.role import Export, Loss, Role
from reeltune.common.run.startup import together

REHEARSED_ON = ("cuda",)
_ADAPTER = re.compile(r"\.lora_[AB]\.([^.]+)\.")


class Run:
    """Entering it connects the processes, claims the folder and refuses another run's, all before any long work.

    Every rank makes the same calls, in the same order.
    """

    def __init__(self, cfg: TrainConfig, spec: Spec, *, recipe: str, inputs: Mapping[str, str] | None = None) -> None:
        """`inputs` identifies, by flag, further files that must be the same when the run resumes."""
        self._inputs = dict(inputs or {})
        self.cfg, self.spec, self.recipe, self.folder = cfg, spec, recipe, Path(cfg.output)
        self.metadata: dict[str, Any] = {}
        """JSON values that every export carries."""
        self.rehearsing = False
        self._roles: list[Role] = []
        self._kept: dict[str, checkpoints.Kept] = {}
        self._logbook: Logbook | None = None
        self._signal = 0
        self._saved = -1
        self._notable = False

    def __enter__(self) -> Self:
        self._setup = startup.start(self.cfg)
        self.world = self._setup.world
        with ExitStack() as stack:
            stack.callback(self.world.watchdog.stop)
            attention.choose(
                self.cfg.attention, self.spec.config["attention_head_dim"], self._setup.dtype, self.world.device
            )
            self._placement = Placement(self._setup, self.cfg)
            console.say(f"{self.recipe}: {self._placement.describe()}")
            stack.enter_context(folder.locked(self.folder, self.world))
            self._id = folder.about(self.folder).get("id") or uuid.uuid4().hex[:12]
            self._checkpoint, self._torn = checkpoints.newest(self.folder, self.world)
            if self._checkpoint:
                folder.check_same_run(self._checkpoint.path, self._checkpoint.manifest["identity"], self._identity())
            else:
                folder.check_unused(self.folder, self._identity())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        phase = self.world.watchdog.phase
        with self._stack:
            if self._logbook:
                with self.world.unhurried("writing the report"):
                    self._logbook.close()
                    if error is None or isinstance(error, SystemExit):
                        report.write(self.folder)
            if self.world.size > 1 and _is_lost_contact(error):
                raise UserError(
                    f"Rank {self.world.rank} lost contact with another process in '{phase}'; see that one's output. "
                    f"The same command resumes from the last checkpoint. ({str(error)[:200]})"
                ) from None
            if error is None:
                self.world.barrier("finishing")
                if self.cfg.dry_run:
                    console.say("Dry run: no weights were loaded, and nothing was trained.")
                elif self._logbook:
                    console.say(f"Done. Curves and samples: {self.folder / 'report.html'}")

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
        Of the models that take turns, only the one last called has its frozen weights on the GPU.
        """
        blank = self._placement.blank(model)
        owners = {n: _adapter_of(n) for n, parameter in blank.named_parameters() if parameter.requires_grad}
        first = blank is model  # the first role on a model also gets the weights that belong to no adapter
        names = [n for n, owner in owners.items() if adapter in (None, owner) or (owner is None and first)]
        if not names:
            raise ValueError(f"{name} has nothing to train: no trainable parameter belongs to the adapter {adapter}")
        ema_decay = self.cfg.ema_decay if ema_decay is None else ema_decay
        self._placement.announce(name, model, names, ema_decay > 0, takes_turns)
        if self.cfg.dry_run:
            return Role.unloaded(name, model)
        backend = self._placement.place(name, model, names, takes_turns)
        others = set(owners.values()) - {owners[n] for n in names}
        exported = Export(self._placement.blank(model), tuple(a for a in blank.adapters if a not in others))
        role = Role(name, backend, names, self.cfg.lr if lr is None else lr, ema_decay, exported if export else None)
        self._roles.append(role)
        return role

    def frozen(self, name: str, model: Transformer, *, takes_turns: bool = False) -> Any:
        """Load and shard a model that never trains, such as a teacher. Returns what to call in its place."""
        self._placement.announce(name, model, [], False, takes_turns)
        return model if self.cfg.dry_run else self._placement.place(name, model, [], takes_turns).model

    def keep(self, name: str, holder: checkpoints.Kept) -> None:
        """Save this rank's `holder` in every checkpoint, and restore it on a resume."""
        self._kept[name] = holder

    def steps(self, clips: data.Clips | None = None, rehearse: Sequence[int] = (1,)) -> Iterator[int]:
        """The steps still to do. A new run starts with 0, where nothing trains. The last is always saved.

        Memory is planned for the largest of `clips`. On a GPU the steps `rehearse`, which between them should update
        every role, first run on those clips and are discarded, so that a lack of memory shows at once.
        """
        self._placement.plan_memory(clips.largest_shape if clips else None, getattr(clips, "sample_shape", None))
        if self.cfg.dry_run:
            return
        first = self._begin()
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if clips and self.world.device.type in REHEARSED_ON and max(first, 1) <= self.cfg.steps:
            with self._rehearsal(clips):
                yield from rehearse
        with self._catching_signals():
            for step in range(first, self.cfg.steps + 1):
                self.world.alive(f"step {step}")
                self._started, self._notable = time.perf_counter(), step in (1, self.cfg.steps)
                yield step
                if self._logbook:
                    self._logbook.show(step, self._notable)
                stop = self._stop_signal(f"the end of step {step}")
                if stop or step == self.cfg.steps:
                    self.save(step)
                if stop and step < self.cfg.steps:
                    console.say(f"Stopped by {signal.Signals(stop).name} at step {step}. The same command continues.")
                    raise SystemExit(128 + stop)

    def due(self, step: int, every: int) -> bool:
        """At multiples of `every`, 0 among them, and at the last step; never if `every` is 0."""
        if self.rehearsing:  # a new run evaluates and samples at step 0 anyway
            return every > 0 and self._checkpoint is not None
        return every > 0 and (step % every == 0 or step == self.cfg.steps)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Add to the step's line in metrics.jsonl. `seconds` runs from the step's start to its last update."""
        if any(name.endswith("grad_norm") for name in values):
            values = {**values, "seconds": time.perf_counter() - self._started, "memory_gib": self._peak_memory() / GIB}
        else:
            self._notable = True
        if self._logbook:
            self._logbook.log(step, {name: v if isinstance(v, int) else float(v) for name, v in values.items()})

    def mean(self, losses: Iterable[Loss]) -> float:
        """The mean of all ranks' losses."""
        self.world.alive("evaluating")
        values = torch.stack([loss.value.detach() for loss in islice(losses, 1 if self.rehearsing else None)]).tolist()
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
        if self.rehearsing:
            return samples.rehearse(sampler, prompts, self.world)
        where = self.folder / "samples" / checkpoints.step_name(step)
        job = samples.Job(where, sampler, self.cfg.seed, self.spec.fps, measure, suffix, latents)
        made: dict[Path, tuple[str, dict[str, float]]] = {}
        for indices in samples.rounds(prompts, self.world.dp_size):
            if self._stop_signal(f"sampling {where.name}"):
                break
            made |= job.run(prompts, indices, self.world)
        measured = [values for _, values in made.values()]
        means = {
            name + suffix: fmean(values[name] for values in measured) for name in (measured[0] if measured else ())
        }
        if means:
            self.log(step, means)
        if self._logbook and made and not latents:
            self._logbook.videos(
                step, f"samples{suffix}", {path: caption for path, (caption, _) in sorted(made.items())}
            )
        return means

    def save(self, step: int) -> None:
        """Write a checkpoint with that step's exports, show those in the run folder, and drop the oldest."""
        if step in (0, self._saved) or self.rehearsing:
            return
        if self._logbook:
            self._logbook.sync()
        notes = {"identity": self._identity(), "settings": self.cfg.settings(), "data": self._data}
        path = checkpoints.save(self.folder, step, self._roles, self._kept, self.world, notes, self.metadata)
        self._saved = step
        with self._on_first_rank(f"publishing step {step}") as first:
            if first:
                checkpoints.publish(path, self.folder)
                checkpoints.prune(self.folder, self.cfg.keep_checkpoints)
                if step < self.cfg.steps:
                    report.write(self.folder)

    def export(self, step: int) -> None:
        """Write the weights alone to exports/, where they stay, and show them in the run folder."""
        if step > 0 and not self.rehearsing:
            path = checkpoints.save_weights(self.folder, step, self._roles, self.world, self.metadata)
            with self._on_first_rank(f"publishing step {step}") as first:
                if first:
                    checkpoints.publish(path, self.folder)

    def _begin(self) -> int:
        """Restore the checkpoint, ready the folder, and return the first step to run."""
        checkpoint, settings = self._checkpoint, self.cfg.settings()
        self._data = folder.data_fingerprint(self.folder)
        if checkpoint:
            checkpoints.restore(checkpoint, self._roles, self._kept, self.world)
            folder.announce_changes(checkpoint, settings, self._data)
            self._saved = checkpoint.step
            if checkpoint.step >= self.cfg.steps:
                console.say(f"The run has done {checkpoint.step} steps already. A larger --steps continues it.")
        with self._on_first_rank("preparing the run folder") as first:
            if first:
                folder.tidy(self.folder, self._torn)
                facts = {"recipe": self.recipe, "id": self._id, "launch": self._placement.describe()}
                folder.describe(self.folder, settings, facts | {"identity": self._identity()})
                if checkpoint:  # the last run may have died between saving and publishing
                    checkpoints.publish(checkpoint.path, self.folder)
                self._logbook = Logbook(self.cfg, self._setup.accelerator, max(self._saved, 0), self._id)
        return self._saved + 1

    @contextmanager
    def _rehearsal(self, clips: data.Clips) -> Iterator[None]:
        """Nothing that the loop does in here is applied, logged or written."""
        self.rehearsing, self._started = True, time.perf_counter()
        logbook, self._logbook = self._logbook, None
        actors: list[Any] = [clips, *self._roles]
        for actor in actors:
            actor.rehearsing = True
        try:
            yield
        finally:
            self._logbook = logbook
            for actor in (self, *actors):
                actor.rehearsing = False
        console.say(f"Rehearsed the largest batch: {self._peak_memory() / GIB:.1f} GiB at the peak.")

    def _identity(self) -> dict[str, Any]:
        settings = self.cfg.settings() | {"alpha": self.cfg.alpha or self.cfg.rank}
        return {
            "recipe": self.recipe,
            "--model": self.spec.identity,
            **self._inputs,
            **{flag(name): settings[name] for name in self.cfg.fixed},
            "global batch": self.cfg.batch_size * self.cfg.grad_accum * self.world.dp_size,
        }

    @contextmanager
    def _on_first_rank(self, phase: str) -> Iterator[bool]:
        with together(self.world, phase), self.world.unhurried(phase):
            yield self.world.rank == 0

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Note SIGTERM and Ctrl-C for the end of the step. A second Ctrl-C does not wait; launchers repeat SIGTERM."""

        def note(number: int, frame: Any) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _stop_signal(self, phase: str) -> int:
        return max(self.world.gather_objects(self._signal, phase))

    def _peak_memory(self) -> int:
        if self.world.device.type == "cuda":
            # What max_memory_reserved reads, without its flattening and sorting of every statistic at every step.
            return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["peak"]
        return psutil.Process().memory_info().rss


def _is_lost_contact(error: BaseException | None) -> bool:
    """gloo raises a plain RuntimeError when a peer's connection closes."""
    return isinstance(error, torch.distributed.DistError) or (type(error) is RuntimeError and "gloo/" in str(error))


def _adapter_of(name: str) -> str | None:
    match = _ADAPTER.search(name)
    return match[1] if match else None
