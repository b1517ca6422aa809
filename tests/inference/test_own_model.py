"""The example's model gets the same metrics from the function, from an import and through its adapter."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from czsl_bench.config.settings import Paths
from czsl_bench.verification.verifying import verify
from support import ROOT, invoke, records, table_rows, write

SMALL = '[protocol]\nbackbone = "tiny"\nwords = "random"\nimage_size = 32\nviews = 2\n'


def test_the_three_routes_of_the_page_agree(toy, monkeypatch):
    shutil.copytree(ROOT / "examples/port", ".", dirs_exist_ok=True)
    write("bench.toml", SMALL)
    monkeypatch.syspath_prepend(".")
    try:
        by_function = runpy.run_path("own_loop.py")["main"](str(toy), 3)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "methods"]:
            del sys.modules[name]
    page = (ROOT / "docs/guides/own-model.md").read_text("utf-8").replace("\\\n", "")
    lines = re.findall(r"^czsl-bench ((?:import|train) .*--dataset shapes.*)$", page, re.MULTILINE)
    for line in lines:
        invoke(*(toy if word == "shapes" else word for word in shlex.split(line)))
    imported, adapted = records()["my-model", 0], records()["ported", 0]
    assert 0 < by_function["auc_exact@5"] < 100
    assert by_function == imported["metrics"]["test"] and adapted["metrics"]["test"] == pytest.approx(by_function)
    assert all(adapted["metrics"][table] == pytest.approx(values) for table, values in imported["metrics"].items())
    marks = {row["method"]: (row["imported"], row["trained_elsewhere"]) for row in table_rows()}
    assert marks == {"my-model": (True, False), "ported": (False, True)}

    invoke("pack", "ported", "my-model", "--output", "both.zip")
    for name in ("runs", "methods"):
        shutil.rmtree(name)
    shutil.move("checkpoint.pt", "elsewhere.pt")
    verdict = json.loads(invoke("verify", "both.zip", "--data", toy, "--trust-source", "--json").stdout)
    assert {each["method"]: each["level"] for each in verdict["experiments"]} == {
        "my-model": "split",
        "ported": "scores",
    }

    shutil.unpack_archive("both.zip", "opened")
    checkpoint = write(next(Path("opened").rglob("checkpoint.pt")), "another checkpoint")
    checks = verify(str(checkpoint.parents[2]), Paths()).all_checks
    assert [check.name for check in checks if check.status == "failed"] == ["source"]
