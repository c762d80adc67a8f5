"""Stopping at the end of a step, on all ranks, when any of them gets SIGTERM, a hang-up or Ctrl-C."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from reeltune.common.distributed.world import World
from reeltune.common.errors import Stopped

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP


class Signals:
    """Holds back stop signals, so that the run can save a checkpoint first."""

    def __init__(self, world: World) -> None:
        self._world, self._number = world, 0

    def deferred(self) -> AbstractContextManager[None]:
        """Within the block, a stop signal is recorded instead of ending the process."""
        return _handling((signal.SIGINT, *_ENDINGS), self._record)

    def received(self, phase: str) -> signal.Signals | None:
        """The stop signal that any rank has recorded, if any. A collective: all ranks get the same answer."""
        number = max(self._world.gather_objects(self._number, phase))
        return signal.Signals(number) if number else None

    def _record(self, number: int, frame: FrameType | None) -> None:
        if number == self._number == signal.SIGINT:  # a second Ctrl-C does not wait; launchers repeat SIGTERM
            raise KeyboardInterrupt
        self._number = number


def interrupting() -> AbstractContextManager[None]:
    """Within the block, SIGTERM and a hang-up raise `Stopped`, so that open files are finished as after Ctrl-C.

    A rank among several is left to end at once: it may be waiting in a collective, where no handler runs.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # a repeat must not cut the tidying short
        raise Stopped(number)

    return _handling(_ENDINGS if os.environ.get("WORLD_SIZE", "1") == "1" else (), stop)


@contextmanager
def _handling(numbers: Iterable[signal.Signals], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before = {}
    for number in numbers if threading.current_thread() is threading.main_thread() else ():
        if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
            before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
