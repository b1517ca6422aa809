"""Says which method leads a ranking, and whether the lead exceeds noise.

Each method uses its best experiment on val.
"""

from collections.abc import Mapping, Sequence

from czsl_bench.errors import UserError, list_names
from czsl_bench.evaluation.statistics import ALPHA, tied_with_best, welch_p
from czsl_bench.records.consistency import EditedRecord
from czsl_bench.records.result_set import ResultSet
from czsl_bench.reporting.comparison import compare_two
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.marks import val_rank_remark


def verdict(ranking: Ranking, names: Mapping[ResultSet, str]) -> tuple[str, str]:
    """Returns the finding in one sentence, and a text on how far it can be trusted."""
    chosen = ranking.val_choices()
    if not chosen:
        return "No seed has finished.", ""
    metric = ranking.headline().name("test")
    best = chosen[0]
    choices = [f"{names[result]} {said}." for result in chosen[:2] if (said := val_rank_remark(result))]
    if len(chosen) == 1:
        finding = f"{names[best]} has a {metric} of {best.auc('test').mean:.1f}."
        return finding, " ".join([*choices, "There is no other method to rank it against."])
    means = [result.auc("test").mean for result in chosen[:2]]
    places = 1 if means[0] - means[1] >= 0.1 else 2
    first, second = (f"{mean:.{places}f}" for mean in means)
    if first == second:
        return f"{names[best]} and {names[chosen[1]]} share the best {metric}: {first}.", " ".join(choices)
    finding = f"{names[best]} has the best {metric}: {first}, against {second} for {names[chosen[1]]}."
    return finding, " ".join([_trust(chosen, names), *choices])


def _trust(chosen: Sequence[ResultSet], names: Mapping[ResultSet, str]) -> str:
    seeds = [result.auc("test") for result in chosen]
    if tied := [names[result] for result, tie in zip(chosen[1:], tied_with_best(seeds)[1:], strict=True) if tie]:
        return f"The lead is within noise: the seeds cannot tell it from {list_names(tied)}."
    untested = [result for result in chosen[1:] if welch_p(seeds[0], result.auc("test")) is None]
    if chosen[1] in untested:
        return "Whether the lead is beyond noise is unknown: one seed says nothing of how much seeds vary."
    caveat = f" It is untested against {list_names(map(names.get, untested))}, which had one seed." if untested else ""
    return _over_images(chosen, names) + caveat


def _over_images(chosen: Sequence[ResultSet], names: Mapping[ResultSet, str]) -> str:
    """Tests a lead that is not a tie over seeds against the noise of the test images too."""
    first, second = chosen[:2]
    try:
        comparison = compare_two(
            (first, second), (names[first], names[second]), first.headline().key(), len(chosen) - 1
        )
    except EditedRecord as error:
        return f"The lead cannot be trusted: {error.finding}"
    except UserError:
        return (
            "The lead is larger than the seeds' spread. The noise of the test images is unknown, "
            "as the runs' score summaries are not beside their records."
        )
    assert comparison.result.interval
    interval = "{:.0%} interval {:+.1f} to {:+.1f}".format(1 - ALPHA, *comparison.result.interval)
    if comparison.better:
        return f"The lead is beyond the noise of both the seeds and the test images ({interval})."
    return f"The lead is within noise: other seeds and test images could undo it ({interval})."
