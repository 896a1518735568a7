"""SGLang release numbers, which decide what a simulated server says."""

import re

Release = tuple[int, int, int]

OLDEST: Release = (0, 5, 7)


def parse_release(text: str) -> Release:
    match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)(\.post\d+)?", text)
    if not match:
        raise ValueError(f"{text!r} is not a release number such as 1.0.1")
    release = (int(match[1]), int(match[2]), int(match[3]))
    if release < OLDEST:
        raise ValueError(f"the oldest release that can be simulated is {'.'.join(map(str, OLDEST))}")
    return release
