"""Builds the DataFrames of the Python API."""

import weakref
from collections.abc import Mapping, Sequence
from datetime import tzinfo
from math import inf
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import Struct, structs, to_builtins

from sglscope.common import limits
from sglscope.insights.cache import KV_METRICS_INPUTS, kv_metrics, sizing
from sglscope.insights.requests import Totals, by_client
from sglscope.model.catalog import KV, LOADS, POOL, Group
from sglscope.model.families import VALUE, Family
from sglscope.model.messages import Message, in_words
from sglscope.model.requests import AMOUNTS, TEXTS, Requests
from sglscope.model.samples import Series
from sglscope.storage.formats import microseconds
from sglscope.storage.history import History, validity_s
from sglscope.storage.queries import QUANTILES
from sglscope.storage.tables import SampleTable, samples_to_table

_TIMES = ("time", "since", "until", "first_seen", "last_seen", "counted_since", "logged_since")
_INTERNAL = ("evidence", "finding", "wait_s", "headline")
_DTYPES = {Message: "string", int: "Int64", float: "float64", bool: "boolean", str: "string"}


class _Size(Struct):
    capacity: float  # as a multiple of today's
    saved_share: float
    saved_tokens: int
    computed_tokens: int
    restored_tokens: int
    accuracy: str


def sample_frame(
    history: History, layout: SampleTable, start: float = -inf, end: float = inf
) -> pd.DataFrame:
    """Samples sorted by `time`, `target` and the group's key. A gap is a row of missing values."""
    names = [info.name for info in history.targets()]
    runs = ((name, run) for name in names for run in layout.runs(history, name, start, end))
    table = samples_to_table(layout, runs).sort_by([(column, "ascending") for column in layout.index])
    result: pd.DataFrame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    return result


def group_frame(
    history: History, group: Group, start: float, end: float, minutes: bool = False
) -> pd.DataFrame:
    samples = sample_frame(history, SampleTable(group, minutes), start, end)
    # By way of objects, as pandas cannot join on a column that comes from an empty Arrow table.
    texts = [name for name in ("target", "route") if name in samples]
    return samples.astype(dict.fromkeys(texts, object)).astype(dict.fromkeys(texts, "string"))


def rank_frame(history: History, start: float, end: float) -> pd.DataFrame:
    """The loads, beside the KV and pool figures in force at each poll, and SGLang's KvMetrics."""
    ranks = _by_rank(group_frame(history, LOADS, start, end))
    for group in (KV, POOL):
        valid_s = validity_s(history, group)
        beside = _by_rank(group_frame(history, group, start - valid_s, end))
        ranks = pd.merge_asof(
            ranks, beside, on="time", by=["target", "dp_rank"], tolerance=pd.Timedelta(seconds=valid_s)
        )
    inputs = ranks[list(KV_METRICS_INPUTS)].to_numpy(dtype=np.float64, na_value=np.nan).T[:, None]
    figures = kv_metrics(Series(KV_METRICS_INPUTS, np.zeros(1), tuple(ranks["dp_rank"]), inputs))
    derived = pd.DataFrame({name: values[0] for name, values in figures.items()})
    whole = [name for name in derived if not str(name).startswith("gpu_")]
    return pd.concat(
        [ranks, derived.round(dict.fromkeys(whole, 0)).astype(dict.fromkeys(whole, "Int64"))], axis=1
    )


def record_frame(shape: type[Struct], rows: Sequence[Struct]) -> pd.DataFrame:
    columns, records = {}, list(map(in_words, rows))
    for field in structs.fields(shape):
        if field.name in _INTERNAL:
            continue
        values = [to_builtins(record[field.name]) for record in records]
        if field.name in _TIMES:
            ticks = pd.Series([value and round(value * 1e6) for value in values], dtype="Int64")
            columns[field.name] = pd.to_datetime(ticks, unit="us", utc=True).dt.as_unit("us")
        else:
            columns[field.name] = pd.Series(values, dtype=_dtype(field.type))
    return pd.DataFrame(columns)


def series_frame(found: Mapping[str, Series], is_histogram: bool) -> pd.DataFrame:
    labels = sorted({label for series in found.values() for key in series.keys for label, _ in key})
    metrics = QUANTILES if is_histogram else (VALUE,)
    # A label may have the name of one of our own columns.
    titles = {label: f"label_{label}" if label in ("time", "target", *metrics) else label for label in labels}
    parts = [
        pd.DataFrame(
            {
                "time": microseconds(series.times),
                "target": target,
                **{title: dict(key).get(label) for label, title in titles.items()},
                **{name: series[name][:, place] for name in metrics},
            }
        )
        for target, series in found.items()
        for place, key in enumerate(series.keys)
    ]
    frame = pd.concat(parts) if parts else pd.DataFrame(columns=["time", "target", *metrics], dtype=float)
    frame = frame.astype(dict.fromkeys(["target", *titles.values()], "string"))
    if "dp_rank" in frame:
        frame["dp_rank"] = pd.to_numeric(frame["dp_rank"], errors="coerce").astype("Int64")
    frame["time"] = pd.to_datetime(frame["time"], unit="us", utc=True).dt.as_unit("us")
    return frame.sort_values("time", kind="stable", ignore_index=True)


def family_frame(families: Sequence[Family]) -> pd.DataFrame:
    return with_whole_text(record_frame(Family, families))


def with_whole_text(frame: pd.DataFrame) -> pd.DataFrame:
    """pandas would cut each sentence short in a notebook. It stays a plain DataFrame."""
    reference = weakref.ref(frame)

    def html() -> str | None:
        with pd.option_context("display.max_colwidth", None):
            return pd.DataFrame._repr_html_(reference())  # type: ignore[attr-defined, no-any-return]

    object.__setattr__(frame, "_repr_html_", html)
    return frame


def request_frame(requests: Requests) -> pd.DataFrame:
    names = (
        "id",
        "target",
        "dp_rank",
        "client",
        "time",
        "queue_s",
        "ttft_s",
        "e2e_s",
        *AMOUNTS[1:],
        "outcome",
        "requeued_s",
    )
    frame = pd.DataFrame({name: requests[name] for name in (*names, "weight")})
    frame = frame.astype(dict.fromkeys(TEXTS, "string") | dict.fromkeys(("dp_rank", *AMOUNTS[1:]), "Int64"))
    frame["time"] = pd.to_datetime(microseconds(requests["time"]), unit="us", utc=True).as_unit("us")
    return frame.assign(client=frame["client"].replace("", pd.NA)).rename(columns={"time": "received"})


def client_frame(requests: Requests) -> pd.DataFrame:
    clients, _ = by_client(requests, limits.CLIENTS)
    frame = pd.DataFrame(list(clients.values()), columns=Totals._fields)
    frame.insert(0, "client", pd.Series([name or None for name in clients], dtype="string"))
    return frame


def sizing_frame(
    history: History, targets: Sequence[str], start: float | None, end: float | None
) -> pd.DataFrame:
    found = sizing(history, targets, start, end)
    if found is None:
        return record_frame(_Size, [])
    totals = (found.computed_tokens, found.restored_tokens, found.accuracy)
    sizes = [
        _Size(size, share, found.saved_tokens.get(size, 0), *totals) for size, share in found.curve.items()
    ]
    return record_frame(_Size, sizes)


def in_zone(frame: pd.DataFrame, zone: tzinfo) -> pd.DataFrame:
    times = frame.select_dtypes("datetimetz")
    return frame.assign(**{str(name): times[name].dt.tz_convert(zone) for name in times})


def _by_rank(samples: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows from before a target's first reply, which belong to no rank."""
    return samples.dropna(subset="dp_rank").astype({"dp_rank": "int64"}).reset_index(drop=True)


def _dtype(annotation: object) -> str:
    if getattr(annotation, "__origin__", None) in (tuple, dict):
        return "object"
    kind = next(iter(get_args(annotation)), annotation)  # of `X | None`, or a Literal's first value
    return "string" if isinstance(kind, str) or get_args(kind) else _DTYPES.get(kind, "object")  # type: ignore[call-overload]
