"""Marks: facts about an experiment that a reader needs for a fair comparison, such as a search for settings.

Each mark is declared once, in MARKS. Signs, notes, LaTeX, JSON, `compare`, a pack's README and the report's glossary
all use that declaration.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from czsl_bench.errors import list_names, pluralize
from czsl_bench.records.formats import Inherited, Marks
from czsl_bench.records.result_set import ResultSet, grouped

IMPROVING = "↗"
_INPUTS = {"pooled": "the pooled feature", "maps": "the last map", "tokens": "the last tokens", "id": "images' ids"}


@dataclass(frozen=True)
class Mark:
    """The declaration of one mark: how it is read from an experiment, and how it is shown."""

    key: str  # in JSON and CSV; also the field of Marks that holds its value, unless `read` is given
    # What the experiment did, in the past tense, so that it can follow one name or several. Empty for no note.
    meaning: str = ""
    sign: str = ""  # printed beside the experiment's name
    latex: str = ""  # the sign in LaTeX, if it is not ASCII
    read: Callable[[ResultSet], Any] | None = None
    detail: Callable[[ResultSet], str] | None = None  # `meaning` with this experiment's own values; empty for no note
    warns: bool = False  # print the note even if every experiment has the mark, as for a mark with a sign
    combine: Callable[[list[Any]], Any] = max  # combines the values for a row that covers several datasets
    field: str = ""  # the field of Marks that it is read from, if that is not `key`

    def value(self, result: ResultSet) -> Any:
        """Returns the mark's value for an experiment, as JSON and CSV show it."""
        return self.read(result) if self.read else getattr(result.marks, self.key)

    def remark(self, result: ResultSet) -> str:
        """Returns what a note says about this experiment, or an empty string if the mark does not apply."""
        if self.detail:
            return self.detail(result)
        return self.meaning if self.value(result) else ""

    def seeds(self, result: ResultSet) -> list[int]:
        """Returns the seeds that have a yes-or-no mark. The list is empty if all seeds have it."""
        if self.read or self.detail:
            return []
        seeds = [run.seed for run in result.runs if getattr(run.marks, self.key)]
        return seeds if len(seeds) < len(result.runs) else []

    @property
    def inherited(self) -> bool:
        """Whether an experiment that starts from another experiment's weights inherits this mark."""
        field = Marks.model_fields.get(self.field or self.key)
        return field is not None and any(isinstance(marker, Inherited) for marker in field.metadata)

    @property
    def explanation(self) -> str:
        """The mark's entry in the report's glossary."""
        inherited = " An experiment that starts from its weights gets the mark too." if self.inherited else ""
        return f"The experiment {self.meaning}.{inherited}"


def _if(value: Any, text: str) -> str:
    return text if value else ""


def _inputs(result: ResultSet) -> str:
    names = result.marks.reads_from_backbone or ()
    kinds = dict.fromkeys(name.removesuffix("_2") for name in names)
    words = [_INPUTS.get(kind, kind) for kind in kinds if not kind.startswith("stage")]
    if stages := [kind.removeprefix("stage") for kind in kinds if kind.startswith("stage")]:
        words.append(f"{'stages' if len(stages) > 1 else 'stage'} {', '.join(stages)}")
    return " and ".join(words) + _if(any(name.endswith("_2") for name in names), ", of two views")


def _reads(result: ResultSet) -> str:
    """Describes which features an experiment read. The pooled feature is the usual input, so it gets no note."""
    marks = result.marks
    if marks.reads_from_backbone is None:
        return _if(not marks.imported, "did not record which features were read")
    return _if(marks.reads_from_backbone not in ((), ("pooled",)) and not marks.own_network, f"read {_inputs(result)}")


def _backbone_trained(result: ResultSet) -> str:
    share = result.marks.backbone_trained
    if not result.marks.adapted:
        return ""
    if share is None:
        return _if(result.records, "did not record how much of the backbone was trained")
    return _if(share, f"trained {100 * share:.3g}% of the backbone's own weights")


def _tuned(result: ResultSet) -> str:
    budgets = []
    for budget, runs in grouped(result.runs, lambda run: run.marks.tuned).items():
        if budget:
            origin = _if(budget.origin, f", in another protocol ({budget.origin})")
            seeds = _if(len(runs) < len(result.runs), f", for {_seeds([run.seed for run in runs])}")
            budgets.append(f"{pluralize(budget.trials, 'trial')} of up to {budget.epochs} epochs{origin}{seeds}")
    return _if(budgets, f"had a search on val of {' and '.join(budgets)}")


def _budget(name: str) -> Callable[[ResultSet], Any]:
    return lambda result: result.marks.tuned and getattr(result.marks.tuned, name)


def _declared(result: ResultSet) -> str | None:
    return ", ".join(f"{name}={value}" for name, value in result.run.declared.items()) or None


def _init_from(result: ResultSet) -> str | None:
    return result.run.settings.train.get("init_from") or None


def _started_from(result: ResultSet) -> str:
    parent = result.run.parent
    method = f"{parent.method} " if parent and not result.marks.rescored else ""
    return _if(_init_from(result), f"started from the weights of {method}{_init_from(result)}")


def _parents_protocol(result: ResultSet) -> str:
    had = result.protocol.get("parent")
    return _if(had, f"used weights that were trained with {had}")


def _unadapted(result: ResultSet) -> float | None:
    key = result.headline().key()
    found = [record.without_adaptation["test"][key] for record in result.records.values() if record.without_adaptation]
    return sum(found) / len(found) if found else None


def _without_adaptation(result: ResultSet) -> str:
    auc = _unadapted(result)
    return "" if auc is None else f"had a {result.headline().name('test')} of {auc:.1f} without adaptation"


def _margin_effect(result: ResultSet) -> float:
    return max((record.details.margin_effect for record in result.records.values()), default=0.0)


def _close_scores(result: ResultSet) -> str:
    effect = _margin_effect(result)
    return _if(effect, f"had tied or very close scores, so the standard metrics are off by up to {effect:.1f} points")


def _shared_images(result: ResultSet) -> str:
    images = result.shared_images or 0
    return _if(images, f"had {pluralize(images, 'val or test image')} with the pixels of a training image")


def _unseen_in_training(result: ResultSet) -> str:
    images = result.marks.unseen_in_training or 0
    return _if(images, f"trained on {pluralize(images, 'image')} in which an unseen pair also shows")


def _seeds(seeds: Sequence[int]) -> str:
    return f"{'seed' if len(seeds) == 1 else 'seeds'} {list_names(seeds)}"


def _union(lists: list[list[Any]]) -> list[Any]:
    return sorted({item for items in lists for item in items})


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


_MARKS = (
    Mark("heldout_names", "trained with the names of the held-out pairs", "†", r"\dag{}"),
    Mark("adapted", "trained added parts inside the backbone", "◊", r"$\diamond$"),
    Mark("backbone_trained", "trained some of the backbone's own weights", detail=_backbone_trained, warns=True),
    Mark("rescored", "trained in the other world, and chose the checkpoint there", "§", r"\S{}"),
    Mark("imported", "came from another program, with an unchecked protocol", "¶", r"\P{}"),
    Mark(
        "declared",
        "was described by its author, and nothing checked that description",
        read=_declared,
        detail=lambda result: _if(result.run.declared, f"declared {_declared(result)} (not checked)"),
        warns=True,
        combine=_listed,
    ),
    Mark(
        "trained_elsewhere",
        "loaded weights that were trained elsewhere, in an unknown protocol",
        "◁",
        r"$\triangleleft$",
    ),
    Mark("weighted", "chose how often to see each training image", "≋", r"$\sim$"),
    Mark(
        "init_from",
        "started from another experiment's weights",
        "→",
        r"$\rightarrow$",
        _init_from,
        _started_from,
        combine=_listed,
    ),
    Mark(
        "parent_protocol",
        "used weights that were trained in another protocol",
        read=lambda result: result.protocol.get("parent"),
        detail=_parents_protocol,
        warns=True,
        combine=_listed,
    ),
    Mark("closed_vocabulary", "could not name the words that only val and test have", "∅", r"$\emptyset$"),
    Mark("test_time", "adapted to the val and test images"),
    Mark(
        "test_auc_without_adaptation",
        "also scored test without adaptation",
        read=_unadapted,
        detail=_without_adaptation,
        warns=True,
    ),
    Mark("tuned_trials", "had a search for settings on val", "‡", r"\ddag{}", _budget("trials"), _tuned, field="tuned"),
    Mark("tuned_epochs", read=_budget("epochs")),
    Mark("tuned_origin", read=_budget("origin"), combine=_listed),
    Mark(
        "trained",
        "had nothing to train, and ran once",
        "°",
        r"$^\circ$",
        detail=lambda result: _if(not result.marks.trained, "had nothing to train, and ran once"),
    ),
    Mark(
        "margin_effect",
        "had tied or very close scores, which hm_exact and auc_exact measure better than the standard metrics",
        "≈",
        r"$\approx$",
        _margin_effect,
        _close_scores,
    ),
    Mark(
        "still_improving",
        "peaked on val in the last tenth of training, so more epochs may help",
        IMPROVING,
        r"$\nearrow$",
        lambda result: result.still_improving,
    ),
    Mark("outdated", "ran before a correction or a change of parent, and must run again", "≠", r"$\neq$"),
    Mark(
        "reads_from_backbone",
        "read more of the backbone than its pooled feature",
        read=lambda result: result.marks.reads_from_backbone and list(result.marks.reads_from_backbone),
        detail=_reads,
        combine=_union,
    ),
    Mark(
        "own_network",
        "computed features without the backbone",
        "⊕",
        r"$\oplus$",
        detail=lambda result: _if(result.marks.own_network, f"read {_inputs(result)}, without the backbone"),
    ),
    Mark(
        "borrowed_preset",
        "used a preset from another dataset",
        read=lambda result: result.run.borrowed_preset,
        combine=_listed,
    ),
    Mark(
        "shared_images",
        "had val or test images with the pixels of a training image",
        read=lambda result: result.shared_images,
        detail=_shared_images,
        warns=True,
        combine=sum,
    ),
    Mark(
        "unseen_in_training",
        "trained on images in which an unseen pair also shows",
        detail=_unseen_in_training,
        warns=True,
        combine=sum,
    ),
    Mark("rows_of_method", read=lambda result: result.alternatives),
    Mark("val_rank", read=lambda result: result.val_rank),
    Mark(
        "failed",
        "failed on some seeds",
        "!",
        read=lambda result: result.failed,
        detail=lambda result: _if(result.failed, f"failed on {_seeds(result.failed)}"),
        combine=_union,
    ),
    Mark(
        "missing",
        "did not finish some seeds",
        "?",
        read=lambda result: result.missing,
        detail=lambda result: _if(result.missing, f"did not finish {_seeds(result.missing)}"),
        combine=_union,
    ),
)
MARKS = {mark.key: mark for mark in _MARKS}


def signs(results: Sequence[ResultSet]) -> str:
    """Returns the signs of all marks that apply to any of these experiments."""
    return "".join(mark.sign for mark in _MARKS if mark.sign and any(map(mark.remark, results)))


def values(results: Sequence[ResultSet]) -> dict[str, Any]:
    """Returns the marks' values for one experiment, or combined for one row's experiments on several datasets."""
    found = {}
    for mark in _MARKS:
        known = [value for result in results if (value := mark.value(result)) is not None]
        found[mark.key] = mark.combine(known) if known else None
    return found


def val_rank_remark(result: ResultSet) -> str:
    """Describes an experiment's val rank among its method's experiments. The text is empty if there are no others."""
    if result.alternatives == 1:
        return ""
    if result.val_rank == 1:
        return f"came first on val among {result.alternatives} experiments of the same method"
    return f"came in place {result.val_rank} on val among {result.alternatives} experiments of the same method"
