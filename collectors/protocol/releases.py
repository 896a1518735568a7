"""Parses SGLang's release numbers, and tells which launch flags each release has."""

import re
from collections.abc import Mapping

from sglscope.model.records import Setting

Release = tuple[int, int, int]

NEWEST: Release = (1, 0, 1)

_NUMBER = re.compile(r"\s*v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", re.IGNORECASE)
# The oldest release that is known to have the flag, for when /server_info has not been read.
_KNOWN_FROM: dict[str, Release] = {"soft_watchdog_timeout": (0, 5, 7)}


def parse_release(text: str | None) -> Release | None:
    """Read "0.5.12", "v1.0" or "0.5.6.post2". Source builds call themselves 0.0.0, which tells nothing."""
    match = _NUMBER.match(text or "")
    if match is None:
        return None
    release = (int(match[1]), int(match[2]), int(match[3] or 0))
    return release if any(release) else None


def format_release(release: Release) -> str:
    return ".".join(map(str, release))


def has_flag(name: str, settings: Mapping[str, Setting], version: str | None) -> bool:
    """Whether a server has this launch flag. Until its settings have been read, its release decides."""
    if settings:
        return name in settings
    return (parse_release(version) or (0, 0, 0)) >= _KNOWN_FROM.get(name, (0, 0, 0))


def pool_limit(settings: Mapping[str, Setting]) -> str:
    """The setting that decides the KV pool's size: --max-total-tokens caps what the memory would allow."""
    match [settings.get(name) for name in ("max_total_tokens", "max_total_num_tokens", "page_size")]:
        case [int(cap), int(size), page] if cap - size < (page if isinstance(page, int) else 1):
            return "max_total_tokens"
    return "mem_fraction_static"


def best_balance_method(version: str | None) -> str:
    """Before 0.5.8 the method that counts tokens, `minimum_tokens`, falls back to round robin."""
    release = parse_release(version)
    return "shortest_queue" if release and release < (0, 5, 8) else "total_tokens"


def polls_wait_for_schedulers(version: str | None) -> bool:
    """Whether one hung scheduler may hang the load route too."""
    return (parse_release(version) or (0, 0, 0)) <= (0, 5, 12)
