"""The process that does the work of `czsl_bench.run`.

It reads one request from standard input, and exits if its parent process exits.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from czsl_bench.console import show_messages
from czsl_bench.errors import UserError
from czsl_bench.launch.encoding import use_utf8_output
from czsl_bench.launch.signals import guarded
from czsl_bench.sweeps.progress import ProgressDisplay


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def main() -> None:
    use_utf8_output()
    request = json.loads(sys.stdin.readline())
    answer: dict[str, Any] = {}
    # On Windows, loading a library blocks for as long as another thread reads standard input itself.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()

    def work() -> None:
        from czsl_bench.launch.resources import ResourceOptions
        from czsl_bench.sweeps.runner import run_sweep, sweep_plan

        spec = request["spec"]
        spec["suite"] = spec["suite"] and Path(spec["suite"])
        options = ResourceOptions(spec["processes"], **request["resource_options"])
        with sweep_plan(options, **spec) as plan, ProgressDisplay() as display:
            unfinished = run_sweep(plan, options, display)
        if unfinished or plan.refused:
            raise UserError("\n".join([*plan.refused, *(f"{title} failed." for title in unfinished)]))
        answer.update(runs=str(plan.runs.root), identities=sorted(plan.identities()))

    show_messages()
    guarded(work, lambda message: answer.update(error=message.removeprefix("Error: ")))
    Path(request["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
