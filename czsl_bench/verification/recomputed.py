"""The checks that need the dataset: the split is the claimed one, and the weights give the stored scores."""

import numpy as np

from czsl_bench.data import verify
from czsl_bench.errors import UserError
from czsl_bench.evaluation.metrics import metrics, val_tolerance
from czsl_bench.evaluation.summary import Summary
from czsl_bench.experiments.workspace import Workspace
from czsl_bench.inference.restore import RestoreOptions, TrainedRun
from czsl_bench.records.formats import Record
from czsl_bench.records.seed_folder import SeedFolder
from czsl_bench.scoring.adapting import final_summaries
from czsl_bench.scoring.rounding import FULL_PRECISION, HALF_PRECISION, Tolerance
from czsl_bench.sweeps.progress import ProgressDisplay
from czsl_bench.verification.outcomes import Failed
from czsl_bench.verification.stored import Claim, stored_summaries

_SHARE_OF_IMAGES_EXCUSED = 0.01  # rounding can change a discrete choice within a method, such as an argmax
# The marks that follow from a method's code and settings, each with the first record format that has it.
_MARKS_SINCE = {"heldout_names": 1, "adapted": 3, "test_time": 3, "own_network": 3, "trained_elsewhere": 4}


def split(claim: Claim, data: str, workspace: Workspace) -> str:
    """Checks that the experiment was run on the dataset `data`, and that its scores have that dataset's labels."""
    location, dataset = workspace.dataset(data)
    for folder, record in claim.seeds:
        if record.content.split != dataset.fingerprint:
            raise Failed(
                f"The experiment was run on another split than {data}: the images, labels or pair lists differ."
            )
        if record.k != dataset.k:
            raise Failed(f"The experiment is judged at k = {record.k}, but {dataset.name} at k = {dataset.k}.")
        if record.format >= 3 and record.filtered != dataset.filtered:
            raise Failed(f"The experiment and {dataset.name} disagree on whether the filtered metrics count.")
        is_known = bool(location.card.archives)  # a copy under another name has no published counts
        if record.published_split and is_known and verify.version(dataset, location.card) != "published":
            raise Failed(f"The record claims the published split, but {data} is not the published split.")
        for split_name, summary in stored_summaries(folder).items():
            labels = dataset.split.labels[dataset.split.rows(split_name)]
            stated = summary.pairs @ [len(dataset.split.objs), 1]
            if record.marks.imported:  # its rows may be in the other program's order
                same_labels = np.array_equal(np.sort(stated), np.sort(labels))
            else:
                same_labels = np.array_equal(stated, labels)
            if not same_labels or not np.array_equal(summary.seen, np.isin(stated, dataset.split.seen)):
                raise Failed(f"The {split_name} scores of seed {record.seed} do not have the labels of {dataset.name}.")
    return f"The split is that of {dataset.name}, and the scores have its labels."


def scores(claim: Claim, options: RestoreOptions, workspace: Workspace) -> str:
    """Checks that the weights give the stored scores. This runs the method's code, which the user must trust."""
    with ProgressDisplay() as display:
        gaps = [_score_again(folder, record, options, workspace, display) for folder, record in claim.seeds]
    return f"The weights give the stored scores. No metric differs by more than {max(gaps):.2f} points."


def _score_again(
    folder: SeedFolder, record: Record, options: RestoreOptions, workspace: Workspace, display: ProgressDisplay
) -> float:
    """Scores one seed again, and returns the largest difference between a stored metric and its new value."""
    try:
        trained = TrainedRun(folder, record, options, workspace)
        with trained.evaluator(display.bank) as evaluator:
            marks = evaluator.experiment.run.marks
            on_gpu = evaluator.rank.device.type != "cpu"
            summaries, chosen = final_summaries(evaluator)
    except (Exception, SystemExit) as error:  # it is someone else's code, and may raise anything
        reason = str(error) if isinstance(error, UserError) else repr(error)
        raise Failed(f"Seed {record.seed} could not be scored again. {reason}") from None
    for name, since in _MARKS_SINCE.items():
        if record.format >= since and getattr(marks, name) and not getattr(record.marks, name):
            raise Failed(f"The method's code calls for the mark {name}, which the record of seed {record.seed} lacks.")
    used_gpu = on_gpu or record.hardware.get("device", "cpu") != "cpu"
    tolerance = HALF_PRECISION if used_gpu or record.settings.protocol.backbone_precision == "bf16" else FULL_PRECISION
    for split_name, stored in stored_summaries(folder).items():
        for filtered in (False, True):
            differing = _differing_images(stored.judged(filtered), summaries[split_name].judged(filtered), tolerance)
            if differing.mean() > _SHARE_OF_IMAGES_EXCUSED:
                raise Failed(
                    f"The weights of seed {record.seed} give other scores than the stored ones, for "
                    f"{differing.sum():,} of the {len(differing):,} {split_name} images."
                )
    gaps = []
    for split_name, summary in summaries.items():
        stated = getattr(record.metrics, split_name)
        now = metrics(summary)
        _require_same_areas(f"seed {record.seed} a {split_name}", stated, now, summary)
        gaps += [abs(stated[key] - now[key]) for key in stated.keys() & now.keys()]
        if plain := record.without_adaptation.get(split_name):
            plain_now = chosen.get("without_adaptation", {}).get(split_name, now)
            _require_same_areas(f"seed {record.seed}, without adaptation, a {split_name}", plain, plain_now, summary)
    return float(max(gaps))


def _differing_images(stored: Summary, now: Summary, tolerance: Tolerance) -> np.ndarray:
    first, second = (np.column_stack([each.true, each.seen_rivals, each.unseen_rivals]) for each in (stored, now))
    finite = second[np.isfinite(second)]
    spread = np.ptp(np.quantile(finite, [0.25, 0.75]))
    size = np.median(abs(finite))
    allowed = tolerance.of_spread * spread + tolerance.of_size * size
    differs = ~np.isclose(first, second, rtol=tolerance.of_size, atol=allowed).all(axis=1)
    if tolerance == FULL_PRECISION:  # in half precision, close pairs often change places
        differs |= (stored.attr_ahead != now.attr_ahead) | (stored.obj_ahead != now.obj_ahead)
    return np.asarray(differs)


def _require_same_areas(subject: str, stated: dict[str, float], now: dict[str, float], summary: Summary) -> None:
    """Compares the exact AUCs, which show many small changes to the scores but are hardly moved by rounding."""
    one_image = 100 / min(summary.seen.sum(), (~summary.seen).sum())
    for key in sorted(stated.keys() & now.keys()):
        if key.startswith("auc_exact") and abs(stated[key] - now[key]) > val_tolerance(now[key]) + one_image:
            raise Failed(f"The weights give {subject} {key} of {now[key]:.2f}, but its record says {stated[key]:.2f}.")
