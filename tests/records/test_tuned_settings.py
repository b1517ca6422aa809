"""A tuning belongs to its split and protocol. Ray's part in a search is tested with the commands."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.launch.search_trial import Stopped, run_search_trial
from czsl_bench.records.formats import Budget
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.records.tuned_settings import Trial, Tuning
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.sweeps.tuning import as_settings
from support import banked, plan, write


def experiment(dataset, settings=None, **order):
    return plan("compcos", dataset, settings, **order).experiments[0].experiment


def tune(dataset, lr, settings=None):
    trials = [
        Trial(settings={"train": {"lr": 9.0}}, error="It diverged."),
        Trial(settings={"train": {"lr": lr}}, val_auc=30, epoch=2),
        Trial(settings={"train": {"lr": 8.0}}, val_auc=0, epoch=1),
    ]
    searched = experiment(dataset, settings)
    tuning = Tuning.of(searched.run, Budget(trials=3, epochs=2), trials)
    return searched, tuning, tuning.save(Path("runs"), searched.run)


def tuned(dataset, settings=None):
    run = experiment(dataset, settings, tuned=True).run
    return run.settings.train["lr"], run.marks.tuned.origin


def test_a_tuning_used_under_another_protocol_says_where_it_came_from(toy):
    elsewhere = {"protocol.world": "open", "protocol.image_size": 40}
    *_, path = tune(toy, 0.1)
    assert path == Path("runs/toy/compcos.tuned.toml")
    assert [trial.get("val_auc") for trial in tomllib.loads(path.read_text())["trials"]] == [None, 30, 0]
    assert tuned(toy) == (0.1, None)
    assert tuned(toy, elsewhere) == (0.1, "protocol.image_size=32, protocol.world=closed")
    tune(toy, 0.2, elsewhere), tune(toy, 0.3, elsewhere)
    assert (tuned(toy), tuned(toy, elsewhere)) == ((0.1, None), (0.3, None))
    assert len(Tuning.stored(Path("runs"), "compcos", "toy")) == 2


def test_two_splits_of_one_name_keep_their_own(own_toy):
    folder = shutil.copytree(own_toy.parent, Path("elsewhere", own_toy.parent.name))
    other = write(folder / own_toy.name, own_toy.read_text().rsplit("images", 1)[0])
    first = tune(own_toy, 0.1)
    with pytest.raises(UserError, match="has not been tuned on"):
        tuned(other)
    assert experiment(other, {"train.lr": 0.1}).run.marks.tuned.origin.startswith("another split")
    second = tune(other, 0.2)
    assert (tuned(own_toy), tuned(other)) == ((0.1, None), (0.2, None))
    printed = as_settings([first[:2], second[:2]])
    assert tomllib.loads(printed)["methods"]["compcos"]["datasets"]["toy"] == {"train": {"lr": 0.1}}
    assert "elsewhere" in printed and "# lr = 0.2" in printed


def test_a_tuning_of_format_1_is_still_used(toy):
    head = f'format = 1\nsplit = "{experiment(toy).run.content.split}"\nval_auc = 5.0\n'
    write("runs/toy/compcos.tuned.toml", head + "[budget]\ntrials = 4\nepochs = 2\n[chosen.train]\nlr = 0.4\n")
    assert tuned(toy) == (0.4, "a protocol that was not recorded")
    assert [item.entry.name for item in plan("all", toy, tuned=True).experiments] == ["compcos"]
    tune(toy, 0.1)
    assert tuned(toy) == (0.1, None)


def test_a_stopped_trial_has_sent_its_curve_to_its_tracker(toy):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def report(figures):
        reports.append(json.loads(json.dumps(figures)))
        raise Stopped

    experiment, reports = banked("compcos", toy, {})[0], []
    job = Job(experiment, 0, SeedFolder(Path("search/trial-1")), trackers=("tensorboard",))
    run_search_trial(job, TrialResources(), report)
    (event,) = EventAccumulator("search/trial-1/tensorboard").Reload().Scalars("val/auc@1")
    assert reports == [{"epoch": 1, "val_auc": pytest.approx(event.value), "folder": "trial-1"}]
