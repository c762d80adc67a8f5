"""A run's folder: resuming what is in it, and adding checkpoints and exports to it."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

import reeltune
from reeltune.common import console, files
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import checkpoints, exports, identity
from reeltune.common.run.config import TrainConfig

FORMAT = 1


class RunFolder:
    """Opening it finds the checkpoint to resume and refuses another run's, but changes nothing."""

    def __init__(self, cfg: TrainConfig, world: World, run_identity: Mapping[str, Any]) -> None:
        self._path, self._cfg, self._world, self._identity = Path(cfg.output), cfg, world, run_identity
        self._hub: dict[str, Any] = {}
        about = _read_json(self._path / "run.json")
        if about.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self._path} was written by a newer reeltune. Upgrade, or pick another --output.")
        self.resumed, self._torn = checkpoints.newest(self._path, world)
        if self.resumed:
            identity.check(self.resumed.path, self.resumed.manifest["identity"], run_identity)
        else:
            self._check_unused(about)
        self.saved = self.resumed.step if self.resumed else -1
        """The step of the newest checkpoint."""
        self.id = (self.resumed and about.get("id")) or uuid.uuid4().hex[:12]

    def note_weights(self, role: str, model: Transformer) -> None:
        """Refuse a Hub model whose weights, now downloaded, are not the checkpoint's."""
        if model.spec.is_on_hub(model.component):
            self._hub[role] = identity.hub_weights(model.spec, model.component)
            if self.resumed:
                theirs = self.resumed.manifest.get("hub", {}).get(role, {})
                identity.check_hub_weights(self.resumed.path, role, theirs, self._hub[role])

    def begin(self, state: checkpoints.State, facts: Mapping[str, Any]) -> None:
        """Restore the checkpoint, clear away what a killed run left, and write config.yaml and run.json."""
        self._data = _read_json(self._path / "data_report.json").get("fingerprint")
        if self.resumed:
            checkpoints.restore(self.resumed, state, self._world)
            self._announce(self.resumed)
        with self.on_first_rank("preparing the run folder") as first:
            if first:
                self._tidy()
                self._describe(facts)
                if self.resumed:  # the last run may have died between saving and publishing
                    exports.publish(self.resumed.path, self._path)

    def save(self, step: int, state: checkpoints.State, metadata: Mapping[str, Any]) -> None:
        """Write a checkpoint, show its export at the top of the folder, and drop the oldest."""
        notes = {"identity": self._identity, "hub": self._hub, "settings": self._cfg.settings(), "data": self._data}
        path = checkpoints.save(self._path, step, state, self._world, notes, metadata)
        self.saved = step
        with self.on_first_rank(f"publishing step {step}") as first:
            if first:
                exports.publish(path, self._path)
                checkpoints.prune(self._path, self._cfg.keep_checkpoints)

    def export(self, step: int, state: checkpoints.State, metadata: Mapping[str, Any]) -> None:
        path = checkpoints.save_weights(self._path, step, state.roles, self._world, metadata)
        with self.on_first_rank(f"publishing step {step}") as first:
            if first:
                exports.publish(path, self._path)

    @contextmanager
    def on_first_rank(self, phase: str) -> Iterator[bool]:
        """Whether this rank does the work. The others wait for it, and share its failure."""
        with self._world.sync_errors(phase), self._world.no_timeout(phase):
            yield self._world.rank == 0

    def _check_unused(self, about: Mapping[str, Any]) -> None:
        """Without a checkpoint, training starts over: it must not replace weights that are there."""
        if checkpoints.listed(self._path, "exports"):  # this run may have died before its first checkpoint
            return identity.check(self._path / "exports", about.get("identity", {}), self._identity)
        for path in (self._path / name for name in exports.FOLDERS):
            if path.exists():
                raise UserError(f"{path} exists, but there is no checkpoint to resume. Pick another --output.")

    def _announce(self, checkpoint: checkpoints.Checkpoint) -> None:
        changes = identity.changed_flags(checkpoint.manifest["settings"], self._cfg.settings())
        changes += ["the data"] if checkpoint.manifest["data"] != self._data else []
        notice = f" Changed since then: {'; '.join(changes)}." if changes else ""
        console.say(f"Resuming from {checkpoint.path}.{notice}")
        if checkpoint.step >= self._cfg.steps:
            console.say(f"The run has done {checkpoint.step} steps already. A larger --steps continues it.")

    def _tidy(self) -> None:
        """Remove what is half written, and move torn checkpoints out of the rotation."""
        for pattern in (".draft-*", "checkpoints/.draft-*", "exports/.draft-*", "samples/step-*/.draft-*"):
            for path in list(self._path.glob(pattern)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in self._torn:
            with files.atomic(path.with_name(f"torn-{path.name}")) as draft:
                path.rename(draft)

    def _describe(self, facts: Mapping[str, Any]) -> None:
        with files.atomic(self._path / "config.yaml") as draft:
            settings = yaml.safe_dump(self._cfg.settings(), allow_unicode=True, sort_keys=False)
            draft.write_text(settings, encoding="utf-8")
        about = {"format": FORMAT, "reeltune": reeltune.__version__, "id": self.id, **facts, "identity": self._identity}
        with files.atomic(self._path / "run.json") as draft:
            draft.write_text(json.dumps(about, indent=2) + "\n")


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        values = json.loads(path.read_bytes())
        return values if isinstance(values, dict) else {}
    return {}
