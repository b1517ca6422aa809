"""A pack says what a table says, holds no path, and is refused if its metrics were edited."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from czsl_bench.errors import UserError
from czsl_bench.records.consistency import require_consistent
from czsl_bench.records.scanning import scan
from czsl_bench.records.seed_folder import SeedFolder
from made_up_runs import IMPORTED, put_scored
from support import PLUGIN, ROOT, TOY, invoke, sets, table_rows, train, write

ELSEWHERE = ("--set", "paths.runs=none")


def edited(content, table, key):
    record = json.loads(content)
    record["metrics"][table][key] += 10
    return json.dumps(record)


@pytest.fixture
def pack():
    put_scored("theirs", 0, changes=IMPORTED), put_scored("mine", 0)
    invoke("pack", "theirs", "--output", "theirs.zip")
    shutil.rmtree(next(Path("runs").glob("*/theirs-*")))


@pytest.mark.parametrize(("table", "key"), [("test", "auc@1"), ("val", "hm@3"), ("at_val_bias", "hm_at_val_bias@1")])
def test_a_pack_with_an_edited_metric_is_refused(pack, table, key):
    with zipfile.ZipFile("theirs.zip") as honest, zipfile.ZipFile("claim.zip", "w") as claim:
        for name in honest.namelist():
            content = honest.read(name)
            claim.writestr(name, edited(content, table, key) if name.endswith("result.json") else content)
    for command in (["table", "claim.zip"], ["compare", "mine", "claim.zip"], ["reproduce", "claim.zip"]):
        with pytest.raises(UserError, match=f"claim.zip is refused: the record of seed 0 says that .*{key}"):
            invoke(*command)


def test_compare_takes_a_pack_and_stops_at_an_edited_record(pack):
    assert json.loads(invoke("compare", "mine", "theirs.zip", "--json").stdout)[0]["second"] == "theirs"
    (record,) = Path("runs").rglob("result.json")
    record.write_text(edited(record.read_text(), "test", "auc@1"))
    with pytest.raises(UserError, match="but its own scores give"):
        invoke("compare", "mine", "theirs.zip")


def test_the_records_of_every_release_agree_with_their_scores():
    stored = [
        (x.records[seed], path) for x in scan(ROOT / "tests/released").experiments for seed, path in x.folders.items()
    ]
    assert sum(SeedFolder(path).summary("test").exists() for _, path in stored) >= 3
    for record, path in stored:
        require_consistent(record, SeedFolder(path))


def test_one_headline_has_one_name_in_the_epoch_line_the_table_and_the_readme(own_toy):
    header, *lines = own_toy.read_text().splitlines()
    also = [f"{line},{'green' if ',red,' in line and not line.endswith('train') else ''}" for line in lines]
    write(own_toy, "\n".join([f"{header},also", *also]))
    write("methods/mine.py", PLUGIN)
    said = invoke("train", "--method", "mine", "--dataset", own_toy, *sets(TOY | {"protocol.shots": 2})).stderr
    assert re.search(r"Epoch 2/2: .*val filtered AUC@1 \d", said)
    invoke("pack", "mine", "--output", "mine.zip")
    readme, (row,) = zipfile.ZipFile("mine.zip").read("README.txt").decode(), table_rows()
    assert re.search(rf"test filtered AUC@1 +{row['test_auc_filtered@1']:.1f}\n", readme)
    assert row["protocol"] in readme and "shots: 2" in readme
    assert ("↗ This experiment" in readme) == row["still_improving"]


def test_a_setting_that_holds_a_path_is_not_packed(toy):
    ((folder, record),) = train("compcos", toy)
    for value in ("/home/me/priors.txt", ["a", "~/priors"], {"file": "C:\\Users\\me"}, "--file=/data/me/x"):
        record["settings"]["method"]["priors"] = value
        folder.result.write_text(json.dumps(record))
        with pytest.raises(UserError, match=r"method\.priors holds a path"):
            invoke("pack", folder.path, "--output", "a.zip")
    record["settings"]["method"]["priors"] = [
        "a photo of {attr}/{obj}",
        "https://example.org/a/b",
        "hf:openai/clip",
        "/",
    ]
    folder.result.write_text(json.dumps(record))
    invoke("pack", folder.path, "--output", "a.zip")


def test_a_seed_without_its_model_is_not_packed():
    put_scored("mine", 0)
    with pytest.raises(UserError, match=r"Seed 0 has no model\.safetensors"):
        invoke("pack", "mine", "--output", "mine.zip")


@pytest.mark.parametrize(
    "command", [["predict", "gone.zip", "."], ["reproduce", "gone.zip"], ["compare", "a", "gone.zip"]]
)
def test_a_missing_pack_is_named(command):
    with pytest.raises(UserError, match=r"There is no pack gone\.zip"):
        invoke(*command)


def test_a_full_cache_advises_on_the_cache(pack, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(UserError, match=r"Delete the older packs in .*XDG_CACHE_HOME"):
        invoke("table", "theirs.zip", *ELSEWHERE)
