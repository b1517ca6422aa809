"""Downloads one file with pooch, with retries, a progress report and a check of the free disk space."""

import logging
from collections.abc import Callable
from pathlib import Path

import pooch

from czsl_bench.data.fetching.archives import DISK_FIX, MAX_BYTES
from czsl_bench.errors import UserError, format_size
from czsl_bench.files import require_disk

_RETRIES = 2
_SECONDS_OF_SILENCE = 30


class _Meter:
    """A progress bar in the form that pooch expects. pooch sets `total` before it reads the first byte."""

    def __init__(self, target: Path, show: Callable[[int, int], None]) -> None:
        self.target = target
        self.show = show
        self.done = 0
        self._total = 0

    @property
    def total(self) -> int:
        return self._total

    @total.setter
    def total(self, total: int) -> None:
        self.done = 0
        self._total = total
        self._check_limit(total)
        require_disk(self.target.parent, 2 * total, f"Downloading and unpacking {self.target.name}", DISK_FIX)

    def _check_limit(self, byte_count: int) -> None:
        if byte_count > MAX_BYTES:
            raise UserError(
                f"{self.target.name} is larger than {format_size(MAX_BYTES)}, which is the limit. Check the address."
            )

    def update(self, byte_count: int) -> None:
        self.done += byte_count
        self._check_limit(self.done)
        self.show(min(self.done, self._total or self.done), self._total)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass


def download(url: str, target: Path, show: Callable[[int, int], None]) -> None:
    """Downloads `url` to `target`, which appears only when complete. Raises OSError or ValueError on failure."""
    pooch.get_logger().setLevel(logging.ERROR)
    store = pooch.create(
        target.parent, "", registry={target.name: None}, urls={target.name: url}, retry_if_failed=_RETRIES
    )
    downloader = pooch.HTTPDownloader(progressbar=_Meter(target, show), chunk_size=1 << 16, timeout=_SECONDS_OF_SILENCE)
    store.fetch(target.name, downloader=downloader)
