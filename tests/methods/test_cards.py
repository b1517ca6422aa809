"""The methods' cards: their presets, their authors' protocols and the published figures."""

import csv

from czsl_bench.config.cards import DatasetCard
from czsl_bench.config.precedence import UserSettings
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin
from czsl_bench.reporting.columns import METRIC_KEYS
from czsl_bench.reporting.installed_cards import Cards
from czsl_bench.reporting.quotes import built_in_quotes, chosen_quotes
from czsl_bench.sweeps.suites import make_sweep_spec
from support import SEVEN, SHARED, SUITES, needs_shared


def card_of(name):
    return registry.method_card(registry.methods()[name][0])


def protocol_of(name, dataset, config):
    kind = Plugin.read(registry.methods()[name][0]).load()
    return config.resolve(name, card_of(name), kind.Config, dataset, DatasetCard()).protocol


def test_the_suite_of_the_oadis_paper_runs_its_tables_under_its_protocol():
    spec = make_sweep_spec([], [], {}, suite=SUITES / "oadis-paper.toml")
    assert sorted(spec.methods) == SEVEN
    for name in SEVEN:
        assert set(spec.datasets) == {
            q.dataset for q in built_in_quotes() if q.method == name and q.source.startswith("Saini")
        }
        for dataset in spec.datasets:
            papers = protocol_of("oadis", dataset, UserSettings.load({"authors_protocol": True}))
            assert protocol_of(name, dataset, spec.config) == papers


def test_every_preset_and_space_is_valid():
    for name, (entry,) in registry.methods().items():
        card, kind = registry.method_card(entry), Plugin.read(entry).load()
        for preset in card.presets:
            assert UserSettings.load().resolve(name, card, kind.Config, preset, DatasetCard()).preset == preset
        for key, dimension in card.space.ranges().items():
            for value in dimension.extremes():
                UserSettings.load({key: value}).resolve(name, card, kind.Config, "shapes", DatasetCard())


def test_published_figures_are_possible():
    assert not any(card_of(name).published for name in registry.methods())
    for figures in (quote.metrics for quote in built_in_quotes()):
        assert figures.keys() <= set(METRIC_KEYS)
        for k in (1, 3):
            if {f"test_{name}@{k}" for name in ("auc", "hm", "seen", "unseen")} <= figures.keys():
                auc, hm, seen, unseen = (figures[f"test_{name}@{k}"] for name in ("auc", "hm", "seen", "unseen"))
                assert auc <= seen * unseen / 100 and hm <= 2 * seen * unseen / (seen + unseen)


@needs_shared
def test_the_shipped_table_holds_the_published_figures():
    rows = list(csv.DictReader((SHARED / "spec" / "published.csv").read_text().splitlines()))
    assert {row["method"] for row in rows} == set(SEVEN)
    for row in rows:
        figures = Cards().published(row["dataset"], "closed")[row["method"]].metrics
        k = 3 if row["dataset"] == "vaw-czsl" else 1
        assert figures == {
            key if "@" in key else f"test_{key}@{k}": float(value) for key, value in list(row.items())[2:-1] if value
        }
    later = list(csv.DictReader((SHARED / "spec" / "published-later.csv").read_text().splitlines()))
    for row in later:
        (quote,) = [
            quote
            for quote in chosen_quotes([{"CLIP": "zero-shot", "DFSP (t2i)": "dfsp"}.get(row["method"], row["method"])])
            if (quote.dataset, quote.world) == (row["dataset"], row["world"])
        ]
        assert quote.metrics == {
            f"test_{key}@1": float(row[key]) for key in ("seen", "unseen", "hm", "auc") if row[key]
        }
