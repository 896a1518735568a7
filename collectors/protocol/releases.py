"""SGLang's release numbers."""

import re

Release = tuple[int, int, int]

NEWEST: Release = (1, 0, 1)

_NUMBER = re.compile(r"\s*v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?!\d)", re.IGNORECASE)


def parse_release(text: str | None) -> Release | None:
    """Read "0.5.12", "v1.0" or "0.5.6.post2". Source builds call themselves 0.0.0, which tells nothing."""
    match = _NUMBER.match(text or "")
    if match is None:
        return None
    release = (int(match[1]), int(match[2]), int(match[3] or 0))
    return release if any(release) else None


def format_release(release: Release) -> str:
    return ".".join(map(str, release))
