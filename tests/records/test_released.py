"""What earlier releases stored still opens, and counts as done."""

import json
import shutil
from pathlib import Path

import pytest

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.experiments.job import Job
from czsl_bench.launch.jobs import run_seed
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.records.formats import Record
from czsl_bench.records.identity import declared
from czsl_bench.records.io import read_run
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.banking import fill_banks
from support import ROOT, invoke, plan, records, table_rows, train, write

RELEASED = ROOT / "tests" / "released"
FORMATS = [f"format-{number}" for number in (1, 2, 3, 4)]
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
    run_seed(Job(item.experiment, 1, item.folders[1]), TrialResources())
    assert records()["compcos", 1]["resumed"] == [1]


def test_an_average_that_did_not_warm_up_is_not_done_but_is_reproduced(toy):
    shutil.copytree(RELEASED / "format-2", ".", dirs_exist_ok=True)
    assert plan("compcos", toy, WORDS).experiments[0].pending() == [0]
    found = json.loads(invoke("reproduce", "compcos", "--data", toy, "--json").stdout)
    then, now = (found["seeds"][0][when]["test"] for when in ("then", "now"))
    assert {key: now[key] for key in then} == pytest.approx(then)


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
    run = sample.model_copy(update={"method": method, **declared(settings, plugin, sample.content)})
    assert run.identity() == released_id


def test_the_names_and_the_pack_of_format_4_still_work():
    shutil.copytree(RELEASED / "format-4", ".", dirs_exist_ok=True)
    for wanted in ("sample", "pack.zip"):
        verdict = json.loads(invoke("verify", wanted, "--json").stdout)
        assert [each["level"] for each in verdict["experiments"]] == ["metrics"]


def test_every_stored_experiment_keeps_the_id_of_its_folder():
    for path in [*(ROOT / "leaderboards").rglob("result.json"), *(RELEASED / "photos").rglob("result.json")]:
        assert path.parents[1].name.endswith(read_run(Record, path).identity())


SWEEP = RELEASED / "format-3-sweep"
ON_CLIP = WORDS | {"protocol.backbone": "hf:clip"}


@pytest.fixture
def released_sweep(own_toy):
    """Version 0.2.0 stored a plugin, its rescored copy, a second stage, and CSP on a tiny CLIP with a checkpoint."""
    pytest.importorskip("transformers")
    shutil.copytree(SWEEP, ".", dirs_exist_ok=True)
    return own_toy


def test_each_method_resolves_to_its_released_id(released_sweep):
    released = json.loads((SWEEP / "ids.json").read_text())
    planned = plan(",".join(released), released_sweep, WORDS).experiments
    assert {item.entry.name: item.experiment.run.identity() for item in planned} == released


def test_a_released_sweep_counts_as_done_resumes_and_gives_the_same_results_afresh(released_sweep):
    toy, table = released_sweep, json.loads((SWEEP / "table.json").read_text())
    stages = WORDS | {"methods.second.train.init_from": "first"}

    def as_released(rows):
        by_name = {(row["method"], row["rescored"]): row for row in rows}
        found = [{key: by_name[row["method"], row["rescored"]][key] for key in row} for row in table]
        return [row | {"id": ""} for row in found] == [pytest.approx(row | {"id": ""}) for row in table]

    assert as_released(table_rows()) and {row["id"] for row in table_rows()} == {row["id"] for row in table}
    plans = [plan("first", toy, WORDS, rescore=True), plan("first,second", toy, stages), plan("csp", toy, ON_CLIP)]
    assert not any(item.pending() for each in plans for item in each.experiments)
    assert set().union(*(each.identities() for each in plans)) == {row["id"] for row in table}

    resumed = train("csp", toy, ON_CLIP, seeds=2)[1][1]
    unbroken = json.loads((SWEEP / "unbroken.json").read_text())
    assert resumed["resumed"] == [1] and {key: resumed["metrics"]["test"][key] for key in unbroken} == pytest.approx(
        unbroken
    )
    train("zero-shot", toy, ON_CLIP)
    on_clip = [row for row in table_rows() if row["method"] in ("csp", "zero-shot")]
    assert sorted(row["n"] for row in on_clip) == [1, 2] and len({row["ranking"] for row in on_clip}) == 1

    shutil.rmtree("runs")
    train("first,second", toy, stages), train("csp", toy, ON_CLIP), invoke("rescore", "first")
    assert as_released(table_rows())


def test_a_released_experiment_counts_for_a_copy_of_its_clip_but_not_for_another_model(released_sweep):
    shutil.copytree("clip", "copy"), shutil.copytree("clip", "other")
    write("other/config.json", Path("clip/config.json").read_text().replace("quick_gelu", "relu"))
    for folder, pending in (("copy", []), ("other", [0])):
        planned = plan("csp", released_sweep, WORDS | {"protocol.backbone": f"hf:{folder}"})
        assert planned.experiments[0].pending() == pending


def test_a_released_rapr_is_outdated_and_its_model_still_scores(toy, clip):
    ((folder, record),) = train("rapr", toy, clip | {"train.epochs": 1})
    write(folder.result, json.dumps(record | {"format": 3, "method_version": 2}))
    assert read_run(Record, folder.result).marks.outdated
    assert "red" in invoke("predict", folder.path, toy.parent / "images/red dog/0.png", "--top", 16).stdout
