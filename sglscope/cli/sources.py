"""Tells files from servers among a command's arguments."""

import os
from collections.abc import Sequence
from pathlib import Path

from sglscope.collectors.errors import InputError


def stored_source(sources: Sequence[str]) -> Path | None:
    """The snapshot or recording that is named, or None if the sources are servers."""
    stored = [source for source in sources if _is_path(source)]
    if stored and len(sources) > 1:
        raise InputError(f"{stored[0]} is a file or a folder, and has to be given alone.")
    return Path(stored[0]) if stored else None


def _is_path(source: str) -> bool:
    if "://" in source:
        return False
    looks_like_one = source.startswith(("/", "./", "../", "~")) or source.lower().endswith((".html", ".gz"))
    return looks_like_one or os.path.exists(source)  # noqa: PTH110 - Path.exists raises on a very long name
