"""`check`: tries a method on a small made-up task, and says what to fix."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from czsl_bench import registry
from czsl_bench.api import Batch, Partner
from czsl_bench.cards import DatasetCard
from czsl_bench.config import Config
from czsl_bench.errors import UserError, some
from czsl_bench.plugins import Plugin
from czsl_bench.settings import Settings
from czsl_bench.training import checkpoints
from czsl_bench.training.experiment import Blueprint, Learner, Vocabulary, seed_everything
from czsl_bench.training.loop import make_optimizer
from czsl_bench.training.sampler import Sampler

# All different, so that a mix-up of two sizes cannot pass.
ATTRS, OBJS, WORD_WIDTH, FEATURE_DIM, COPIES = 5, 6, 20, 32, 2
_SHORT, _LONG = 4, 300
_RATE = 3e-3
_SMALL_PRESET = "shapes"


class Finding(NamedTuple):
    name: str
    fault: str | None
    skipped: bool = False


class _ToyText:
    """A text side that needs no download."""

    logit_scale = 20.0

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randn(1024, 48, generator=generator) / 10
        self.layers = torch.randn(48, 256, generator=generator), torch.randn(256, FEATURE_DIM, generator=generator)

    def token_vectors(self, text: str) -> Tensor:
        return self.tokens[[int.from_bytes(word.encode()) % 1021 for word in text.split()]]

    def encode(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        counted = torch.arange(vectors.shape[1]) < lengths[:, None]
        return ((vectors * counted[..., None]).sum(1) @ self.layers[0]).sin() @ self.layers[1]


class _Trial:
    def __init__(self, plugin: Plugin, settings: Settings, world: Literal["closed", "open"]) -> None:
        generator = np.random.default_rng(0)
        self.all_pairs = torch.cartesian_prod(torch.arange(ATTRS), torch.arange(OBJS))
        attr, obj = self.all_pairs.T
        # As in real splits, one object has a single training attribute, so some images lack a partner.
        is_seen = ((attr + obj) % 3 != 0) & ((obj < OBJS - 1) | (attr == 0))
        self.seen = self.all_pairs[is_seen]
        vocabulary = Vocabulary(
            tuple(f"attribute {letter}" for letter in "abcde"),
            tuple(f"object{number}" for number in range(OBJS)),
            generator.normal(0, 0.4, (ATTRS + OBJS, WORD_WIDTH)).astype(np.float32),
            self.seen.numpy(),
            np.full(len(self.seen), COPIES),
            self.all_pairs[~is_seen][::2].numpy(),
            FEATURE_DIM,
        )
        protocol = settings.protocol.model_copy(update={"world": world, "finetune": False})
        train = settings.train.model_copy(update={"optimizer": "adam", "lr": _RATE, "weight_decay": 0.0})
        self.blueprint = Blueprint(
            plugin, settings.model_copy(update={"protocol": protocol, "train": train}), vocabulary
        )
        self.pair = torch.arange(len(self.seen)).repeat(COPIES)
        attr, obj = self.seen[self.pair].T
        signs = torch.tensor(generator.normal(size=(ATTRS + OBJS, FEATURE_DIM)), dtype=torch.float32)
        noise = torch.tensor(generator.normal(0, 0.3, (len(attr), 3, 3, FEATURE_DIM)), dtype=torch.float32)
        maps = ((signs[attr] + signs[ATTRS + obj])[:, None, None] + noise).relu()
        self.x = maps.permute(0, 3, 1, 2) if self.blueprint.needs.maps else maps.mean((1, 2))
        self.sampler = Sampler(self.seen[self.pair], 0, 0, self.blueprint.needs.partners)

    def build(self, seed: int = 0) -> Learner:
        return self.blueprint.build(seed, torch.device("cpu"), _ToyText())

    def batch(self, epoch: int, size: int | None = None) -> Batch:
        plan = self.sampler.epoch(epoch)
        main, *others = (picks.take(slice(size)) for picks in plan.roles)
        attr, obj = self.seen[self.pair].T
        partners = [Partner(self.x[p.images], attr[p.images], obj[p.images], p.found) for p in others]
        pair = self.pair[main.images]
        return Batch(self.x[main.images], attr[main.images], obj[main.images], pair, plan.keys[:size], *partners)

    def steps(self, learner: Learner, count: int, size: int | None = None) -> Iterator[float]:
        """Each step is an epoch of its own, so that what a method changes by epoch is tried too."""
        optimizer = make_optimizer(learner, self.blueprint.settings.train) if learner.trains else None
        for step in range(count if optimizer else 0):
            assert optimizer is not None
            seed_everything("check", step)
            learner.train().method.start_epoch(min(step, _SHORT))
            optimizer.zero_grad()
            losses = learner(self.batch(step, size))
            if broken := [name for name, loss in losses.items() if not loss.isfinite()]:
                raise UserError(
                    f"The loss '{broken[0]}' is NaN or infinite at step {step + 1}. Look for a division by zero, the "
                    "logarithm of zero, or a mean over no samples (layers.masked_mean is safe)."
                )
            total = sum(losses.values(), torch.zeros(()))
            if not total.requires_grad:
                raise UserError("No loss depends on a parameter. Look for detach(), item() or no_grad in forward.")
            total.backward()
            optimizer.step()
            yield float(total.detach())

    def trained(self) -> Learner:
        learner = self.build()
        list(self.steps(learner, _SHORT))
        return learner

    @torch.no_grad()
    def scores(self, learner: Learner, images: Tensor | slice = slice(None), pairs: Tensor | None = None) -> Tensor:
        method, pairs = learner.eval().method, self.all_pairs if pairs is None else pairs
        return method.score(method.embed_images(self.x[images]), method.embed_pairs(pairs))


def _shapes(trial: _Trial) -> str | None:
    method = trial.build().eval().method
    with torch.no_grad():
        images, pairs = method.embed_images(trial.x), method.embed_pairs(trial.all_pairs)
        for name, embedded, given in (("embed_images", images, trial.x), ("embed_pairs", pairs, trial.all_pairs)):
            if not isinstance(embedded, Tensor) or embedded.shape[:1] != given.shape[:1]:
                return f"{name} must return one tensor, with a row for each of the {len(given)} that it is given."
        plain = method.score(images, pairs)
        for scores in [plain, *(method.apply_option(plain, trial.all_pairs, option) for option in method.options())]:
            if scores.shape != (len(images), len(pairs)):
                return f"Scores must be [images, pairs], here {[len(images), len(pairs)]}, not {list(scores.shape)}."
            if not scores.isfinite().all():
                return "A score is NaN or infinite. To rule a pair out, give it a low finite score."
    return None


def _finite_losses(trial: _Trial) -> str | None:
    for size in (None, 2):  # an epoch's last batch can be that small
        learner = trial.build()
        list(trial.steps(learner, _SHORT, size))
        if broken := [name for name, parameter in learner.method.named_parameters() if not parameter.isfinite().all()]:
            return f"A gradient makes {some(broken)} NaN or infinite. Look for the root or logarithm of zero."
    return None


def _gradients(trial: _Trial) -> str | None:
    learner = trial.build()
    idle = {name: parameter for name, parameter in learner.method.named_parameters() if parameter.requires_grad}
    grouped = {
        p for group in make_optimizer(learner, trial.blueprint.settings.train).param_groups for p in group["params"]
    }
    if left_out := [name for name, parameter in idle.items() if parameter not in grouped]:
        return f"param_groups leaves out {some(left_out)}. Add them to a group, or set requires_grad to False."
    for _ in trial.steps(learner, 2 * _SHORT):
        # A bias that a softmax cancels has a gradient of exactly zero, and is no fault.
        idle = {name: p for name, p in idle.items() if p.grad is None or not (p.grad.any() or name.endswith("bias"))}
    return f"No gradient reaches {some(idle)}. Use them in a loss, remove them, or make them buffers." if idle else None


def _overfits(trial: _Trial) -> str | None:
    learner, losses, beaten = trial.build(), [], 0.0
    for loss in trial.steps(learner, _LONG):
        losses.append(loss)
        if len(losses) % 10 == 0:
            scores = trial.scores(learner, pairs=trial.seen)
            beaten = float((scores < scores.gather(1, trial.pair[:, None])).sum() / (scores.numel() - len(scores)))
            if beaten >= 0.8 and loss < max(losses):
                return None
    return (
        f"After {_LONG} steps on one batch the loss went from {losses[0]:.3g} to {losses[-1]:.3g}, and the true pair "
        f"beats only {beaten:.0%} of the others. Check the signs (a higher score is likelier), that batch.pair is "
        "taken as a row of task.seen, and that forward trains what score uses."
    )


def _close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-3 * (first.max() - first.min()) + 1e-5 * first.abs().max())


def _independent(trial: _Trial) -> str | None:
    learner = trial.trained()
    whole, images, pairs = trial.scores(learner), torch.arange(len(trial.x)), trial.all_pairs
    if not torch.equal(whole, trial.scores(learner)):
        return "Two calls give different scores. Apply dropout and other draws only while self.training is true."
    if not _close(whole, torch.cat([trial.scores(learner, part) for part in images.tensor_split([1, 8])])):
        return "An image's scores depend on the other images of its batch. Use no batch statistics at test time."
    if not _close(whole, torch.cat([trial.scores(learner, pairs=part) for part in pairs.tensor_split([1, 8])], dim=1)):
        return (
            "A pair's score depends on the other pairs of its block. Use no softmax or statistics over the candidates."
        )
    if not _close(whole, trial.scores(learner, images.flip(0), pairs.flip(0)).flip(0, 1)):
        return "Scores depend on the order of the candidates. Embed the pairs that you are given, in their order."
    return None


def _round_trip(trial: _Trial) -> str | None:
    learner, other = trial.trained(), trial.build(seed=1)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save_model(Path(folder, "model"), learner.state_dict(), trial.blueprint.vocabulary)
        other.load_state_dict(checkpoints.load_model(Path(folder, "model"))[0])
    if not torch.equal(trial.scores(learner), trial.scores(other)):
        return (
            "A loaded checkpoint scores differently. "
            "Keep every tensor that is drawn or changes in a parameter or a buffer."
        )
    return None


def _repeats(trial: _Trial) -> str | None:
    if not torch.equal(trial.scores(trial.trained()), trial.scores(trial.trained())):
        return (
            "Two runs of one seed differ. Draw with batch.uniform or torch's own generator, and keep no global state."
        )
    return None


_CHECKS: dict[str, tuple[Callable[[_Trial], str | None], bool]] = {  # and whether it needs something to train
    "shapes": (_shapes, False),
    "finite losses": (_finite_losses, True),
    "every parameter gets a gradient": (_gradients, True),
    "overfits one batch": (_overfits, True),
    "scores do not depend on batch, block or order": (_independent, False),
    "a checkpoint's round trip": (_round_trip, False),
    "the same figures twice": (_repeats, False),
}


def check(entry: registry.Entry, config: Config) -> Iterator[Finding]:
    """In both worlds. A crash ends it, as every later check would only repeat that."""
    plugin = Plugin.read(entry)
    settings = config.resolve(
        entry.name, registry.method_card(entry), plugin.load().Config, _SMALL_PRESET, DatasetCard()
    )
    for name, (run, needs_training) in _CHECKS.items():
        try:
            trials = [_Trial(plugin, settings, "closed"), _Trial(plugin, settings, "open")]
            if needs_training and not trials[0].build().trains:
                yield Finding(name, None, skipped=True)
            elif fault := run(trials[0]):
                yield Finding(name, fault)
            else:
                fault = run(trials[1])
                yield Finding(name, fault and f"In the open world: {fault}")
        except (Exception, SystemExit) as error:
            yield Finding(name, plugin.explain(error))
            return
