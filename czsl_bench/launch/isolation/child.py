"""The supervised process: its signals, its streams, and its reports."""

import bdb
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from czsl_bench.runtime import heartbeat
from czsl_bench.system import end_group_with, flush_output

Explain = Callable[[BaseException], str]
NO_BREAKPOINT = "A breakpoint cannot stop here, as there is no terminal. Debug one seed with `czsl-bench train`."
CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL
SHOW_STACK = signal.SIGUSR1


@dataclass(frozen=True)
class Child:
    """A child's own view of itself."""

    index: int
    connection: Connection

    def send(self, message: Any) -> Any:
        """Returns what the supervisor's `on_message` does."""
        self.connection.send(("message", message))
        return self.connection.recv()


@dataclass(frozen=True)
class Job:
    work: Callable[[Child], None]
    explain: Explain
    log: Path | None


def child_main(
    job: Job, child: Child, beats: ctypes.c_uint64, stacks: Connection, lifeline: Connection, parents_end: Connection
) -> NoReturn:
    gc.freeze()  # the parent's objects are not ours to finalise, and a look at them would copy their pages
    parents_end.close()
    end_group_with(lifeline.fileno())
    heartbeat.count_in(beats)
    _take_signals(stacks)
    _take_streams(child)
    child.connection.send(attempt(job, child))
    while True:  # to leave now would break the partners' connections, and hide who failed first
        signal.pause()


def attempt(job: Job, child: Child) -> tuple[str, str | None]:
    try:
        if job.log:
            with job.log.open("a") as file:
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


def _take_signals(stacks: Connection) -> None:
    """A forked child would otherwise run its parent's handlers, such as Ray's."""
    faulthandler.disable()
    for number in (*CRASHES, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(stacks.fileno())
    faulthandler.register(SHOW_STACK, stacks.fileno())


def _take_streams(child: Child) -> None:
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
    logger.handlers, logger.propagate = [logging.StreamHandler(), Forward(logging.WARNING)], False
    logger.setLevel(logging.INFO)
