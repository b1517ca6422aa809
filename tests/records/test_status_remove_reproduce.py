"""The commands `status`, `remove` and `reproduce`."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from czsl_bench.cli.main import cli
from czsl_bench.errors import UserError
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.sweeps.runner import announce
from support import PLUGIN, TOY, command, invoke, plan, records, sets, train, write

SHORT = {**TOY, "train.epochs": 1}


def announced(method, toy, settings=None, **order):
    whole = plan(method, toy, {**SHORT, **(settings or {})}, **order)
    for item in whole.experiments:
        announce(whole, item)
    return whole.experiments


def test_status_shows_variants_and_what_sets_experiments_apart(toy):
    suite = write("suite.toml", "[variants.narrow]\nmethod.hidden = 8\n[variants.wide]\nmethod.hidden = 9\n")
    announced("compcos", toy, suite=suite), announced("tmn", toy)
    announced("compcos", toy, {"method.hidden": 8, "protocol.world": "open"})
    assert {
        (seed["method"], seed["variant"], seed["differences"]) for seed in json.loads(invoke("status", "--json").stdout)
    } == {
        ("compcos", "narrow", "protocol.world=closed, method.hidden=8"),
        ("compcos", "wide", "protocol.world=closed, method.hidden=9"),
        ("compcos", None, "protocol.world=open, method.hidden=8"),
        ("tmn", None, ""),
    }
    shown = invoke("status").stdout
    assert "compcos (wide)" in shown and "protocol.world=open, method.hidden=8" in shown


def test_status_writes_nothing(toy, monkeypatch):
    (item,) = announced("compcos", toy, seeds=2)
    for folder in item.folders:
        write(folder.checkpoint, ""), write(folder.path / "lock", "")

    def read_only(path, flags, *_, real=os.open, **keywords):  # modes would not stop root
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system", path)
        return real(path, flags, *_, **keywords)

    with item.folders[1].lock(), monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        assert [seed["state"] for seed in json.loads(invoke("status", "--json").stdout)] == ["interrupted", "running"]


def test_remove_asks_and_takes_only_what_was_named(toy):
    (first, _), (second, _) = train("compcos", toy, SHORT, seeds=2)
    (other,) = announced("compcos", toy, {"train.lr": 0.5})
    row = first.path.parent
    with pytest.raises(UserError, match=r"(?s)several experiments.*train\.lr=0\.5"):
        invoke("remove", "compcos", "--yes")
    with pytest.raises(UserError, match="give --yes"):
        invoke("remove", row)
    declined = CliRunner().invoke(cli, ["remove", str(row)], input="n\n")
    assert declined.exit_code == 1 and "2 finished seeds" in declined.stderr
    with second.lock(), pytest.raises(UserError, match="is being trained"):
        invoke("remove", row, "--yes")
    with pytest.raises(UserError, match="no seed 7"):
        invoke("remove", row, "--seed", 7, "--yes")
    assert len(records()) == 2

    write("notes/mine.txt", "kept"), shutil.copy(first.result, "notes")
    invoke("remove", "notes", "--yes")
    assert os.listdir("notes") == ["mine.txt"]
    invoke("remove", second.path, "--yes")
    assert set(records()) == {("compcos", 0)} and not second.path.exists()
    assert CliRunner().invoke(cli, ["remove", row.name[-12:-6]], input="y\n").exit_code == 0
    assert list(row.parent.iterdir()) == [other.folders[0].path.parent]
    invoke("remove", "compcos", "--yes")  # an experiment with no finished seed
    assert list(row.parent.iterdir()) == []


@pytest.mark.parametrize("named", ["seed-0.bak", "seed-7", "seed-0.bak/result.json", "seed-0/copy.json"])
def test_remove_leaves_the_seed_whose_copy_was_named(toy, named):
    ((folder, _),) = train("compcos", toy, SHORT)
    row, before = folder.path.parent, everything_in("runs")
    if named.startswith("seed-0/"):
        copy = shutil.copy(folder.result, row / named)
    else:
        copy = shutil.copytree(folder.path, row / named.partition("/")[0])
    assert invoke("remove", row / named, "--yes").stdout.splitlines()[1:] == [f"  {copy}"]
    assert everything_in("runs") == before


@pytest.mark.parametrize("linked", ["theirs", "theirs/toy", "theirs/toy/*", "theirs/toy/*/seed-0"])
def test_remove_follows_no_link(toy, linked):
    ((folder, _),) = train("compcos", toy, SHORT)
    before = everything_in(shutil.copytree("runs", "theirs"))
    target = next(Path().glob(linked))
    (link := Path("runs", "colleague", target.name)).parent.mkdir()
    link.symlink_to(target.absolute())
    invoke("remove", "compcos", "--yes")
    assert not folder.path.exists() and everything_in("theirs") == before
    if link.is_symlink():
        with pytest.raises(UserError, match="follows no link"):
            invoke("remove", "compcos", "--yes")
    assert everything_in("theirs") == before


def test_a_runs_folder_may_itself_be_a_link(toy):
    Path("scratch").mkdir(), Path("runs").symlink_to("scratch")
    train("compcos", toy, SHORT)
    invoke("remove", "compcos", "--yes")
    assert records("scratch") == {}


@pytest.mark.parametrize(
    "words", [["export", "--output", "a.npz"], ["predict", "."], ["rescore"], ["inspect"], ["reproduce"], ["remove"]]
)
def test_run_has_one_meaning_for_all_commands(toy, words):
    (first, _), _ = train("compcos", toy, SHORT, seeds=2)
    with pytest.raises(UserError, match="is seed 0, not 1"):
        invoke(words[0], first.path, *words[1:], "--seed", 1)
    with pytest.raises(UserError, match=r"no run .* on other"):
        invoke(words[0], first.path, *words[1:], "--dataset", "other")
    with pytest.raises(UserError, match="is one seed"):
        invoke("compare", first.path, "all")


def reproduced(*arguments):
    found = json.loads(invoke("reproduce", *arguments, "--json").stdout)
    gaps = [abs(gap) for seed in found["seeds"] for gap in seed["difference"].values()]
    return {topic: text for topic, text in found["differences"].items() if text}, max(gaps, default=None)


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_reproduce_trains_from_the_kept_source_and_leaves_the_original(own_toy):
    write("methods/mine/__init__.py", PLUGIN.replace("16", "int(open(__path__[0] + '/width').read())"))
    write("methods/mine/width", "16")
    invoke("train", "--method", "mine", "--dataset", own_toy, "--seed", 1, *sets({**SHORT, "train.lr": 0.02}))
    row = shutil.copytree(next(Path("runs/toy").iterdir()), "from a colleague")
    before = everything_in(row)
    write("methods/mine/width", "2"), write("bench.toml", "train.lr = 1e-9\ntrain.clip_norm = 1e-9")
    assert "Every metric of 1 seed is the same." in invoke("reproduce", row, "--output", "again").stdout
    assert records("again")["mine", 1]["val_curve"] == records()["mine", 1]["val_curve"]
    assert [path.name for path in Path("again/toy").iterdir()] == [path.name for path in Path("runs/toy").iterdir()]
    differences, gap = reproduced(row, "--method-file", "methods/mine")
    assert list(differences) == ["source"] and gap > 0
    assert everything_in(row) == before and len(records()) == 1
    with pytest.raises(UserError, match="a folder of its own"):
        invoke("reproduce", "mine", "--output", "runs/again")


def test_reproduce_from_a_record_alone_says_what_differs(own_toy):
    ((folder, record),) = train("compcos", own_toy, SHORT)
    write("alone.json", json.dumps(record))
    shutil.rmtree("runs")
    moved = own_toy.parent.rename("moved")
    with pytest.raises(UserError, match="to --data"):
        invoke("reproduce", "alone.json")
    assert reproduced("alone.json", "--data", moved) == ({}, 0)
    record["versions"]["torch"], record["method_version"] = "1.0", 0
    record["content"] |= {"backbone": "0" * 16, "words": "0" * 16}
    write("alone.json", json.dumps(record))
    write(moved / "labels.csv", (moved / "labels.csv").read_text().rsplit("images", 1)[0])
    differences, gap = reproduced("alone.json", "--data", moved, "--dry-run", "--set", "train.epochs=3")
    assert list(differences) == ["data", "weights", "words", "source", "settings", "libraries"] and gap is None
    assert (
        differences["libraries"].startswith("torch was 1.0, is 2.")
        and differences["settings"] == "train.epochs was 1, is 3"
    )
    assert not SeedFolder(folder.path).result.exists()


def test_a_dry_run_runs_none_of_the_experiments_code(toy):
    write("methods/theirs.py", PLUGIN + "open('ran', 'w').close()\n")
    command("train", "--method", "theirs", "--dataset", toy, *sets(SHORT))
    Path("ran").unlink()
    for _ in ("with the plugin at hand", "with the row's copy alone"):
        assert reproduced("theirs", "--dry-run") == ({}, None) and not Path("ran").exists()
        Path("methods/theirs.py").unlink(missing_ok=True)
