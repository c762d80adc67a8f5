"""Stopping at the end of a step, on all ranks, when any of them gets SIGTERM or Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from reeltune.common.distributed.world import World


class Signals:
    """Holds back stop signals, so that the run can save a checkpoint first."""

    def __init__(self, world: World) -> None:
        self._world, self._number = world, 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within the block, a stop signal is recorded instead of ending the process."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._record) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def received(self, phase: str) -> signal.Signals | None:
        """The stop signal that any rank has recorded, if any. A collective: all ranks get the same answer."""
        number = max(self._world.gather_objects(self._number, phase))
        return signal.Signals(number) if number else None

    def _record(self, number: int, frame: FrameType | None) -> None:
        if number == self._number == signal.SIGINT:  # a second Ctrl-C does not wait; launchers repeat SIGTERM
            raise KeyboardInterrupt
        self._number = number
