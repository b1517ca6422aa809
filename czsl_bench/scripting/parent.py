"""The caller's side of `czsl_bench.run`.

The sweep has a process of its own, so that the caller's Ray, signal handlers and torch settings are left alone.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from czsl_bench.errors import UserError


def listed_names(given: Any) -> list[str]:
    """Returns one name or path, or several, as a list of strings."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    items = list(given) if several else [given]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise UserError(_not_a_name(item))
    return [os.fspath(item) for item in items]


def _not_a_name(item: object) -> str:
    kind = item if isinstance(item, type) else type(item)
    given = f"the class {kind.__name__}" if item is kind else f"an object of the class {kind.__name__}"
    return (
        f"czsl_bench.run takes names and paths, but it was given {given}. A method must be in a file, because its "
        "source is hashed into the experiment's id and stored with its results. Put the class and its imports into "
        "methods/mine.py (in a notebook, make the folder and start the cell with `%%writefile methods/mine.py`), and "
        'pass "mine". A dataset is a name, a folder or a labels CSV.'
    )


def sweep_in_child(spec: Mapping[str, Any], resource_options: Mapping[str, Any]) -> dict[str, Any]:
    """Runs a sweep in scripting/child.py, and returns its runs folder and the ids of its experiments."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answer.json")
        request = json.dumps({"spec": spec, "resource_options": resource_options, "answer": path}, default=_plain)
        status = _run_child(request)
        if not path.exists():
            raise RuntimeError(f"The sweep ended abruptly, with status {status}.")
        answer: dict[str, Any] = json.loads(path.read_bytes())
    if "error" in answer:
        raise UserError(answer["error"])
    return answer


def _run_child(request: str) -> int:
    # A notebook shows only what is written to its own sys.stderr, so there the child's messages are passed on.
    is_relayed = sys.stderr is not sys.__stderr__
    with subprocess.Popen(
        [sys.executable, "-m", "czsl_bench.scripting.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if is_relayed else None,
        stderr=subprocess.STDOUT if is_relayed else None,
        env={**os.environ, "TTY_COMPATIBLE": "0"} if is_relayed else None,  # rich then writes plain lines
        encoding="utf-8",
        errors="replace",
    ) as child:
        print(request, file=child.stdin, flush=True)
        for line in child.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
        return child.wait()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)
