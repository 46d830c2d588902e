"""How a command fails: its exit status, and one message on stderr."""

import sys

from cubec.compiler.errors import Error, LocatedError

FAILED, WRONG_CALL = 1, 2


class UsageError(Error):
    """The command line is wrong, as opposed to a file or a device."""


def report(error: Exception) -> None:
    if isinstance(error, LocatedError):
        message = str(error)
    elif isinstance(error, Error):
        message = f"error: {error}"
    elif isinstance(error, OSError):
        message = "error: " + f"{error.filename}: " * bool(error.filename) + (error.strerror or str(error))
    elif isinstance(error, MemoryError):
        message = "error: out of memory"
    else:
        advice = "this is a fault in cubec; CUBEC_TRACEBACK=1 shows where"
        message = f"error: unexpected {type(error).__name__}: {error}\n  = note: {advice}"
    print(message, file=sys.stderr)
