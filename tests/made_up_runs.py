"""Records for the tests of tables, comparisons and the report, with nothing trained."""

import copy
import json
from pathlib import Path

import numpy as np

from czsl_bench.evaluation.scorefile import ScoreFile
from czsl_bench.records.formats import FORMAT, EpochRecord, Run
from czsl_bench.records.layout import RunsFolder
from czsl_bench.records.result_writer import write_result
from support import ROOT, invoke, write

TEMPLATE = json.loads(next((ROOT / "tests" / "released" / "format-1").rglob("result.json")).read_text())
NASTY = "=[b]a|<script>document.title='hacked'</script>_$x^2$ 50% & #\\input{z}~\x1b[31m é漢"
ATTRS, OBJS = ["blue", "dark grey", "green", "red", "white"], ["boots", "cat", "dog", "fox", "hat", "owl"]
IMPORTED = {"marks/imported": True, "settings/protocol/backbone": "", "content/backbone": "", "settings/train": {}}
FINE_TUNED = {"settings/protocol/finetune": True, "settings/protocol/views": "fresh"}


def on(dataset):
    return {
        "dataset": dataset,
        "content/split": dataset,
        "settings/preset": dataset,
        "k": 3 if dataset == "vaw-czsl" else 1,
    }


def _changed(method, seed, changes):
    record = copy.deepcopy(TEMPLATE) | {"method": method, "seed": seed, "seeds": 1, "epoch": 1, "val_curve": []}
    record["settings"]["preset"] = record["dataset"]
    for key, value in (changes or {}).items():
        *tables, leaf = key.split("/")
        target = record
        for table in tables:
            target = target[table]
        target[leaf] = copy.deepcopy(value)
    return record


def put(method, seed, level=30, changes=None, folder="runs"):
    """A record of format 1, with made-up figures. `changes` go by their paths, such as "settings/train/lr"."""
    generator = np.random.default_rng([seed, level, len(method)])
    figures = {
        part: {key: level + generator.normal() for key in TEMPLATE["metrics"]["test"]} for part in ("val", "test")
    }
    record = _changed(method, seed, {"metrics": figures, **(changes or {})})
    number = len(list(Path(folder).glob("*")))
    write(Path(folder, str(number), "failure.json" if "error" in record else "result.json"), json.dumps(record))
    return record


def score_file(seed, skill, images=120, scale=1):
    """Over all 30 pairs, a third of them unseen. The labels are the same for every seed."""
    pairs = np.array([(attr, obj) for attr in ATTRS for obj in OBJS])
    seen, labels = np.arange(30) // 6 % 3 != np.arange(30) % 3, np.random.default_rng(0).integers(30, size=images)
    shared = (pairs[labels, None] == pairs).sum(2)
    noise = np.random.default_rng([seed, int(10 * skill)]).normal(size=shared.shape)
    return ScoreFile(scale * (skill * shared + noise + seen / 2), pairs, seen, labels)


def put_scored(method, seed, skill=1.5, changes=None, peak=6, val_skill=None, **scoring):
    """A record and its summaries, as training writes them. Val is best after the epoch `peak` of 10."""
    run = Run.model_validate(
        _changed(method, seed, {"format": FORMAT, "marks/reads_from_backbone": ["pooled"], **(changes or {})})
    )
    summaries = {
        "val": score_file(2 * seed, val_skill or skill, **scoring).summary(),
        "test": score_file(2 * seed + 1, skill, **scoring).summary(),
    }
    curve = [
        EpochRecord(epoch=epoch, losses={}, val_auc=(20 * skill + seed) * (1 - ((epoch - peak) / 11) ** 2))
        for epoch in range(1, 11)
    ]
    history = {"epoch": peak, "val_curve": curve, "parameters": 1_234_567, "times": {"total": 100 + 60 * seed}}
    history["hardware"] = {"device": "cpu", "peak_memory": 2_000_000_000 + seed}
    folder = RunsFolder(Path("runs")).seed(run, seed)
    return write_result(folder, run, summaries, (ATTRS, OBJS), **({} if run.marks.imported else history))


def rows(*arguments):
    return json.loads(invoke("table", "--format", "json", *arguments).stdout)


def markdown(*arguments):
    return invoke("table", "--format", "markdown", *arguments).stdout
