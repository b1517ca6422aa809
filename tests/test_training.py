"""The loop, its draws, ranks and checkpoints. Real ranks, but no Ray: test_sweeps.py has that."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from czsl_bench.errors import UserError
from czsl_bench.training import checkpoints
from czsl_bench.training.loop import Trainer
from czsl_bench.training.ranks import Allotment, Rank, prepared_process
from czsl_bench.training.resources import Node, Wish, base_request, with_memory
from czsl_bench.training.sampler import Sampler, shares
from czsl_bench.training.seed import SeedJob, run_seed
from czsl_bench.training.sweep import requests_for, review_records
from support import PLUGIN, SEVEN, plan, train, write

PAIRS = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 2], [0, 2], [0, 2], [1, 0], [1, 3], [2, 4]])


def test_partners_are_uniform_over_the_right_images():
    sampler, counts = Sampler(PAIRS, 4, 0, True), torch.zeros(2, 9, 9)
    for epoch in range(1500):
        main, *partners = sampler.epoch(epoch).roles
        for side, picks in enumerate(partners):
            counts[side, main.images[picks.found], picks.images[picks.found]] += 1
    for side in (0, 1):
        allowed = (PAIRS[:, None, side] == PAIRS[:, side]) & (PAIRS[:, None, 1 - side] != PAIRS[:, 1 - side])
        assert torch.equal(counts[side] > 0, allowed)
        torch.testing.assert_close(
            counts[side] / 1500, allowed / allowed.sum(1, keepdim=True).clamp(min=1), atol=0.05, rtol=0
        )


def test_an_image_goes_through_its_views_in_turn():
    mains = [Sampler(PAIRS, 4, 3, False).epoch(epoch).roles[0] for epoch in range(5)]
    views = torch.stack([main.views[main.images.argsort()] for main in mains])
    assert all(sorted(main.images.tolist()) == list(range(9)) for main in mains)
    assert (views.diff(dim=0) % 4 == 1).all() and len(views[0].unique()) > 1
    assert not torch.equal(mains[0].images, mains[1].images)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("images", [2, 16, 17, 18, 19, 21, 45])
def test_ranks_weigh_every_image_alike(images, ranks):
    weights = torch.zeros(images, dtype=torch.float64)
    for rank in range(ranks):
        for share in shares(images, 8, rank, ranks):
            assert len(weights[share.places]) >= 2
            weights[share.places] += share.weight * share.batch_size / len(weights[share.places]) / ranks
    torch.testing.assert_close(weights, torch.ones_like(weights))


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


SPY = """
import hashlib, os
from czsl_bench.api import Needs
from czsl_bench.training.experiment import Learner
{base}

class Spy({name}):
    def forward(self, batch):
        learner = __import__("sys")._getframe(1)
        while not isinstance(learner.f_locals.get("self"), Learner):
            learner = learner.f_back
        with open({log!r}, "a") as log:  # the learner's batch still holds the pixels that its backbone got
            for key, pixels in zip(batch.key.tolist(), learner.f_locals["batch"].x, strict=True):
                print(key, hashlib.sha256(pixels.numpy().tobytes()).hexdigest(), file=log, flush=True)
        return super().forward(batch)
"""


def test_fresh_pixels_depend_on_no_method_worker_or_rank(toy, tmp_path):
    seen, streams = [], set()
    for number, (module, name, workers, processes) in enumerate(
        [("compcos", "CompCos", 1, 1), ("oadis", "OADis", 3, 1), ("tmn", "TMN", 2, 2)]
    ):
        log = tmp_path / f"pixels-{number}"
        write(f"spy{number}.py", SPY.format(base=f"from czsl_methods.{module} import {name}", name=name, log=str(log)))
        settings = {"protocol.views": "fresh", "protocol.finetune": True, "train.workers": workers}
        settings |= {"method.negatives": 4} if module == "tmn" else {}
        streams.add(train(f"spy{number}.py", toy, settings, processes=processes)[0][1]["stream"])
        seen.append(dict(line.split() for line in log.read_text().splitlines()))
    assert seen[0] == seen[1] == seen[2]
    assert len(set(seen[0].values())) == 2 * 45
    assert streams == {train("compcos", toy, {"protocol.views": "fresh"})[0][1]["stream"]}


def test_finetuning_moves_the_backbone_at_its_own_rate(toy):
    settings = {"protocol.finetune": True, "protocol.views": 0, "train.epochs": 1, "train.batch_size": 64}
    ((folder, _),) = train("compcos", toy, {**settings, "train.backbone_lr": 1e-4})
    start = plan("compcos", toy, settings).items[0].experiment.blueprint.build(0, torch.device("cpu")).state_dict()
    moved = {
        name: float((value - start[name]).abs().max())
        for name, value in checkpoints.load_model(folder.model)[0].items()
    }
    # Adam's first step is its rate.
    assert moved["backbone.network.form.0.weight"] == pytest.approx(1e-4, rel=0.01)
    assert moved["method.composer.linear.weight"] == pytest.approx(3e-3, rel=0.01)
    assert not list(Path("cache").rglob("*.f16"))


def banked(methods, toy, settings):
    planned = plan(methods, toy, settings)
    planned.planner.fill_banks([planned.items[0].experiment], lambda *_: None)
    return planned.items[0].experiment, planned.items[0].folders[0]


def test_rates_step_after_their_milestones(toy):
    experiment, _ = banked("oadis", toy, {"train.epochs": 4, "train.lr_milestones": [1, 3], "train.lr_factor": 0.5})
    with Trainer(experiment, 0, Rank(Allotment())) as trainer:
        rates = [[group["lr"] for group in trainer.optimizer.param_groups] for _ in trainer.epochs()]
    assert rates == [[3e-3 * factor, 2.5e-6 * factor] for factor in (1, 0.5, 0.5, 0.25)]


@pytest.mark.parametrize("damage", [False, True])
@pytest.mark.parametrize(("method", "world"), [("oadis", "closed"), ("compcos", "open"), ("symnet", "closed")])
def test_a_resumed_seed_equals_an_unbroken_one(toy, method, world, damage):
    settings = {"train.epochs": 4, "protocol.world": world}
    ((_, unbroken),) = train(method, toy, {**settings, "paths.runs": "unbroken"})
    experiment, folder = banked(method, toy, settings)
    with prepared_process(Allotment()), Trainer(experiment, 0, Rank(Allotment())) as trainer:
        next(entry for entry in trainer.epochs() if entry["epoch"] == 2)
        trainer.save(folder.checkpoint)
    if damage:
        content = bytearray(folder.checkpoint.read_bytes())
        content[-100] ^= 1
        folder.checkpoint.write_bytes(content)
    outcome = run_seed(experiment, SeedJob(0, folder), Allotment())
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
    assert "disk is full" in run_seed(experiment, SeedJob(0, folder), Allotment())["error"]
    assert not folder.result.exists() and not folder.checkpoint.exists()


def test_a_seed_that_another_command_holds_is_left_alone(toy):
    experiment, folder = banked("compcos", toy, {})
    with folder.lock():
        assert (run_seed(experiment, SeedJob(0, folder), Allotment()), folder.state()) == ({"busy": True}, "running")


def test_a_damaged_record_is_set_aside_and_a_newer_one_is_not(toy, caplog):
    ((folder, record),) = train("compcos", toy)
    write(folder.result, json.dumps({**record, "format": 2}))
    with pytest.raises(UserError, match="newer"):
        review_records(plan("compcos", toy))
    write(folder.result, "{")
    review_records(planned := plan("compcos", toy))
    assert planned.items[0].pending() == [0] and "is damaged" in caplog.text


def test_precision_does_not_leak_into_the_next_trial(toy):
    runs = [("a", "fp32"), ("b", "bf16"), ("c", "fp32")]
    losses = [
        train("oadis", toy, {"paths.runs": folder, "train.precision": kind})[0][1]["val_curve"] for folder, kind in runs
    ]
    assert losses[0] == losses[2] != losses[1]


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


def test_training_that_cannot_fit_is_refused_before_it_starts(toy):
    planned = plan("tmn,compcos", toy, {"methods.tmn.method.negatives": 50_000, "train.batch_size": 64})
    requests = requests_for(planned, Wish(), [Node(2, 0, 4e9)])
    assert [item.entry.name for item, _ in requests] == ["compcos"]
    assert "tmn on toy needs about" in planned.refused[0]


@pytest.mark.parametrize(
    ("wish", "node", "expected"),
    [
        (Wish(), Node(8, 0, 1e10), (1, 0)),
        (Wish(2), Node(8, 0, 1e10), (2, 0)),
        (Wish(), Node(8, 2, 1e10), (4, 1)),
        (Wish(2), Node(8, 2, 1e10), (8, 2)),
        (Wish(gpus_per_trial=0.25), Node(8, 1, 1e10), (2, 0.25)),
        (Wish(gpus_per_trial=0), Node(8, 1, 1e10), (1, 0)),
        (Wish(3), Node(2, 0, 1e10), "3 cores"),
        (Wish(gpus_per_trial=1), Node(2, 0, 1e10), "none has more than 0"),
        (Wish(gpus_per_trial=1.5), Node(2, 2, 1e10), "does not go with"),
        (Wish(2, gpus_per_trial=0.5), Node(2, 2, 1e10), "does not go with"),
        (Wish(2, cpus_per_trial=1), Node(2, 0, 1e10), "too few"),
    ],
)
def test_requests(wish, node, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            base_request(wish, [node])
    else:
        request = base_request(wish, [node])
        assert (request.cores, request.gpus) == expected


def test_large_trials_do_not_share_memory_that_is_not_there():
    nodes = [Node(8, 0, 1e10)]
    light, heavy = (with_memory(base_request(Wish(), nodes), need, nodes, "") for need in (10**6, 4 * 10**9))
    assert (1e10 // light.memory, 1e10 // heavy.memory) == (8, 2)
