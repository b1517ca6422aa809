"""Fetches a published dataset or word vectors into paths.data."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from czsl_bench.config.cards import DatasetCard
from czsl_bench.data.fetching import vectors
from czsl_bench.data.fetching.archive_source import ArchiveSource, Show
from czsl_bench.data.fetching.assembly import fetch_dataset
from czsl_bench.data.fetching.open_vocabulary import fetch_open_vocabulary
from czsl_bench.errors import UserError, suggestion
from czsl_bench.files import Lock
from czsl_bench.plugins import registry


def fetch(name: str, data: Path, brought: Sequence[Path], addresses: Sequence[str], show: Show) -> Path:
    """Fetches a dataset or word vectors, and returns the folder. `brought` is from --from, `addresses` from --url."""
    catalogue = registry.datasets()
    get: Callable[[ArchiveSource], Path]
    if name.lower() in vectors.ARCHIVES:
        name = name.lower()
        card = DatasetCard(archives={"all": vectors.ARCHIVES[name]})
        get = vectors.fetch_vectors
    elif name in catalogue:
        card = registry.dataset_card(registry.only(catalogue[name], "dataset"))
        get = fetch_open_vocabulary if card.split_of else fetch_dataset
    else:
        raise UserError(f"There is no dataset '{name}'. {suggestion(name, [*vectors.ARCHIVES, *catalogue])}")
    if not card.archives:
        raise UserError(f"{name} has nothing to fetch: its card names no archive. Use it as it is.")
    archive_source = ArchiveSource(name, card, data, brought, _overrides(card, addresses), show)
    data.mkdir(parents=True, exist_ok=True)
    with Lock(data / f".{name}.lock", f"fetching {name}"):
        shutil.rmtree(archive_source.staging, ignore_errors=True)
        try:
            return get(archive_source)
        finally:
            shutil.rmtree(archive_source.staging, ignore_errors=True)


def _overrides(card: DatasetCard, addresses: Sequence[str]) -> dict[str, str]:
    urls = {}
    for address in addresses:
        key, _, url = address.partition("=")
        if key not in card.archives:
            key = next(iter(card.archives)) if len(card.archives) == 1 else ""
            url = address
        if not key or not url.startswith(("http://", "https://")):
            forms = " or ".join(f"--url {name}=https://..." for name in card.archives)
            raise UserError(f"Cannot use --url {address}. Write {forms}. For a local file, use --from.")
        urls[key] = url
    return urls
