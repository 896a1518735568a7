"""Makes the report of a range, and the DataFrames of its review. pandas is imported on demand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import tzinfo
from typing import TYPE_CHECKING, Any

from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.diagnosis.harm import Objective
from sglscope.insights.requests import NO_CLIENTS, NO_RECORDS
from sglscope.insights.review import Review, Terms
from sglscope.server.report import Report
from sglscope.server.review import client_record, figures_record
from sglscope.storage.history import History

if TYPE_CHECKING:
    import pandas as pd

_WHOLE_NUMBERS = {"requests", "failed", "lost", "unfinished", "replicas_needed"}
_WHOLE_NUMBERS |= {"prompt_tokens", "cached_tokens", "output_tokens"}


def objectives_of(slo: Mapping[str, str | float] | None) -> list[Objective]:
    if not isinstance(slo, Mapping | None):
        raise InputError('slo takes objectives with their values, as in {"ttft_p90": "2s"}.')
    return [Objective.parse(name, value) for name, value in (slo or {}).items()]


def report_of(history: History, span: Span, zone: tzinfo, terms: Terms, redact: bool) -> Report:
    if redact:
        from sglscope.diagnosis.rules import describe
        from sglscope.storage.snapshot.archive import pack
        from sglscope.storage.snapshot.redaction import Redactor
        from sglscope.storage.snapshot.unpacking import unpack

        history = unpack(pack(history, *span, redactor=Redactor(history, describe)), "")
    return Report(history, *span, zone, terms)


def summary_frame(review: Review, of_clients: bool) -> pd.DataFrame:
    import pandas as pd

    review.check_has_data()
    if not (rows := list(_client_rows(review) if of_clients else _rows(review))):
        raise InputError(NO_CLIENTS if review.history.requests(*review.span) else NO_RECORDS)
    frame = pd.DataFrame(rows)
    texts = dict.fromkeys(("deployment", "client"), "string")
    kinds = {name: texts.get(name, "Int64" if name in _WHOLE_NUMBERS else "float64") for name in rows[0]}
    times = {
        name: pd.to_datetime((frame[name] * 1e6).round().astype("int64"), unit="us", utc=True).dt.tz_convert(
            review.zone
        )
        for name in ("start", "end")
    }
    return frame.astype(kinds).assign(**times)


def _rows(review: Review) -> Iterator[dict[str, Any]]:
    for part in review.deployments:
        for figures in part.periods if review.terms.by else [part.total]:
            record = figures_record(figures)
            del record["from"], record["to"]
            for each in record.pop("objectives"):
                record |= {
                    f"{each['name']}_met": each["met_share"],
                    f"{each['name']}_budget_left": each["budget_left"],
                }
            yield {"deployment": part.name, **figures.span._asdict(), **record}


def _client_rows(review: Review) -> Iterator[dict[str, Any]]:
    spans = list(map(review.span_of, review.periods)) if review.terms.by else [review.span]
    for part in review.deployments:
        for span in spans:
            for client in part.clients(span)[0].items():
                yield {"deployment": part.name, **span._asdict(), **client_record(*client)}
