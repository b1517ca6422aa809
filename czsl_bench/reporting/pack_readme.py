"""Writes the README of a pack, with the same facts as a table of the pack's records."""

import shlex
from collections.abc import Sequence

from czsl_bench.errors import printable
from czsl_bench.evaluation.metrics import METRICS
from czsl_bench.records.result_set import ResultSet, grouped, title
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.marks import MARKS, val_rank_remark
from czsl_bench.version import __version__

_SHOWN = (("val", "auc"), ("test", "auc"), ("test", "hm"), ("test", "seen"), ("test", "unseen"))


def pack_readme(
    results: Sequence[ResultSet], file_name: str, parents: Sequence[ResultSet] = (), weights: bool = True
) -> str:
    """Returns the README's text.

    `results` holds the packed seeds. One experiment has several entries in it if some of its seeds may not be averaged.
    """
    pack = shlex.quote(file_name)
    lines: list[str] = []
    cards = Cards()
    for parts in grouped([*results, *parents], lambda result: result.run.identity()).values():
        first = parts[0]
        role = ", which is here as a parent" if first in parents else ""
        card_title = cards.title(first.method)
        named = title(first.run) if card_title == first.method else f"{card_title}: {title(first.run)}"
        lines += [f"{named}, experiment {first.identity}{role}"]
        lines += [Ranking(first.run.dataset, [first]).description(), ""]
        for result in parts:
            lines += [*_results(result), ""]
    lines += [f"With czsl-bench {__version__} or later:", f"  czsl-bench table {pack}", f"  czsl-bench verify {pack}"]
    if protocols := [result.run.settings.protocol for result in results if not result.marks.imported]:
        lines += [f"  czsl-bench verify {pack} --data DATASET"]
        if len({result.run.identity() for result in results}) > 1:
            lines += ["For predict, reproduce and czsl_bench.load, unzip the pack and give one experiment's folder."]
        else:
            lines += [f"  czsl-bench reproduce {pack} --data DATASET"]
            if weights:
                lines += [f"  czsl-bench predict {pack} PHOTO.jpg"]
                lines += [f"  czsl_bench.load({file_name!r}, dataset='DATASET').scores('test')"]
        backbones = ", ".join(dict.fromkeys(protocol.backbone for protocol in protocols))
        words = ", ".join(dict.fromkeys(" + ".join(protocol.words) for protocol in protocols))
        lines += [
            "",
            f"You also need the backbone {backbones}.",
            f"To train again, you need the dataset and the word vectors {words}.",
            "The commands ask before they run source from this pack.",
        ]
        if not weights:
            lines += ["This pack holds no weights, and none of the files that the method's settings name."]
    return "".join(f"{printable(line)}\n" for line in lines)


def _results(result: ResultSet) -> list[str]:
    headline = result.headline()
    seeds = ", ".join(map(str, result.records))
    apart = "".join(f", {text}" for text in result.described(result.apart) if text)
    lines = [f"Results in percent, over seeds {seeds}{apart}:"]
    for split, metric in _SHOWN:
        values = result.metric(f"{split}_{headline.key(metric)}")
        spread = "" if values.std is None else f" ± {values.std:.1f}"
        lines.append(f"  {headline.name(split, METRICS[metric].heading):24}{values.mean:5.1f}{spread}")
    remarks = [("", val_rank_remark(result)), *((mark.sign, mark.remark(result)) for mark in MARKS.values())]
    return lines + [f"{sign} This experiment {remark}.".lstrip() for sign, remark in remarks if remark]
