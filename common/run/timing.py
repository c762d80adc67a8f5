"""Where a run's wall time goes."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from reeltune.common import console, files

FILE, FORMAT = "timing.json", 1


class Stopwatch:
    """Charges every moment to one phase: the innermost that is open."""

    def __init__(self, phase: str) -> None:
        self._phase, self._since = phase, time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._forecast: set[str] = set()
        self.earlier: dict[str, float] = {}
        """The seconds of a resumed run's earlier starts."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge the block to `name`."""
        outer = self.switch(name)
        try:
            yield
        finally:
            self.switch(outer)

    def switch(self, name: str) -> str:
        """Charge the time from now on to `name`. Returns the phase that ends."""
        now, ended = time.perf_counter(), self._phase
        self._seconds[ended] += now - self._since
        self._phase, self._since = name, now
        return ended

    def forecast(self, name: str, rounds: int, flags: str) -> None:
        """After a recurring phase's first round, say what the `rounds` to come will cost."""
        if rounds and name in self._seconds and name not in self._forecast:
            self._forecast.add(name)
            once, rest = (console.duration(count * self._seconds[name]) for count in (1, rounds))
            console.say(f"{name.capitalize()} took {once}; at that rate {rest} for the {rounds} to come ({flags}).")

    def totals(self) -> dict[str, float]:
        """Seconds by phase, over all of the run's starts."""
        self.switch(self._phase)
        return {name: self.earlier.get(name, 0) + self._seconds.get(name, 0) for name in self.earlier | self._seconds}

    def write(self, folder: Path) -> None:
        """Store the totals in the run folder."""
        with files.atomic(folder / FILE) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "seconds": self.totals()}, indent=2) + "\n")


def read(folder: Path) -> dict[str, float]:
    """The totals that a run stored; none if the file is missing or damaged."""
    try:
        return {name: float(value) for name, value in json.loads((folder / FILE).read_bytes())["seconds"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def shares(seconds: Mapping[str, float]) -> list[tuple[str, str, float]]:
    """Each phase with its duration as text and its share of the whole, the longest first."""
    total = sum(seconds.values()) or 1.0
    return [(name, console.duration(s), s / total) for name, s in sorted(seconds.items(), key=lambda item: -item[1])]


def summary(seconds: Mapping[str, float]) -> str:
    """The totals in one line."""
    parts = ", ".join(f"{name} {text} ({share:.0%})" for name, text, share in shares(seconds))
    return f"Time: {console.duration(sum(seconds.values()))} in all; {parts}."
