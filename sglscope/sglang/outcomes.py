"""Works out from a server's counters how its requests ended, and how many are open.

SGLang counts no failure as such. A stream that is refused or cut off has already sent 200, and shows only as
a response for which the scheduler finished no request.
"""

from collections import Counter
from math import inf, nan

from sglscope.model.samples import Sample
from sglscope.sglang.metrics import BOOTSTRAP_FAILURES, FIRST_TOKEN, LATER_TOKEN, PAUSES, Scrape

_FINISHED, _ABORTED = "num_requests_total", "num_aborted_requests_total"
_TRANSFERS = "num_transfer_failed_reqs_total"
_ABORT_LEAD_S = 5  # An abort can be counted up to this long before its response.


class Outcomes:
    """Follows the counters of one server, from scrape to scrape."""

    def __init__(self) -> None:
        self._last: tuple[float, Scrape] | None = None
        self._explained: float | None = None
        self._most = -inf  # The largest surplus that the last scrape allowed.
        self._pauses = Pauses()
        self._early_aborts: list[tuple[float, float]] = []  # Times and counts, the oldest first.

    def restart(self) -> None:
        if self._last:
            self._last, self._explained, self._pauses = (self._last[0], Scrape()), 0, Pauses()
            self._most, self._early_aborts = -inf, []

    def add(self, sample: Sample, scrape: Scrape, held: float, sees_streams: bool) -> None:
        """Fill in the sample. `held` is how many requests the schedulers have."""
        if self._last and (
            self._last[1].answers - scrape.answers or _grown(self._last[1], scrape, _FINISHED) < 0
        ):
            self.restart()
        last, self._last = self._last, (sample.time, scrape)
        before = last[1] if last else Scrape()
        sample["paused"] = self._pauses.after(scrape.pause_calls - before.pause_calls)
        cut_off = 0.0
        if sees_streams and scrape.open_requests is not None:
            cut_off, lingering = self._reconcile(scrape, scrape.open_requests + _just_ending(before, scrape))
            lingering = min(lingering, _grown(before, scrape, _FINISHED)) if last else 0
            sample["in_flight_reqs"] = max(scrape.open_requests - lingering, min(scrape.open_requests, held))
        if last and (span_s := sample.time - last[0]) > 0:
            # The abort of a request that does not stream is answered at once, with a 400.
            aborts = max(0, _grown(before, scrape, _ABORTED) - (scrape.answers - before.answers)[400])
            cut_off -= self._already_counted(last[0], sample.time, aborts, cut_off)
            for name, value in (_requests(before, scrape, cut_off) | _tokens(before, scrape)).items():
                sample[name] = value
            sample["scrape_span_s"] = round(span_s, 3)
            sample["failures_per_s"] = (sample["new_failures"] / span_s).round(3)
            sample["output_tokens_per_s"] = (sample["new_output_tokens"] / span_s).round(1)

    def _already_counted(self, last: float, now: float, aborts: float, cut_off: float) -> float:
        """How many of the streams that were cut off have been counted as aborts in an earlier scrape."""
        since, left = min(last, now - _ABORT_LEAD_S), max(0, cut_off - aborts)
        earlier, self._early_aborts, matched = self._early_aborts, [], 0.0
        for time, count in earlier:
            if time >= since:
                matched += (taken := min(count, left - matched))
                self._early_aborts.append((time, count - taken))
        if aborts > cut_off:
            self._early_aborts.append((now, aborts - cut_off))
        return matched

    def _reconcile(self, scrape: Scrape, open_requests: float) -> tuple[float, float]:
        """Returns how many more streams were cut off, and how many have finished but still count as open.

        A stream stays open for two seconds after its end, so the true surplus of responses over finished
        requests is at least `surplus`, and at most that plus the open requests. Only what is certain counts.
        """
        surplus = scrape.answers[200] - scrape.totals.get(_FINISHED, 0)
        # SGLang reads its counters while they move, so a busy scrape can miss a request that is just ending.
        most, self._most = self._most, surplus + open_requests
        explained = max(most, self._most) if open_requests else self._most
        if self._explained is not None:
            explained = min(explained, self._explained)
        self._explained = max(explained, surplus)
        return self._explained - explained, self._explained - surplus


class Pauses:
    """Follows the calls that pause a server and let it go on."""

    def __init__(self) -> None:
        self._paused: dict[int, bool] = {}

    def after(self, calls: Counter[str]) -> int:
        """The value of the metric `paused` after these further calls."""
        for kind, (begin, end) in PAUSES.items():
            if calls[begin] != calls[end]:  # If both were called, they have left things as they were.
                self._paused[kind] = calls[begin] > calls[end]
        return max((kind for kind, paused in self._paused.items() if paused), default=0)


def _just_ending(before: Scrape, after: Scrape) -> float:
    """The requests that ended while the counters were read, and so are neither open nor answered."""
    then, now = (max(0, s.arrivals - s.answers.total() - (s.open_requests or 0)) for s in (before, after))
    return max(0, now - then)


def _requests(before: Scrape, after: Scrape, cut_off: float) -> dict[str, float]:
    abandoned = max(0, _grown(before, after, _ABORTED))
    finished = _grown(before, after, _FINISHED)
    if after.routes is None or (finished > 0 and not after.answers and after.open_requests is None):
        return {"new_requests": finished, "new_abandoned": abandoned}  # They did not come by counted HTTP.
    return outcomes_by_status(
        after.answers - before.answers, abandoned, cut_off, _failed_transfers(before, after)
    )


def _failed_transfers(before: Scrape, after: Scrape) -> float:
    """A router's health check can fail its bootstrap too, so those count only if requests did."""
    transfers = sum(after.ranks.get(_TRANSFERS, {}).values()) - sum(before.ranks.get(_TRANSFERS, {}).values())
    unanswered = _grown(before, after, _FINISHED) - _grown(before, after, f"{FIRST_TOKEN}_count")
    return max(0, transfers, min(unanswered, transfers + _grown(before, after, BOOTSTRAP_FAILURES)))


def outcomes_by_status(
    answers: Counter[int], abandoned: float = 0, cut_off: float = 0, transfers: float = 0
) -> dict[str, float]:
    """`transfers` are those that failed. SGLang counts such a stream as finished, and with its 200."""
    errors = Counter({status: count for status, count in answers.items() if status >= 400})
    client_errors = sum(count for status, count in errors.items() if status < 500)
    server_errors = errors.total() - client_errors
    # A request whose client went away is also counted as a 400, or as cut off if it was still queued.
    failures = server_errors + max(abandoned, client_errors + cut_off)
    unseen = max(0, transfers - failures)
    return {
        "new_requests": answers.total(),
        "new_failures": failures + unseen,
        "new_failed_transfers": transfers,
        "new_server_errors": server_errors - errors[503],
        "new_refusals": errors[503] + max(0, cut_off - abandoned) + unseen,
        "new_abandoned": abandoned,
        "new_stream_errors": max(0, cut_off - abandoned),
        "error_status": errors.most_common(1)[0][0] if errors else nan,
    }


def _tokens(before: Scrape, after: Scrape) -> dict[str, float]:
    figures = {"new_output_tokens": _sent_tokens(after) - _sent_tokens(before)}
    figures |= {
        f"new_{kind}_tokens": _grown(before, after, f"{kind}_tokens_total") for kind in ("prompt", "cached")
    }
    for histogram, count, mean in (
        (FIRST_TOKEN, "new_first_tokens", "ttft_mean_s"),
        (LATER_TOKEN, "new_later_tokens", "itl_mean_s"),
    ):
        figures[count] = tokens = _grown(before, after, f"{histogram}_count")
        figures[mean] = round(_grown(before, after, f"{histogram}_sum") / tokens, 4) if tokens > 0 else nan
    return figures


def _sent_tokens(scrape: Scrape) -> float:
    """SGLang counts a request's tokens when it finishes, which a hung one never does.

    The latency histograms count them as they are sent, but take a first chunk of several tokens for one.
    """
    timed = sum(scrape.totals.get(f"{histogram}_count", 0) for histogram in (FIRST_TOKEN, LATER_TOKEN))
    return max(timed, scrape.totals.get("generation_tokens_total", 0))


def _grown(before: Scrape, after: Scrape, name: str) -> float:
    return after.totals.get(name, 0) - before.totals.get(name, 0)
