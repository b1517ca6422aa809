import pytest

from czsl_bench import system
from czsl_bench.launch.ranks import clean_start_method


@pytest.fixture(autouse=True)
def as_off_linux(monkeypatch):
    """On Linux, takes the path of Windows and macOS. A fork server pickles as `spawn` does, but starts much faster."""
    monkeypatch.setattr(system, "START_METHOD", clean_start_method())
    monkeypatch.setattr(system, "IS_LINUX", False)
