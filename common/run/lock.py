"""One run at a time in a folder, which every rank must see."""

import errno
import fcntl
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reeltune.common import console
from reeltune.common.distributed.startup import sync_errors
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Hold the folder until the block ends or the process dies, and check that every rank sees it."""
    path, token, descriptor = folder / ".lock", uuid.uuid4().hex, None
    try:
        with sync_errors(world, f"opening --output {folder}"):
            if world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                _lock(descriptor, folder)
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n{token}".encode())
                os.fsync(descriptor)
        token = world.gather_objects(token, "opening the run folder")[0]
        with sync_errors(world, "opening the run folder"):
            if world.rank > 0 and not (path.is_file() and token in path.read_text()):
                raise UserError(
                    f"Rank {world.rank} on {socket.gethostname()} sees another {folder} than rank 0. "
                    "Put --output on a file system that all machines share."
                )
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by forked workers
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.read(descriptor, 200).decode(errors="replace").partition("\n")[0]
            raise UserError(f"Another run ({holder}) is using {folder}. Stop it, or pick another --output.") from None
        console.warn(f"{folder} cannot be locked ({error.strerror}): take care that no other run uses it")
