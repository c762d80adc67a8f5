"""Messages for the person at the terminal, printed once however many processes run."""

import os
import sys


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_process():
        print(plain(message), flush=True)


def warn(message: str) -> None:
    if is_first_process():
        print(f"warning: {plain(message)}", file=sys.stderr, flush=True)


def plain(message: str) -> str:
    """Captions and file names end up in messages; their control characters must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in message)
