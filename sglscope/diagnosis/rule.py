"""What a rule can say of one target: it fires, it cannot tell, or it is clear (None)."""

from typing import NamedTuple

from sglscope.model.records import Severity


class Firing(NamedTuple):
    severity: Severity
    dp_ranks: tuple[int, ...]  # empty for the whole server
    since: float
    message: str
    remedy: str


class Needs(NamedTuple):
    """The missing input, as words that follow "needs"."""

    what: str


Verdict = Firing | Needs | None

_OF_SAMPLES = "s of samples"
NEEDS_USAGE = Needs("token usage from /v1/loads (SGLang 0.5.8)")


def needs_samples(seconds: float) -> Needs:
    return Needs(f"{seconds:g} {_OF_SAMPLES}")


def comes_with_time(need: str) -> bool:
    return need.endswith(_OF_SAMPLES)
