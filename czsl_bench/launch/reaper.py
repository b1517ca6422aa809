"""Ends the processes that a killed driver leaves behind. Ray's agents would otherwise run on for a minute."""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.3


@contextmanager
def watching(scratch: str) -> Iterator[None]:
    """Kills this process's descendants and deletes `scratch` when the block ends, even if this process is killed."""
    command = [sys.executable, "-m", __name__, str(os.getpid()), scratch]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


def _reap(driver: psutil.Process, scratch: str) -> None:
    family: set[psutil.Process] = set()  # psutil distinguishes a process from a later one with the same id
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        with suppress(psutil.Error):
            family = {process for process in family if process.is_running()} | set(driver.children(recursive=True))
    for process in family - {psutil.Process()}:
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                member.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(psutil.Process(int(sys.argv[1])), sys.argv[2])
