import json
import re

import pytest

from czsl_bench import registry
from czsl_bench.config import Config
from czsl_bench.errors import UserError
from czsl_bench.training import conformance
from support import PLUGIN, ROOT, invoke, plan, train, write


def faults(name):
    return {
        finding.name: finding.fault
        for finding in conformance.check(registry.method_entries(name)[0], Config.load())
        if finding.fault
    }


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
    assert faults(name) == {}
    train(name, toy)
    assert [(row["method"], row["n"]) for row in json.loads(invoke("table", "--format", "json").stdout)] == [
        ("mine", 1)
    ]
    write(
        "site/their_lab/helper.py" if way == "package" else registry.method_entries(name)[0].path, PLUGIN + "# edited\n"
    )
    assert plan(name, toy).items[0].pending() == [0]


def test_new_writes_a_working_method_and_overwrites_nothing():
    invoke("new", "my-idea")
    assert faults("my-idea") == {}
    for name, message in (("my-idea", "already"), ("oadis", "already"), ("../x", "cannot name")):
        with pytest.raises(UserError, match=message):
            invoke("new", name)


def test_the_example_in_the_docs(toy):
    page = (ROOT / "docs" / "add-a-method.md").read_text()
    write("methods/additive.py", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    write("methods/additive.toml", re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert faults("additive") == {}
    assert train("additive", toy)[0][1]["settings"]["method"]["scale"] == 10


def test_two_plugins_of_one_name_are_both_named(toy):
    write("methods/oadis.py", PLUGIN)
    with pytest.raises(UserError, match=r"czsl_methods/oadis\.py and .*/methods/oadis\.py"):
        plan("oadis", toy)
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
        len(planned.items) == 7 and message in planned.refused[0] and "czsl_bench/plugins.py" not in planned.refused[0]
    )
    assert "no text side: coop, csp, zero-shot" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "check", "advice"),
    [
        ("return self.image(x)", "return self.image(x)[1:]", "shapes", "a row for each"),
        ("return self.image(x)", "return self.imgae(x)", "shapes", 'mine.py", line 16'),
        ("batch.pair)}", "batch.pair) / 0}", "finite losses", "'ce'"),
        ("batch.pair)}", "batch.pair, reduction='none')}", "finite losses", "take its mean"),
        (
            "self.image = ",
            "self.spare = nn.Linear(1, 1); self.image = ",
            "every parameter gets a gradient",
            "spare.weight",
        ),
        ("entropy(scores", "entropy(-scores", "overfits one batch", "signs"),
        ("self.image(x)", "self.image(x - x.mean(0))", "scores do not depend on batch, block or order", "other images"),
        (
            "self.image(x)",
            "F.dropout(self.image(x), 0.1)",
            "scores do not depend on batch, block or order",
            "self.training",
        ),
        (
            "self.objs[pairs[:, 1]]",
            "self.objs[pairs[:, 1]] / len(pairs)",
            "scores do not depend on batch, block or order",
            "other pairs",
        ),
        (
            "nn.Parameter(torch.randn(len(task.objs), 16) / 10)",
            "torch.randn(len(task.objs), 16)",
            "a checkpoint's round trip",
            "buffer",
        ),
        ("16) / 10", "16) * __import__('random').SystemRandom().random()", "the same figures twice", "batch.uniform"),
    ],
)
def test_check_finds_each_kind_of_fault(old, new, check, advice):
    write("methods/mine.py", PLUGIN.replace(old, new))
    assert advice in faults("mine")[check]


def test_the_harness_names_no_method_and_methods_use_only_the_public_api():
    for path in (ROOT / "czsl_bench").rglob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
        assert not re.search("oadis|compcos|graphemb|symnet|czsl_methods", code, re.IGNORECASE), path
    for path in (ROOT / "methods" / "czsl_methods").glob("*.py"):
        assert set(re.findall(r"(?:from|import) (czsl_bench\S*)", path.read_text())) <= {
            "czsl_bench.api",
            "czsl_bench.layers",
        }
