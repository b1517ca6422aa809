"""Runs a method's code in child processes, and reports an error, a crash, an exit or a hang."""

import ctypes
import multiprocessing
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from czsl_bench import system
from czsl_bench.launch.isolation.child_process import Child, Explain, Job, attempt, child_main, serve_supervisor

STALL_TIMEOUT = 900.0  # seconds without a heartbeat; one step can take many minutes
_SECONDS_TO_START = 300.0  # a spawned child imports torch before its first heartbeat
_SECONDS_TO_SETTLE = 0.3  # the time for a dying child's exit status, or a stack dump, to arrive
_LIBRARY = re.compile(r"[/\\](torch|accelerate|czsl_bench)[/\\]")


class ProcessLost(Exception):
    """A process was killed from outside. Unlike after a bug, it is worth trying again."""


@dataclass
class Supervisor:
    """Runs work in child processes and watches them. `explain` turns a child's exception into a message."""

    explain: Explain
    timeout: float = STALL_TIMEOUT
    log: Path | None = None  # the file for the children's output; without it, they print to standard error
    on_message: Callable[[Any], Any] = lambda _: None
    start_method: str = field(default_factory=lambda: system.START_METHOD)
    warnings: list[str] = field(default_factory=list)  # the warnings that the harness has logged in the children
    on_tick: Callable[[], None] = lambda: None  # is called at least once a second

    def run(self, work: Callable[[Child], None], count: int = 1) -> str | None:
        """Returns the first error message, or None. All processes that the work has started end with it.

        `work` must be picklable, as only Linux forks.
        """
        job = Job(work, self.explain, self.log, uses_signals=system.IS_LINUX)
        with ExitStack() as stack:
            return self._watch([stack.enter_context(_Watched(self.start_method, job, index)) for index in range(count)])

    def _watch(self, children: Sequence["_Watched"]) -> str | None:
        working = list(children)
        beats = 0
        silent = 0.0  # the seconds since the last heartbeat
        last_tick = time.monotonic()
        while working:
            tick = min(self.timeout / 10, 1)
            wait([end for child in working for end in (child.connection, child.process.sentinel)], tick)
            self.on_tick()
            for child in list(working):
                kind, content = child.receive()
                if kind == "message":
                    with suppress(ConnectionError):
                        child.connection.send(self.on_message(content))
                elif kind == "warning":
                    self.warnings.append(content)
                elif kind == "done":
                    working.remove(child)
                elif kind == "error":  # the real cause may be another rank that has died and broken the connection
                    death = self._death(children) if len(children) > 1 else None
                    return death or str(content)
                elif not child.process.is_alive():
                    return self._death(children)
            now = time.monotonic()
            beats_now = sum(child.beats.value for child in children)
            passed = min(now - last_tick, 2 * tick)  # the time for which a job was suspended does not count as a hang
            silent = silent + passed if beats_now == beats else 0
            beats = beats_now
            last_tick = now
            have_started = all(child.beats.value for child in children)
            if silent >= (self.timeout if have_started else _SECONDS_TO_START):
                return self._stall(children)
        return None

    def _death(self, children: Sequence["_Watched"]) -> str | None:
        """Describes how a child has died, or returns None if all are alive.

        After a normal end, a child reports and waits to be killed. So a child that has exited did so abruptly.
        """
        time.sleep(_SECONDS_TO_SETTLE if len(children) > 1 else 0)
        dead = [(child, code) for child in children if (code := child.process.exitcode) is not None]
        for _, code in dead:
            if code < 0 and not system.crash_name(code):
                raise ProcessLost(f"it was ended by {system.signal_name(-code)}")
        for child, code in dead:
            if crash := system.crash_name(code):
                return f"{self._stack(child)}It crashed with {crash}."
            if system.IS_WINDOWS:  # there a killed process has an ordinary exit status
                return (
                    f"{self._stack(child)}The method's process ended with exit status {code}. Unless you ended "
                    "it, look for "
                    "os._exit, or an exit in compiled code."
                )
            return (
                f"The method ended its own process, with exit status {code}. Look for os._exit, or an exit in "
                "compiled code."
            )
        return None

    def _stall(self, children: Sequence["_Watched"]) -> str:
        for child in children:
            child.ask_for_stacks()
        time.sleep(_SECONDS_TO_SETTLE)
        cause = (
            f"The method made no progress for {self.timeout:g} s, and was stopped. If it is only slow, increase "
            "--stall-timeout."
        )
        if len(children) == 1:
            return self._stack(children[0]) + cause
        stacks = "".join(f"Rank {index}:\n{self._stack(child)}" for index, child in enumerate(children))
        return (
            f"{stacks}{cause} Ranks wait for each other for ever if they disagree: in every step, each rank's loss "
            "must depend on a parameter, and all must make the same collective calls."
        )

    def _stack(self, child: "_Watched") -> str:
        dump = child.stacks.read_text(encoding="utf-8", errors="replace")
        if self.log:
            with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
                file.write(dump)
        return _own_frames(dump)


def _own_frames(dump: str) -> str:
    """Formats faulthandler's dump as a traceback, with the method's frames, or the innermost if it has none."""
    threads = [part for part in dump.split("\n\n") if "most recent call first" in part]
    threads = [part for part in threads if f" in {serve_supervisor.__name__}\n" not in part] or [""]
    thread = next((part for part in threads if "Current thread" in part), threads[-1])
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', thread.partition(f" in {attempt.__name__}\n")[0])
    shown = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames[:5]
    return "".join(traceback.format_list([(file, int(line), name, None) for file, line, name in reversed(shown)]))


class _Watched:
    """The supervisor's handle to one child process."""

    def __init__(self, start_method: str, job: Job, index: int) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.connection, connection = context.Pipe()
        descriptor, name = tempfile.mkstemp(prefix="czsl-stacks-")
        os.close(descriptor)
        self.stacks = Path(name)
        self.uses_signals = job.uses_signals
        lifeline, self.lifeline = context.Pipe(duplex=False)
        self.beats = context.RawValue(ctypes.c_uint64)
        arguments = (job, Child(index, connection), self.beats, self.stacks, lifeline, self.lifeline)
        self.process = context.Process(target=child_main, args=arguments)
        with connection, lifeline:
            self.process.start()

    def __enter__(self) -> "_Watched":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def receive(self) -> tuple[str | None, Any]:
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                kind, content = self.connection.recv()
                return kind, content
        return None, None

    def ask_for_stacks(self) -> None:
        with suppress(OSError):
            if self.uses_signals:
                os.kill(self.process.pid, signal.SIGUSR1)
            else:
                self.lifeline.send(None)

    def end(self) -> None:
        if self.uses_signals:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        elif self.process.is_alive():
            system.kill_descendants(self.process.pid)
        self.process.kill()
        self.process.join()
        for closable in (self.process, self.connection, self.lifeline):
            closable.close()
        with suppress(OSError):
            self.stacks.unlink()
