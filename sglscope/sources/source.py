"""Defines what every kind of source offers, and the options with which one is opened."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from sglscope.common.times import Range, Span

if TYPE_CHECKING:
    from sglscope.config.settings import Settings
    from sglscope.sources.callers import CallerAudit
    from sglscope.storage.history import History
    from sglscope.watching.collector import Collector

# Given what is being counted and its total, if known, this gives a function that takes each step's amount.
ProgressBar = Callable[
    [Literal["bytes", "seconds"], float | None], AbstractContextManager[Callable[[float], None]]
]


@dataclass(frozen=True)
class Options:
    """Each kind of source takes the options that apply to it."""

    # The settings for polling these servers. Given None, it gives only those for judging a past.
    settings: Callable[[Sequence[str] | None], Settings]
    asked: Range = field(default_factory=Range)
    watch_s: float | None = None  # How long `read` watches servers.
    ca_file: Path | None = None
    token: str | None = None  # That of a running sglscope.
    labels: Mapping[str, str] = field(default_factory=dict)  # This and the tenant choose within a Prometheus.
    tenant: str | None = None
    progress: ProgressBar = lambda *_: nullcontext(lambda _: None)


class Opened(NamedTuple):
    """A source's data, and the range of it that was asked for."""

    history: History
    span: Span
    collector: Collector | None = None  # Set while this process polls the servers.

    @classmethod
    def whole(cls, history: History, collector: Collector | None = None) -> Opened:
        return cls(history, Span(history.start(), history.now()), collector)


class Source(ABC):
    """Something that has data about servers."""

    noun: str  # What it is, for error messages.
    has_past = True  # Whether it has data from before it was opened.
    reads_only_the_range = False  # Whether a past that is not asked for at the opening is out of reach.

    @abstractmethod
    def follow(self, options: Options) -> AbstractContextManager[Opened]:
        """Its data, which grows for as long as it stays open if the source is live."""

    def read(self, options: Options) -> AbstractContextManager[Opened]:
        """Its data up to now, for a caller that looks once."""
        return self.follow(options)

    def glance(self, options: Options) -> AbstractContextManager[Opened]:
        """Like `read`, for a caller that needs only the state at the end, and so can wait less."""
        return self.read(options)

    def callers(self, options: Options) -> CallerAudit:
        """Who called its servers' legacy routes."""
        from sglscope.sources.callers import audit_history

        with self.read(options) as opened:
            return audit_history(opened.history, opened.span)
