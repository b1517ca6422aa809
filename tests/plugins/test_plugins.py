import json
import re

import pytest

from czsl_bench.errors import UserError
from czsl_bench.plugins import registry
from support import PLUGIN, SEVEN, check_faults, invoke, plan, train, write


@pytest.mark.parametrize("way", ["path", "folder", "package"])
def test_a_small_plugin_passes_check_trains_and_is_in_the_table(toy, way, tmp_path, monkeypatch):
    assert len(PLUGIN.splitlines()) <= 25
    write({"path": "elsewhere/mine.py", "folder": "methods/mine.py", "package": "site/their_lab/mine.py"}[way], PLUGIN)
    if way == "package":
        write("site/their_lab/__init__.py", "")
        write("site/lab-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lab\nVersion: 1\n")
        write("site/lab-1.dist-info/entry_points.txt", "[czsl_bench.methods]\nmine = their_lab.mine:Sum\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
    name = "elsewhere/mine.py" if way == "path" else "mine"
    assert check_faults(name) == {}
    train(name, toy)
    assert [(row["method"], row["n"]) for row in json.loads(invoke("table", "--format", "json").stdout)] == [
        ("mine", 1)
    ]
    write(
        "site/their_lab/helper.py" if way == "package" else registry.method_entries(name)[0].path,
        PLUGIN + "EDITED = 1\n",
    )
    assert plan(name, toy).experiments[0].pending() == [0]


def test_new_writes_a_working_method_and_overwrites_nothing():
    invoke("new", "my-idea")
    assert check_faults("my-idea") == {}
    for name, message in (("my-idea", "already"), ("oadis", "already"), ("../x", "cannot name")):
        with pytest.raises(UserError, match=message):
            invoke("new", name)


def test_two_plugins_of_one_name_are_both_named(toy):
    write("a/same.py", PLUGIN), write("b/same.py", PLUGIN)
    with pytest.raises(UserError, match=r"a/same\.py and .*b/same\.py"):
        plan("a/same.py,b/same.py", toy)


@pytest.mark.parametrize(
    ("source", "message"),
    [("def (", "SyntaxError"), ("x = 1\n1 / 0", "line 2"), ("x = 1", "must define one"), ("exit()", "SystemExit")],
)
def test_a_broken_plugin_breaks_only_itself(toy, source, message, caplog):
    caplog.set_level("INFO", "czsl_bench")
    write("methods/broken.py", source)
    planned = plan("all", toy)
    assert (
        {each.entry.name for each in planned.experiments} >= set(SEVEN)
        and message in planned.refused[0]
        and "czsl_bench/plugins/" not in planned.refused[0]
    )
    assert re.search("Skipped .*coop, csp, .*zero-shot: each needs a backbone with a text side", caplog.text)
