"""Writes what a server's log says to the store, as the samples and events that polling would have given."""

from collections import Counter, deque
from dataclasses import dataclass, field
from math import inf, nan
from typing import cast

import numpy as np

from sglscope.collectors.logs.counts import Counts, Held, Period
from sglscope.collectors.logs.summary import Step
from sglscope.model.catalog import LOADS, POOL, SERVER
from sglscope.model.messages import Message, message
from sglscope.model.queues import FirstTokens, Hints
from sglscope.model.records import Event, Run, changed_settings
from sglscope.model.samples import Sample, aggregate
from sglscope.model.sink import Sink
from sglscope.sglang.logs.forms import ERROR_LINE
from sglscope.sglang.logs.lifecycle import Limits, LoggedError, Mark, Record, Retraction, Start
from sglscope.sglang.logs.runs import RunTracker, failure_message
from sglscope.sglang.outcomes import Pauses

_AS_LOGGED = {
    "num_running_reqs": "running",
    "queues_waiting": "queue",
    "token_usage": "usage",
    "gen_throughput": "throughput",
    "spec_accept_length": "accept_length",
    "spec_accept_rate": "accept_rate",
    "disagg_prefill_bootstrap_queue_reqs": "bootstrap",
    "disagg_prefill_inflight_queue_reqs": "inflight",
    "disagg_decode_prealloc_queue_reqs": "prealloc",
    "disagg_decode_transfer_queue_reqs": "transfer",
    "disagg_decode_retracted_queue_reqs": "retracted",
}
_WRITTEN = [
    *_AS_LOGGED,
    "heartbeat_age_s",
    "max_total_num_tokens",
    "max_running_requests",
    "num_waiting_reqs",
]
_WRITTEN += ["num_used_tokens", "num_total_tokens", "num_waiting_uncached_tokens", "total_prefill_steps"]
_WRITTEN += ["total_prefill_uncached_tokens", "decode_steps", "decode_batch_sum", "decode_busy_us"]
_WRITTEN += ["decode_generated_tokens", "est_admitted_reqs", "total_prefill_busy_us", "est_prefill_share"]
_WRITTEN_ROWS = np.array([LOADS.rows[name] for name in _WRITTEN])
_UNKNOWN = dict.fromkeys(_WRITTEN, nan)
_POOLED = ("num_retracted_requests_total", "retractions_per_s", "mamba_usage", "is_cuda_graph")
_POOL_ROWS = np.array([POOL.rows[name] for name in _POOLED])
_WAITING = ("queue", "bootstrap", "prealloc", "transfer", "retracted")
_SHORTEST_HOLD_S, _LONGEST_IDLE_HOLD_S, _LONGEST_HOLD_S = 2, 10, 60
_LIGHT_PREFILL_TOKENS = 128  # For each decode step. With more, a step's time cannot be told from prefill's.
_SHARE_WINDOW_S = 10
_HELD = ("num_running_reqs", "num_waiting_reqs")
_FEWEST_UNANSWERED = 3
_OTHER_SIDE_S = 300  # Under PD, SGLang lets a request wait this long for the other side.


@dataclass
class _Rank:
    """What one scheduler has logged so far."""

    last: Step = field(default_factory=dict)
    counters: Counter[str] = field(default_factory=Counter)
    since_decode: Counter[str] = field(default_factory=Counter)
    admitted: float = 0
    hints: Hints | None = None
    prefilled: deque[tuple[float, float]] = field(default_factory=deque)  # Recent times and busy counters.

    def add(self, step: Step, interval_s: float, steps_per_line: int) -> None:
        counters, since = self.counters, self.since_decode
        if self.last and step["time"] - self.last["time"] > max(
            interval_s + 10, 10 * self.line_s(steps_per_line)
        ):
            since["wakes"] += 1  # It stood still, which says nothing about the time of a step.
        for name in ("prefills", "new_tokens", "wakes"):
            since[name] += round(step.get(name, 0))
        if "prefills" in step:
            counters["total_prefill_steps"] += round(step["prefills"])
            counters["total_prefill_uncached_tokens"] += round(step["new_tokens"])
            self.admitted += step["admitted"]
            if "prefill_s" in step:
                counters["total_prefill_busy_us"] += round(step["prefill_s"] * 1e6)
        if "decodes" in step:
            steps = round(step["decodes"]) * steps_per_line
            # The time between two lines is that of their steps only if the rank never stood idle.
            if (
                "decoded_at" in self.last
                and not since["wakes"]
                and since["new_tokens"] < _LIGHT_PREFILL_TOKENS * steps
            ):
                busy_s = (step["decoded_at"] - self.last["decoded_at"]) * steps / (steps + since["prefills"])
                batch_sum = round(step["batch_sum"]) * steps_per_line
                counters["decode_steps"] += steps
                counters["decode_batch_sum"] += batch_sum
                counters["decode_busy_us"] += round(busy_s * 1e6)
                counters["decode_generated_tokens"] += round(batch_sum * step.get("accept_length", 1))
            since.clear()
            # A wake may have come after the step's last decode line.
            since["wakes"] = round(step.get("wakes", 0))
        is_busy = self.last.get("running", 0) > 0 and not step.get("wakes")
        unseen_s = min(step["time"] - self.last["time"], _LONGEST_IDLE_HOLD_S) if is_busy else 0
        lines = step.get("prefills", 0) + step.get("decodes", 0)
        self.hints = Hints(step.get("first_token_s", nan), unseen_s / lines / 2)
        self.last.pop("used", None)
        self.last |= step

    def take_hints(self) -> Hints:
        hints, self.hints = self.hints, None
        return hints or Hints(nan, 0)

    def figures(
        self,
        now: float,
        interval_s: float,
        capacity: float,
        steps_per_line: int,
        stalled_at: float | None,
        miss_rate: float,
    ) -> dict[str, float]:
        """A rank with no work logs nothing. So its silence is a gap, unless it had a queue or is stalled."""
        last = self.last
        if not last:
            return {"heartbeat_age_s": 0, "est_admitted_reqs": 0}
        silent_s, line_s = now - last["time"], self.line_s(steps_per_line)
        longest_s = _LONGEST_HOLD_S if last["queue"] else _LONGEST_IDLE_HOLD_S
        is_due = silent_s > interval_s + min(
            longest_s, _SHORTEST_HOLD_S + line_s * (3 if last["queue"] else 1)
        )
        if stalled_at is not None and not last["queue"]:  # Until then it may have been idle.
            silent_s = min(silent_s, now - stalled_at)
        figures = {
            "heartbeat_age_s": silent_s * is_due,
            "est_admitted_reqs": self.admitted,
            **self.counters,
        }
        if "total_prefill_busy_us" in self.counters and not is_due:
            figures["est_prefill_share"] = self._prefill_share(now)
        if is_due and not last["queue"] and stalled_at is None:
            return figures
        figures |= {metric: last[name] for metric, name in _AS_LOGGED.items() if name in last}
        figures["num_waiting_reqs"] = sum([last[name] for name in _WAITING if name in last])
        figures["num_used_tokens"] = used = last.get("used", last.get("usage", nan) * capacity // 1)
        pending = last["queue"] and last["queue"] * last.get("tokens_per_waiting", nan) // 1
        # The log counts whole prompts, cached or not.
        return figures | {
            "num_waiting_uncached_tokens": pending * miss_rate // 1,
            "num_total_tokens": used + pending,
        }

    def _prefill_share(self, now: float) -> float:
        recent = self.prefilled
        recent.append((now, self.counters["total_prefill_busy_us"]))
        while len(recent) > 2 and recent[1][0] <= now - _SHARE_WINDOW_S:
            recent.popleft()
        (then, before_us), (_, busy_us) = recent[0], recent[-1]
        return round(min(1, (busy_us - before_us) / 1e6 / (now - then)), 2) if now > then else 0

    def line_s(self, steps_per_line: int) -> float:
        """How long it takes from one decode line to the next, at the latest pace."""
        tokens = steps_per_line * self.last["running"] * self.last.get("accept_length", 1)
        return tokens / self.last["throughput"] if self.last.get("throughput") else inf


class LogWriter:
    """Writes one server. Give it the records and steps up to a time, and then call `write`."""

    def __init__(
        self,
        store: Sink,
        target: str,
        interval_s: float,
        remark: Message,
        has_answers: bool,
        steps_per_line: int,
        logging_ranks: int,
    ) -> None:
        """`logging_ranks` is how many of the server's ranks wrote a batch anywhere in its log."""
        self._store, self._target, self._interval_s = store, target, interval_s
        self._remark, self._counts, self._period = remark, Counts(has_answers), Period()
        self._ranks: dict[int, _Rank] = {}
        self._limits: Limits | None = None
        self._steps_per_line, self._logging_ranks = steps_per_line, logging_ranks
        self._scale = 1.0  # How many ranks the server has for each one that logs here.
        self._first_tokens, self._held = FirstTokens(), Held(0, 0)
        self._is_starting = self._is_quiet = False
        self._ran_at: float | None = None
        self._tracker = RunTracker(target, store.add_event)
        self._run: Run | None = None  # As it was last written.
        self._tensor_ranks: dict[int, int] = {}
        self._reporters: dict[int, str] = {}  # By rank, the process whose failed transfers are counted.
        self._retracted, self._new_retracted = Counter[int](), Counter[int]()
        self._counted_at: float | None = None

    def add_record(self, record: Record) -> None:
        rank, had_ended = record.rank or 0, self._tracker.has_ended
        self._tracker.add(record)
        if isinstance(record, Start) and self._tracker.launch(record):
            self._start(record, had_ended)
        elif isinstance(record, Limits):
            self._limits, self._is_starting = record, False
            self._ranks.setdefault(rank, _Rank())
            settings = self._store.target(self._target).settings
            if settings:
                self._store.update_target(
                    self._target, settings=settings | {"max_total_num_tokens": record.capacity}
                )
        elif isinstance(record, Retraction):
            if self._tensor_ranks.setdefault(rank, record.tensor_rank) == record.tensor_rank:
                self._new_retracted[rank] += record.requests
        elif isinstance(record, LoggedError) and record.failure.code == "transfer-failed":
            # Every tensor-parallel rank writes the line.
            process = record.failure.process
            self._period.work["failed_transfers"] += self._reporters.setdefault(rank, process) == process
        elif isinstance(record, Mark) and record.kind == "clear":
            ranks = () if record.rank is None else (record.rank,)
            self._store.add_event(Event(record.time, self._target, "clear", message("cache-cleared"), ranks))
        elif isinstance(record, Mark) and record.kind == "serving":  # Only the first node logs its limits.
            self._is_starting = False

    def add_step(self, rank: int, step: Step) -> None:
        if "answers" in step:
            accepted = self._period.add_answers(step)
            self._expect_batch(step, accepted)
            # A decode server logs no batch for a new request, so its access lines have to count them.
            for each in self._ranks.values() if self._store.target(self._target).role == "decode" else ():
                each.admitted += accepted / self._scale / len(self._ranks)
            return
        self._tracker.saw_batch(step["time"], "decodes" in step)
        self._is_starting, self._ran_at = False, step["time"]
        (self._ranks.get(rank) or self._ranks.setdefault(rank, _Rank())).add(
            step, self._interval_s, self._steps_per_line
        )
        self._period.add_batches(step, self._scale)
        if role := "prefill" if "inflight" in step else "decode" if "transfer" in step else None:
            self._store.update_target(self._target, role=role)

    def _expect_batch(self, step: Step, accepted: float) -> None:
        """A new request is followed by a batch line, unless it fails or its rank logs elsewhere."""
        if self._ran_at is None or step["time"] <= self._ran_at + _SHORTEST_HOLD_S:
            return
        lines_s = [rank.line_s(self._steps_per_line) for rank in self._ranks.values() if rank.last]
        finishing_s = 3 * max((each for each in lines_s if each < inf), default=_LONGEST_IDLE_HOLD_S)
        least = _FEWEST_UNANSWERED + round(len(self._ranks) * (self._scale - 1))
        if role := self._store.target(self._target).role:
            finishing_s += _OTHER_SIDE_S
            least += 2 * self._steps_per_line * (role == "decode")  # It logs only once in so many steps.
        count = -step["answers"] if step["status"] == ERROR_LINE else accepted
        self._tracker.saw_requests(step["time"], count, finishing_s, least)

    def write(self, now: float, is_last: bool = False) -> None:
        """`is_last` says that a long silence or the end follows, so that no count may be held back."""
        if self._counted_at is None:
            self._counted_at = now - self._interval_s
        self._write_loads(now)
        was_quiet, self._is_quiet = self._is_quiet, not (self._period or any(self._held))
        # The counts of a burst must not be spread over the quiet seconds before it.
        if was_quiet and self._period and now - self._interval_s > self._counted_at:
            self._write_counts(now - self._interval_s, Period())
        if is_last and (sample := self._store.latest(self._target, LOADS)):
            self._store.update_target(self._target, aggregate=aggregate(sample))
        if is_last or self._period.pause_calls or now - self._counted_at >= (SERVER.period_s or 0):
            self._write_pool(now, now - self._counted_at)
            self._write_counts(now, self._period, is_last)
            self._period, self._is_quiet = Period(), not any(self._held)
            self._counted_at = None if is_last else now

    def _start(self, start: Start, had_ended: bool) -> None:
        before, info = self._store.target(self._target).settings, start.info
        if before or self._ran_at:
            gap = (
                None
                if had_ended or not self._ran_at
                else message("no-shutdown", seconds=round(start.time - self._ran_at))
            )
            changes = changed_settings(before, info.settings)
            what = message("restarted").followed_by(changes.followed_by(gap) if changes else gap)
            self._store.add_event(Event(start.time, self._target, "restart", what))
        else:
            self._store.add_event(Event(start.time, self._target, "start", message("started")))
        mode = info.settings.get("disaggregation_mode")
        role = mode if mode in ("prefill", "decode") else None
        self._store.update_target(
            self._target, settings=info.settings, model=info.model, role=role, info_detail=message("from-log")
        )
        self._store.update_target(self._target, flags=info.flags, possible_flags=info.possible_flags)
        # Under DP attention, the ranks of other nodes log there.
        nodes = info.settings.get("nnodes")
        is_part = isinstance(nodes, int) and 0 < self._logging_ranks * nodes <= info.rank_count and nodes > 1
        self._scale = float(cast(int, nodes)) if is_part else 1.0
        self._ranks = {} if is_part else {rank: _Rank() for rank in range(info.rank_count)}
        self._tensor_ranks, self._first_tokens = {}, FirstTokens()
        self._limits, self._is_starting, self._counts.pauses = None, True, Pauses()
        self._steps_per_line, self._ran_at = start.steps_per_line, None

    def _write_loads(self, now: float) -> None:
        sample, run = Sample.unknown(LOADS, now, sorted(self._ranks)), self._tracker.row(now)
        if run is not self._run:
            self._store.put_rows(Run, self._target, [run])
            self._run = run
        if run.failure:
            self._store.append(self._target, sample)
            self._store.update_target(
                self._target,
                state="unreachable",
                detail=failure_message(run.failure).followed_by(self._remark),
                failed_polls=1,
                last_reply=run.failure.time,
                aggregate={},
            )
            return
        miss_rate = self._counts.miss_rate
        capacity, slots = (self._limits.capacity, self._limits.slots) if self._limits else (nan, nan)
        limits = (
            {"max_total_num_tokens": 0}
            if self._is_starting
            else {"max_total_num_tokens": capacity, "max_running_requests": slots}
        )
        columns, stalled_at = list[float](), run.stall.since if run.stall else None
        for rank in map(self._ranks.__getitem__, sample.keys):
            if run.is_stopped and rank.last and now - rank.last["time"] > self._interval_s:
                rank.last["queue"] = 0  # Its queue went with it.
            figures = rank.figures(
                now, self._interval_s, capacity, self._steps_per_line, stalled_at, miss_rate
            )
            columns += (_UNKNOWN | figures | limits).values()
        sample.values[_WRITTEN_ROWS] = np.array(columns, float).reshape(-1, len(_WRITTEN)).T
        hints = {number: rank.take_hints() for number, rank in self._ranks.items()}
        self._first_tokens.fill(sample, hints)
        self._held = Held(*(self._scale * sum(n for n in sample[name].tolist() if n > 0) for name in _HELD))
        self._store.append(self._target, sample)
        state, remark = "starting" if self._is_starting else "up", self._remark
        if others := self._tracker.other_servers:
            remark = message("log-several-servers", servers=others + 1).followed_by(remark)
        if self._scale > 1:
            remark = message("log-one-node", nodes=round(self._scale)).followed_by(remark)
        self._store.update_target(self._target, state=state, detail=remark, failed_polls=0, last_reply=now)

    def _write_counts(self, now: float, period: Period, is_last: bool = False) -> None:
        assert self._counted_at is not None
        info, held = self._store.target(self._target), None if is_last else self._held
        self._store.append(self._target, self._counts.sample(now, now - self._counted_at, period, info, held))
        self._counted_at = now

    def _write_pool(self, now: float, span_s: float) -> None:
        new, self._new_retracted = self._new_retracted, Counter()
        self._retracted += new
        pool = Sample.unknown(POOL, now, sorted({*self._ranks, *self._retracted}))
        columns = []
        for rank in pool.keys:
            last = self._ranks[rank].last if rank in self._ranks else {}
            retractions = self._retracted[rank], round(new[rank] / span_s, 3)
            columns.append((*retractions, last.get("mamba_usage", nan), last.get("cuda_graph", nan)))
        pool.values[_POOL_ROWS] = np.array(columns, float).reshape(-1, len(_POOL_ROWS)).T
        self._store.append(self._target, pool)
        if new:
            what = message("retracted", requests=new.total())
            self._store.add_event(Event(now, self._target, "retraction", what, tuple(sorted(new))))
