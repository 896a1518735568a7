"""Defines the interface through which collectors write, so that they need not know how data is stored."""

from collections.abc import Sequence
from typing import Any, Protocol

from sglscope.model.catalog import Group
from sglscope.model.records import Event, RowT, TargetInfo
from sglscope.model.samples import Sample


class Sink(Protocol):
    """Takes samples, events and rows. One collector can read what another has found about a target."""

    def append(self, target: str, sample: Sample) -> None: ...

    def add_event(self, event: Event) -> None: ...

    def put_rows(self, row_type: type[RowT], target: str, rows: Sequence[RowT]) -> None: ...

    def update_target(self, name: str, **changes: Any) -> None: ...

    def target(self, name: str) -> TargetInfo: ...

    def targets(self) -> list[TargetInfo]: ...

    def latest(self, target: str, group: Group, at: float | None = None) -> Sample | None: ...
