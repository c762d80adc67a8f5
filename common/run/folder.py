"""Claiming a run folder: one run at a time, and only the run that started it."""

import errno
import fcntl
import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

import reeltune
from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.parallel import World
from reeltune.common.run import checkpoints
from reeltune.common.run.config import flag
from reeltune.common.run.startup import together

FORMAT = 1

_FREE = {
    *("steps", "keep_checkpoints", "output", "cache", "timeout", "wandb", "model", "base_model", "data"),
    *("batch_size", "grad_accum", "sp_size", "memory_gb", "memory_plan", "attention"),
}
"""Flags whose change needs no notice on a resume, besides the intervals. Model and data are compared by content."""


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Hold the folder until the block ends or the process dies, and check that every rank sees it."""
    path, token, descriptor = folder / ".lock", uuid.uuid4().hex, None
    try:
        with together(world, f"opening --output {folder}"):
            if world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                _lock(descriptor, folder)
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n{token}".encode())
                os.fsync(descriptor)
        token = world.gather_objects(token, "opening the run folder")[0]
        with together(world, "opening the run folder"):
            if world.rank > 0 and not (path.is_file() and token in path.read_text()):
                raise UserError(
                    f"Rank {world.rank} on {socket.gethostname()} sees another {folder} than rank 0. "
                    "Put --output on a file system that all machines share."
                )
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def check_same_run(where: Path, theirs: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    for name, saved in theirs.items():
        if (now := identity.get(name, saved)) != saved:
            way_out = "Pick another --output for another run."
            if name == "global batch":
                way_out = f"Make --batch-size x --grad-accum x processes / --sp-size {saved}, or pick another --output."
            raise UserError(f"{where} belongs to another run: its {name} is {saved}, not {now}. {way_out}")


def check_unused(folder: Path, identity: Mapping[str, Any]) -> None:
    """Without a checkpoint, training starts over: it must not replace weights that are there."""
    if checkpoints.listed(folder, "exports"):  # this run may have exported, and died before its first checkpoint
        return check_same_run(folder / "exports", about(folder).get("identity", {}), identity)
    for name in checkpoints.EXPORTS:
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists, but there is no checkpoint to resume. Pick another --output.")


def announce_changes(checkpoint: checkpoints.Checkpoint, settings: Mapping[str, Any], data: str | None) -> None:
    before = checkpoint.manifest["settings"]
    changes = [
        f"{flag(name)} {before[name]} -> {value}"
        for name, value in settings.items()
        if before.get(name, value) != value and name not in _FREE and not name.endswith("_every")
    ]
    changes += ["the data"] if checkpoint.manifest["data"] != data else []
    console.say(
        f"Resuming from {checkpoint.path}." + (f" Changed since then: {'; '.join(changes)}." if changes else "")
    )


def data_fingerprint(folder: Path) -> str | None:
    return _read_json(folder / "data_report.json").get("fingerprint")


def about(folder: Path) -> dict[str, Any]:
    """What run.json says, or nothing in a new folder."""
    values = _read_json(folder / "run.json")
    if values.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} was written by a newer reeltune. Upgrade, or pick another --output.")
    return values


def describe(folder: Path, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """Write config.yaml and run.json."""
    with files.atomic(folder / "config.yaml") as draft:
        draft.write_text(yaml.safe_dump(dict(settings), allow_unicode=True, sort_keys=False), encoding="utf-8")
    with files.atomic(folder / "run.json") as draft:
        draft.write_text(json.dumps({"format": FORMAT, "reeltune": reeltune.__version__, **facts}, indent=2) + "\n")


def tidy(folder: Path, torn: list[Path]) -> None:
    """Remove what a killed run left half written, and move torn checkpoints out of the rotation."""
    for parent in (folder, folder / "checkpoints", folder / "exports", *(folder / "samples").glob("step-*")):
        for path in parent.glob(".draft-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in torn:
        with files.atomic(path.with_name(f"torn-{path.name}")) as draft:
            path.rename(draft)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by forked workers
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, 200).decode(errors="replace").partition("\n")[0]
            raise UserError(f"Another run ({holder}) is using {folder}. Stop it, or pick another --output.") from None
        console.warn(f"{folder} cannot be locked ({error.strerror}): take care that no other run uses it")


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        values = json.loads(path.read_bytes())
        return values if isinstance(values, dict) else {}
    return {}
