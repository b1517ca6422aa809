"""The command doctor."""

import itertools
import json
import sys
import textwrap
from typing import Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import printable


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for example for a bug report.")
@options.settings(*options.PATHS)
def doctor(as_json: bool, overrides: dict[str, Any]) -> None:
    """Check this machine, and train a tiny model on each device."""
    from czsl_bench.doctor.downloads import data_findings
    from czsl_bench.doctor.machine import machine_findings
    from czsl_bench.doctor.tiny_seed import seed_findings

    paths = options.paths(overrides)
    findings = []
    for finding in itertools.chain(machine_findings(paths), data_findings(paths), seed_findings()):
        findings.append(finding)
        if not as_json:
            verdict = "FAIL" if finding.fault else "note" if finding.cure else "ok"
            click.echo(printable(f"{verdict:4}  {finding.subject}: {finding.found}"))
            if finding.cure:
                click.echo(textwrap.indent(printable(finding.cure), " " * 8))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=1))
    sys.exit(1 if any(finding.fault for finding in findings) else 0)
