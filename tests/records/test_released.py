"""What earlier releases stored still opens, and counts as done."""

import json
import shutil
from pathlib import Path

import pytest

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.launch.jobs import SeedJob, run_seed
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import Record
from czsl_bench.records.identity import declared
from czsl_bench.records.io import read_run
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.banking import fill_banks
from support import ROOT, invoke, plan, records, table_rows

RELEASED = ROOT / "tests" / "released"
FORMATS = [f"format-{number}" for number in (1, 2, 3)]
WORDS = {"protocol.words": "words.txt"}
AS_THEN = {"format-2": {"train.ema_warmup": False}}


@pytest.mark.parametrize("name", FORMATS)
def test_files_of_every_format_still_open(toy, name):
    """tests/released holds a finished seed and an interrupted one, as each format wrote them."""
    shutil.copytree(RELEASED / name, ".", dirs_exist_ok=True)
    assert [row["n"] for row in table_rows() if row["method"] == "compcos"] == [1]
    assert "red" in invoke("predict", "compcos", toy.parent / "images/red dog/0.png", "--top", 16).stdout
    planned = plan("compcos", toy, WORDS | AS_THEN.get(name, {}), seeds=2)
    (item,) = planned.experiments
    assert item.pending() == [1]  # the identity of a run is part of the format
    fill_banks(planned.workspace, [item.experiment], lambda *_: None)
    item.folders[1].path.mkdir(parents=True)
    shutil.copy(Path("checkpoint.safetensors"), item.folders[1].checkpoint)
    run_seed(item.experiment, SeedJob(1, item.folders[1]), TrialResources())
    assert records()["compcos", 1]["resumed"] == [1]


def test_an_average_that_did_not_warm_up_is_not_done_but_is_reproduced(toy):
    shutil.copytree(RELEASED / "format-2", ".", dirs_exist_ok=True)
    assert plan("compcos", toy, WORDS).experiments[0].pending() == [0]
    found = json.loads(invoke("reproduce", "compcos", "--data", toy, "--json").stdout)
    assert found["seeds"][0]["now"]["test"] == pytest.approx(found["seeds"][0]["then"]["test"])


def test_a_folder_method_and_a_tuning_of_format_2_still_count(toy):
    shutil.copytree(RELEASED / "format-2", ".", dirs_exist_ok=True)
    assert plan("sum", toy, WORDS, seeds=2).experiments[0].pending() == [1]
    run = plan("compcos", toy, WORDS, tuned=True).experiments[0].experiment.run
    assert (run.settings.train["lr"], run.marks.tuned.trials, run.marks.tuned.origin) == (0.25, 2, None)


@pytest.mark.parametrize(
    ("method", "released_id"), json.loads((RELEASED / FORMATS[-1] / "ids.json").read_text()).items()
)
def test_no_new_setting_has_changed_a_released_id(method, released_id):
    """ids.json has the id of each method's `shapes` preset, in CompCos' sample record."""
    (entry,) = registry.methods()[method]
    plugin, sample = Plugin.read(entry), read_run(Record, next((RELEASED / FORMATS[-1]).rglob("result.json")))
    settings = UserSettings.load().resolve(
        method, registry.method_card(entry), plugin.load().Config, "shapes", DatasetCard()
    )
    assert (
        sample.model_copy(update={"method": method, **declared(settings, plugin, sample.content)}).identity()
        == released_id
    )


def test_every_stored_row_keeps_the_id_of_its_folder():
    for path in [*(ROOT / "leaderboards").rglob("result.json"), *(RELEASED / "photos").rglob("result.json")]:
        assert path.parents[1].name.endswith(read_run(Record, path).identity())
