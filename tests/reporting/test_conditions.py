"""Experiments that differ in any one condition never look alike, and none is dropped."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import czsl_bench
from czsl_bench.records.scanning import scan
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.layout.builder import Layout
from czsl_bench.reporting.leaderboard import Leaderboard
from czsl_bench.reporting.pack_readme import pack_readme
from czsl_bench.reporting.render import render
from czsl_bench.reporting.report import plots, sensitivity
from czsl_bench.reporting.tables import Style
from made_up_runs import IMPORTED, markdown, on, put, put_scored, rows
from support import invoke

FILE = {"settings/method/priors": "priors.txt", "content/files": {"priors.txt": "1" * 16}}
BASE = {"format": 4, "built_in": False, "content/source": "a" * 16, "marks/reads_from_backbone": ["pooled"], **FILE}
BASE |= {"reads": {"side.txt": "1" * 16}, "val_curve": [{"epoch": 1, "losses": {}, "val_auc": 5}]}
BASE["content/backbone_config"] = "a" * 16
CHANGES = {
    "settings/protocol/world": "open",
    "settings/protocol/views": 7,
    "settings/protocol/image_size": 99,
    "settings/protocol/backbone_precision": "bf16",
    "settings/protocol/finetune": True,
    "settings/protocol/shots": 1,
    "settings/protocol/resize": "backbone",
    "settings/protocol/augment": "flip",
    "settings/protocol/normalize": "imagenet",
    "settings/protocol/added_by_a_later_release": 2,
    "settings/train/epochs": 77,
    "settings/train/ema": 0.9,
    "settings/train/init_from": "0123456789ab",
    "settings/method/scale": 3.5,
    "settings/method/layers": [1, 2],
    "content/split": "b" * 16,
    "content/backbone": "b" * 16,
    "content/backbone_config": "b" * 16,
    "content/words": "b" * 16,
    "content/augment": "b" * 16,
    "content/source": "b" * 16,
    "content/files": {"priors.txt": "2" * 16},
    "reads": {"side.txt": "2" * 16},
    "built_in": True,
    "method_version": 9,
    "processes": 2,
    "k": 3,
    "filtered": True,
    "marks/rescored": True,
    "marks/outdated": True,
}
# These follow from the method's code, so they come with another revision of it.
WITH_OTHER_CODE = {
    "marks/test_time": True,
    "marks/trained_elsewhere": True,
    "marks/own_network": True,
    "marks/reads_from_backbone": ["stage1"],
    "marks/backbone_trained": 1.0,
    "parent": {"id": "0123456789ab", "method": "first", "protocol": {"views": 16}},
}
EVERY_CHANGE = [{key: value} for key, value in CHANGES.items()]
EVERY_CHANGE += [{key: value, "content/source": key} for key, value in WITH_OTHER_CODE.items()]


def board():
    return Leaderboard.read(Path("runs"))


def drawn_curves(found):
    """For each curve of the plot against the learning rate, its label and its values."""
    figures = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sensitivity, "save_figure", lambda figure, _: figures.append(figure))
        sensitivity.save_sensitivity(found, ["lr"], Style(), Path("unused.png"))
    return [(each.get_label(), list(each[0].get_ydata())) for axes in figures[0].axes for each in axes.containers]


def check_every_output(changes):
    """Each change gives two experiments, at two learning rates."""
    shutil.rmtree("runs", ignore_errors=True)
    for number, change in enumerate([{}, *changes]):
        for step, rate in enumerate((0.1, 0.2)):
            level = 10 + 20 * number + 8 * step
            record = put("mine", 0, level, BASE | change | {"settings/train/lr": rate}, folder="unused")
            record["metrics"] = {
                split: own | {key.replace("@", "_filtered@"): value for key, value in own.items()}
                for split, own in record["metrics"].items()
            }
            put("mine", 0, level, record)
    found, number = board(), 2 * (1 + len(changes))
    assert [len(result.records) for result in found.results] == [1] * number

    for style in (Style(), Style(purpose="terminal"), Style("paper"), Style(purpose="report"), Style(columns=["hm"])):
        shown = [
            (table.protocol, block.label, line.name, *(cell.text for cell, head in settings_ if head.is_text))
            for table in Layout(found, style).tables()
            for block in table.blocks
            for line in block.lines
            for settings_ in [zip(line.cells, table.headings, strict=True)]
        ]
        assert len(set(shown)) == number
        assert not any(re.search(r"block \d|\b(?!0123456789ab)[0-9a-f]{12}\b", " ".join(each)) for each in shown)
    for lines in (
        json.loads(render(found, "json", Style())),
        csv.DictReader(io.StringIO(render(found, "csv", Style()))),
    ):
        assert len({(line["protocol"], line["name"]) for line in lines}) == number

    series = plots.series_of(found, Cards())
    assert len({(ranking.description(), each.name) for ranking, own in series.items() for each in own}) == number
    for plot in (plots.seen_unseen, plots.learning):
        assert sum(len(set(panel.legend)) for ranking, own in series.items() for panel in plot(ranking, own)) == number
    curves = drawn_curves(found)
    assert [len(values) for _, values in curves] == [2] * (number // 2) and len(dict(curves)) == number // 2
    assert sorted(value for _, values in curves for value in values) == sorted(x.auc("val").mean for x in found.results)

    statuses = json.loads(invoke("status", "--json").stdout)
    assert len({seed["differences"] for seed in statuses}) == len({seed["id"] for seed in statuses})


@pytest.mark.parametrize("change", EVERY_CHANGE, ids=lambda change: next(iter(change)))
def test_each_condition_tells_experiments_apart_everywhere(change):
    check_every_output([change])


@settings(max_examples=15)
@given(st.lists(st.sampled_from(EVERY_CHANGE), min_size=2, max_size=3, unique_by=lambda change: next(iter(change))))
def test_several_conditions_in_one_folder(changes):
    check_every_output(changes)


def test_a_curve_does_not_join_the_closed_world_with_the_open_one():
    put("a", 0, changes={"settings/train/lr": 0.01})
    put("a", 0, changes={"settings/train/lr": 0.001, "settings/protocol/world": "open", "settings/protocol/shots": 1})
    assert {label: len(values) for label, values in drawn_curves(board())} == {
        "a (protocol.world=closed, protocol.shots=all)": 1,
        "a (protocol.world=open, protocol.shots=1)": 1,
    }


def test_every_seed_is_a_dot():
    for seed in range(3):
        put("a", seed), put("a", seed, 40, {"settings/train/lr": 0.5})
    ((ranking, series),) = plots.series_of(board(), Cards()).items()
    (panel,) = plots.seed_dots(ranking, series, "val")
    panel.draw(axes := Figure().subplots())
    assert [list(line.get_xdata()) for line in axes.lines[::2]] == [each.result.auc("val").values for each in series]


def test_where_fills_in_defaults_and_names_what_lacks_the_setting():
    put("old", 0), put("few", 0, changes={"settings/protocol/shots": 2}), put("theirs", 0, changes=IMPORTED)
    for condition in ("shots=all", "augment=crop", "resize=imagenet"):
        result = invoke("table", "--format", "json", "--where", condition)
        assert "old" in [row["method"] for row in json.loads(result.stdout)] and "those of theirs" in result.stderr
    assert "shots=all" in markdown() and "default" not in markdown()


def test_a_first_revision_that_failed_is_the_first():
    source = {"built_in": False, "content/source": "f" * 16}
    put("mine", 0, changes=source | {"error": "boom"})
    for digest, year in (("b" * 16, 2200), ("a" * 16, 2201)):
        put("mine", 0, changes=source | {"content/source": digest, "times/finished": f"{year}-01-01T00:00:00+00:00"})
    assert [row["name"] for row in rows() if row["failed"]] == ["mine (revision 1)"]


@pytest.mark.parametrize("order", ["plain,filtered", "filtered,plain"])
def test_a_mean_over_different_metrics_is_called_mixed(order):
    plain = put("a", 0, 20, on("plain"))["metrics"]["test"]["auc@1"]
    filtered = {"filtered": True, "metrics/test/auc_filtered@1": 60, "metrics/val/auc_filtered@1": 50}
    put("a", 0, 30, on("filtered") | filtered)
    (row,) = rows("--average", "--dataset", order)
    assert row["mean/test_auc@mixed"] == pytest.approx((plain + 60) / 2) and "mean/test_auc@1" not in row
    assert "| Mean (mixed) AUC |" in markdown("--average", "--dataset", order)


def test_a_record_without_a_later_metric_opens():
    put("old", 0), put_scored("new", 0)
    found = czsl_bench.load_results("runs").set_index("method")["test_hm_exact@1"]
    assert found.isna().to_dict() == {"old": True, "new": False} and not scan(Path("runs")).problems


def test_a_readme_has_no_control_characters():
    put("a\x1b[31m\nb", 0, changes={"dataset": "d\x07", "settings/protocol/words": ["w\r"]})
    readme = pack_readme(board().results, "p\x1b.zip")
    assert readme.replace("\n", "").isprintable() and readme.startswith("a [31m b on d ")
