"""Turns what the user typed into a Source. Every command and every Python call begins here."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.sources.source import Source

_FILE_SUFFIXES = (".html", ".log", ".txt", ".gz", ".xz", ".bz2", ".zst")
_ADDRESS = re.compile(r"([^=/]+=)?([\w+]+://.*|[^/\\]+:\d+(/.*)?)")


def resolve(typed: Sequence[str], ca_file: Path | None = None, expects_past: bool = False) -> Source:
    """Files are told by their names. A lone address is asked whether it is a Prometheus or an sglscope.

    With `expects_past`, what cannot be told apart is taken for a file or a Prometheus, and not for a server.
    """
    # Each kind is imported only when it is needed, since that takes a good part of a short command's time.
    paths = [each for each in typed if _is_path(each) or (expects_past and not _ADDRESS.fullmatch(each))]
    if paths:
        from sglscope.sources.files import files_source

        if len(paths) < len(typed):
            raise InputError(
                f"{paths[0]} is a file or a folder, and has to be given alone or with other logs. "
                "To follow a server's log, use --log."
            )
        return files_source(paths)
    from sglscope.sources.probe import program_at

    program = program_at(typed[0], ca_file) if len(typed) == 1 else None
    if program == "sglscope":
        from sglscope.sources.running_sglscope import RunningSglscope

        return RunningSglscope(typed[0])
    if program == "prometheus" or (
        expects_past and program is None and len(typed) == 1 and "://" in typed[0]
    ):
        from sglscope.sources.prometheus import Prometheus

        return Prometheus(typed[0] if "://" in typed[0] else f"http://{typed[0]}")
    from sglscope.sources.servers import Servers

    return Servers(typed)


def _is_path(typed: str) -> bool:
    if "://" in typed:
        return False
    if os.path.exists(typed):  # noqa: PTH110 - Path.exists raises on a very long name
        return True
    path = re.sub(r"^[^=/\\*]+=", "", typed)
    looks_like_one = (
        path == "-" or path.startswith(("/", "./", "../", "~")) or path.lower().endswith(_FILE_SUFFIXES)
    )
    return looks_like_one or "*" in path or (path != typed and os.path.isfile(path))  # noqa: PTH113
