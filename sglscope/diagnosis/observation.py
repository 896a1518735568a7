"""Gives a rule one server's figures, now and over a window. A frozen sample reads as unknown."""

from collections.abc import Callable, Iterable, Sequence
from math import inf, nextafter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglscope.collectors.protocol.releases import has_flag, pool_limit
from sglscope.diagnosis.ranks import states_in
from sglscope.model.catalog import LOADS
from sglscope.model.messages import code_of
from sglscope.model.records import KvStream, Setting, TargetInfo
from sglscope.model.samples import Floats, Sample, Series, with_keys
from sglscope.storage.history import History, validity_s

Bools = NDArray[np.bool_]

# In pipeline order.
PD_STAGES = {
    "bootstrap": "disagg_prefill_bootstrap_queue_reqs",
    "in-flight": "disagg_prefill_inflight_queue_reqs",
    "prealloc": "disagg_decode_prealloc_queue_reqs",
    "transfer": "disagg_decode_transfer_queue_reqs",
    "retracted": "disagg_decode_retracted_queue_reqs",
}
_NAMES = {
    "age": "heartbeat_age_s",
    "running": "num_running_reqs",
    "waiting": "num_waiting_reqs",
    "main_queue": "queues_waiting",
    "slots": "max_running_requests",
    "usage": "token_usage",
    "used": "num_used_tokens",
    "total": "num_total_tokens",
    "capacity": "max_total_num_tokens",
    "uncached": "num_waiting_uncached_tokens",
    "steps": "decode_steps",
    "prefilled": "total_prefill_uncached_tokens",
    "prefill_share": "est_prefill_share",
    **PD_STAGES,
}
_METRICS = tuple(_NAMES.values())
_ROWS = np.array([LOADS.rows[metric] for metric in _METRICS])
_AGE, _RUNNING = (list(_NAMES).index(name) for name in ("age", "running"))


class _Figure:
    def __set_name__(self, owner: type, name: str) -> None:
        self._row = list(_NAMES).index(name)

    def __get__(self, figures: "Figures", owner: type) -> Floats:
        row: Floats = figures.values[self._row]
        return row


class Figures:
    """Each figure has a value per rank, or per time and rank, so one condition serves for both."""

    running = _Figure()
    waiting = _Figure()
    main_queue = _Figure()
    slots = _Figure()
    usage = _Figure()
    used = _Figure()
    total = _Figure()
    capacity = _Figure()
    uncached = _Figure()
    steps = _Figure()
    prefilled = _Figure()
    prefill_share = _Figure()

    def __init__(self, values: Floats, disaggregated: bool) -> None:
        self.values = values
        self.stages: Floats = values[-len(PD_STAGES) :]
        self.queue = self.waiting
        """Requests that wait for this rank's slots or memory, and not for the other side of a PD pair."""
        if disaggregated:
            bootstrap, _, _, transfer, _ = np.fmax(self.stages, 0)
            self.queue = self.waiting - bootstrap - transfer


Condition = Callable[[Figures], Bools]


class Window(Figures):
    """Replies up to the latest, with no long gap. Those from `first` on span the seconds asked for."""

    def __init__(self, times: Floats, first: int, values: Floats, disaggregated: bool) -> None:
        super().__init__(values, disaggregated)
        self.times, self.first = times, first


def latest_figures(sample: Sample, frozen_s: float, disaggregated: bool) -> Figures:
    values = sample.values[_ROWS]
    if np.count_nonzero(frozen := values[_AGE] >= frozen_s):
        values[:, frozen] = np.nan
    return Figures(values, disaggregated)


def read_window(
    history: History, target: str, latest: Sample, seconds: float, frozen_s: float, disaggregated: bool
) -> Window | None:
    """None until it is full. As much again is read, to find when a condition began."""
    longest_gap = validity_s(history, LOADS)
    start = latest.time - 2 * seconds - longest_gap
    series = history.series(target, _METRICS, start, nextafter(latest.time, inf))
    values = with_keys(series, latest.keys)
    replies = np.flatnonzero(~np.isnan(values[_RUNNING]).all(axis=1))
    if len(gaps := np.flatnonzero(np.diff(series.times[replies]) > longest_gap)):
        replies = replies[gaps[-1] + 1 :]
    times, values = series.times[replies], values[:, replies]
    first = int(times.searchsorted(latest.time - seconds, side="right")) - 1
    if first < 0:
        return None
    if np.count_nonzero(frozen := values[_AGE] >= frozen_s):
        # A freeze shows only after a while. Every sample since the last heartbeat belongs to it.
        last_beat = np.where(frozen, times[:, None] - values[_AGE], inf)
        values[:, times[:, None] > np.minimum.accumulate(last_beat[::-1])[::-1] + 0.1] = np.nan
    return Window(times, first, values, disaggregated)


def onset(times: Floats, holds: Bools, lapse_s: float = 0) -> float:
    """When the last run of samples that hold began. It may lapse for up to `lapse_s` at a time."""
    held = np.flatnonzero(holds)
    breaks = np.flatnonzero((np.diff(held) > 1) & (np.diff(times[held]) > lapse_s))
    return float(times[held[breaks[-1] + 1 if len(breaks) else 0]])


class Needs(NamedTuple):
    """A rule's verdict that it cannot tell. `what` names the missing input, in words that follow "needs"."""

    what: str
    wait_s: float | None = None

    @classmethod
    def samples(cls, seconds: float) -> "Needs":
        return cls(f"{seconds:g} s of samples", seconds)


class Sustained(NamedTuple):
    """The ranks on which a condition has lasted."""

    columns: list[int]
    ranks: tuple[int, ...]
    since: float
    window: Window

    def total(self, figure: Floats) -> float:
        return float(figure[self.columns].sum())


class Observation:
    """One server at one time, which is all that a rule is given."""

    def __init__(self, history: History, info: TargetInfo, now: float) -> None:
        self.history, self.info, self.now = history, info, now
        self.name = info.name
        self.peers: Sequence[Observation] = (self,)  # the servers of its model and role, itself included
        self.watched_s = now - history.raw_start(info.name, LOADS)

        reply = None if info.failed_polls else history.latest(info.name, LOADS, now)
        self.answers = reply is not None
        self.sample = reply or Sample.unknown(LOADS, now, ())
        self.states = states_in(self.sample, history.origin)
        # Half-way to silent, so that no rule can fire on frozen figures before `rank-silent` does.
        self._frozen_s = history.origin.silent_s / 2
        self.latest = latest_figures(self.sample, self._frozen_s, info.role is not None)
        self.is_live = self.reports(self.latest.running)
        self.longest_queue = max((queue for queue in self.latest.queue.tolist() if queue > 0), default=0)

        self._hidden: set[int] = set()
        self._mostly: dict[tuple[Condition, float, float], list[int]] = {}
        self._windows: dict[float, Window | None] = {}

    def hide(self, ranks: Iterable[int]) -> None:
        """An earlier rule has explained these ranks."""
        self._hidden.update(ranks)

    def hides_any(self, ranks: Iterable[int]) -> bool:
        return not self._hidden.isdisjoint(ranks)

    @staticmethod
    def reports(figure: Floats) -> bool:
        return any(value == value for value in figure.tolist())

    @property
    def pool_limit(self) -> str:
        return pool_limit(self.info.settings)

    def flags(self, *names: str) -> dict[str, Setting]:
        """Those of these launch flags that the server has, with their values. An unknown value is empty."""
        settings = self.info.settings
        return {name: settings.get(name, "") for name in names if has_flag(name, settings, self.info.version)}

    @property
    def needs_metrics(self) -> Needs:
        return Needs("--enable-metrics" if self.info.lacks_metrics else "a reply from /metrics")

    @property
    def needs_kv_events(self) -> Needs:
        if self.history.table(KvStream, self.name):
            return Needs("a connection to the KV event publishers")
        if code_of(self.info.kv_detail) == "kv-off":
            return Needs("--kv-events-config")
        return Needs("KV events" if self.info.settings else "a reply from /server_info")

    def no_step_since(self, then: Figures) -> Bools:
        """Prefill's share of busy time is known only after a recent step, which spares reading a window."""
        now = self.latest
        same: Bools = (then.steps == now.steps) & (then.prefilled == now.prefilled)
        return same & np.isnan(now.prefill_share)

    def recent(self, metrics: Sequence[str], seconds: float) -> Series:
        return self.history.series(self.name, metrics, self.now - seconds, nextafter(self.now, inf))

    def lasting(
        self, condition: Condition, seconds: float, share: float = 1.0, from_start: bool = True
    ) -> Sustained | Needs | None:
        """The ranks, hidden ones aside, on which it holds now and held in `share` of the last `seconds`."""
        suspects = [
            column
            for column in condition(self.latest).nonzero()[0].tolist()
            if self.sample.keys[column] not in self._hidden
        ]
        if not suspects:
            return None
        if (window := self._window(seconds)) is None:
            return Needs.samples(seconds)
        holds = condition(window)
        lasted = _in_share(holds[window.first :], share) & (holds[window.first] | (not from_start))
        if not (columns := [column for column in suspects if lasted[column]]):
            return None
        since = min(onset(window.times, holds[:, column], (1 - share) * seconds) for column in columns)
        return Sustained(columns, tuple(self.sample.keys[column] for column in columns), since, window)

    def mostly(self, condition: Condition, seconds: float, share: float) -> list[int]:
        """As `lasting`, but for hidden ranks too, and as columns. It is cached, since every peer may ask."""
        if (key := (condition, seconds, share)) not in self._mostly:
            holds, self._mostly[key] = condition(self.latest), []
            if holds.any() and (window := self._window(seconds)):
                holds &= _in_share(condition(window)[window.first :], share)
                self._mostly[key] = holds.nonzero()[0].tolist()
        return self._mostly[key]

    def _window(self, seconds: float) -> Window | None:
        if seconds not in self._windows:
            self._windows[seconds] = read_window(
                self.history, self.name, self.sample, seconds, self._frozen_s, self.info.role is not None
            )
        return self._windows[seconds]


def _in_share(holds: Bools, share: float) -> Bools:
    return np.asarray(holds.sum(axis=0) >= share * len(holds) - 1e-9)
