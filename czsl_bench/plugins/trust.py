"""Remembers which source this user has trained or accepted on this machine. A stored run may hold anyone's code."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

from platformdirs import user_cache_path

from czsl_bench.files import write_atomically
from czsl_bench.plugins import registry
from czsl_bench.plugins.plugin import Plugin


def _mark(plugin: Plugin) -> Path:
    """Returns the file that marks a source as trusted. It is not under paths.cache, which other users may share."""
    return user_cache_path("czsl-bench") / "trusted" / plugin.snapshot.code


def is_trusted(plugin: Plugin) -> bool:
    """Returns whether the user has accepted this source, or it is a method that `czsl-bench list` shows."""
    listed = any(entry.path == plugin.path for entry in chain.from_iterable(registry.methods().values()))
    return (listed and not plugin.copied_from) or _mark(plugin).exists()


def trust(plugin: Plugin) -> None:
    """Marks a source as trusted by this user."""
    if not (plugin.built_in or _mark(plugin).exists()):
        with suppress(OSError):  # the user is then asked again
            write_atomically(_mark(plugin), "")
