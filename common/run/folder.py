"""A run's folder: deciding whether what is in it may be resumed, and adding checkpoints and exports to it."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

import reeltune
from reeltune.common import console, files
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.flags import flag
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.role import Role, TrainingState
from reeltune.common.weights import export, hub, tensor_files

FORMAT = 1
"""Of run.json."""

_EXPORT_FOLDERS = ("lora", "model", "extras")
_UNANNOUNCED = {
    *("steps", "keep_checkpoints", "output", "cache", "timeout", "wandb", "model", "base_model", "data"),
    *("batch_size", "grad_accum", "sp_size", "memory_gb", "memory_plan", "attention"),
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


class RunFolder:
    """The folder --output. Opening it finds the checkpoint to resume and refuses another run's, but changes nothing."""

    def __init__(self, cfg: TrainConfig, world: World, identity: Mapping[str, Any]) -> None:
        self._path, self._cfg, self._world, self._identity = Path(cfg.output), cfg, world, identity
        self._hub_weights: dict[str, dict[str, str]] = {}
        self._data_fingerprint: str | None = None
        about = read_json(self._path / "run.json")
        if about.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self._path} was written by a newer reeltune. Upgrade, or pick another --output.")
        self.resumed, self._damaged = checkpoints.newest(self._path, world)
        if self.resumed:
            self._check_identity(self.resumed.path, self.resumed.manifest["identity"])
        else:
            self._check_unused(about)
        self.saved = self.resumed.step if self.resumed else -1
        """The step of the newest checkpoint."""
        self.id = (self.resumed and about.get("id")) or uuid.uuid4().hex[:12]

    def check_hub_weights(self, role: str, model: Transformer) -> None:
        """Record the hash of a downloaded Hub model, and refuse one whose weights are not the checkpoint's.

        A Hub id stays when its weights change, and its commit changes with the README, so neither identifies them.
        """
        spec = model.spec
        if not spec.is_on_hub(model.component):
            return
        paths = sorted(path for path in spec.transformers[model.component].glob("[!.]*") if path.suffix != ".json")
        ours = {"id": str(spec.hub_id), "commit": spec.folder.name, "weights": hub.fingerprint(*paths)}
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
        self._data_fingerprint = read_json(self._path / "data_report.json").get("fingerprint")
        if self.resumed:
            self.resumed.restore(training, self._world)
            self._announce(self.resumed)

        def prepare() -> None:
            self._remove_leftovers()
            self._write_settings(facts)
            if self.resumed:  # the last run may have died between saving and publishing
                self._publish(self.resumed.path)

        self.on_first_rank("preparing the run folder", prepare)

    def save(self, step: int, training: TrainingState, metadata: Mapping[str, Any]) -> None:
        """Write a checkpoint with its exports, publish those at the top of the folder, and drop the oldest."""
        path, phase = self._path / "checkpoints" / checkpoints.step_name(step), f"saving step {step}"
        notes = {
            "identity": self._identity,
            "hub": self._hub_weights,
            "settings": self._cfg.settings(),
            "data": self._data_fingerprint,
        }
        with self._atomic(path, phase) as draft:
            reader = checkpoints.save(draft, step, training, notes, self._world)
            self.on_first_rank(phase, partial(_write_exports, draft, reader, training.roles, metadata))
        self.saved = step
        self.on_first_rank(f"publishing step {step}", partial(self._publish, path))
        self.on_first_rank("removing old checkpoints", self._prune)

    def export(self, step: int, training: TrainingState, metadata: Mapping[str, Any]) -> None:
        """Write the exports alone to exports/, and publish them at the top of the folder."""
        path, phase = self._path / "exports" / checkpoints.step_name(step), f"exporting step {step}"
        with self._atomic(path, phase) as draft:
            reader = checkpoints.save_exported(draft, training.roles, self._world, phase)
            self.on_first_rank(phase, partial(_write_exports, draft, reader, training.roles, metadata))
            self.on_first_rank(phase, partial(shutil.rmtree, draft / "state"))
        self.on_first_rank(f"publishing step {step}", partial(self._publish, path))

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
        if checkpoints.listed(self._path, "exports"):  # this run may have died before its first checkpoint
            self._check_identity(self._path / "exports", about.get("identity", {}))
            return
        for path in (self._path / name for name in _EXPORT_FOLDERS):
            if path.exists():
                raise UserError(f"{path} exists, but there is no checkpoint to resume. Pick another --output.")

    def _announce(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Say where the run resumes, and which flags have changed."""
        before = checkpoint.manifest["settings"]
        changes = [
            f"{flag(name)} {before[name]} -> {value}"
            for name, value in self._cfg.settings().items()
            if before.get(name, value) != value and name not in _UNANNOUNCED and not name.endswith("_every")
        ]
        if checkpoint.manifest["data"] != self._data_fingerprint:
            changes.append("the data")
        notice = f" Changed since then: {'; '.join(changes)}." if changes else ""
        console.say(f"Resuming from {checkpoint.path}.{notice}")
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
        with files.atomic(self._path / "config.yaml") as draft:
            settings = yaml.safe_dump(self._cfg.settings(), allow_unicode=True, sort_keys=False)
            draft.write_text(settings, encoding="utf-8")
        about = {"format": FORMAT, "reeltune": reeltune.__version__, "id": self.id, **facts, "identity": self._identity}
        with files.atomic(self._path / "run.json") as draft:
            draft.write_text(json.dumps(about, indent=2) + "\n")

    def _publish(self, step_folder: Path) -> None:
        """Put a step's exports at the top of the run folder, as hard links or copies, which outlast pruning."""
        link_or_copy = partial(export.share, links=(os.link,))
        for name in _EXPORT_FOLDERS:
            if (step_folder / name).is_dir():
                with files.atomic(self._path / name) as draft:
                    shutil.copytree(step_folder / name, draft, symlinks=True, copy_function=link_or_copy)

    def _prune(self) -> None:
        keep = self._cfg.keep_checkpoints
        for path in checkpoints.listed(self._path)[:-keep] if keep else ():
            shutil.rmtree(path.rename(path.with_name(f".draft-old-{path.name}")))  # never half a checkpoint by its name


def read_json(path: Path) -> dict[str, Any]:
    """One of the run folder's JSON files. It is empty if the file is missing or damaged, as a run rewrites them."""
    with suppress(FileNotFoundError, ValueError):
        values = json.loads(path.read_bytes())
        return values if isinstance(values, dict) else {}
    return {}


def _write_exports(
    folder: Path, saved: checkpoints.ShardReader, roles: Sequence[Role], metadata: Mapping[str, Any]
) -> None:
    """Assemble the saved shards into the `lora`, `model` and `extras` folders that other programs read."""
    for role in roles:
        if role.export is None:
            continue
        kind = checkpoints.exported_kind(role)
        trained: dict[str, Callable[[], Tensor]] = {
            name: partial(saved.whole, f"{role.name}/{name}/{kind}", shape) for name, shape in role.plan.shapes.items()
        }
        if (model := role.export.meta_model) is None:
            _write_module(folder / "extras" / f"{role.name}.safetensors", role, trained, metadata)
            continue
        # An exported adapter that did not train, such as a style under a student, still has its initial values.
        adapters = role.export.adapters
        untrained = {name: read for name, read in model.initial_values.items() if set(adapters) & set(name.split("."))}
        export.write(model, tensor_files.Lazy(untrained | trained), folder, adapter=adapters, metadata=metadata)
    for path in (path for name in _EXPORT_FOLDERS for path in (folder / name).rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave an intact checkpoint with an empty export


def _write_module(
    path: Path, role: Role, trained: Mapping[str, Callable[[], Tensor]], metadata: Mapping[str, Any]
) -> None:
    """Write a plain module's state dict. A tied weight has several keys in it, but one name in `trained`."""
    readers = {id(role.backend.parameters[name]): read for name, read in trained.items()}
    tensors = {
        key: readers[id(value)]() if id(value) in readers else value.detach().cpu()
        for key, value in role.model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
    path.parent.mkdir(exist_ok=True)
    tensor_files.save(path, tensors, metadata)
