"""The one exception that users see without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or flag, and the way out."""


def out_of_memory(error: Exception, ways_out: Iterable[str]) -> UserError:
    """The start of torch's message, which says how much was asked for, and what to change."""
    cause = ". ".join(str(error).split(". ")[:2])
    return UserError(f"{cause}.\nTo fit:" + "".join(f"\n  - {way}" for way in ways_out))
