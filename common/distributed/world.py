"""The processes of a run: their ranks and groups, and how they share Python objects and errors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.distributed.watchdog import Watchdog, describe
from reeltune.common.errors import UserError

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=14)
"""For process groups: the watchdog decides when waiting has become hanging."""


class RanksDisagree(RuntimeError):
    """The processes met in different phases: one of them took another branch."""


@dataclass(frozen=True)
class World:
    """All processes of a run. Consecutive ranks form a sequence group, and each group has its own clips."""

    device: torch.device
    rank: int = 0
    size: int = 1
    sequence: SequenceGroup = field(default_factory=SequenceGroup)
    host_group: dist.ProcessGroup | None = None
    """For CPU tensors and Python objects: waiting on it does not occupy the GPU."""
    watchdog: Watchdog = field(default_factory=Watchdog)

    @classmethod
    def single(cls, device: torch.device | str) -> "World":
        """A world of one process, which needs no process group."""
        return cls(torch.device(device))

    @classmethod
    def connect(cls, device: torch.device, sp_size: int = 1, timeout: float = 600.0) -> "World":
        """Join the processes of the default process group, which must exist, and start watching them."""
        rank, size = dist.get_rank(), dist.get_world_size()
        watchdog = Watchdog()
        store: Any = dist.distributed_c10d._get_default_store()
        watchdog.start(dist.PrefixStore("reeltune", store.clone()), rank, size, timeout)
        sequence = SequenceGroup()
        if sp_size > 1:
            sequence = SequenceGroup(sp_size, rank % sp_size, dist.new_subgroups(sp_size, timeout=NO_TIMEOUT)[0])
        return cls(device, rank, size, sequence, dist.new_group(backend="gloo", timeout=NO_TIMEOUT), watchdog)

    @property
    def dp_rank(self) -> int:
        """The data-parallel rank: the index of this process's sequence group."""
        return self.rank // self.sequence.size

    @property
    def dp_size(self) -> int:
        """The data-parallel size: the number of sequence groups."""
        return self.size // self.sequence.size

    def heartbeat(self, phase: str) -> None:
        """Report progress. Long work calls this more often than --timeout."""
        self.watchdog.heartbeat(phase)

    def no_timeout(self, phase: str) -> AbstractContextManager[None]:
        """Exempt from --timeout one long call that cannot report progress and has no collective, such as a download."""
        return self.watchdog.during(phase, "no_timeout")

    def barrier(self, phase: str) -> None:
        """Wait for all ranks, and check that all are in `phase`."""
        self.gather_objects(None, phase)

    def gather_objects(self, obj: T, phase: str) -> list[T]:
        """Every rank's `obj`, on every rank. It waits as long as any rank makes progress. All pass the same `phase`."""
        if self.size == 1:
            return [obj]
        gathered: list[Any] = [None] * self.size
        with self.watchdog.during(phase, "waiting"):
            dist.all_gather_object(gathered, (phase, obj), group=self.host_group)
        phases, objects = zip(*gathered, strict=True)
        if len(set(phases)) > 1:
            raise RanksDisagree(f"the processes took different branches: {describe(dict(enumerate(phases)))}")
        return list(objects)

    @contextmanager
    def sync_errors(self, phase: str) -> Iterator[None]:
        """Run a block that may fail on some ranks only. Afterwards all ranks go on, or all raise the same error.

        The block must have no collectives. A `UserError` keeps its class, and an `OSError` becomes a `UserError`.
        """
        failure = None
        self.heartbeat(phase)
        try:
            yield
        except UserError as error:
            failure = error
        except OSError as error:
            action = phase[0].upper() + phase[1:]
            failure = UserError(f"{action} failed: {error}. Fix that, and the same command continues the run.")
        for shared in self.gather_objects(failure, phase):
            if shared is not None:
                raise shared

    def on_first_rank(self, phase: str, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 only. Every rank gets its result, which must be picklable, or raises its error."""
        result: Any = None
        with self.sync_errors(phase):
            if self.rank == 0:
                result = work()
        return self.gather_objects(result, phase)[0]
