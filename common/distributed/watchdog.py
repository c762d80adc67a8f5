"""The watchdog behind --timeout: it ends a run that has stopped making progress, and says what each process was doing.

A collective's own timeout cannot tell a peer that hangs from one that is encoding for an hour, and it names no phase.
So collectives wait without limit, and every process runs one of these.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import torch.distributed as dist

State = Literal["working", "waiting", "no_timeout"]
"""What resets the timeout: this rank's heartbeats; any rank's heartbeats; or simply that the process runs."""


class Watchdog:
    """Exchanges heartbeats through the process group's store, and exits the process when they stop."""

    def __init__(self) -> None:
        self.phase = "start-up"
        self._state: State = "working"
        self._own_progress = self._any_progress = time.monotonic()
        self._phases: dict[int, str] = {}
        self._stopped = threading.Event()

    def start(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        """Start the background threads."""
        pause = min(timeout / 10, 5.0)
        self.heartbeat(self.phase)
        # Two threads, because a call to the store blocks for good if its host freezes.
        threading.Thread(target=self._exchange, args=(store, rank, size, pause), daemon=True).start()
        threading.Thread(target=self._check_timeout, args=(rank, timeout, pause), daemon=True).start()

    def stop(self) -> None:
        """Stop watching, for good."""
        self._stopped.set()

    def heartbeat(self, phase: str) -> None:
        """Record progress, and the phase to name if there is no more."""
        self.phase, self._own_progress = phase, time.monotonic()

    @contextmanager
    def during(self, phase: str, state: State) -> Iterator[None]:
        """Apply the timeout rule `state` inside the block."""
        self.heartbeat(phase)
        outer, self._state = self._state, state
        try:
            yield
        finally:
            self.heartbeat(self.phase)
            self._state = outer

    def _exchange(self, store: dist.Store, rank: int, size: int, pause: float) -> None:
        keys = [f"phase/{peer}" for peer in range(size)]
        reported, total = 0.0, 0
        with suppress(RuntimeError):  # the store has gone with its host; the silence that follows ends the run
            while not self._stopped.wait(pause):
                moved = self._own_progress != reported or self._state == "no_timeout"
                reported = self._own_progress
                store.set(keys[rank], self.phase)
                if (latest := store.add("progress", int(moved))) != total:
                    total, self._any_progress = latest, time.monotonic()
                if store.check(keys):
                    self._phases = {peer: phase.decode() for peer, phase in enumerate(store.multi_get(keys))}

    def _check_timeout(self, rank: int, timeout: float, pause: float) -> None:
        while not self._stopped.wait(pause):
            last = max(self._own_progress, self._any_progress if self._state == "waiting" else 0.0)
            if self._state != "no_timeout" and time.monotonic() - last > timeout - pause:
                print(
                    f"error: no progress within --timeout {timeout:g} s: {describe(self._phases | {rank: self.phase})}."
                    " The same command resumes from the last checkpoint; raise --timeout if that work is just slow.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)  # the main thread is inside a collective that will never return


def describe(phases: dict[int, str]) -> str:
    """Which ranks are in which phase, in one line."""
    ranks: dict[str, list[str]] = {}
    for rank, phase in sorted(phases.items()):
        ranks.setdefault(phase, []).append(str(rank))
    return "; ".join(f"rank {', '.join(group)} in '{phase}'" for phase, group in ranks.items())
