"""Writes the outcome of each poll to the store: samples, heartbeats, its state, gaps and restarts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from math import isnan, nan

import numpy as np

from sglscope.collectors.failures import PollError
from sglscope.model.catalog import HEALTH, LOADS
from sglscope.model.messages import Message, message
from sglscope.model.queues import FirstTokens
from sglscope.model.rates import TrailingWindow
from sglscope.model.records import METRICS_SOURCE, Event, TargetState, changed_settings
from sglscope.model.samples import NO_KEY, Floats, Sample, aggregate, with_keys
from sglscope.model.sink import Sink
from sglscope.sglang.loads import LEGACY_ROUTE, LOADS_ROUTE, Loads, without_false_figures
from sglscope.sglang.server_info import ServerInfo

_COUNTERS = ("decode_steps", "decode_generated_tokens", "decode_busy_us", "total_prefill_busy_us")
_COUNTER_ROWS = np.array([LOADS.rows[name] for name in _COUNTERS])
_ESTIMATE_ROWS = slice(LOADS.rows["est_throughput"], LOADS.rows["est_prefill_share"] + 1)
_PRECISION = np.array([1, 1e2, 1e4])
_ESTIMATE_WINDOW_S = 5.0  # a busy rank publishes only every 15 steps
_KINDS_OF_BAD_REPLY = 32
log = logging.getLogger(__name__)
REPEAT_AFTER_S = 300.0  # a target that fails every other poll must not fill the log
MAX_CAUSES = 8  # of one outage, and of those that were logged lately
_WARM_UP_STEPS = 100  # more than a new process can have taken by its first reply
_PLAUSIBLE_AGE_S = 5.0
_IDLE_BEAT_S = 1.5  # with --sleep-on-idle, a live rank beats only about once a second


class LoadsWriter:
    """Writes one target's replies and failed polls to the store."""

    def __init__(
        self, store: Sink, target: str, on_restart: Callable[[], None], logs_outages: bool = True
    ) -> None:
        self._store, self._target, self.on_restart = store, target, on_restart
        self._metrics_enabled: bool | None = None
        self._served: tuple[int, ...] | None = None
        self.outages = Outages(store, target, logs_outages)
        self._forget_process()

    def _forget_process(self) -> None:
        self._ranks: tuple[int, ...] = ()  # all that this process has reported, so that a missing one shows
        self._process = Process()
        self._heartbeats = Heartbeats()
        self._counters = TrailingWindow(_ESTIMATE_WINDOW_S)
        self._first_tokens = FirstTokens()

    def server_info(self, now: float, info: ServerInfo) -> None:
        if changes := changed_settings(self._store.target(self._target).settings, info.settings):
            self._store.add_event(
                Event(now, self._target, "settings", message("running").followed_by(changes))
            )
        enabled = info.settings.get("enable_metrics")
        self._metrics_enabled = enabled if isinstance(enabled, bool) else None
        self._store.update_target(
            self._target,
            version=info.version or self._store.target(self._target).version,
            model=info.model,
            settings=info.settings,
            flags=info.flags,
            possible_flags=info.possible_flags,
            info_detail=None,
        )

    def reply(self, now: float, reported: Loads) -> None:
        if reported.served != self._served:  # Earlier replies were of other ranks, or numbered them wrongly.
            self._served = reported.served
            self._forget_process()
        if self._process.was_replaced(reported, self._store.target(self._target).version):
            version = reported.version
            what = message("restarted-as", version=version) if version else message("restarted")
            self._store.add_event(Event(now, self._target, "restart", what))
            self._store.update_target(self._target, role=None)
            self._forget_process()
            self.on_restart()
        self._process.replied(reported)
        loads = without_false_figures(reported, self._metrics_enabled or reported.route == METRICS_SOURCE)
        sample = self._sample(now, loads)
        self._store.append(self._target, sample)

        before = self._store.target(self._target)
        starting = not self._ranks or all(size == 0 for size in sample["max_total_num_tokens"].tolist())
        state: TargetState = "starting" if starting else "up"
        remark = message("on-legacy-route") if loads.route == LEGACY_ROUTE else loads.remark
        if loads.impossible:
            remark = message("impossible-figures", fields=", ".join(loads.impossible))
        self.outages.end(now)
        self._store.update_target(
            self._target,
            kind="server",
            state=state,
            detail=message("loading") if starting else remark,
            failed_polls=0,
            last_reply=now,
            version=loads.version or before.version,
            source=loads.route,
            role=loads.role or before.role,
            # If the server sends an aggregate, ours must match it, so unmeasured zeros count here.
            aggregate=aggregate(reported if reported.has_aggregate else loads),
        )

    def failure(self, now: float, error: PollError) -> None:
        self._process.refused |= error.detail.code == "refused"
        self._store.append(self._target, Sample.unknown(LOADS, now, self._ranks))
        before = self._store.target(self._target)
        self.outages.note(now, error.detail)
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

    def follower(self, now: float) -> None:
        self.outages.end(now)
        changes = {"detail": message("follower-node"), "failed_polls": 0, "last_reply": now}
        self._store.update_target(self._target, kind="node", state="up", deployment=None, **changes)

    def health(self, now: float, up: bool, duration_s: float, lateness_s: float) -> None:
        values = np.array([[up], [round(duration_s, 4)], [round(lateness_s, 4)]])
        self._store.append(self._target, Sample(HEALTH, now, NO_KEY, values))

    def _sample(self, now: float, loads: Loads) -> Sample:
        sample = Sample(LOADS, now, loads.ranks, loads.values[: len(LOADS.names)].copy())
        if loads.route != METRICS_SOURCE:  # A scrape has no timestamps, so its ages come worked out.
            sample["heartbeat_age_s"] = self._heartbeats.ages(now, loads)
        if loads.ranks != self._ranks:
            self._ranks = tuple(sorted({*self._ranks, *loads.ranks}))
            sample = Sample(LOADS, now, self._ranks, with_keys(sample, self._ranks))
        grown, seconds = self._counters.add(now, sample.values[_COUNTER_ROWS])
        sample.values[_ESTIMATE_ROWS] = _estimates(grown, seconds)
        # Behind its own balancer, SGLang counts only those requests as received that name their rank.
        if len(sample.keys) == 1 or loads.served:
            admitted = sample["total_received_reqs"] - sample["num_waiting_reqs"]
            sample["est_admitted_reqs"] = np.where(admitted >= 0, admitted, np.nan)
        if self._metrics_enabled is False:
            chunk = self._store.target(self._target).settings.get("chunked_prefill_size")
            self._first_tokens.chunk_tokens = chunk if isinstance(chunk, int) and chunk > 0 else np.inf
            self._first_tokens.fill(sample)
        return sample


def _estimates(grown: Floats, seconds: float) -> Floats:
    """Throughput, step time and prefill's share, from how much the counters grew in so many seconds."""
    # For a server's few ranks, plain floats take a third of the time of NumPy's dozen calls.
    estimates = [
        (
            tokens / seconds,
            decode_us / steps / 1000 if steps > 0 else nan,
            prefill_us / busy_us if (busy_us := prefill_us + decode_us) > 0 else nan,
        )
        for steps, tokens, decode_us, prefill_us in grown.T.tolist()
    ]
    rounded: Floats = np.rint(np.reshape(estimates, (-1, 3)) * _PRECISION) / _PRECISION
    return rounded.T


class Outages:
    """Records a target's outages as events, and logs each cause once."""

    def __init__(self, store: Sink, target: str, logs: bool = True) -> None:
        self._store, self._target, self._logs = store, target, logs
        self._marked: set[Message] = set()  # the causes of the present outage
        self._logged: set[Message] = set()
        self._logged_at: dict[Message, float] = {}

    def mark(self, now: float, cause: Message) -> None:
        if cause not in self._marked and len(self._marked) < MAX_CAUSES:
            self._marked.add(cause)
            self._store.add_event(Event(now, self._target, "gap", cause))

    def note(self, now: float, cause: Message) -> None:
        """Mark it, and log it."""
        self.mark(now, cause)
        if self._logs and cause in self._marked - self._logged and self._may_log(now, cause):
            self._logged.add(cause)
            self._logged_at[cause] = now
            log.warning("%s: %s", self._target, cause)

    def end(self, now: float) -> None:
        if self._marked:
            self._store.add_event(Event(now, self._target, "recovery", message("recovered")))
        if self._logged:
            log.info("%s answers again", self._target)
        self._marked.clear()
        self._logged.clear()

    def _may_log(self, now: float, cause: Message) -> bool:
        self._logged_at = {said: at for said, at in self._logged_at.items() if now - at < REPEAT_AFTER_S}
        return cause not in self._logged_at and len(self._logged_at) < MAX_CAUSES


class Process:
    """What the replies so far say about the process that sent them."""

    def __init__(self) -> None:
        self.refused = False  # since the last reply
        self._first: Loads | None = None  # Preferably from /v1/loads, since /get_load names no process.
        self._steps: dict[int, float] = {}

    def replied(self, loads: Loads) -> None:
        self.refused = False
        if self._first is None or (self._first.route != loads.route == LOADS_ROUTE):
            self._first = loads
        self._steps = _steps_by_rank(loads)

    def was_replaced(self, loads: Loads, known_version: str | None) -> bool:
        first = self._first
        if first is None:
            return False
        version = first.version or known_version
        if version and loads.version and loads.version != version:
            return True
        steps = [(self._steps[r], now) for r, now in _steps_by_rank(loads).items() if r in self._steps]
        if any(now < before for before, now in steps):
            return True
        if (started := loads.process_start_time) and first.sent_at:
            # Each tokenizer worker has a start time of its own, so only one after our first contact counts.
            return started != first.process_start_time and started > first.sent_at
        # A tunnel that was down refuses connections too, but then the steps carry on from where they were.
        return self.refused and not any(now >= before > _WARM_UP_STEPS for before, now in steps)


def _steps_by_rank(loads: Loads) -> dict[int, float]:
    return dict(zip(loads.ranks, loads["decode_steps"].tolist(), strict=True))


@dataclass(slots=True)
class _Beat:
    timestamp: float
    changed_at: float  # by our clock
    seen_to_change: bool


class Heartbeats:
    """Tracks how long ago each rank's timestamp last changed."""

    def __init__(self) -> None:
        self._beats: dict[int, _Beat] = {}

    def ages(self, now: float, loads: Loads) -> list[float]:
        timestamps = loads["timestamp"].tolist()
        return [self._age(now, loads.sent_at, *pair) for pair in zip(loads.ranks, timestamps, strict=True)]

    def _age(self, now: float, sent_at: float | None, rank: int, timestamp: float) -> float:
        if isnan(timestamp) or timestamp == 0:
            return nan
        if (beat := self._beats.get(rank)) is None:
            beat = self._beats[rank] = _Beat(timestamp, now, seen_to_change=False)
        elif timestamp != beat.timestamp:
            beat.timestamp, beat.changed_at, beat.seen_to_change = timestamp, now, True
            return 0
        claimed = max(0.0, sent_at - timestamp) if sent_at is not None else 0.0
        watched = max(0.0, now - beat.changed_at)
        if beat.seen_to_change:
            return round(watched, 1)
        if claimed >= _PLAUSIBLE_AGE_S and watched < _IDLE_BEAT_S:
            return nan  # an old timestamp may only be another node's clock; the next polls tell
        return round(max(watched, claimed), 1)
