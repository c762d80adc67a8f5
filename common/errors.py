"""The one exception that users see without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or flag, and the way out."""
