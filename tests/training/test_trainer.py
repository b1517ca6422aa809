"""The loop, its draws, ranks and checkpoints. Real ranks, but no Ray: tests/sweeps has that."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from czsl_bench.errors import UserError
from czsl_bench.experiments.job import Job
from czsl_bench.launch.jobs import run_seed
from czsl_bench.launch.process import prepared_process
from czsl_bench.launch.ranks import launch
from czsl_bench.model import checkpoints
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.sweeps.stale import set_aside_stale_records
from czsl_bench.training.trainer import Callback, Trainer
from support import PLUGIN, SEVEN, TOY, Interrupt, banked, log_pixels, plan, train, write


@pytest.mark.parametrize("world", ["closed", "open"])
def test_all_methods_share_a_stream_that_seeds_change(toy, world):
    results = [record for _, record in train(",".join(SEVEN), toy, {"protocol.world": world}, seeds=2)]
    assert [len({record["stream"] for record in results if record["seed"] == seed}) for seed in (0, 1)] == [1, 1]
    assert results[0]["stream"] != results[1]["stream"]
    marked = {record["method"] for record in results if record["marks"]["heldout_names"]}
    assert marked == ({"oadis", "graphemb"} if world == "closed" else set())


def test_a_seed_repeats_and_its_checkpoint_is_the_best_on_val(toy):
    settings = {"train.epochs": 5, "train.eval_every": 2}
    (_, first), (_, second) = (train("oadis", toy, {**settings, "paths.runs": runs})[0] for runs in "ab")
    assert (first["metrics"], first["val_curve"]) == (second["metrics"], second["val_curve"])
    checked = {entry["epoch"]: entry["val_auc"] for entry in first["val_curve"] if entry["val_auc"] is not None}
    assert list(checked) == [2, 4, 5]
    assert (first["epoch"], first["metrics"]["val"]["auc@1"]) == max(checked.items(), key=lambda item: item[1])
    assert str(toy.parent) not in json.dumps(first)


def test_all_methods_train_on_two_ranks_with_the_stream_of_one(toy):
    ((_, alone),) = train("compcos", toy)
    results = [record for _, record in train(",".join(SEVEN), toy, processes=2)]
    assert [(record.get("error"), record["stream"], record["processes"]) for record in results] == [
        (None, alone["stream"], 2)
    ] * 7


@pytest.mark.parametrize(("method", "batch_size"), [("attrop", 16), ("labelembed-plus", 14), ("compcos", 16)])
def test_two_ranks_give_the_weights_of_one(toy, method, batch_size):
    # The 45 images end in a batch of 13, which is uneven, or of 3, which is too small to divide.
    settings = {"train.batch_size": batch_size, "train.optimizer": "sgd", "train.lr": 0.01, "train.eval_every": 2}
    settings |= {"methods.compcos.method.dropout": 0, "methods.attrop.method.inverse_weight": 1}
    (one, alone), (two, together) = (train(method, toy, settings, processes=processes)[0] for processes in (1, 2))
    torch.testing.assert_close(
        checkpoints.load_model(one.model)[0], checkpoints.load_model(two.model)[0], atol=1e-5, rtol=0
    )
    assert together["metrics"]["test"] == pytest.approx(alone["metrics"]["test"])
    assert together["val_curve"][1]["losses"] == pytest.approx(alone["val_curve"][1]["losses"], rel=1e-4)


def test_a_masked_mean_counts_over_all_ranks(toy):
    masked = "masked_mean(F.cross_entropy(scores, batch.pair, reduction='none'), batch.pair < 2)"
    write(
        "methods/few.py",
        "from czsl_bench.layers import masked_mean\n" + PLUGIN.replace("F.cross_entropy(scores, batch.pair)", masked),
    )
    (one, _), (two, _) = (train("few", toy, {"train.eval_every": 2}, processes=processes)[0] for processes in (1, 2))
    torch.testing.assert_close(
        checkpoints.load_model(one.model)[0], checkpoints.load_model(two.model)[0], atol=1e-5, rtol=0
    )


def test_fresh_pixels_depend_on_no_method_worker_or_rank(toy, tmp_path):
    seen, settings = [], {"protocol.views": "fresh", "protocol.finetune": True}
    for method, workers, processes in [("compcos", 1, 1), ("oadis", 3, 1), ("tmn", 2, 2)]:
        experiment, _ = banked(method, toy, {**settings, "train.workers": workers})
        assert (
            launch(functools.partial(log_pixels, experiment, tmp_path / method), repr, TrialResources(processes))
            is None
        )
        seen.append(dict(line.split() for line in (tmp_path / method).read_text().splitlines()))
    assert seen[0] == seen[1] == seen[2]
    assert len(set(seen[0].values())) == 2 * 45
    (_, finetuned), (_, frozen) = (
        train("compcos", toy, {**settings, "protocol.finetune": flag})[0] for flag in (True, False)
    )
    assert finetuned["stream"] == frozen["stream"]


def test_finetuning_moves_the_backbone_at_its_own_rate(toy):
    settings = {"protocol.finetune": True, "protocol.views": 0, "train.epochs": 1, "train.batch_size": 64}
    ((folder, _),) = train("compcos", toy, {**settings, "train.backbone_lr": 1e-4})
    start = (
        plan("compcos", toy, settings).experiments[0].experiment.model_spec.build(0, torch.device("cpu")).state_dict()
    )
    moved = {
        name: float((value - start[name]).abs().max())
        for name, value in checkpoints.load_model(folder.model)[0].items()
    }
    # Adam's first step is its rate.
    assert moved["backbone.network.form.0.weight"] == pytest.approx(1e-4, rel=0.01)
    assert moved["method.composer.linear.weight"] == pytest.approx(3e-3, rel=0.01)
    assert not list(Path("cache").rglob("*.f16"))


def test_rates_step_after_their_milestones(toy):
    experiment, _ = banked("oadis", toy, {"train.epochs": 4, "train.lr_milestones": [1, 3], "train.lr_factor": 0.5})
    with Trainer(experiment, 0, Rank(TrialResources())) as trainer:
        rates, callback = [], Callback()
        callback.on_epoch_end = lambda _: rates.append(
            [group["lr"] for group in trainer.optimization.optimizers["main"].param_groups]
        )
        trainer.fit([callback])
    assert rates == [[3e-3 * factor, 2.5e-6 * factor] for factor in (1, 0.5, 0.5, 0.25)]


@pytest.mark.parametrize("damage", [False, True])
@pytest.mark.parametrize(("method", "world"), [("oadis", "closed"), ("compcos", "open"), ("symnet", "closed")])
def test_a_resumed_seed_equals_an_unbroken_one(toy, method, world, damage):
    settings = {"train.epochs": 4, "protocol.world": world}
    ((_, unbroken),) = train(method, toy, {**settings, "paths.runs": "unbroken"})
    experiment, folder = banked(method, toy, settings)
    with prepared_process(TrialResources()), Trainer(experiment, 0, Rank(TrialResources())) as trainer:
        trainer.fit([Interrupt(2, folder.checkpoint)])
    if damage:
        content = bytearray(folder.checkpoint.read_bytes())
        content[-100] ^= 1
        folder.checkpoint.write_bytes(content)
    outcome = run_seed(Job(experiment, 0, folder), TrialResources())
    record = json.loads(folder.result.read_text())
    assert [record[key] for key in ("metrics", "val_curve", "stream")] == [
        unbroken[key] for key in ("metrics", "val_curve", "stream")
    ]
    assert (record["resumed"], "damaged" in str(outcome["warning"])) == (([], True) if damage else ([2], False))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_nan_loss_leaves_a_failure_and_no_result(toy, processes):
    write("methods/bad.py", PLUGIN.replace("batch.pair)}", "batch.pair) * torch.nan}"))
    ((folder, failure),) = train("bad", toy, processes=processes)
    assert "'ce' became NaN" in failure["error"] and "train.lr" in failure["error"]
    assert not folder.result.exists()


def test_a_full_disk_is_named_and_leaves_no_result(toy, monkeypatch):
    experiment, folder = banked("compcos", toy, {})
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, content: write_bytes(Path("/dev/full"), content))
    assert "disk is full" in run_seed(Job(experiment, 0, folder), TrialResources())["error"]
    assert not folder.result.exists() and not folder.checkpoint.exists()


def test_a_seed_that_another_command_holds_is_left_alone(toy):
    experiment, folder = banked("compcos", toy, {})
    with folder.lock():
        assert (run_seed(Job(experiment, 0, folder), TrialResources()), folder.state()) == (
            {"busy": True},
            "running",
        )


def test_a_damaged_record_is_set_aside_and_a_newer_one_is_not(toy, caplog):
    ((folder, record),) = train("compcos", toy)
    write(folder.result, json.dumps({**record, "format": 99}))
    with pytest.raises(UserError, match="newer"):
        set_aside_stale_records(plan("compcos", toy).experiments)
    write(folder.result, "{")
    set_aside_stale_records((planned := plan("compcos", toy)).experiments)
    assert planned.experiments[0].pending() == [0] and "is damaged" in caplog.text


def test_precision_does_not_leak_into_the_next_trial(toy):
    runs = [("a", "fp32"), ("b", "bf16"), ("c", "fp32")]
    losses = [
        train("oadis", toy, {"paths.runs": folder, "train.precision": kind})[0][1]["val_curve"] for folder, kind in runs
    ]
    assert losses[0] == losses[2] != losses[1]


def test_training_a_seed_imports_neither_ray_nor_the_command_line(toy):
    script = f"""
import sys
from czsl_bench.experiments.job import Job
from czsl_bench.launch.jobs import run_seed
from czsl_bench.sweeps.banking import fill_banks
from czsl_bench.sweeps.plan import Plan
from czsl_bench.sweeps.suites import make_sweep_spec
from czsl_bench.runtime.rank import TrialResources

plan = Plan(make_sweep_spec(["compcos"], [{str(toy)!r}], {TOY}))
(planned,) = plan.experiments
fill_banks(plan.workspace, [planned.experiment], lambda *_: None)
run_seed(Job(planned.experiment, 0, planned.folders[0]), TrialResources())
print(planned.folders[0].state(), *(name for name in ("ray", "click", "czsl_bench.cli") if name in sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "done\n"
