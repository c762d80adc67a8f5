"""Checkpoints. Each is written under a hidden name, read back, and only then renamed into place.

checkpoints/step-000250/checkpoint.json   the step, each role's update count and shapes, each file's checksum
checkpoints/step-000250/state/            role/parameter/kind, in pieces (see tensors.py)
checkpoints/step-000250/lora/ or model/   that step's export
"""

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors.torch import load_file
from torch import Tensor

from reeltune.common import console, files
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.run import exports, tensors
from reeltune.common.run.role import Role

FORMAT = 1
_MANIFEST = "checkpoint.json"


class Kept(Protocol):
    """State that differs from rank to rank, and so cannot move to another layout."""

    def state(self) -> Mapping[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """`None` if the checkpoint has none for this number of processes and --sp-size."""


class State(NamedTuple):
    """All that a resume restores."""

    roles: list[Role]
    kept: dict[str, Kept]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]


def step_name(step: int) -> str:
    return f"step-{step:06}"


def listed(folder: Path, name: str = "checkpoints") -> list[Path]:
    """A run's checkpoint folders, oldest first."""
    paths = [path for path in (folder / name).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def newest(folder: Path, world: World) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that is whole, and the torn ones after it. The ranks share the reading."""
    phase = "checking the checkpoints"
    torn: list[Path] = []
    for path in reversed(world.gather_objects(listed(folder), phase)[0]):
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(f"{path} was written by a newer reeltune. Upgrade, or pick another --output.")
            faults = []
            for name, expected in list(manifest["files"].items())[world.rank :: world.size]:
                faults.append(tensors.fault(path / "state" / name, expected))
                world.heartbeat(phase)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            faults = [f"{_MANIFEST} is missing or damaged"]
        faults = [fault for theirs in world.gather_objects(faults, phase) for fault in theirs if fault]
        if not faults:
            return Checkpoint(path, manifest), torn
        console.warn(f"{path} is torn ({faults[0]}); looking for an older checkpoint")
        torn.append(path)
    if torn:
        raise UserError(f"No checkpoint in {folder} is whole. Restore one, or start again with another --output.")
    return None, []


def restore(checkpoint: Checkpoint, state: State, world: World) -> None:
    roles, saved = state.roles, checkpoint.manifest["roles"]
    reader = _reader(checkpoint.path, checkpoint.manifest["files"])
    if saved.keys() != {role.name for role in roles}:
        raise UserError(
            f"{checkpoint.path} trained {', '.join(saved)}, not {', '.join(role.name for role in roles)}. "
            "Pick another --output for another run."
        )
    for role in roles:
        theirs = {name: tuple(shape) for name, shape in saved[role.name]["shapes"].items()}
        if odd := sorted(set(theirs.items()) ^ set(role.shapes.items())):
            raise UserError(
                f"{checkpoint.path} trained other weights than this run's {role.name}, such as {odd[0][0]}. "
                "Pick another --output for another run."
            )
        has_ema = f"{role.name}/{next(iter(theirs))}/ema" in reader
        if role.ema_decay and not has_ema:
            console.say(f"The checkpoint has no moving average of {role.name}; it starts from the live weights.")
        for kind, piece, values in role.state():
            source = "weight" if kind == "ema" and not has_ema else kind
            reader.read_into(values, f"{role.name}/{piece.name}/{source}", piece.start)
            world.heartbeat("reading the checkpoint")
        role.resume(saved[role.name]["updates"])
    for name, holder in state.kept.items():
        found = [file for file in checkpoint.manifest["files"] if file.startswith(f"{_kept_stem(name, world)}-")]
        own = {k: v.clone() for file in found for k, v in load_file(checkpoint.path / "state" / file).items()}
        holder.restore(own or None)


def save(
    folder: Path, step: int, state: State, world: World, notes: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Path:
    """Write a checkpoint with its export. `notes` join the manifest, and `metadata` the exported files."""
    path, phase = folder / "checkpoints" / step_name(step), f"saving step {step}"
    with _draft(path, world, phase) as draft:
        written = _write_state(draft, _pieces(state.roles), state.kept, world, phase)
        with world.sync_errors(phase):
            if world.rank == 0:
                exports.write(draft, _reader(draft, written), state.roles, world, metadata)
                about = {role.name: {"updates": role.updates, "shapes": role.shapes} for role in state.roles}
                manifest = {"format": FORMAT, "step": step, **notes, "roles": about, "files": written}
                tensors.write_durably(draft / _MANIFEST, json.dumps(manifest).encode())
    return path


def save_weights(folder: Path, step: int, roles: Sequence[Role], world: World, metadata: Mapping[str, Any]) -> Path:
    """Write an export alone."""
    path, phase = folder / "exports" / step_name(step), f"exporting step {step}"
    with _draft(path, world, phase) as draft:
        written = _write_state(draft, _pieces(roles, exported_only=True), {}, world, phase)
        with world.sync_errors(phase):
            if world.rank == 0:
                exports.write(draft, _reader(draft, written), roles, world, metadata)
                shutil.rmtree(draft / "state")
    return path


def prune(folder: Path, keep: int) -> None:
    for path in listed(folder)[:-keep] if keep else ():
        shutil.rmtree(path.rename(path.with_name(f".draft-old-{path.name}")))  # never half a checkpoint by its name


@contextmanager
def _draft(path: Path, world: World, phase: str) -> Iterator[Path]:
    draft = path.with_name(f".draft-{path.name}")
    try:
        yield draft
        with world.sync_errors(phase):
            if world.rank == 0:
                with files.atomic(path) as final:
                    draft.rename(final)
    finally:
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)


def _write_state(
    draft: Path, pieces: Iterator[tuple[str, Tensor]], kept: Mapping[str, Kept], world: World, phase: str
) -> tensors.Files:
    with world.sync_errors(phase):
        mine = tensors.write(draft / "state", f"rank{world.rank:04}", pieces, world, phase)
        for name, holder in kept.items():
            mine |= tensors.write(draft / "state", _kept_stem(name, world), holder.state().items(), world, phase)
    return {name: entry for theirs in world.gather_objects(mine, phase) for name, entry in theirs.items()}


def _pieces(roles: Sequence[Role], exported_only: bool = False) -> Iterator[tuple[str, Tensor]]:
    for role in roles:
        for kind, piece, values in role.state():
            if piece.owned and (kind == exports.kind(role) or not exported_only):
                name = f"{role.name}/{piece.name}/{kind}"
                if not values.isfinite().all():
                    raise UserError(f"{name} is not finite, so nothing was saved. Lower --lr, and resume.")
                yield f"{name}@{piece.start}", values


def _reader(folder: Path, written: tensors.Files) -> tensors.Reader:
    return tensors.Reader(folder / "state", [name for name in written if name.startswith("rank")])


def _kept_stem(name: str, world: World) -> str:
    """The layout is part of the name, so another layout finds nothing."""
    return f"kept-{name}-rank{world.rank:04}of{world.size}-sp{world.sequence.size}"
