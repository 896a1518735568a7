"""Counts a logged server's answers and tokens, as the samples that scrapes of /metrics would have given."""

from collections import Counter, defaultdict, deque
from math import nan
from typing import NamedTuple

from sglscope.collectors.logs.summary import Step
from sglscope.model.catalog import SERVER
from sglscope.model.records import TargetInfo
from sglscope.model.samples import Sample
from sglscope.sglang.logs.forms import ERROR_LINE, ROUTES
from sglscope.sglang.metrics import GENERATION_ROUTES
from sglscope.sglang.outcomes import Pauses, outcomes_by_status
from sglscope.sglang.releases import pipeline_stages

_HIT_RATE_S = 60


class Held(NamedTuple):
    """The requests that a server's schedulers have."""

    running: float
    waiting: float


class Period:
    """What was logged since the last sample."""

    def __init__(self) -> None:
        self.answers, self.pause_calls = Counter[int](), Counter[str]()
        self.work = defaultdict[str, float](float)

    def __bool__(self) -> bool:
        return bool(self.answers or self.work)

    def add_answers(self, step: Step) -> int:
        """Returns how many generation requests were accepted."""
        route = ROUTES[int(step["route"])] if "route" in step else None
        status, count = int(step["status"]), int(step["answers"])
        if route in GENERATION_ROUTES or status == ERROR_LINE:
            self.answers[status] += count
            return count * (status == 200)
        if route and status == 200:
            self.pause_calls[route] += count
        return 0

    def add_batches(self, step: Step, scale: float) -> None:
        """`scale` is how many ranks the server has for each one that logs here."""
        for name in ("new_tokens", "cached_tokens", "generated", "admitted", "running_s"):
            self.work[name] += step.get(name, 0) * scale
        self.work["longest_queue"] = max(self.work["longest_queue"], step["longest_queue"])


class Counts:
    """Turns one period after another into a sample."""

    def __init__(self, has_answers: bool) -> None:
        self._has_answers = has_answers
        self.pauses, self.miss_rate = Pauses(), 1.0
        self._prompted: deque[tuple[float, float, float]] = deque()  # Times, cached tokens and all tokens.
        self._running_s = 0.0  # It adds up until tokens are logged, as through a long run of prefills.
        self._unadmitted = 0  # It is negative while requests run whose access line is yet to come.
        self._was_full = False

    def sample(
        self, now: float, span_s: float, period: Period, info: TargetInfo, held: Held | None
    ) -> Sample:
        """With no `held`, nothing more is coming, so no answer may be kept for a later sample."""
        figures = {"scrape_span_s": span_s, "paused": self.pauses.after(period.pause_calls)}
        figures["longest_queue_reqs"] = period.work["longest_queue"]
        if info.role != "decode":
            figures |= self._prompts(now, span_s, period)
        if info.settings or period.work["admitted"] or period.work["generated"]:
            figures |= self._output(span_s, period, info)
        if self._has_answers:
            figures |= self._answers(period, info, held)
            figures["requests_per_s"] = round(figures["new_requests"] / span_s, 3)
            figures["failures_per_s"] = round(figures["new_failures"] / span_s, 3)
        sample = Sample.unknown(SERVER, now)
        sample.values[[SERVER.rows[name] for name in figures], 0] = list(figures.values())
        return sample

    def _prompts(self, now: float, span_s: float, period: Period) -> dict[str, float]:
        cached = period.work["cached_tokens"]
        prompt = period.work["new_tokens"] + cached
        self._prompted.append((now, cached, prompt))
        while self._prompted[0][0] <= now - _HIT_RATE_S:
            self._prompted.popleft()
        _, hits, prompts = map(sum, zip(*self._prompted, strict=True))
        self.miss_rate = 1 - hits / prompts if prompts > 0 else self.miss_rate
        return {
            "new_prompt_tokens": prompt,
            "new_cached_tokens": cached,
            "prompt_tokens_per_s": round(prompt / span_s, 1),
            "token_hit_rate": round(hits / prompts, 4) if prompts > 0 else nan,
        }

    def _output(self, span_s: float, period: Period, info: TargetInfo) -> dict[str, float]:
        """A request's first token comes from its prefill, and is not part of the decode throughput."""
        generated = period.work["generated"]
        tokens = round(generated + period.work["admitted"] * (info.role != "prefill"))
        figures = {"new_output_tokens": tokens, "output_tokens_per_s": round(tokens / span_s, 1)}
        # Under pipeline parallelism, a line counts only the requests of one micro-batch.
        self._running_s += period.work["running_s"] * pipeline_stages(info.settings)
        if generated > 0 and self._running_s > 0:
            figures["new_later_tokens"] = round(generated)
            figures["itl_mean_s"] = round(self._running_s / generated, 5)
            self._running_s = 0
        return figures

    def _answers(self, period: Period, info: TargetInfo, held: Held | None) -> dict[str, float]:
        """A stream's access line is written when it arrives, so it is counted only once it is admitted."""
        answers, kept = period.answers, max(0, self._unadmitted)
        # A stream that fails has sent 200 already. Any other error has a status as well as a line.
        errors = answers.pop(ERROR_LINE, 0)
        cut_off = max(0, errors - sum(count for status, count in answers.items() if status >= 400))
        unadmitted = self._unadmitted + answers[200] - cut_off - round(period.work["admitted"])
        if held is None or info.role == "decode" or not info.settings:
            self._unadmitted = 0
        else:
            self._unadmitted = round(min(max(unadmitted, -held.running), held.waiting + answers[200]))
        answers[200] += kept - max(0, self._unadmitted)
        # A stream that meets a full queue is refused without any line, and so is never admitted.
        limit = info.settings.get("max_queued_requests")
        is_full = isinstance(limit, int) and period.work["longest_queue"] >= limit - 1 > 0 and not info.role
        if is_full or self._was_full:
            cut_off += max(0, min(answers[200] - cut_off, unadmitted - self._unadmitted))
        self._was_full = is_full
        return outcomes_by_status(answers, cut_off=cut_off, transfers=period.work["failed_transfers"])
