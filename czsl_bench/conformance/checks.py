"""Runs a method on a small synthetic task, and reports what must be fixed."""

import functools
import tempfile
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.config.settings import Settings
from czsl_bench.conformance.side_effects import SideEffects
from czsl_bench.conformance.toy_task import FEATURE_DIM, SEEN_PAIRS, SHORT_RUN, ToyTask
from czsl_bench.conformance.toy_training import steps, trained
from czsl_bench.conformance.unused import switches_that_use, unused_parameters
from czsl_bench.data.dataset import Dataset
from czsl_bench.errors import list_names
from czsl_bench.experiments.presets import with_own_settings
from czsl_bench.launch.isolation.imports import import_for_training, import_method
from czsl_bench.launch.process import prepared_process
from czsl_bench.model import checkpoints
from czsl_bench.model.module import Model
from czsl_bench.plugins import registry
from czsl_bench.plugins.inheritance import starting_card
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.runtime.rank import TrialResources
from czsl_bench.scoring import adapting, blockwise, rules
from czsl_bench.scoring.blockwise import Block, option_scores
from czsl_bench.scoring.rounding import uses_half_precision
from czsl_bench.training.optimizers import make_optimizers, parameters_of

ENDS_NORMALLY = "does not hang, crash or exit"
_ADAPTS = "test-time adaptation gives the same scores twice"
_LONG_RUN = 300  # steps
_SMALL_PRESET = "shapes"


class CheckResult(NamedTuple):
    """The result of one check. `fault` is None if the method has passed."""

    name: str
    fault: str | None
    skipped: bool = False
    warning: str | None = None


class _Warning(str):
    """A check returns this if the method passes, but the user should know something."""


# Each check below returns a message that describes the fault, or None if the method passes.


def _shapes(task: ToyTask) -> str | None:
    model = task.build().eval()
    method = model.method
    with torch.no_grad():
        method.start_scoring()
        counts = len(task.pair), len(task.all_pairs)
        try:
            images = blockwise.checked(method.embed_images(model.features(task.take())), "embed_images", counts[0])
            pairs = blockwise.checked(method.embed_pairs(task.all_pairs), "embed_pairs", counts[1])
        except NotImplementedError as error:
            return str(error)
        plain = method.score(images, pairs)
        block = Block(slice(None), slice(None), task.all_pairs, plain, (images, pairs))
        for scores in [plain, *(option_scores(method, block, option) for option in method.options())]:
            if scores.shape != counts:
                return f"The scores must have the shape [images, pairs], here {list(counts)}, not {list(scores.shape)}."
            if not scores.isfinite().all():
                return "A score is NaN or infinite. To rule a pair out, give it a low finite score."
    return None


def _finite_losses(task: ToyTask) -> str | None:
    # The last batch of an epoch can have only two images, and both may lack a partner.
    cases = [(None, True), (2, True)]
    if task.batch(0).same_obj is not None:
        cases.append((2, False))
    for size, partners in cases:
        model = task.build()
        list(steps(task, model, SHORT_RUN, size, partners))
        if broken := [name for name, parameter in model.method.named_parameters() if not parameter.isfinite().all()]:
            return f"A gradient makes {list_names(broken)} NaN or infinite. Look for the root or logarithm of zero."
    return None


def _gradients(task: ToyTask) -> str | None:
    model = task.build()
    grouped = set(parameters_of(*make_optimizers(model, task.model_spec.settings.train).values()))
    trained = {name: parameter for name, parameter in model.method.named_parameters() if parameter.requires_grad}
    if left_out := [name for name, parameter in trained.items() if parameter not in grouped]:
        return f"param_groups leaves out {list_names(left_out)}. Add them to a group, or set requires_grad to False."
    if not (unused := unused_parameters(task)[0]):
        return None
    switches = switches_that_use(task, unused)
    if never_used := [name for name in unused if name not in switches]:
        return f"No gradient reaches {list_names(never_used)}. Use them in a loss, remove them, or make them buffers."
    return _Warning(
        f"With these settings, no gradient reaches {list_names(unused)}. They train with "
        f"{list_names(dict.fromkeys(switches.values()))}. An unused parameter does no harm, but it counts as trained."
    )


def _overfits(task: ToyTask) -> str | None:
    model = task.build()
    losses = []
    beaten = 0.0  # the fraction of wrong pairs that score lower than the true pair
    for loss in steps(task, model, _LONG_RUN):
        losses.append(loss)
        if len(losses) % 10 == 0:
            scores = task.scores(model, pairs=task.seen)
            true_scores = scores.gather(1, task.pair[:, None])
            wrong_pairs = scores.numel() - len(scores)
            beaten = float((scores < true_scores).sum() / wrong_pairs)
            if beaten >= 0.8 and loss < max(losses):
                return None
    return (
        f"After {_LONG_RUN} steps on one batch the loss went from {losses[0]:.3g} to {losses[-1]:.3g}, and the true "
        f"pair beats only {beaten:.0%} of the others. Check the signs: a higher score means a more likely pair. "
        "Also check that batch.pair is used as an index into task.seen, and that forward trains the parameters "
        "that score uses."
    )


def _close(first: Tensor, second: Tensor, in_half_precision: bool) -> bool:
    range_tolerance, size_tolerance = (0.03, 0.03) if in_half_precision else (1e-3, 1e-5)
    allowed = range_tolerance * (first.max() - first.min()) + size_tolerance * first.abs().max()
    return bool((first - second).abs().max() <= allowed)


def _scoring_changes(task: ToyTask, model: Model) -> str | None:
    blockwise.start(model)
    before = checkpoints.snapshot(model.state_dict())
    task.scores(model)
    return rules.changed_state(model, before)


def _keeps_state(task: ToyTask) -> str | None:
    model = task.build()
    frozen = rules.frozen_checksums(model)
    list(steps(task, model, SHORT_RUN))
    return rules.changed_towers(model, frozen) or _scoring_changes(task, model)


def _independent(task: ToyTask) -> str | None:
    model = trained(task)
    if _scoring_changes(task, model):
        return None  # the previous check has already reported the cause
    whole = task.scores(model)
    images = torch.arange(len(task.pair))
    pairs = task.all_pairs
    if not torch.equal(whole, task.scores(model)):
        return (
            "Two calls give different scores. Use dropout and other random operations only while self.training is true."
        )
    close = functools.partial(_close, whole, in_half_precision=uses_half_precision(lambda: task.scores(model)))
    if not close(torch.cat([task.scores(model, part) for part in images.tensor_split([1, 8])])):
        return "An image's scores depend on the other images of its batch. Use no batch statistics at test time."
    if not close(torch.cat([task.scores(model, pairs=part) for part in pairs.tensor_split([1, 8])], dim=1)):
        return (
            "A pair's score depends on the other pairs of its block. Use no softmax or statistics over the candidates."
        )
    if not close(task.scores(model, images.flip(0), pairs.flip(0)).flip(0, 1)):
        return "Scores depend on the order of the candidates. Embed the pairs that you are given, in their order."
    return None


def _round_trip(task: ToyTask) -> str | None:
    model = trained(task)
    other = task.build(seed=1)
    model.train().method.start_epoch(task.model_spec.settings.train.epochs - 1)  # any epoch can be selected
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save_model(Path(folder, "model"), model.state_dict(), task.model_spec.vocabulary)
        other.load_state_dict(checkpoints.load_model(Path(folder, "model"))[0])
    if not torch.equal(task.scores(model), task.scores(other)):
        return (
            "A loaded checkpoint scores differently. "
            "Keep every number that is random, or that changes, in a parameter or a buffer."
        )
    return None


def _repeats(task: ToyTask) -> str | None:
    if not torch.equal(task.scores(trained(task)), task.scores(trained(task))):
        return (
            "Two runs of one seed differ. Get random numbers from batch.uniform or from torch's default "
            "generator, and keep no global state."
        )
    return None


def _adapts(task: ToyTask) -> str | None:
    def scores(model: Model) -> Tensor:
        adapting.start_adapting(model, task.all_pairs.clone())
        batches = torch.arange(len(task.pair)).split(min(model.method.adapting_batch, 8))[:2]
        return torch.cat([adapting.score_adapting(model, task.take(b), (len(b), len(task.all_pairs))) for b in batches])

    if not torch.equal(scores(trained(task)), scores(trained(task))):
        return "Two new copies of the method adapt differently. Keep no state in the class or in the module."
    return None


# By name: the check, and whether it applies only to methods that take training steps.
_CHECKS: dict[str, tuple[Callable[[ToyTask], str | None], bool]] = {
    "shapes": (_shapes, False),
    "finite losses": (_finite_losses, True),
    "every parameter gets a gradient": (_gradients, True),
    "overfits one batch": (_overfits, True),
    "scoring changes no state, and training no frozen weight": (_keeps_state, False),
    "scores do not depend on batch, block or order": (_independent, False),
    "a checkpoint restores the scores": (_round_trip, False),
    "one seed gives the same scores twice": (_repeats, False),
    _ADAPTS: (_adapts, False),
}


def toy_settings(entry: registry.Entry, plugin: Plugin, config: UserSettings, preset: str = _SMALL_PRESET) -> Settings:
    """Returns the method's settings for the toy task, from a preset and the user's settings."""
    method = plugin.load()
    card = starting_card(entry, method)
    given = config.user_values(entry.name, preset)
    settings = config.resolve(entry.name, card, method.Config, preset, DatasetCard(), registry.datasets())
    return with_own_settings(settings, given, plugin, card, FEATURE_DIM, SEEN_PAIRS)


def _in_both_worlds(plugin: Plugin, settings: Settings, dataset: Dataset | None = None) -> list[ToyTask]:
    return [ToyTask(plugin, settings, "closed", dataset), ToyTask(plugin, settings, "open", dataset)]


@contextmanager
def _fresh_tasks(plugin: Plugin, settings: Settings, dataset: Dataset | None) -> Iterator[list[ToyTask]]:
    """Yields new tasks in a prepared process, so that one check cannot affect the next."""
    with prepared_process(TrialResources()):
        tasks = _in_both_worlds(plugin, settings, dataset)
        import_for_training(plugin)
        yield tasks


def _with_fix(findings: Collection[str], fix: str) -> str | None:
    return "\n".join([*findings, textwrap.fill(fix, 94)]) if findings else None


def _side_effects(
    plugin: Plugin, settings: Settings, dataset: Dataset | None, effects: SideEffects
) -> list[CheckResult]:
    for use in (_shapes, lambda task: list(steps(task, task.build(), 2))):
        # The later checks report errors.
        with (
            suppress(Exception, SystemExit),
            _fresh_tasks(plugin, settings, dataset) as tasks,
            effects.watching(plugin.load()),
        ):
            for task in tasks:
                use(task)
    copy = "Write `x = x * 2` for `x *= 2`, or clone the tensor first."
    leave = (
        "All methods must run under the same global settings, and each seed must have its own random numbers. "
        "Use train.precision or a `with` block. If you need a fixed seed, use your own torch.Generator."
    )
    return [
        CheckResult("does not modify its input tensors", _with_fix(effects.edits, copy)),
        CheckResult("does not change torch's global settings", _with_fix(effects.settings, leave)),
    ]


def _run_check(name: str, tasks: list[ToyTask]) -> CheckResult:
    run, needs_training = _CHECKS[name]
    if needs_training and not tasks[0].build().takes_steps:
        return CheckResult(name, None, skipped=True)
    warning = None
    for task, prefix in zip(tasks, ("", "In the open world: "), strict=True):
        finding = run(task)
        if isinstance(finding, _Warning):
            warning = warning or prefix + finding
        elif finding:
            return CheckResult(name, prefix + finding)
    return CheckResult(name, None, warning=warning)


def check(entry: registry.Entry, config: UserSettings, dataset: Dataset | None = None) -> Iterator[CheckResult]:
    """Runs all checks in this process, in the closed and the open world, and yields their results.

    An exception ends the checks, because every later check would only repeat it.
    """
    plugin = Plugin.read(entry)
    effects = SideEffects()
    effects.note_settings(list(import_method(plugin)), "Its import")
    settings = toy_settings(entry, plugin, config, dataset.name if dataset else _SMALL_PRESET)
    adapts = plugin.load().needs_for(plugin.load().Config.model_validate(settings.method)).adapts
    yield from _side_effects(plugin, settings, dataset, effects)
    for name in [name for name in _CHECKS if adapts or name != _ADAPTS]:
        try:
            with _fresh_tasks(plugin, settings, dataset) as tasks:
                result = _run_check(name, tasks)
        except SystemExit as error:
            yield CheckResult(ENDS_NORMALLY, f"{plugin.explain(error)}\nRaise an error instead of exiting.")
            return
        except Exception as error:
            by_name = isinstance(error, KeyError) and not dataset
            hint = "\nThe task's names are made up. To use a dataset's names, give --dataset." if by_name else ""
            yield CheckResult(name, plugin.explain(error) + hint)
            return
        yield result
