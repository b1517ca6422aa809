"""The leaderboard as one tidy DataFrame, which every layout and format is a view of."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from czsl_bench.evaluation.statistics import tied_with_best
from czsl_bench.reporting import marks
from czsl_bench.reporting.cards import Cards
from czsl_bench.reporting.columns import Column, ablated, known_settings
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.quotes import Quote
from czsl_bench.reporting.rows import COSTS, FIGURES, MORE_FIGURES, Row, measured

OURS, LESS_PUBLISHED = "ours", "less published"


def _figures(board: Leaderboard, names: Sequence[str] = ()) -> list[str]:
    """The usual ones, and the others where a record has them or they are asked for."""
    records = [next(iter(row.records.values())) for row in board.rows if row.records]
    held = {f"{part}_{key}" for record in records for part in ("val", "test") for key in getattr(record.metrics, part)}
    return [
        *FIGURES,
        *(key for key in MORE_FIGURES if key in held or ("_filtered" in key and "_filtered" in "".join(names))),
    ]


def tidy(board: Leaderboard, keys: Iterable[str], published: Cards | None = None, tested: bool = False) -> pd.DataFrame:
    """A line for each row and each figure or cost that it has. With `published`, also its lead over that.

    `printed` is a figure as a table rounds it, `place` the rank of that within its ranking (equals share one, and none
    is skipped), and `tied` whether the seeds cannot be told from the best row's. Only what is `tested` has those.
    """
    lines, keys = [], list(keys)
    for number, ranking in enumerate(board.rankings):
        for key in keys:
            found = {row: seeds for row in ranking.rows if (seeds := row.seeds(key)).values}
            ranked = tested and key not in COSTS
            ties = tied_with_best(list(found.values())) if ranked and len(found) > 1 else [False] * len(found)
            lines += [
                (OURS, ranking.dataset, row.run.method, row.identity, key, seeds.mean, seeds.std, number, printed, tied)
                for (row, seeds), tied in zip(found.items(), ties, strict=True)
                for printed in [round(seeds.mean, 1) if ranked else None]
            ]
        for row in ranking.rows:
            for key in keys if (quote := published and published.behind(row, ranking.dataset)) else ():
                if (theirs := quote.figure(key, row.run.k) if quote else None) is not None and row.seeds(key).values:
                    lead = row.seeds(key).mean - theirs
                    lines.append(
                        (
                            LESS_PUBLISHED,
                            ranking.dataset,
                            row.run.method,
                            row.identity,
                            key,
                            lead,
                            None,
                            -1,
                            None,
                            False,
                        )
                    )
    names = ["kind", "dataset", "method", "id", "key", "mean", "std", "ranking", "printed", "tied"]
    frame = pd.DataFrame(lines, columns=names).astype({"mean": float, "std": float, "printed": float})
    printed = frame.groupby(["ranking", "key"])["printed"]
    frame["place"] = printed.rank(method="dense", ascending=False).where(printed.transform("count") > 1)
    return frame


def mean_ranks(frame: pd.DataFrame, line_of: dict[str, int]) -> dict[Any, float]:
    """Each line's mean over its columns, among the lines that have them all. Equal figures share their ranks."""
    own = frame[frame["id"].isin(line_of) & frame["printed"].notna()]
    figures = own.assign(line=own["id"].map(line_of)).pivot(index="line", columns=["dataset", "key"], values="printed")
    return figures.dropna().rank(ascending=False).mean(axis="columns").to_dict()


def row_dicts(
    board: Leaderboard, names: Sequence[str] = (), published: Cards | None = None, quotes: Sequence[Quote] = ()
) -> list[dict[str, Any]]:
    """For JSON, CSV and `load_results`: one for each row, unrounded. `names` are the columns asked for."""
    figures = _figures(board, names)
    frame, values = tidy(board, [*figures, *COSTS], published), dict[str, dict[str, Any]]()
    for kind, identity, key, mean, std in frame[["kind", "id", "key", "mean", "std"]].to_numpy().tolist():
        if kind == OURS:
            values.setdefault(identity, {}).update({key: mean, f"{key}_std": None if pd.isna(std) else std})
        elif kind == LESS_PUBLISHED:
            values[identity][f"{key}_less_published"] = mean
    known = known_settings(board.rows, names)
    asked = {k: [Column.named(name, k, known) for name in names] for k in {row.run.k for row in board.rows}}
    settings = [column.key for columns in asked.values() for column in columns if column.kind == "setting"]
    settings += [key for ranking in board.rankings for key in ablated([ranking])]
    kept = {k: [c.key for c in columns if c.kind == "figure"] or figures for k, columns in asked.items()}

    dicts = []
    for number, ranking in enumerate(board.rankings, 1):
        keys = [key for key in (*figures, *COSTS) if key in COSTS or key in kept[ranking.run.k]]
        for row in ranking.rows:
            own = values.get(row.identity, {})
            entry = {"dataset": row.run.dataset, "method": row.run.method, "n": len(row.records)}
            entry |= {name: own.get(name) for key in keys for name in (key, f"{key}_std")}
            entry |= _facts(row, number, ranking) | {key: row.settings.get(key) for key in settings}
            if published and published.behind(row, ranking.dataset):
                entry |= {name: own[name] for key in keys if (name := f"{key}_less_published") in own}
                entry["published_differences"] = "; ".join(published.departures(row, ranking.dataset))
                entry["changed_settings"] = published.changed_settings(row, ranking.dataset) or []
            dicts.append(entry)
    cards = published or Cards()
    for (dataset, world), k in {(each.dataset, each.world): each.run.k for each in board.rankings}.items():
        asked_for = [quote for quote in quotes if quote.world == world and cards.is_on(quote, dataset)]
        for quote in [*(published.published(dataset, world).values() if published else ()), *asked_for]:
            quoted = {key: value for key in kept[k] if (value := quote.figure(key, k)) is not None}
            facts = {"name": quote.title, "world": world, "k": k, "published": quote.origin}
            dicts.append({"dataset": dataset, "method": quote.method, "n": None, **quoted, **facts})
    return dicts


def seed_dicts(board: Leaderboard) -> list[dict[str, Any]]:
    settings = [key for ranking in board.rankings for key in ablated([ranking])]
    keys = [*_figures(board), *COSTS]
    return [
        {"dataset": row.run.dataset, "method": row.run.method, "name": row.name, "id": row.identity, "seed": seed}
        | {"ranking": number, "epoch": record.epoch}
        | {key: measured(record, key) for key in keys}
        | {key: row.settings.get(key) for key in settings}
        for number, ranking in enumerate(board.rankings, 1)
        for row in ranking.rows
        for seed, record in row.records.items()
    ]


def _facts(row: Row, ranking_number: int, ranking: Ranking) -> dict[str, Any]:
    run = row.run
    return {
        "name": row.name,
        "id": row.identity,
        "ranking": ranking_number,
        "protocol": ranking.protocol(),
        "world": run.settings.protocol.world,
        "split": run.content.split,
        "k": run.k,
        "seeds": list(row.records),
        **marks.values([row]),
    }
