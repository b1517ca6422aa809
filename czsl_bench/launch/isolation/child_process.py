"""The code of a supervised child process: its signal handlers, its output and its messages to the supervisor."""

import bdb
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from czsl_bench.runtime import heartbeat
from czsl_bench.system import CRASH_SIGNALS, end_group_with, flush_output, kill_descendants

Explain = Callable[[BaseException], str]
NO_BREAKPOINT = "A breakpoint cannot stop here, as there is no terminal. Debug one seed with `czsl-bench train`."


@dataclass(frozen=True)
class Child:
    """Gives a child process its index and its connection to the supervisor."""

    index: int
    connection: Connection

    def send(self, message: Any) -> Any:
        """Sends a message to the supervisor, and returns the result of its `on_message`."""
        self.connection.send(("message", message))
        return self.connection.recv()


@dataclass(frozen=True)
class Job:
    """The work of a child process, and how the child reports its output and errors."""

    work: Callable[[Child], None]
    explain: Explain
    log: Path | None
    uses_signals: bool  # whether the supervisor reaches the child by signals, or else through a thread


def child_main(
    job: Job, child: Child, beats: ctypes.c_uint64, stacks: Path, lifeline: Connection, parents_end: Connection
) -> NoReturn:
    """Runs a job in the child process.

    The stacks of all threads are written to the file `stacks` after a crash, or when the supervisor asks.
    """
    gc.freeze()  # the child must not finalise the parent's objects, and scanning them would copy their pages
    parents_end.close()
    stack_file = os.open(stacks, os.O_WRONLY | os.O_APPEND)
    _reset_signals(stack_file)
    if job.uses_signals:  # signals reach even a child that never releases the GIL
        end_group_with(lifeline.fileno())
        faulthandler.register(signal.SIGUSR1, stack_file)
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which then ends the child
        threading.Thread(target=serve_supervisor, args=(lifeline, stack_file), daemon=True).start()
    heartbeat.count_in(beats)
    heartbeat.beat()
    _redirect_streams(child)
    child.connection.send(attempt(job, child))
    while True:  # exiting now would break the other ranks' connections, and hide which rank failed first
        time.sleep(60)


def serve_supervisor(lifeline: Connection, stack_file: int) -> NoReturn:
    """Writes the stacks whenever the supervisor asks, and ends this process when the supervisor is gone."""
    with suppress(EOFError, OSError):
        while True:
            lifeline.recv()
            faulthandler.dump_traceback(stack_file)
    kill_descendants(os.getpid())
    os._exit(1)


def attempt(job: Job, child: Child) -> tuple[str, str | None]:
    """Runs the job with its output redirected. Returns ("done", None), or "error" and a message."""
    try:
        if job.log:
            with job.log.open("ab") as file:
                os.dup2(file.fileno(), 2)
        os.dup2(2, 1)
        job.work(child)
    except BaseException as error:
        if job.log:
            with suppress(OSError):
                traceback.print_exception(error)
        return "error", job.explain(error)
    finally:
        with suppress(OSError, ValueError):
            flush_output()
    return "done", None


def _reset_signals(stack_file: int) -> None:
    """Resets the signal handlers. A forked child would otherwise run those of its parent, such as Ray's."""
    faulthandler.disable()
    for number in (*CRASH_SIGNALS, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(stack_file)


def _redirect_streams(child: Child) -> None:
    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(NO_BREAKPOINT)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            child.connection.send(("warning", record.getMessage()))

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = os.fdopen(2, "w", 1, "utf-8", "backslashreplace", closefd=False)
    sys.breakpointhook = sys.__breakpointhook__
    bdb.Bdb.set_trace = refuse  # type: ignore[method-assign]
    logger = logging.getLogger("czsl_bench")
    logger.handlers = [logging.StreamHandler(), Forward(logging.WARNING)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
