"""The commands data fetch, data verify, data split, data export and cache."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from czsl_bench.cli import options
from czsl_bench.errors import UserError, format_size, suggestion

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.group()
def data() -> None:
    """Fetch, verify, split and export datasets."""


@data.command()
@click.argument("name", metavar="D")
@click.option(
    "--from",
    "brought",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Use this archive, folder, or folder of archives in place of a download. You can repeat this option.",
)
@click.option(
    "--url", "addresses", multiple=True, metavar="[PART=]ADDRESS", help="Download an archive from this address."
)
@options.settings(*options.PATHS)
def fetch(name: str, brought: tuple[Path, ...], addresses: tuple[str, ...], overrides: dict[str, Any]) -> None:
    """Download a published dataset, or word vectors.

    D is the name of a dataset, or glove, fasttext or word2vec. The files go into paths.data. If the dataset's folder
    already exists, the command adds what is missing.
    """
    from czsl_bench.data.fetching.fetch import fetch
    from czsl_bench.sweeps.progress import ProgressDisplay

    with ProgressDisplay() as display:
        folder = fetch(name, options.paths(overrides).data, brought, addresses, display.download)
    click.echo(folder)


@data.command()
@click.argument("dataset", metavar="D")
@options.as_json
@options.settings(*options.PATHS)
def verify(dataset: str, as_json: bool, overrides: dict[str, Any]) -> None:
    """Check a dataset and all its images, and print its counts."""
    from czsl_bench.console import say
    from czsl_bench.data import locations, verify

    location, loaded = locations.load_dataset(locations.locate(dataset, options.paths(overrides)))
    warnings = verify.checks(loaded, location.card, decode=True)
    counts, version = loaded.split.counts(), verify.version_for_users(loaded, location.card)
    published = location.card.other_versions.get(version or "", location.card.counts)
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    if as_json:
        report = {"fingerprint": loaded.fingerprint, "counts": counts, "published": published, "version": version}
        click.echo(json.dumps({**report, "digests": loaded.split.digests, "warnings": warnings}, indent=1))
        return
    _print_counts(loaded.name, counts, published)
    click.echo(f"\nFingerprint: {loaded.fingerprint}" + (f"\nVersion: {version}" if version else ""))
    if version and version != "published":
        click.echo("The card has no digest of this version's images, so their names and labels were not compared.")


def _print_counts(dataset: str, counts: Mapping[str, int], published: Mapping[str, int]) -> None:
    from czsl_bench.console import print_table

    rows = []
    for key, found in counts.items():
        row = [key.replace("_", " "), f"{found:,}"]
        if key in published:
            remark = "" if published[key] == found else " (differs)"
            row.append(f"{published[key]:,}{remark}")
        rows.append(row)
    print_table([dataset, "Found", "Published"] if published else [dataset, "Found"], rows)


@data.command()
@click.argument("labels", type=options.FILE, metavar="LABELS.csv")
@click.option("--output", required=True, type=options.FILE, help="The labels CSV to write.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed for drawing the split.")
@click.option(
    "--group", metavar="COLUMN", help="Keep rows with the same value in this column in one split.  [default: group]"
)
@click.option(
    "--unseen", type=_SHARE, default=0.25, show_default=True, help="The share of the pairs that are not in training."
)
@click.option(
    "--holdout",
    type=_SHARE,
    default=0.3,
    show_default=True,
    help="The share of each seen pair's images that go to val and test.",
)
@click.option(
    "--new-words", type=_SHARE, help="The share of the attributes, and of the objects, that are not in training."
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def split(
    labels: Path,
    output: Path,
    seed: int,
    group: str | None,
    unseen: float,
    holdout: float,
    new_words: float | None,
    force: bool,
) -> None:
    """Split a CSV file with the columns image, attr and obj into train, val and test."""
    from czsl_bench.console import print_table
    from czsl_bench.data.labels_csv import read_labels
    from czsl_bench.data.split import SPLITS
    from czsl_bench.data.splitter import Shares, split_file

    split_file(labels, output, seed, Shares(unseen, holdout, new_words or 0), group, force)
    counts = read_labels(output).counts()
    rows = [
        (name, counts[f"{name}_images"], counts[f"{name}_pairs"], counts.get(f"{name}_unseen_pairs", 0))
        for name in SPLITS
    ]
    print_table(["Set", "Images", "Pairs", "Unseen pairs"], rows)


@data.command()
@click.argument("dataset", metavar="D")
@click.option("--output", required=True, type=click.Path(path_type=Path), help="The new folder to write.")
@options.settings(*options.PATHS)
def export(dataset: str, output: Path, overrides: dict[str, Any]) -> None:
    """Write a dataset in the standard layout, which the released CZSL scripts read."""
    from czsl_bench.console import say
    from czsl_bench.data import locations, verify
    from czsl_bench.data.exporting import export_dataset

    location, loaded = locations.load_dataset(locations.locate(dataset, options.paths(overrides)))
    verify.checks(loaded, location.card)
    for sentence in export_dataset(loaded, location.card, output):
        say(sentence)
    click.echo(output)


@click.command()
@options.names("--remove", "keys_to_remove", "KEY[,KEY...|all]", "Remove the banks with these keys.")
@options.settings(*options.PATHS)
def cache(keys_to_remove: list[str], overrides: dict[str, Any]) -> None:
    """List the feature banks with their sizes, or remove some."""
    from czsl_bench.console import print_table
    from czsl_bench.features.bank import remove_banks, stored_banks

    folder = options.paths(overrides).cache
    banks = {bank.folder.name: bank for bank in stored_banks(folder)}
    for key in keys_to_remove:
        if key != "all" and key not in banks:
            raise UserError(f"There is no bank '{key}'. {suggestion(key, banks)}")
    if keys_to_remove:
        chosen = [bank for key, bank in banks.items() if key in keys_to_remove or "all" in keys_to_remove]
        remove_banks(bank.folder for bank in chosen)
        click.echo(f"Freed {format_size(sum(bank.size for bank in chosen))}.")
        return
    rows = [
        (key, *(bank.about.get(name, "?") for name in ("dataset", "backbone", "views")), format_size(bank.size))
        for key, bank in sorted(banks.items(), key=lambda item: str(item[1].about.get("dataset")))
    ]
    if rows:
        print_table(["Key", "Images", "Backbone", "Views", "Size"], rows)
    click.echo(f"{format_size(sum(bank.size for bank in banks.values()))} of banks in {folder}")
