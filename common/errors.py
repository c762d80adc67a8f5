"""The exceptions that users see without a traceback."""

import signal
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can fix. The message names the file or flag, and the way out."""


class Stopped(KeyboardInterrupt):
    """SIGTERM or a hang-up outside a training loop. Code that tidies up after Ctrl-C does so for these too."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def out_of_memory(error: Exception, ways_out: Iterable[str]) -> UserError:
    """The start of torch's message, which says how much was asked for, and what to change."""
    cause = ". ".join(str(error).split(". ")[:2])
    return UserError(f"{cause}.\nTo fit:" + "".join(f"\n  - {way}" for way in ways_out))
