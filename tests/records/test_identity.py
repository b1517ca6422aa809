"""Which changes create a new experiment, and which do not."""

import json
import random
import shutil
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import create_model

import czsl_bench
from czsl_bench.config import precedence
from czsl_bench.config import settings as settings_module
from czsl_bench.config.settings import Settings
from czsl_bench.markers import AddedLater, SpeedOnly
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from support import PLUGIN, ROOT, TOY, command, invoke, plan, sets, table_rows, train, write


def test_identity_follows_content_and_not_paths(toy, tmp_path):
    def identity(dataset=toy, settings=None, **order):
        return plan("compcos", dataset, settings, **order).identities().pop()

    moved = shutil.copytree(toy.parent, tmp_path / "renamed") / "labels.csv"
    header, *rows = moved.read_text().splitlines()
    write(moved, "\n".join([header, *reversed(rows)]))
    same = [
        identity(),
        identity(moved),
        identity(seeds=4),
        identity(settings={"train.checkpoint_every": 5, "train.workers": 3}),
    ]
    assert len(set(same)) == 1
    (moved.parent / rows[0].split(",")[0]).write_bytes(b"other")
    changes = [
        {"train.lr": 0.5},
        {"method.scale": 3},
        {"protocol.views": 3},
        {"protocol.world": "open"},
        {"protocol.image_size": 40},
    ]
    assert (
        len({same[0], identity(moved), identity(processes=2), *(identity(settings=change) for change in changes)}) == 8
    )


def add_setting(table, monkeypatch, annotation):
    """Gives one of the three tables the key `extra`, as a later release would."""
    if table == "method":
        owner, name = Plugin.read(registry.methods()["compcos"][0]).load(), "Config"
        return monkeypatch.setattr(owner, name, create_model(name, __base__=owner.Config, extra=(annotation, 1)))
    old = getattr(settings_module, table.title())
    grown = create_model(old.__name__, __base__=old, extra=(annotation, 1))
    monkeypatch.setattr(
        precedence, "Settings", create_model("Settings", __base__=Settings, **{table: (grown, grown())})
    )
    monkeypatch.setattr(precedence, "_EVERYWHERE", [*precedence._EVERYWHERE, f"{table}.extra"])


@pytest.mark.parametrize("table", ["protocol", "train", "method"])
def test_a_key_added_later_keeps_old_ids_and_gives_other_values_new_ones(toy, table, monkeypatch):
    train("compcos", toy)
    (old,) = table_rows()
    add_setting(table, monkeypatch, Annotated[int, AddedLater()])
    for settings in ({}, {f"{table}.extra": 1}):
        planned = plan("compcos", toy, settings)
        assert (planned.identities(), planned.experiments[0].pending()) == ({old["id"]}, [])
    for value in (2, 3):
        assert train("compcos", toy, {f"{table}.extra": value})[0][1]["settings"][table]["extra"] == value
    monkeypatch.undo()  # tables need only the records
    rows = czsl_bench.load_results(Path(planned.runs.root))
    assert len(set(rows["id"])) == 3 and old["id"] in set(rows["id"])
    assert len(set(rows["ranking"])) == (3 if table == "protocol" else 1)
    if table != "protocol":
        assert set(rows["name"]) == {f"compcos ({table}.extra={value})" for value in ("default", 2, 3)}


@pytest.mark.parametrize("table", ["protocol", "train", "method"])
def test_a_speed_only_key_never_changes_the_id(toy, table, monkeypatch):
    before = plan("compcos", toy).identities()
    add_setting(table, monkeypatch, Annotated[int, SpeedOnly()])
    assert plan("compcos", toy, {f"{table}.extra": 7}).identities() == before


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({}, {"train.backbone_lr": 0.5}),
        ({"train.schedule": "cosine"}, {"train.lr_milestones": [1], "train.lr_factor": 0.5}),
        ({}, {"train.lr_milestones": [2, 9], "train.lr_factor": 0.5}),
        ({"train.eval_every": 2}, {"train.eval_every": 7}),
        ({}, {"train.ema_warmup": False, "train.compile_backend": "eager"}),
    ],
)
def test_a_setting_without_effect_does_not_change_the_id(toy, settings, idle):
    ((folder, plain),) = train("compcos", toy, settings)
    ((other, record),) = train("compcos", toy, settings | idle | {"paths.runs": "other"})
    assert (other.path.parent.name, record["val_curve"]) == (folder.path.parent.name, plain["val_curve"])


def test_the_same_settings_change_the_id_where_they_have_an_effect(toy):
    acting = {"protocol.finetune": True, "protocol.views": 0, "train.compile": True, "train.lr_milestones": [1]}
    changes = [{}, {"train.backbone_lr": 0.5}, {"train.lr_factor": 0.5}, {"train.compile_backend": "eager"}]
    assert len({plan("compcos", toy, acting | change).identities().pop() for change in changes}) == 4


DECLARES = """from pathlib import Path
import os
{source}
    class Config(Method.Config):
        side: Path = {default}
        scale: float = 1

    def start_epoch(self, epoch):
        self.log("read", float(self.config.side.read_text()) + len(os.listdir("notes")))
"""


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("seed", range(4))
def test_ids_depend_on_declared_inputs_alone(toy, tmp_path, monkeypatch, seed):
    """Edits and commands in any order, in two folders."""
    chance, ids = random.Random(seed), {}
    for _ in range(14):
        (folder := tmp_path / chance.choice(["here", "over there"])).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        declared = width, side, scale = tuple(chance.choice(values) for values in ((8, 16), (1, 2), (1, 3)))
        source = DECLARES.format(
            source=PLUGIN.replace("16", str(width)), default='Path(__file__).with_name("side.txt")'
        )
        write("methods/mine.py", chance.choice(["", "# a comment\n"]) + source), write("notes/a", "")
        name = chance.choice(["methods/side.txt", "elsewhere.txt", str(folder / "far/away.txt")])
        write(name, str(side)), write(f"unread-{chance.random()}", "")
        settings = {"method.scale": scale, "train.epochs": 1, "train.workers": chance.randrange(3)}
        settings |= {} if name == "methods/side.txt" else {"method.side": name}
        before = files_in("runs")
        (identity,) = plan("mine", toy, settings).identities()
        assert ids.setdefault(declared, identity) == identity and files_in("runs") == before
        match chance.choice(["train", "train", "remove", "nothing"]):
            case "train":
                ((_, record),) = train("mine", toy, settings)
                assert record["val_curve"][0]["logged"]["read"] == side + 1 and str(tmp_path) not in json.dumps(record)
            case "remove" if any(Path("runs").glob(f"*/*{identity}")):
                invoke("remove", identity, "--yes")
    assert len(set(ids.values())) == len(ids)


def test_a_dry_run_leaves_the_runs_folder_byte_for_byte(toy):
    shutil.copytree(ROOT / "tests" / "released" / "format-2", ".", dirs_exist_ok=True)
    before = files_in("runs")
    settings = TOY | {"protocol.words": "words.txt"}
    command("run", "--method", "compcos,sum", "--dataset", toy, "--seeds", 2, "--dry-run", *sets(settings))
    assert files_in("runs") == before
