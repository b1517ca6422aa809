"""Substitutes for the file names that Windows cannot store. Some of MIT-States' images have such names."""

import hashlib
import posixpath
import re

from czsl_bench.system import IS_WINDOWS

NEEDS_PORTABLE_NAMES = IS_WINDOWS
# Windows allows 260 characters in a whole path. This leaves about 100 for paths.data while an archive is unpacked.
_LONGEST_NAME = 80
_KEPT_CHARACTERS = 40
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def portable_path(path: str) -> str:
    """Returns a relative path with forward slashes in a form that every system can store. Most paths do not change."""
    return "/".join(map(_portable_name, path.split("/")))


def _portable_name(name: str) -> str:
    is_storable = len(name) <= _LONGEST_NAME and not _FORBIDDEN.search(name) and not _DEVICE.match(name)
    if is_storable or name in (".", ".."):
        return name
    stem, suffix = posixpath.splitext(name)
    if not re.fullmatch(r"\.\w{1,5}", suffix):
        stem, suffix = name, ""
    readable = re.sub(r"[^\w-]", "_", stem[:_KEPT_CHARACTERS])
    # The hash keeps apart two names that differ only in the characters that are dropped.
    name_hash = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:12]
    return f"{readable}~{name_hash}{suffix}"
