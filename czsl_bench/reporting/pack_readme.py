"""The README of a pack. It says what a table of the same records says."""

import shlex
from collections.abc import Sequence

from czsl_bench.errors import printable
from czsl_bench.evaluation.metrics import METRICS
from czsl_bench.records.result_set import ResultSet, title
from czsl_bench.reporting.leaderboard import Ranking
from czsl_bench.reporting.marks import MARKS, val_standing
from czsl_bench.version import __version__

_SHOWN = (("val", "auc"), ("test", "auc"), ("test", "hm"), ("test", "seen"), ("test", "unseen"))


def pack_readme(parts: Sequence[ResultSet], file_name: str) -> str:
    """`parts` hold the packed seeds: one part, unless some of the seeds may not be averaged."""
    first, pack = parts[0], shlex.quote(file_name)
    lines = [f"{title(first.run)}, experiment {first.identity}", Ranking(first.run.dataset, [first]).description()]
    for result in parts:
        lines += ["", *_results(result)]
    lines += ["", f"With czsl-bench {__version__} or later:", f"  czsl-bench table {pack}"]
    if not first.marks.imported:
        protocol = first.run.settings.protocol
        lines += [
            f"  czsl-bench predict {pack} PHOTO.jpg",
            f"  czsl-bench reproduce {pack} --data DATASET",
            f"  czsl_bench.load({file_name!r}, dataset='DATASET').scores('test')",
            "",
            f"You also need the backbone {protocol.backbone}.",
            f"To train again, you need the dataset and the word vectors {' + '.join(protocol.words)}.",
            "The commands ask before they run source from this pack.",
        ]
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
    remarks = [("", val_standing(result)), *((mark.sign, mark.remark(result)) for mark in MARKS.values())]
    return lines + [f"{sign} This experiment {remark}.".lstrip() for sign, remark in remarks if remark]
