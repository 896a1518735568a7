"""Follows one server from launch to launch: how far each start got, and the first cause of each end."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from sglscope.common.words import duration
from sglscope.model.messages import Message, message
from sglscope.model.records import Event, Run
from sglscope.model.runs import (
    NO_PLACE,
    STAGE_NAMES,
    STAGES,
    START_STAGES,
    ErrorCount,
    Failure,
    LogPlace,
    RankStack,
    Stage,
    stage_seconds,
)
from sglscope.sglang.logs import explanations
from sglscope.sglang.logs.failures import BY_CODE, Weight
from sglscope.sglang.logs.lifecycle import Limits, LoggedError, LoggedStack, Mark, Record, Start
from sglscope.sglang.releases import has_dp_attention

RECENT_ERRORS_S = 300
TOGETHER_S = 60  # Two launches on different ports within this time are two servers, and no restart.

_DYING_S = 10  # After a crash, other ranks may go on for this long, and may still log its cause.
_DRAINING_S = 600  # After it is told to stop, a server finishes the requests that it has.
_RELATED_S = 60  # An error that was survived can be the cause of a crash within this time.
_UNANSWERED_S = 30
_HEALTH_CHECK_S, _NEXT_CHECK_S = 20, 90  # How long a check waits, and by when the next would have failed.
_MOST_WARM_UP_STEPS = 10
_LOOP_S, _MOST_BREAKS = 6 * 3600, 100
_MOST_PLACES, _SHOWN_PLACES, _MOST_RECENT = 200, 8, 1000


@dataclass
class _Run:
    """What is known of one launch so far. Without `start`, the log does not reach back to it."""

    start: Start | None = None
    began: dict[str, float] = field(default_factory=dict)  # When each stage began, in their order.
    stage: Stage | None = None
    updated: float = -inf  # The time of the last progress or error, which is at `place`.
    place: LogPlace = NO_PLACE
    worked: float | None = None
    loading_ranks: int = 0
    warm_up_steps: int = 0
    suspect: LoggedError | None = None  # The heaviest error that the server has survived for now.
    failure: Failure | None = None
    weight: int = -1  # That of the failure.
    dp_rank: int | None = None
    is_reported: bool = False  # Whether the failure has its event.
    stopped: float | None = None
    stall: Failure | None = None
    failed_check: Mark | None = None
    no_output: Failure | None = None
    compiling: tuple[Mark, float] | None = None  # Its first line, and the time of its last.
    stacks: dict[str, RankStack] = field(default_factory=dict)
    unanswered: float = 0
    unanswered_since: float = inf
    is_unanswered_enough: bool = False

    @property
    def has_ended(self) -> bool:
        return self.failure is not None or self.stopped is not None

    @property
    def is_starting(self) -> bool:
        return self.stage in START_STAGES and not self.has_ended


class RunTracker:
    """Give it one server's records in order of time. It makes the events, and `row` gives the present."""

    def __init__(self, target: str, on_event: Callable[[Event], None]) -> None:
        self.other_servers = 0
        self._target, self._on_event = target, on_event
        self._run = _Run()
        self._unseen: _Run | None = None  # A run that failed, and was replaced before any row showed it.
        self._breaks: list[float] = []
        self._break_place: LogPlace | None = None
        self._errors = _ErrorCounter()
        self._row = Run(target)
        self._has_changed = False

    @property
    def has_ended(self) -> bool:
        return self._run.has_ended

    def launch(self, start: Start) -> bool:
        """Returns False if it is the launch of another server or node, whose lines are in the same log."""
        run, earlier = self._run, self._run.start
        is_close = earlier is not None and start.time - earlier.time <= TOGETHER_S
        if earlier and start.is_beside(earlier) and (start.overlaps or is_close) and not run.has_ended:
            self.other_servers += start.node == earlier.node
            return False
        is_same = earlier is None or earlier.info.settings == start.info.settings
        if run.stage == "serving" and not run.has_ended and is_same:
            recent = self._breaks if self._breaks and run.updated - self._breaks[-1] < _LOOP_S else []
            self._breaks, self._break_place = [*recent, run.updated][-_MOST_BREAKS:], start.place
        elif run.stopped is not None or not is_same:
            self._breaks = []
        self._begin(start.time, start.place, start)
        return True

    def add(self, record: Record) -> None:
        if isinstance(record, LoggedError):
            self._add_error(record)
        elif isinstance(record, Mark):
            self._add_mark(record)
        elif isinstance(record, LoggedStack):
            self._add_stack(record)
        elif isinstance(record, Limits):
            self._advance("listening", record.time, record.place)
        else:
            return
        self._has_changed = True

    def saw_batch(self, time: float, is_decode: bool) -> None:
        run = self._run
        if run.failure and time > run.updated + _DYING_S:
            self._report(run)
            run.failure, run.weight, run.is_reported, run.stage = None, -1, False, "serving"
        elif run.stopped is not None and time > run.stopped + _DRAINING_S:
            run.stopped = None
        elif run.has_ended or time <= run.began.get("arguments", -inf):
            return
        elif run.stage != "serving":
            # The warm-up has prefills too. Any other batch shows a server whose line of readiness is missing.
            run.warm_up_steps += time != run.worked
            if is_decode or run.stage != "warm-up" or run.warm_up_steps > _MOST_WARM_UP_STEPS:
                self._advance("serving", time, run.place)
        elif not (run.stall or run.compiling or run.stacks or run.unanswered):
            run.worked = run.updated = time
            return
        run.worked = run.updated = time
        run.stall, run.stacks, run.unanswered, run.unanswered_since = None, {}, 0, inf
        run.is_unanswered_enough = False
        run.compiling = run.compiling if run.compiling and time <= run.compiling[1] else None
        self._has_changed = True

    def saw_requests(self, time: float, count: float, finishing_s: float, least: int) -> None:
        """Answers within `finishing_s` of a batch line can be its own. `least` later ones are a hang."""
        run = self._run
        if run.worked is not None and time > run.worked + finishing_s and not run.has_ended:
            run.unanswered, run.unanswered_since = run.unanswered + count, min(run.unanswered_since, time)
            run.is_unanswered_enough = run.unanswered >= least
            self._has_changed = True

    def row(self, now: float) -> Run:
        """It is the same object for as long as nothing changes."""
        run, self._unseen = self._unseen or self._run, None
        if run.failure and (run.weight >= Weight.UNKNOWN or now > run.failure.time + _DYING_S):
            self._report(run)
        if run.no_output and run.failed_check and (run.worked or 0) > run.failed_check.time + _NEXT_CHECK_S:
            run.no_output, self._has_changed = None, True
        if run.is_unanswered_enough and now - run.unanswered_since >= _UNANSWERED_S:
            numbers = {"requests": f"{run.unanswered:,.0f}"}
            self._stall(Failure("no-batch", run.unanswered_since, NO_PLACE, numbers=numbers))
        if self._has_changed or run is not self._run or self._errors.has_recent:
            first, compiled = run.compiling or (None, None)
            self._has_changed, self._row = (
                run is not self._run,
                Run(
                    self._target,
                    stage=run.stage,
                    began=dict(run.began),
                    updated=run.updated if run.updated > -inf else None,
                    is_stopped=run.stopped is not None,
                    failure=run.failure and self._with_stacks(run, run.failure),
                    stall=run.stall and self._with_stacks(run, run.stall),
                    no_output=None if run.has_ended else run.no_output,
                    compiling=Failure("compiling", first.time, first.place, run.stage) if first else None,
                    compiled=compiled,
                    breaks=tuple(self._breaks),
                    last_break=self._break_place if self._breaks else None,
                    errors=self._errors.counts(now),
                ),
            )
        return self._row

    def _begin(self, time: float, place: LogPlace, start: Start | None = None) -> None:
        if self._run.is_starting:
            self._fail_start("start-abandoned", time)
        if self._run.failure and not self._row.failure:
            self._unseen = self._run
        if self._run.stage is None:  # A launch logs some errors that do no harm before its arguments.
            self._errors.forget_since(time - RECENT_ERRORS_S)
        self._report(self._run)
        self._run = _Run(start, {"arguments": time}, "arguments", time, place)
        self._has_changed = True

    def _advance(self, stage: Stage, time: float, place: LogPlace) -> None:
        run = self._run
        if run.has_ended or run.stage == "serving":
            return
        run.updated, run.place, run.suspect, run.compiling, run.stacks = time, place, None, None, {}
        if run.stage is None or STAGES.index(stage) > STAGES.index(run.stage):
            run.stage, run.began[stage] = stage, time
            if stage == "serving" and len(run.began) > 1:
                seconds = stage_seconds(run.began, time)
                stages = ", ".join(f"{STAGE_NAMES[name]} {duration(each)}" for name, each in seconds.items())
                ready = message("ready", after=duration(sum(seconds.values())), stages=stages)
                self._emit(time, "ready", _with_stages(ready, run.began, time))

    def _add_mark(self, mark: Mark) -> None:
        run, kind = self._run, mark.kind
        if kind == "process-group" and run.has_ended and mark.time > run.updated + _DYING_S:
            self._begin(mark.time, mark.place)  # Its line of arguments is missing.
        if kind == "connected":
            self._advance("weights", mark.time, mark.place)
        elif kind in ("weights", "weights-loaded"):
            run.loading_ranks += 1 if kind == "weights" else -1
            self._advance("weights" if run.loading_ranks > 0 else "kv-pool", mark.time, mark.place)
        elif stage := next((each for each in STAGES if each == kind), None):
            self._advance(stage, mark.time, mark.place)
        elif kind in ("prefill", "decode"):
            self.saw_batch(mark.time, kind == "decode")
        elif kind == "end":
            self._end_of_log(mark.time)
        elif kind == "dump" and run.failure:
            run.failure = replace(run.failure, dump=mark.value)
        elif run.has_ended:
            return
        elif kind == "compiling":
            run.compiling, run.updated = (run.compiling[0] if run.compiling else mark, mark.time), mark.time
        elif kind == "stop":
            self._stop(mark.time)
        elif kind == "soft-watchdog":
            self._stall(Failure(kind, mark.time, mark.place, numbers={"waited_s": mark.value or "0"}))
        elif kind == "health-check-failed":
            self._fail_check(mark)

    def _fail_check(self, check: Mark) -> None:
        """A failed check gives the time of the last output. If batches ran since, the scheduler lives."""
        run = self._run
        last, run.failed_check = run.failed_check, check
        is_same = last is not None and bool(check.value) and check.value == last.value
        if last and is_same and (run.worked or -inf) >= last.time and run.stage == "serving":
            waited = {"waited_s": str(_HEALTH_CHECK_S)}
            run.no_output = run.no_output or Failure("no-output", last.time, last.place, numbers=waited)
        waited_s = min(_HEALTH_CHECK_S, check.time - (run.worked or -inf))
        self._stall(Failure(check.kind, check.time, check.place, numbers={"waited_s": f"{waited_s:.0f}"}))

    def _end_of_log(self, time: float) -> None:
        run = self._run
        if run.is_starting:
            self._fail_start("start-unfinished", time)
        elif run.stage is None and not run.has_ended and (error := run.suspect) and error.is_traceback:
            # Nothing else is known of this server, so its one traceback is taken for its end.
            is_alone = error.failure.stage != "serving" and not self._errors.is_repeated
            if is_alone:
                self._fail(error)
        self._report(run)

    def _stop(self, time: float) -> None:
        if self._run.is_starting:
            self._fail_start("start-stopped", time)
        self._run.stopped = time
        self._emit(time, "stop", message("stopped"))

    def _stall(self, stall: Failure) -> None:
        """Both the watchdog and health checks also fire during a slow start, which is no hang."""
        run = self._run
        if run.stage in START_STAGES or (run.stall and run.stall.code != "no-batch") or stall == run.stall:
            return
        if not run.stall:
            text = explanations.cause(stall)
            self._emit(stall.time, "stall", message("failure", kind=stall.code, text=text))
        run.stall, self._has_changed = stall, True

    def _add_stack(self, record: LoggedStack) -> None:
        run, stack, failure = self._run, record.stack, self._run.failure
        name = stack.standing.process or stack.standing.where
        # A rank's stack from after the server has begun to end shows only that.
        if stack.is_scheduler and len(run.stacks) < _MOST_PLACES and not (failure and name in run.stacks):
            run.stacks[name] = stack.standing
        if stack.has_crashed and failure and not failure.where and not BY_CODE[failure.code].is_hang:
            run.failure = replace(failure, where=stack.standing.where, stage=failure.stage or stack.stage)

    def _add_error(self, error: LoggedError) -> None:
        run, failure = self._run, error.failure
        if error.is_of_start and error.follows_error and run.stage in STAGES[-2:] and not run.has_ended:
            return  # A running server has no such errors, so a message is quoting one.
        if error.is_fatal and failure.stage == "arguments" and (run.has_ended or run.stage != "arguments"):
            self._begin(error.time, failure.log)  # Such a launch ends before it logs its arguments.
            run = self._run
        if run.stopped is not None:
            return
        if BY_CODE[failure.code].only_at_start and "serving" in (run.stage, failure.stage):
            unknown = replace(failure, code="unknown", phrase="", numbers={})
            error = replace(error, failure=unknown, weight=min(error.weight, Weight.UNKNOWN))
        if BY_CODE[failure.code].is_refusal and not error.is_fatal:
            if not (run.is_starting or run.failure):
                self._errors.add(error)
        elif run.failure:
            self._reconsider(error)
        elif failure.raised == "KeyboardInterrupt":
            self._stop(error.time)
        elif error.is_fatal:
            self._fail(self._cause_before(error) or error)
        else:
            if not run.is_starting:
                self._errors.add(error)
            suspect = self._suspect(error.time)
            if not suspect or (error.weight, error.is_traceback) > (suspect.weight, suspect.is_traceback):
                run.suspect = error

    def _suspect(self, now: float) -> LoggedError | None:
        run, error = self._run, self._run.suspect
        return error if error and (run.is_starting or now - error.time <= _RELATED_S) else None

    def _cause_before(self, fatal: LoggedError) -> LoggedError | None:
        """An earlier error that did not end its process, but explains the end better."""
        if (error := self._suspect(fatal.time)) is None:
            return None
        if error.weight > Weight.SURVIVED:
            return error if error.weight >= fatal.weight else None
        # While a server serves, an unknown traceback is usually that of one request.
        return error if self._run.is_starting and error.is_traceback and fatal.weight < error.weight else None

    def _reconsider(self, error: LoggedError) -> None:
        """The first error to be logged is not always the one that explains the others."""
        run = self._run
        if error.failure.code == "killed":  # SGLang ends itself with SIGKILL after any failure.
            is_better = run.weight == Weight.SYMPTOM
        else:
            is_better = error.weight > run.weight and (error.is_fatal or error.weight == Weight.SPECIFIC)
        if is_better:
            self._fail(error)
        elif error.is_fatal:
            run.updated = max(run.updated, error.time)

    def _fail(self, error: LoggedError) -> None:
        run, failure = self._run, error.failure
        if (run.stage, failure.stage) == ("warm-up", "listening") and "listening" in run.began:
            # SGLang 1.0 logs its address before it has set up TLS and its application.
            run.stage = "listening"
            del run.began["warm-up"]
        stage, shown = run.stage or ("arguments" if error.is_of_start else None), failure.stage
        # The frames know better where the ranks are in different stages, or where the log has gaps.
        is_loading = stage in STAGES[: STAGES.index("graphs")]
        if shown and (is_loading or stage is None or (stage != "warm-up" and shown in STAGES[-2:])):
            stage = "serving" if stage == "serving" else shown
        is_early = run.start is not None and run.stage in STAGES[: STAGES.index("listening")]
        quote = failure.quote if run.stage != "serving" and (is_early or error.is_of_start) else ""
        for secret in run.start.secrets if run.start else ():
            quote = quote.replace(secret, "…")
        if stage and run.began and stage in START_STAGES[STAGES.index(run.stage or stage) + 1 :]:
            run.began[stage] = error.time
        self._errors.forget_since(error.time - _RELATED_S)  # They were not survived after all.
        dump = run.failure.dump if run.failure else ""
        run.failure = replace(failure, stage=stage, quote=quote, dump=dump, was_compiling=bool(run.compiling))
        run.weight, run.dp_rank, run.updated = error.weight, error.rank, max(run.updated, error.time)

    def _fail_start(self, code: str, time: float) -> None:
        """A start has ended with no fatal error. An error after its last progress is then the best clue."""
        run, error, waited_s = self._run, self._run.suspect, max(0, time - self._run.updated)
        if error:
            self._fail(error)
        if not (error and (error.is_traceback or error.weight > Weight.SURVIVED)):
            last = run.failure or Failure(code, time, run.place, run.stage, was_compiling=bool(run.compiling))
            run.failure = replace(last, code=code, time=time, numbers={"waited_s": f"{waited_s:.0f}"})
            run.weight, run.updated = Weight.SPECIFIC, time

    def _report(self, run: _Run) -> None:
        if run.failure is None or run.is_reported:
            return
        failure, run.is_reported = run.failure, True
        what = failure_message(failure)
        if failure.is_of_start:
            what = _with_stages(what, run.began or {str(failure.stage): failure.time}, failure.time)
        kind = "stall" if failure.code.startswith("start-") else "crash"
        self._emit(failure.time, kind, what, () if run.dp_rank is None else (run.dp_rank,))

    def _emit(self, time: float, kind: str, what: Message, ranks: tuple[int, ...] = ()) -> None:
        self._on_event(Event(time, self._target, kind, what, ranks))

    @staticmethod
    def _with_stacks(run: _Run, failure: Failure) -> Failure:
        if not run.stacks or not (BY_CODE[failure.code].is_hang or failure.code.startswith("start-")):
            return failure
        settings = run.start.info.settings if run.start else {}
        size, groups = settings.get("tp_size"), defaultdict(set)
        for name in run.stacks:
            group, is_tagged, rank = name.rpartition("TP")
            if is_tagged and rank.isdecimal():
                # With DP attention, the TP ranks are numbered across all DP ranks.
                groups[group.partition(" ")[2] if has_dp_attention(settings) else group].add(int(rank))
        ranks = range(min(size, _MOST_PLACES)) if isinstance(size, int) else ()
        missing = tuple(
            f"{group}TP{rank}" for group, seen in groups.items() for rank in ranks if rank not in seen
        )
        return replace(failure, stacks=tuple(run.stacks.values()), missing=missing)


def failure_message(failure: Failure) -> Message:
    text = explanations.headline(failure)
    return message("failure", kind=failure.code, text=text[0].upper() + text[1:])


def _with_stages(what: Message, began: dict[str, float], end: float) -> Message:
    """An event that ends a start carries the time of the launch, and the seconds of each stage."""
    return replace(what, values=what.values | {"launched": min(began.values())} | stage_seconds(began, end))


class _ErrorCounter:
    """Counts the errors that a server survives, by the place that logged them."""

    def __init__(self) -> None:
        self.has_recent = self.is_repeated = False
        self._counts: dict[str | int, ErrorCount] = {}
        self._first: dict[str | int, float] = {}
        # Every TP rank logs the same error, so each process is counted apart.
        self._times: defaultdict[str | int, dict[str, deque[float]]] = defaultdict(dict)

    def add(self, error: LoggedError) -> None:
        source, failure = error.source, error.failure
        if source not in self._counts and len(self._counts) >= _MOST_PLACES:
            rarest = min(self._counts, key=lambda each: (self._counts[each].count, self._counts[each].last))
            self._forget(rarest)
        self._first.setdefault(source, error.time)
        known = self._counts.get(source) or ErrorCount(
            failure.where, failure.raised, failure.code, failure.log, 0, error.time, 0, error.time
        )
        self._counts[source] = replace(
            known, count=known.count + 1, last=error.time, limit=failure.numbers.get("most")
        )
        self._times[source].setdefault(failure.process, deque(maxlen=_MOST_RECENT)).append(error.time)
        self.has_recent, self.is_repeated = True, self.is_repeated or known.count > 0

    def forget_since(self, time: float) -> None:
        """Forget the places that logged their first error after this time."""
        for source in [source for source, first in self._first.items() if first >= time]:
            self._forget(source)

    def _forget(self, source: str | int) -> None:
        del self._counts[source], self._first[source]
        self._times.pop(source, None)

    def counts(self, now: float) -> tuple[ErrorCount, ...]:
        for source, by_process in list(self._times.items()):
            for times in by_process.values():
                while times and times[0] < now - RECENT_ERRORS_S:
                    times.popleft()
            most = max(by_process.values(), key=len)
            since = most[0] if most else self._counts[source].last
            self._counts[source] = replace(self._counts[source], recent=len(most), recent_since=since)
            if not most:
                del self._times[source]
        self.has_recent = bool(self._times)
        flooding = sorted(self._counts.values(), key=lambda each: -each.recent)[:2]  # One may be a refusal.
        frequent = sorted(self._counts.values(), key=lambda each: -each.count)[:_SHOWN_PLACES]
        return tuple(dict.fromkeys([*frequent, *flooding]))
