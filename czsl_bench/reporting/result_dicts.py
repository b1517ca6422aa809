"""Converts a leaderboard to plain dictionaries, for JSON, CSV and `load_results`."""

from collections.abc import Iterator, Sequence
from typing import Any

from czsl_bench.records.result_set import ResultSet
from czsl_bench.reporting import marks
from czsl_bench.reporting.columns import (
    COSTS,
    METRIC_KEYS,
    OPTIONAL_METRIC_KEYS,
    Column,
    known_settings,
    seed_value,
    seeds_of,
)
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.leaderboard import Leaderboard, Ranking
from czsl_bench.reporting.quotes import Quote


def _metric_keys(board: Leaderboard, names: Sequence[str] = ()) -> list[str]:
    """Returns the standard metrics, and the optional ones that a record has or that the user asks for."""
    records = [next(iter(result.records.values())) for result in board.results if result.records]
    held = {f"{split}_{key}" for each in records for split in ("val", "test") for key in getattr(each.metrics, split)}
    wants_filtered = any("_filtered" in name for name in names)
    return [
        *METRIC_KEYS,
        *(key for key in OPTIONAL_METRIC_KEYS if key in held or (wants_filtered and "_filtered" in key)),
    ]


def _ablated(board: Leaderboard) -> list[str]:
    return [key for ranking in board.rankings for key in board.ablated([ranking])]


def experiment_dicts(
    board: Leaderboard, names: Sequence[str] = (), published: Cards | None = None, quotes: Sequence[Quote] = ()
) -> list[dict[str, Any]]:
    """Returns one dictionary of unrounded results for each experiment.

    `names` are the columns that the user asked for.
    """
    every_metric = _metric_keys(board, names)
    known = known_settings(board.results, names)
    settings: list[str] = []
    metrics_by_k: dict[int, list[str]] = {}
    for k in {ranking.run.k for ranking in board.rankings}:
        columns = [Column.named(name, k, known) for name in names]
        settings += [column.key for column in columns if column.kind == "setting"]
        asked = {column.key for column in columns if column.kind == "metric"}
        metrics_by_k[k] = [key for key in every_metric if key in asked or not asked]
    settings += _ablated(board)

    dicts = []
    for number, ranking in enumerate(board.rankings, 1):
        keys = [*metrics_by_k[ranking.run.k], *COSTS]
        for result in ranking.results:
            entry: dict[str, Any] = {"dataset": result.run.dataset, "method": result.method, "n": len(result.records)}
            for key in keys:
                seeds = seeds_of(result, key)
                entry |= {key: seeds.mean if seeds.values else None, f"{key}_std": seeds.std}
            entry |= _facts(board, result, number, ranking)
            entry |= {key: result.settings.get(key) for key in settings}
            if published:
                entry |= _against_published(result, ranking.dataset, keys, published)
            dicts.append(entry)
    return [*dicts, *_quoted(board, metrics_by_k, published, quotes)]


def _against_published(result: ResultSet, dataset: str, keys: Sequence[str], cards: Cards) -> dict[str, Any]:
    if not cards.published_for(result, dataset):
        return {}
    leads = {f"{key}_less_published": cards.difference_from_published(result, dataset, key) for key in keys}
    return {key: lead for key, lead in leads.items() if lead is not None} | {
        "published_differences": "; ".join(cards.protocol_differences(result, dataset)),
        "changed_settings": cards.changed_settings(result, dataset) or [],
    }


def _quoted(
    board: Leaderboard, metrics_by_k: dict[int, list[str]], published: Cards | None, quotes: Sequence[Quote]
) -> Iterator[dict[str, Any]]:
    cards = published or Cards()
    for (dataset, world), k in {(each.dataset, each.world): each.run.k for each in board.rankings}.items():
        asked_for = [quote for quote in quotes if quote.world == world and cards.matches_dataset(quote, dataset)]
        for quote in [*(published.published(dataset, world).values() if published else ()), *asked_for]:
            quoted = {key: value for key in metrics_by_k[k] if (value := quote.metric(key, k)) is not None}
            facts = {"name": quote.title, "world": world, "k": k, "published": quote.origin}
            yield {"dataset": dataset, "method": quote.method, "n": None, **quoted, **facts}


def seed_dicts(board: Leaderboard) -> list[dict[str, Any]]:
    """Returns one dictionary of unrounded results for each finished seed."""
    settings = _ablated(board)
    keys = [*_metric_keys(board), *COSTS]
    return [
        {"dataset": result.run.dataset, "method": result.method, "name": board.name(result), "id": result.identity}
        | {"seed": seed, "ranking": number, "epoch": record.epoch}
        | {key: seed_value(record, key) for key in keys}
        | {key: result.settings.get(key) for key in settings}
        for number, ranking in enumerate(board.rankings, 1)
        for result in ranking.results
        for seed, record in result.records.items()
    ]


def _facts(board: Leaderboard, result: ResultSet, ranking_number: int, ranking: Ranking) -> dict[str, Any]:
    return {
        "name": board.name(result),
        "id": result.identity,
        "ranking": ranking_number,
        "protocol": ranking.description(),
        "world": result.world,
        "split": result.run.content.split,
        "k": result.run.k,
        "seeds": list(result.records),
        **marks.values([result]),
    }
