"""A run's folder: deciding whether what is in it may be resumed, and adding checkpoints and exports to it."""

import json
import math
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import reeltune
from reeltune.common import console, files
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.flags import flag
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints, config_file, exports
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.role import TrainingState
from reeltune.common.weights import hub

FORMAT = 1
"""Of run.json."""

_UNANNOUNCED = {
    *("steps", "keep_checkpoints", "output", "cache", "timeout", "wandb", "model", "base_model", "data"),
    *("batch_size", "grad_accum", "sp_size", "memory_gb", "memory_plan", "attention", "sample_steps"),
    *("export_dtype", "named_exports", "keep_best", "init", "init_lora", "critic", "teacher"),
    *("low_noise_model", "text_encoder", "vae", "image_encoder", "verify"),
}
"""Flags whose change needs no notice on a resume, besides the intervals. Model and data are compared by content."""


def run_identity(recipe: str, cfg: TrainConfig, spec: Spec, inputs: Mapping[str, str], dp_size: int) -> dict[str, Any]:
    """The settings that make a run the same run, by the names that a refusal to resume prints."""
    settings = cfg.settings() | {"alpha": cfg.alpha or cfg.rank}
    return {
        "recipe": recipe,
        "--model": spec.identity,
        **inputs,
        **{flag(name): settings[name] for name in cfg.fixed},
        "global batch": cfg.batch_size * cfg.grad_accum * dp_size,
    }


class Wanted(NamedTuple):
    """What to store of a step."""

    checkpoint: bool
    export: bool
    best: dict[str, Any] | None
    """The contents of best.json, if the step's held-out loss is the lowest so far."""


class RunFolder:
    """The folder --output. Opening it finds the checkpoint to resume and refuses another run's, but changes nothing."""

    def __init__(self, cfg: TrainConfig, world: World, identity: Mapping[str, Any]) -> None:
        self._path, self._cfg, self._world, self._identity = Path(cfg.output), cfg, world, identity
        self._hub_weights: dict[str, dict[str, str]] = {}
        self._data_report: dict[str, Any] = {}
        self._exporter, self._best_loss = exports.Exporter(cfg, world), math.inf
        self._written: Path | None = None
        about = read_json(self._path / "run.json")
        if isinstance(about.get("format"), int) and about["format"] > FORMAT:
            raise UserError(f"{self._path / 'run.json'} was written by a newer reeltune. Upgrade to resume it.")
        self.resumed, self._damaged = checkpoints.newest(self._path, world)
        if self.resumed:
            self._check_identity(self.resumed.path, self.resumed.manifest["identity"])
        else:
            self._check_unused(about)
        self.saved = self.resumed.step if self.resumed else -1
        """The step of the newest checkpoint."""
        self._exported = self.saved
        self.id = (self.resumed and about.get("id")) or uuid.uuid4().hex[:12]

    def check_hub_weights(self, role: str, model: Transformer) -> None:
        """Record the hash of a downloaded Hub model, and refuse one whose weights are not the checkpoint's.

        A Hub id stays when its weights change, and its commit changes with the README, so neither identifies them.
        """
        spec = model.spec
        if not spec.is_on_hub(model.component):
            return
        ours = {"id": str(spec.hub_id), "commit": spec.folder.name, "component": model.component}
        ours["weights"] = weights_fingerprint(spec.transformers[model.component])
        self._hub_weights[role] = ours
        if self.resumed is None:
            return
        theirs = self.resumed.manifest.get("hub", {}).get(role, {})
        if theirs.get("id") == ours["id"] and theirs["weights"] != ours["weights"]:
            raise UserError(
                f"The weights of {ours['id']} have changed on the Hub since {self.resumed.path} was written. To "
                f"continue on the old ones, name the {role}'s model as {ours['id']}@{theirs['commit']}. Or pick "
                "another --output."
            )

    def begin(self, training: TrainingState, facts: Mapping[str, Any]) -> None:
        """Restore the roles, clear away what a killed run left, and write config.yaml, and run.json with `facts`."""
        report, best = (
            read_json(self._path / "data_report.json"),
            read_json(self._path / exports.BEST / exports.BEST_FILE),
        )
        self._data_report = {key: report.get(key) for key in ("fingerprint", "evaluation_fingerprint")}
        comparable = best.get("held_out") == self._data_report["evaluation_fingerprint"]
        loss = best["val_loss"] if comparable and isinstance(best.get("val_loss"), float) else math.inf
        self._best_loss = self._world.gather_objects(loss, "preparing the run folder")[0]
        if self.resumed:
            self.resumed.restore(training, self._world)
            self._announce(self.resumed)
        self.on_first_rank("preparing the run folder", self._remove_leftovers)
        self.on_first_rank("preparing the run folder", partial(self._write_settings, facts))
        if self.resumed:
            self._publish_again(self.resumed, training)

    def still_to_store(self, step: int, checkpoint: bool, export: bool, held_out_loss: float | None) -> Wanted:
        """Of what is asked for, that which the folder lacks."""
        best = None
        if held_out_loss is not None and held_out_loss < self._best_loss:
            held_out = self._data_report["evaluation_fingerprint"]
            best = {"format": FORMAT, "step": step, "val_loss": held_out_loss, "held_out": held_out}
        return Wanted(checkpoint and step != self.saved, export and step != self._exported, best)

    def store(
        self, step: int, training: TrainingState, metadata: Mapping[str, Any], wanted: Wanted, notes: dict[str, Any]
    ) -> None:
        """Write the step's exports once, put them wherever they are wanted, and drop the oldest checkpoints.

        `metadata` goes into the exports, and `notes` into the checkpoint's manifest.
        After a skipped update the weights may have diverged, so they replace nothing until an update succeeds.
        """
        cfg, name, phase = self._cfg, checkpoints.step_name(step), f"saving step {step}"
        healthy = not any(role.skipped for role in training.roles)
        publish = (wanted.checkpoint or wanted.export) and (healthy or step == cfg.steps)
        if wanted.checkpoint and healthy and cfg.full and cfg.keep_checkpoints > 1:
            self.on_first_rank("removing old checkpoints", partial(self._prune, cfg.keep_checkpoints - 1))
        path = self._path / "checkpoints" / name if wanted.checkpoint else self._path / ".draft-export"
        with self._atomic(path, phase) as draft:
            if wanted.checkpoint:
                notes = notes | self._notes() | {"metadata": metadata, "published": publish}
                saved = checkpoints.save(draft, step, training, notes, self._world)
            else:
                saved = checkpoints.save_exported(draft, training.roles, self._world, phase)
            single_file = wanted.export or step == cfg.steps
            self._exporter.write(draft, saved, training.roles, metadata, single_file=single_file, earlier=self._written)
            # Before the checkpoint counts: a resume does not come back to this step.
            self.on_first_rank(phase, partial(self._keep_copies, draft, name, wanted))
        if publish:
            self.on_first_rank(f"publishing step {step}", partial(exports.copy, path, self._path))
        if not wanted.checkpoint:
            self.on_first_rank(phase, partial(shutil.rmtree, path))
        elif not healthy:
            console.warn(f"the last update before {path} was not finite, so no earlier checkpoint is deleted for it")
        elif cfg.keep_checkpoints:
            self.on_first_rank("removing old checkpoints", partial(self._prune, cfg.keep_checkpoints))
        if wanted.checkpoint:
            self.saved, self._written = step, path
        self._exported = step if wanted.export else self._exported
        self._best_loss = wanted.best["val_loss"] if wanted.best else self._best_loss

    def on_first_rank(self, phase: str, work: Callable[[], None]) -> None:
        """`World.on_first_rank` for file operations, which may take longer than --timeout."""

        def without_timeout() -> None:
            with self._world.no_timeout(phase):
                work()

        self._world.on_first_rank(phase, without_timeout)

    @contextmanager
    def _atomic(self, path: Path, phase: str) -> Iterator[Path]:
        """`files.atomic` for a folder that all ranks write into. Rank 0 names the draft and renames it."""
        with ExitStack() as stack:
            yield path.with_name(self._world.on_first_rank(phase, lambda: stack.enter_context(files.atomic(path)).name))
            self.on_first_rank(phase, stack.close)

    def _notes(self) -> dict[str, Any]:
        settings, data = self._cfg.settings(), self._data_report["fingerprint"]
        return {"identity": self._identity, "hub": self._hub_weights, "settings": settings, "data": data}

    def _keep_copies(self, source: Path, name: str, wanted: Wanted) -> None:
        if wanted.export:
            with files.atomic(self._path / "exports" / name) as draft:
                draft.mkdir()
                exports.copy(source, draft)
        if wanted.best:
            with files.atomic(self._path / exports.BEST) as draft:
                draft.mkdir()
                exports.copy(source, draft)
                (draft / exports.BEST_FILE).write_text(json.dumps(wanted.best, indent=2) + "\n")

    def _publish_again(self, checkpoint: checkpoints.Checkpoint, training: TrainingState) -> None:
        """The last start may have died between saving and publishing. Damaged exports are first made again."""
        path, phase, metadata = checkpoint.path, "preparing the run folder", checkpoint.manifest.get("metadata")
        if metadata and (problem := self._exporter.first_mismatch(path, training.roles)):
            console.warn(f"{problem}; exporting step {checkpoint.step} again from its checkpoint")
            with self._atomic(self._path / ".draft-export", phase) as draft:
                saved, last = checkpoint.reader(self._world), checkpoint.step == self._cfg.steps
                self._exporter.write(draft, saved, training.roles, metadata, single_file=last)
                self.on_first_rank(phase, partial(exports.copy, draft, path))
            self.on_first_rank(phase, partial(shutil.rmtree, self._path / ".draft-export"))

        def publish() -> None:
            # Exports of earlier releases have no checksums, so they only fill gaps.
            trusted = metadata and checkpoint.manifest.get("published")
            exports.copy(path, self._path, (n for n in exports.FOLDERS if trusted or not (self._path / n).exists()))

        self.on_first_rank(phase, publish)

    def _check_identity(self, where: Path, theirs: Mapping[str, Any]) -> None:
        for name, saved in theirs.items():
            if (now := self._identity.get(name, saved)) == saved:
                continue
            way_out = "Pick another --output for another run."
            if name == "global batch":
                way_out = f"Make --batch-size x --grad-accum x processes / --sp-size {saved}, or pick another --output."
            raise UserError(f"{where} belongs to another run: its {name} is {saved}, not {now}. {way_out}")

    def _check_unused(self, about: Mapping[str, Any]) -> None:
        """Without a checkpoint, training starts over: it must not replace weights that are there."""
        for name in ("exports", exports.BEST):
            if any((self._path / name).glob("[!.]*")):  # this run may have died before its first checkpoint
                return self._check_identity(self._path / name, about.get("identity", {}))
        for path in (self._path / name for name in exports.FOLDERS):
            if path.exists():
                raise UserError(f"{path} exists, but there is no checkpoint to resume. Pick another --output.")

    def _announce(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Say where the run resumes, and which flags have changed."""
        before = config_file.relocated(checkpoint.manifest["settings"], self._path)
        changes = [
            f"{flag(name)} {before[name]} -> {value}"
            for name, value in self._cfg.settings().items()
            if before.get(name, value) != value and name not in _UNANNOUNCED and not name.endswith("_every")
        ]
        if checkpoint.manifest["data"] != self._data_report["fingerprint"]:
            changes.append("the data")
        notice = f" Changed since then: {'; '.join(changes)}." if changes else ""
        console.say(f"Resuming from {checkpoint.path}.{notice}")
        keep, count = self._cfg.keep_checkpoints, len(checkpoints.listed(self._path)) - len(self._damaged)
        if 0 < keep < count:
            console.warn(f"the run has {count} checkpoints, and the next save leaves {keep}: see --keep-checkpoints")
        if checkpoint.step >= self._cfg.steps:
            console.say(f"The run has done {checkpoint.step} steps already. A larger --steps continues it.")

    def _remove_leftovers(self) -> None:
        """Remove what is half written, and move damaged checkpoints out of the rotation."""
        for pattern in (".draft-*", "checkpoints/.draft-*", "exports/.draft-*", "samples/step-*/.draft-*"):
            for path in list(self._path.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        for path in self._damaged:
            with files.atomic(path.with_name(f"torn-{path.name}")) as draft:
                path.rename(draft)

    def _write_settings(self, facts: Mapping[str, Any]) -> None:
        settings = config_file.dump(self._cfg.settings()).encode()
        with files.atomic(self._path / "config.yaml") as draft:
            draft.write_bytes(settings)
        about = {"format": FORMAT, "reeltune": reeltune.__version__, "id": self.id, **facts, "identity": self._identity}
        about |= {"hub": self._hub_weights, "config_crc32": zlib.crc32(settings)}
        with files.atomic(self._path / "run.json") as draft:
            draft.write_text(json.dumps(about, indent=2) + "\n")

    def _prune(self, keep: int) -> None:
        for path in checkpoints.listed(self._path)[:-keep]:
            shutil.rmtree(path.rename(path.with_name(f".draft-old-{path.name}")))  # never half a checkpoint by its name


def best_step(root: Path) -> Any:
    """The step whose weights are in the run's `best` folder, or None."""
    return read_json(root / exports.BEST / exports.BEST_FILE).get("step")


def weights_fingerprint(folder: Path) -> str:
    """A hash of the weight files in a transformer's folder."""
    return hub.fingerprint(*sorted(path for path in folder.glob("[!.]*") if path.suffix != ".json"))


def read_json(path: Path) -> dict[str, Any]:
    """One of the run folder's JSON files. It is empty if the file is missing or damaged, as a run rewrites them."""
    with suppress(FileNotFoundError, ValueError):
        values = json.loads(path.read_bytes())
        return values if isinstance(values, dict) else {}
    return {}
