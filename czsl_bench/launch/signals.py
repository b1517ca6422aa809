"""Ends a command cleanly after a signal or a mistake in the user's input."""

import signal
from collections.abc import Callable

from czsl_bench.errors import UserError, explain_os_error

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Interrupted(BaseException):
    """Is raised on SIGINT or SIGTERM. It is not a KeyboardInterrupt, because some libraries catch and ignore that."""


def guarded(work: Callable[[], object], tell: Callable[[str], None]) -> int:
    """Runs `work` and returns the exit status. A signal or a user's mistake is reported through `tell`."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_DFL)  # a second signal ends the process at once
        raise Interrupted

    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, stop)
    try:
        work()
    except (Interrupted, Exception) as error:
        if received:  # the error can have any type, as Ray's compiled code turns Interrupted into a SystemError
            tell("Stopped. Run the same command again to continue.")
            return 128 + received[0]
        if isinstance(error, UserError):
            tell(f"Error: {error}")
        elif isinstance(error, OSError) and (message := explain_os_error(error)):
            tell(f"Error: {message}")
        else:
            raise
        return 2
    return 0
