"""Runs benchmarks: `python -m benchmarks LABELS.csv [SECTION...]` or `python -m benchmarks gpu [SECTION...]`."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import card, coverage, gpu, guards, large_inputs, limits, one_core, probe, prompts, startup, sweeps
from czsl_bench.system import HUGE_PAGES


def main():
    # Restart with the huge pages that a trial has, so that the baselines also benefit.
    if HUGE_PAGES[0] not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | dict([HUGE_PAGES]))
    everything = [one_core.epochs, one_core.steps, one_core.metrics, one_core.bank, guards.guards, guards.saved_model]
    everything += [sweeps.five_seeds, sweeps.two_trials, sweeps.scaling, sweeps.overhead, startup.startup]
    everything += [limits.tables, limits.labels, limits.open_world, limits.thresholds, limits.filtered, limits.paper]
    everything += [large_inputs.first_step, large_inputs.large_embeddings]
    everything += [coverage.coverage, card.card, probe.probe, probe.troika_probe]
    everything += [prompts.csp_step, prompts.troika_step, prompts.troika_memory, prompts.banked_blocks]
    parser = argparse.ArgumentParser(description="Measures what docs/reference/speed.md and gpu.md report.")
    parser.add_argument("photos", help="a labels CSV; or 'gpu' for the GPU benchmarks, which need no data")
    names = [", ".join(section.__name__ for section in group) for group in (everything, gpu.SECTIONS)]
    parser.add_argument("sections", nargs="*", help="by default all: {}; after 'gpu': {}".format(*names))
    arguments = parser.parse_args()
    sections = {section.__name__: section for section in (gpu.SECTIONS if arguments.photos == "gpu" else everything)}
    if unknown := set(arguments.sections) - sections.keys():
        parser.error(f"there is no section {unknown.pop()}")
    chosen = [sections[name] for name in arguments.sections or sections]
    photos = Path(arguments.photos).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if arguments.photos == "gpu":
            gpu.run(chosen)
        else:
            for section in chosen:
                section(str(photos))


if __name__ == "__main__":
    main()
