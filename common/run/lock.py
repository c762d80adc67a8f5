"""The lock that keeps two runs out of one folder."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from reeltune.common import console
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Hold the folder until the block ends or the process dies, and check that every rank sees the same folder.

    Rank 0 takes the lock, and writes its process id and a random token to a file that the other ranks look for.
    """
    owner, token = folder / ".owner.lock", uuid.uuid4().hex
    with ExitStack() as stack:
        with world.sync_errors(f"opening --output {folder}"):
            if world.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
                except filelock.Timeout:
                    name = owner.read_text().partition("\n")[0] if owner.is_file() else "just starting"
                    raise UserError(
                        f"Another run ({name}) is using {folder}. Stop it, or pick another --output."
                    ) from None
                except (OSError, NotImplementedError) as error:  # some network file systems have no locks
                    console.warn(f"{folder} cannot be locked ({error}): take care that no other run uses it")
                owner.write_text(f"process {os.getpid()} on {socket.gethostname()}\n{token}")
                stack.callback(owner.unlink, missing_ok=True)
        token = world.gather_objects(token, "opening the run folder")[0]
        with world.sync_errors("opening the run folder"):
            if not (owner.is_file() and token in owner.read_text()):
                raise UserError(
                    f"Rank {world.rank} on {socket.gethostname()} sees another {folder} than rank 0. "
                    "Put --output on a file system that all machines share."
                )
        yield
