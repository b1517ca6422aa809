"""Optimisers, schedules, clipping, averaging, micro-batches and a method's own step, against torch's own."""

import json
import multiprocessing
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, MultiStepLR, SequentialLR
from torch.optim.swa_utils import AveragedModel

from czsl_bench.config.settings import Train
from czsl_bench.errors import UserError
from czsl_bench.model import checkpoints
from czsl_bench.runtime.rank import Rank, TrialResources
from czsl_bench.training.sampler import batch_shards
from czsl_bench.training.step.shards import step_shards
from czsl_bench.training.trainer import Trainer
from support import PLUGIN, banked, plan, train, write

EPOCHS, STEPS = 4, 3  # 45 images at 16 a batch
BASE = {"train.epochs": EPOCHS, "train.eval_every": EPOCHS, "train.lr": 0.02, "train.weight_decay": 0.01}
RECIPES = {
    "adamw": {"train.optimizer": "adamw"},
    "momentum": {"train.optimizer": "sgd", "train.momentum": 0.9},
    "cosine": {"train.schedule": "cosine"},
    "warmup": {"train.warmup_epochs": 1, "train.lr_milestones": [2]},
    "warmup and cosine": {"train.warmup_epochs": 1, "train.schedule": "cosine"},
    "clipping": {"train.clip_norm": 0.05, "train.optimizer": "sgd"},
    "ema": {"train.ema": 0.45},  # the warm-up ends at the seventh step
    "ema from the start": {"train.ema": 0.8, "train.ema_warmup": False},
    "micro-batches": {"train.micro_batch": 5, "train.optimizer": "sgd"},
}
EVERYTHING = {**RECIPES["adamw"], **RECIPES["warmup and cosine"], **RECIPES["ema"], "train.clip_norm": 0.5}

# The critic tells objects from the image embedding, and the rest learns to defeat it.
ADVERSARIAL = (
    PLUGIN.replace("        self.image =", "        self.critic = nn.Linear(16, len(task.objs))\n        self.image =")
    + """
    def own_optimizers(self, lr):
        return {"critic": torch.optim.RMSprop(self.critic.parameters(), lr / 2, momentum=0.5)}

    def own_step(self, batch, update):
        images = self.embed_images(batch.x)
        update({"critic": F.cross_entropy(self.critic(images), batch.obj)}, "critic")
        update({**self(batch), "fool": -0.1 * F.cross_entropy(self.critic(images), batch.obj)})

    def after_step(self):
        self.attrs.clamp_(-0.1, 0.1)
"""
)


def start_of(method, toy, settings):
    """A seed's first weights, and the whole batches of its epochs."""
    with Trainer(banked(method, toy, settings)[0], 0, Rank(TrialResources())) as trainer:
        places = [shard.places for shard in batch_shards(45, 16, 0, 1)]
        return trainer.model, [
            [
                trainer.model.with_features(batch)
                for batch, _ in trainer.loader.batches(trainer.sampler.epoch(epoch), places)
            ]
            for epoch in range(EPOCHS)
        ]


def assert_weights(folder, method, atol=2e-5):
    expected = {f"method.{name}": value for name, value in method.state_dict().items()}
    torch.testing.assert_close(checkpoints.load_model(folder.model)[0], expected, atol=atol, rtol=0)


@pytest.mark.parametrize("recipe", [*RECIPES.values(), EVERYTHING], ids=[*RECIPES, "everything"])
def test_a_recipe_equals_a_loop_of_torchs_own_parts(toy, recipe):
    write("methods/sum.py", PLUGIN)
    model, epochs = start_of("sum", toy, BASE)
    method, wanted = model.method, Train(**{key.removeprefix("train."): x for key, x in (BASE | recipe).items()})
    options = {"momentum": wanted.momentum} if wanted.momentum else {}
    kind = {"adam": Adam, "adamw": AdamW, "sgd": SGD}[wanted.optimizer]
    optimizer = kind(method.parameters(), 0.02, weight_decay=0.01, **options)
    warmup = int(wanted.warmup_epochs * STEPS)
    if wanted.schedule == "cosine":
        scheduler = CosineAnnealingLR(optimizer, EPOCHS * STEPS - warmup)
    else:
        scheduler = MultiStepLR(optimizer, [epoch * STEPS - warmup for epoch in wanted.lr_milestones])
    if warmup:
        scheduler = SequentialLR(optimizer, [LinearLR(optimizer, 1 / warmup, 1, warmup - 1), scheduler], [warmup])

    def average(old, new, steps):
        decay = min(wanted.ema, (1 + steps) / (10 + steps)) if wanted.ema_warmup else wanted.ema
        return decay * old + (1 - decay) * new

    averaged = AveragedModel(method, avg_fn=average)
    for batch in sum(epochs, []):  # noqa: RUF017
        optimizer.zero_grad()
        method(batch)["ce"].backward()
        if wanted.clip_norm:
            torch.nn.utils.clip_grad_norm_(method.parameters(), wanted.clip_norm)
        optimizer.step()
        scheduler.step()
        averaged.update_parameters(method)
    ((folder, _),) = train("sum", toy, BASE | recipe)
    assert_weights(folder, averaged.module)


def test_an_own_step_equals_a_loop_with_two_optimisers(toy):
    write("methods/rival.py", ADVERSARIAL)
    settings = BASE | {"train.lr_milestones": [2]}
    model, epochs = start_of("rival", toy, settings)
    method, entropy = model.method, torch.nn.functional.cross_entropy
    main = Adam([method.attrs, method.objs, *method.image.parameters()], 0.02, weight_decay=0.01)
    critic = torch.optim.RMSprop(method.critic.parameters(), 0.01, momentum=0.5)
    schedulers = [MultiStepLR(optimizer, [2]) for optimizer in (main, critic)]
    for batches in epochs:
        for batch in batches:
            critic.zero_grad()
            entropy(method.critic(method.image(batch.x).detach()), batch.obj).backward()
            critic.step()
            main.zero_grad()
            (method(batch)["ce"] - 0.1 * entropy(method.critic(method.image(batch.x)), batch.obj)).backward()
            main.step()
            method.attrs.data.clamp_(-0.1, 0.1)
        for scheduler in schedulers:
            scheduler.step()
    ((folder, record),) = train("rival", toy, settings)
    assert_weights(folder, method, atol=1e-4)
    assert list(record["val_curve"][0]["losses"]) == ["critic", "ce", "fool"]


def test_averaging_leaves_the_training_itself_alone(toy):
    plain, averaged = (train("compcos", toy, {"train.epochs": 3, "train.ema": ema})[0][1] for ema in (0, 0.9))
    assert [entry["losses"] for entry in plain["val_curve"]] == [entry["losses"] for entry in averaged["val_curve"]]
    assert averaged["metrics"]["val"]["auc@1"] == max(entry["val_auc"] for entry in averaged["val_curve"])


@pytest.mark.parametrize(
    ("source", "recipe"),
    [(PLUGIN, EVERYTHING | {"train.micro_batch": 3}), (ADVERSARIAL, RECIPES["momentum"] | {"train.clip_norm": 0.5})],
    ids=["recipes", "own step"],
)
def test_two_ranks_give_the_weights_of_one(toy, source, recipe):
    write(
        "methods/mine.py",
        source.replace('        return {"ce"', "        self.log('a', batch.attr)\n        return {\"ce\""),
    )
    (one, alone), (two, together) = (train("mine", toy, BASE | recipe, processes=processes)[0] for processes in (1, 2))
    torch.testing.assert_close(*(checkpoints.load_model(each.model)[0] for each in (one, two)), atol=1e-4, rtol=0)
    for key in ("losses", "logged"):
        assert together["val_curve"][-1][key] == pytest.approx(alone["val_curve"][-1][key], rel=1e-3)


def test_a_rank_whose_loss_reaches_no_parameter_holds_nobody_up(toy):
    idle = "        if torch.distributed.get_rank():\n            return {'ce': torch.zeros((), requires_grad=True)}\n"
    write("methods/idle.py", PLUGIN.replace("        scores =", idle + "        scores ="))
    ((_, record),) = train("idle", toy, processes=2)
    assert record["val_curve"][1]["losses"]["ce"] > 0


@pytest.mark.parametrize(
    ("source", "recipe"),
    [*((PLUGIN, recipe) for recipe in RECIPES.values()), (ADVERSARIAL, EVERYTHING)],
    ids=[*RECIPES, "own step"],
)
def test_a_killed_seed_goes_on_to_the_same_figures(toy, source, recipe, monkeypatch):
    killer = """
    def start_epoch(self, epoch):
        if epoch == 2 and os.environ.get("KILL"):
            self.image.register_forward_hook(lambda *_: os.kill(os.getpid(), 9))
"""
    write("methods/mine.py", "import os\n" + source + killer)
    settings = BASE | recipe | {"train.eval_every": 1, "train.checkpoint_every": 1}
    ((first, unbroken),) = train("mine", toy, settings | {"paths.runs": "unbroken"})
    with monkeypatch.context() as killing:
        killing.setenv("KILL", "1")
        victim = multiprocessing.get_context("fork").Process(target=train, args=("mine", toy, settings))
        victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    ((second, resumed),) = train("mine", toy, settings)
    assert resumed["resumed"] == [2]
    assert (resumed["metrics"], resumed["val_curve"]) == (unbroken["metrics"], unbroken["val_curve"])
    torch.testing.assert_close(*(checkpoints.load_model(each.model)[0] for each in (first, second)), atol=0, rtol=0)


@given(st.integers(2, 200), st.integers(2, 64), st.sampled_from([0, 2, 3, 7, 100]), st.integers(1, 4))
def test_micro_batches_weigh_every_image_once(images, batch_size, micro_batch, ranks):
    settings = Train(batch_size=batch_size, micro_batch=micro_batch)
    of_ranks = [step_shards(images, settings, rank, ranks) for rank in range(ranks)]
    for whole, *steps in zip(batch_shards(images, batch_size, 0, 1), *of_ranks, strict=True):
        weights = torch.zeros(images, dtype=torch.float64)
        for shard in (shard for shards in steps for shard in shards):
            size = shard.places.stop - shard.places.start
            assert 2 <= size <= (max(micro_batch, 2 * ranks - 1, 4) if micro_batch else images)
            weights[shard.places] += shard.weight * shard.batch_size / size / ranks
        assert len({len(shards) for shards in steps}) == 1
        assert weights[whole.places].tolist() == pytest.approx([1] * whole.batch_size) == weights[weights > 0].tolist()


def test_a_logged_value_is_the_mean_over_the_images_and_no_loss(toy):
    logs = "        self.log('attr', batch.attr)\n        self.log('broken', float('nan'))\n"
    write("methods/logs.py", PLUGIN.replace("        scores =", logs + "        scores ="))
    write("methods/silent.py", PLUGIN)
    (_, logged), (_, silent) = train("logs,silent", toy)
    assert logged["val_curve"][0]["logged"] == {"attr": pytest.approx((12 * (0 + 1 + 2) + 9 * 3) / 45), "broken": None}
    assert logged["val_curve"][1]["losses"] == silent["val_curve"][1]["losses"]


def test_tf32_holds_for_the_steps_alone(toy):
    seen = "        Path(f'tf32 {self.training} {torch.backends.cuda.matmul.allow_tf32}').touch()\n"
    write(
        "methods/sees.py",
        "from pathlib import Path\n" + PLUGIN.replace("        return self.image", seen + "        return self.image"),
    )
    ((folder, _),) = train("sees", toy, {"train.precision": "tf32"})
    assert {path.name for path in folder.path.parents[3].glob("tf32*")} == {"tf32 True True", "tf32 False False"}


def test_a_compiled_step_gives_the_plain_figures_or_a_note(toy):
    logs = PLUGIN.replace('        return {"ce"', "        self.log('top', scores.max())\n        return {\"ce\"")
    write("methods/whole.py", logs)
    write(
        "methods/reads.py",
        logs.replace("        scores =", "        if batch.attr.max() > 9:\n            print()\n        scores ="),
    )
    settings = {"train.batch_size": 15, "train.compile_backend": "aot_eager"}
    ((_, plain),) = train("whole", toy, settings)
    (_, compiled), (_, refused) = train("whole,reads", toy, settings | {"train.compile": True})
    for record in (compiled, refused):
        for key in ("losses", "logged"):
            assert record["val_curve"][1][key] == pytest.approx(plain["val_curve"][1][key], rel=1e-5)
    assert compiled["notes"] == [] and "without train.compile" in refused["notes"][0]
    assert "reads.py, line 22" in json.dumps(refused["notes"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.momentum": 0.9}, "for SGD"),
        ({"train.warmup_epochs": 3}, "more than train.epochs"),
        ({"train.micro_batch": 1}, "at least 2"),
        ({"train.ema": 1}, "train.ema"),
    ],
)
def test_a_recipe_that_cannot_act_is_refused(toy, settings, message):
    with pytest.raises(UserError, match=message):
        plan("compcos", toy, settings)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (ADVERSARIAL, {"train.micro_batch": 4}, "whole batches"),
        (ADVERSARIAL.replace('}, "critic")', '}, "critik")'), {}, "Did you mean 'critic'"),
        (ADVERSARIAL.replace("def own_step", "def other"), {}, "Write an own_step"),
    ],
    ids=["micro-batches", "misspelt", "no step"],
)
def test_an_own_step_that_cannot_work_says_why(toy, source, settings, message):
    write("methods/rival.py", source)
    assert message in train("rival", toy, settings)[0][1]["error"]
