"""Messages and progress bars for the person at the terminal, shown once however many processes run."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 30
"""Between progress lines, where there is no terminal for a bar."""


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    _print(plain(message), sys.stdout)


def warn(message: str) -> None:
    _print(f"warning: {plain(message)}", sys.stderr)


def plain(message: str) -> str:
    """Captions and file names end up in messages; their control characters must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in message)


def duration(seconds: float) -> str:
    """A time to read at a glance, such as `42 s`, `3.5 min` or `2.1 h`."""
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(what: str, total: int, unit: str = "step") -> Iterator[Callable[..., None]]:
    """A progress bar, or in a log a line now and then. Yields the function that advances it, by 1 or a given count."""
    start = shown = time.monotonic()
    done = 0
    hidden = None if is_first_process() else True  # None: unless there is a terminal

    def advance(count: int = 1) -> None:
        nonlocal done, shown
        done += count
        bar.update(count)
        if bar.disable and 0 < done < total and (now := time.monotonic()) - shown > QUIET_SECONDS:
            say(f"{what}: {done} of {total} {unit}s, about {duration((now - start) * (total / done - 1))} to go")
            shown = now

    with tqdm(desc=plain(what), total=total, unit=unit, leave=False, dynamic_ncols=True, disable=hidden) as bar:
        yield advance


@contextmanager
def ignoring_lost_output() -> Iterator[None]:
    """Inside, printing never fails. Ctrl-C also ends the `tee` after a recipe, and a hang-up takes its terminal."""
    with redirect_stdout(_Losable(sys.stdout)), redirect_stderr(_Losable(sys.stderr)):
        yield


class _Losable:
    """A text stream that turns to the null device once a write fails."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError:
            with open(os.devnull, "w") as null:  # or Python's own flush at exit would fail, and change the exit status
                os.dup2(null.fileno(), self._stream.fileno())


def _print(line: str, stream: Any) -> None:
    if is_first_process():
        with tqdm.external_write_mode(stream):
            print(line, file=stream, flush=True)
