"""`check`: tries a method on a small made-up task, and says what to fix."""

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
from czsl_bench.errors import some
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

ENDS_IN_ORDER = "does not hang, crash or exit"
_ADAPTS = "adapts at test time, alike twice"
_LONG_RUN = 300  # steps
_SMALL_PRESET = "shapes"


class CheckResult(NamedTuple):
    name: str
    fault: str | None
    skipped: bool = False
    warning: str | None = None


class _Warning(str):
    """What a check returns when the method passes, but the user should know something."""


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
                return f"Scores must be [images, pairs], here {list(counts)}, not {list(scores.shape)}."
            if not scores.isfinite().all():
                return "A score is NaN or infinite. To rule a pair out, give it a low finite score."
    return None


def _finite_losses(task: ToyTask) -> str | None:
    for size in (None, 2):  # an epoch's last batch can be that small
        model = task.build()
        list(steps(task, model, SHORT_RUN, size))
        if broken := [name for name, parameter in model.method.named_parameters() if not parameter.isfinite().all()]:
            return f"A gradient makes {some(broken)} NaN or infinite. Look for the root or logarithm of zero."
    return None


def _gradients(task: ToyTask) -> str | None:
    model = task.build()
    grouped = set(parameters_of(*make_optimizers(model, task.model_spec.settings.train).values()))
    trained = {name: parameter for name, parameter in model.method.named_parameters() if parameter.requires_grad}
    if left_out := [name for name, parameter in trained.items() if parameter not in grouped]:
        return f"param_groups leaves out {some(left_out)}. Add them to a group, or set requires_grad to False."
    if not (unused := unused_parameters(task)[0]):
        return None
    switches = switches_that_use(task, unused)
    if never_used := [name for name in unused if name not in switches]:
        return f"No gradient reaches {some(never_used)}. Use them in a loss, remove them, or make them buffers."
    return _Warning(
        f"With these settings, no gradient reaches {some(unused)}. They train with "
        f"{some(dict.fromkeys(switches.values()))}. An unused parameter does no harm, but it counts as trained."
    )


def _overfits(task: ToyTask) -> str | None:
    model, losses, beaten = task.build(), [], 0.0
    for loss in steps(task, model, _LONG_RUN):
        losses.append(loss)
        if len(losses) % 10 == 0:
            scores = task.scores(model, pairs=task.seen)
            beaten = float((scores < scores.gather(1, task.pair[:, None])).sum() / (scores.numel() - len(scores)))
            if beaten >= 0.8 and loss < max(losses):
                return None
    return (
        f"After {_LONG_RUN} steps on one batch the loss went from {losses[0]:.3g} to {losses[-1]:.3g}, and the true "
        f"pair beats only {beaten:.0%} of the others. Check the signs (a higher score is likelier), that batch.pair is "
        "taken as a row of task.seen, and that forward trains what score uses."
    )


def _close(first: Tensor, second: Tensor, in_half_precision: bool) -> bool:
    of_range, of_size = (0.03, 0.03) if in_half_precision else (1e-3, 1e-5)
    allowed = of_range * (first.max() - first.min()) + of_size * first.abs().max()
    return bool((first - second).abs().max() <= allowed)


def _scoring_changes(task: ToyTask, model: Model) -> str | None:
    blockwise.start(model)
    before = checkpoints.snapshot(model.state_dict())
    task.scores(model)
    return rules.changed_state(model, before)


def _leaves_state(task: ToyTask) -> str | None:
    model = task.build()
    frozen = rules.frozen_checksums(model)
    list(steps(task, model, SHORT_RUN))
    return rules.changed_towers(model, frozen) or _scoring_changes(task, model)


def _independent(task: ToyTask) -> str | None:
    model = trained(task)
    if _scoring_changes(task, model):
        return None  # the check before has named the cause
    whole, images, pairs = task.scores(model), torch.arange(len(task.pair)), task.all_pairs
    if not torch.equal(whole, task.scores(model)):
        return "Two calls give different scores. Apply dropout and other draws only while self.training is true."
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
    model, other = trained(task), task.build(seed=1)
    model.train().method.start_epoch(task.model_spec.settings.train.epochs - 1)  # any epoch may be the chosen one
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save_model(Path(folder, "model"), model.state_dict(), task.model_spec.vocabulary)
        other.load_state_dict(checkpoints.load_model(Path(folder, "model"))[0])
    if not torch.equal(task.scores(model), task.scores(other)):
        return (
            "A loaded checkpoint scores differently. "
            "Keep every number that is drawn or changes in a parameter or a buffer."
        )
    return None


def _repeats(task: ToyTask) -> str | None:
    if not torch.equal(task.scores(trained(task)), task.scores(trained(task))):
        return (
            "Two runs of one seed differ. Draw with batch.uniform or torch's own generator, and keep no global state."
        )
    return None


def _adapts(task: ToyTask) -> str | None:
    def scores(model: Model) -> Tensor:
        adapting.start_adapting(model, task.all_pairs.clone())
        batches = torch.arange(len(task.pair)).split(min(model.method.adapting_batch, 8))[:2]
        return torch.cat([adapting.score_adapting(model, task.take(b), (len(b), len(task.all_pairs))) for b in batches])

    if not torch.equal(scores(trained(task)), scores(trained(task))):
        return "Two fresh copies adapt differently. Keep no state in the class or the module."
    return None


_CHECKS: dict[str, tuple[Callable[[ToyTask], str | None], bool]] = {  # and whether it needs something to train
    "shapes": (_shapes, False),
    "finite losses": (_finite_losses, True),
    "every parameter gets a gradient": (_gradients, True),
    "overfits one batch": (_overfits, True),
    "scoring changes no state, and training nothing frozen": (_leaves_state, False),
    "scores do not depend on batch, block or order": (_independent, False),
    "a checkpoint's round trip": (_round_trip, False),
    "the same figures twice": (_repeats, False),
    _ADAPTS: (_adapts, False),
}


def toy_settings(entry: registry.Entry, plugin: Plugin, config: UserSettings, preset: str = _SMALL_PRESET) -> Settings:
    method = plugin.load()
    card, given = starting_card(entry, method), config.user_values(entry.name, preset)
    settings = config.resolve(entry.name, card, method.Config, preset, DatasetCard(), registry.datasets())
    return with_own_settings(settings, given, plugin, card, FEATURE_DIM, SEEN_PAIRS)


def _in_both_worlds(plugin: Plugin, settings: Settings, dataset: Dataset | None = None) -> list[ToyTask]:
    return [ToyTask(plugin, settings, "closed", dataset), ToyTask(plugin, settings, "open", dataset)]


@contextmanager
def _as_in_a_trial(plugin: Plugin, settings: Settings, dataset: Dataset | None) -> Iterator[list[ToyTask]]:
    """New tasks and a prepared process, so that nothing that a method does reaches the next check."""
    with prepared_process(TrialResources()):
        tasks = _in_both_worlds(plugin, settings, dataset)
        import_for_training(plugin)
        yield tasks


def _with_cure(findings: Collection[str], cure: str) -> str | None:
    return "\n".join([*findings, textwrap.fill(cure, 94)]) if findings else None


def _side_effects(
    plugin: Plugin, settings: Settings, dataset: Dataset | None, effects: SideEffects
) -> list[CheckResult]:
    for use in (_shapes, lambda task: list(steps(task, task.build(), 2))):
        # The later checks report errors.
        with (
            suppress(Exception, SystemExit),
            _as_in_a_trial(plugin, settings, dataset) as tasks,
            effects.watching(plugin.load()),
        ):
            for task in tasks:
                use(task)
    copy = "Write `x = x * 2` for `x *= 2`, or clone the tensor first."
    leave = (
        "All methods must run under the same settings, and each seed with its own draws. "
        "Use train.precision or a `with` block, and a torch.Generator for a seed of your own."
    )
    return [
        CheckResult("leaves the tensors that it is handed alone", _with_cure(effects.edits, copy)),
        CheckResult("leaves torch's global settings alone", _with_cure(effects.settings, leave)),
    ]


def _in_turn(name: str, tasks: list[ToyTask]) -> CheckResult:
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
    """In both worlds, and in this process. An error ends it, as every later check would only repeat that."""
    plugin = Plugin.read(entry)
    effects = SideEffects()
    effects.note_settings(list(import_method(plugin)), "Its import")
    settings = toy_settings(entry, plugin, config, dataset.name if dataset else _SMALL_PRESET)
    adapts = plugin.load().needs_for(plugin.load().Config.model_validate(settings.method)).adapts
    yield from _side_effects(plugin, settings, dataset, effects)
    for name in [name for name in _CHECKS if adapts or name != _ADAPTS]:
        try:
            with _as_in_a_trial(plugin, settings, dataset) as tasks:
                result = _in_turn(name, tasks)
        except SystemExit as error:
            yield CheckResult(ENDS_IN_ORDER, f"{plugin.explain(error)}\nRaise an error in place of exiting.")
            return
        except Exception as error:
            by_name = isinstance(error, KeyError) and not dataset
            hint = "\nThe task's names are made up. For a dataset's own, give --dataset." if by_name else ""
            yield CheckResult(name, plugin.explain(error) + hint)
            return
        yield result
