"""Writes the outcome of each poll to the store: samples, the target's state, gaps and restarts."""

from collections.abc import Callable

import numpy as np

from sglscope.collectors.protocol import loads as protocol
from sglscope.collectors.protocol.loads import Loads
from sglscope.collectors.protocol.server_info import ServerInfo
from sglscope.collectors.series.catalog import HEALTH, LOADS, rows_in
from sglscope.collectors.series.rates import TrailingWindow, ratio
from sglscope.collectors.series.records import Event, TargetState
from sglscope.collectors.series.samples import Sample, with_keys
from sglscope.collectors.series.store import Store
from sglscope.collectors.sources.failures import PollError, RefusedError
from sglscope.collectors.sources.heartbeat import Heartbeats
from sglscope.collectors.sources.outages import Outages
from sglscope.collectors.sources.process import Process

_STORED = [name for name in protocol.FIELDS if name in rows_in(LOADS)]
_FROM_ROWS = np.array([protocol.FIELDS.index(name) for name in _STORED])
_TO_ROWS = np.array([rows_in(LOADS)[name] for name in _STORED])
_COUNTERS = ("decode_steps", "decode_generated_tokens", "decode_busy_us", "total_prefill_busy_us")
_COUNTER_ROWS = np.array([rows_in(LOADS)[name] for name in _COUNTERS])
_ESTIMATE_WINDOW_S = 5.0  # a busy rank publishes only every 15 steps
_KINDS_OF_BAD_REPLY = 32

_STARTING = "The server answers, but no rank has a KV pool yet. It is probably loading the model."
_ON_LEGACY_ROUTE = (
    "/v1/loads is not available, so the legacy /get_load is read. "
    "It has no token usage, capacity or heartbeat; SGLang 0.5.16 and later report them all."
)


class LoadsWriter:
    def __init__(self, store: Store, target: str, on_restart: Callable[[], None]) -> None:
        self._store, self._target, self._on_restart = store, target, on_restart
        self._metrics_enabled: bool | None = None
        self._outages = Outages(store, target)
        self._forget_process()

    def _forget_process(self) -> None:
        self._ranks: tuple[int, ...] = ()  # all that this process has reported, so that a missing one shows
        self._process = Process()
        self._heartbeats = Heartbeats()
        self._counters = TrailingWindow(_ESTIMATE_WINDOW_S)

    def server_info(self, info: ServerInfo) -> None:
        enabled = info.settings.get("enable_metrics")
        self._metrics_enabled = enabled if isinstance(enabled, bool) else None
        self._store.update_target(
            self._target,
            version=info.version or self._store.target(self._target).version,
            model=info.model,
            settings=info.settings,
            info_detail=None,
        )

    def reply(self, now: float, reported: Loads) -> None:
        if self._process.was_replaced(reported, self._store.target(self._target).version):
            into = f" as {reported.version}" if reported.version else ""
            self._store.add_event(Event(now, self._target, "restart", f"Restarted{into}"))
            self._store.update_target(self._target, role=None)
            self._forget_process()
            self._on_restart()
        self._process.replied(reported)
        loads = protocol.without_false_figures(reported, self._metrics_enabled)
        sample = self._sample(now, loads)
        self._store.append(self._target, sample)

        before = self._store.target(self._target)
        starting = not self._ranks or bool((sample["max_total_num_tokens"] == 0).all())
        state: TargetState = "starting" if starting else "up"
        remark = _ON_LEGACY_ROUTE if loads.route == protocol.LEGACY_ROUTE else None
        if loads.impossible:
            fields = ", ".join(loads.impossible)
            remark = f"The reply has a negative or huge number in {fields}. That is shown as unknown."
        self._outages.end(now)
        self._store.update_target(
            self._target,
            state=state,
            detail=_STARTING if starting else remark,
            failed_polls=0,
            last_reply=now,
            version=loads.version or before.version,
            source=loads.route,
            role=loads.role or before.role,
            # Where the server has an aggregate of its own, ours agrees with it, false zeros included.
            aggregate=protocol.aggregate(reported if reported.has_aggregate else loads),
        )

    def failure(self, now: float, error: PollError) -> None:
        self._process.refused |= isinstance(error, RefusedError)
        self._store.append(self._target, Sample.unknown(LOADS, now, self._ranks))
        before = self._store.target(self._target)
        self._outages.note(now, error.detail)
        bad_replies = dict(before.bad_replies)
        if name := error.bad_reply:
            name = name if name in bad_replies or len(bad_replies) < _KINDS_OF_BAD_REPLY else "other"
            bad_replies[name] = bad_replies.get(name, 0) + 1
        self._store.update_target(
            self._target,
            state=error.state,
            detail=error.detail,
            failed_polls=before.failed_polls + 1,
            aggregate={},
            bad_replies=bad_replies,
        )

    def health(self, now: float, up: bool, duration_s: float, lateness_s: float) -> None:
        sample = Sample.unknown(HEALTH, now)
        sample["up"] = up
        sample["poll_duration_s"] = round(duration_s, 4)
        sample["poll_lateness_s"] = round(lateness_s, 4)
        self._store.append(self._target, sample)

    def _sample(self, now: float, loads: Loads) -> Sample:
        sample = Sample.unknown(LOADS, now, loads.ranks)
        sample.values[_TO_ROWS] = loads.values[_FROM_ROWS]
        sample["heartbeat_age_s"] = self._heartbeats.ages(now, loads)
        if loads.ranks != self._ranks:
            self._ranks = tuple(sorted({*self._ranks, *loads.ranks}))
            sample = Sample(LOADS, now, self._ranks, with_keys(sample, self._ranks))
        (steps, tokens, decode_us, prefill_us), seconds = self._counters.add(
            now, sample.values[_COUNTER_ROWS]
        )
        sample["est_throughput"] = np.round(tokens / seconds)
        sample["est_step_time_ms"] = np.round(ratio(decode_us, steps) / 1000, 2)
        sample["est_prefill_share"] = np.round(ratio(prefill_us, prefill_us + decode_us), 4)
        return sample
