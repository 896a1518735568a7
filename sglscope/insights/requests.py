"""Tells who sent the requests of a range, which were slow, and why one was."""

from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np

from sglscope.common import words
from sglscope.model.records import Finding
from sglscope.model.requests import AMOUNTS, RECORD_FLAGS, Request, Requests
from sglscope.storage.findings import findings_between
from sglscope.storage.history import History

NO_RECORDS = (
    f"There is no record of a single request. SGLang writes them, without prompts, with {RECORD_FLAGS}."
)
NO_CLIENTS = (
    "No record names its client. Have clients send the header x-client-id, and start SGLang with "
    "SGLANG_LOG_REQUEST_HEADERS=x-client-id. --client-header chooses another header."
)
_RANK_METRICS = ("num_running_reqs", "num_waiting_reqs", "token_usage", "max_running_requests")
_PLACES = {
    "queue": "the queue",
    "prefill": "prefill",
    "first token": "the queue and prefill",
    "decode": "decode",
    "queue again": "the queue again, after a retraction",
    "decode or queue": "decode or in the queue again, which its record does not tell apart",
}
_AFTER_RETRACTION = {"queue again", "decode or queue"}
_AROUND_S = 900


class Totals(NamedTuple):
    """What some requests asked for and got. The counts are exact, and the percentiles are of the sample."""

    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    retractions: int
    failed: int
    unfinished: int
    running: int
    ttft_p50_s: float
    ttft_p90_s: float
    e2e_p50_s: float
    e2e_p90_s: float

    @classmethod
    def of(cls, requests: Requests) -> "Totals":
        outcomes = (requests["outcome"] == each for each in ("failed", "unfinished", "running"))
        served = requests.where(requests["outcome"] == "ok")
        figures: list[Any] = [
            *map(requests.total, AMOUNTS),
            *(round(requests["requests"][chosen].sum()) for chosen in outcomes),
            *(served.percentile(field, each) for field in ("ttft_s", "e2e_s") for each in (50, 90)),
        ]
        return cls(*figures)


def by_client(requests: Requests, most: int) -> tuple[dict[str, Totals], int]:
    """The clients that sent most, and how many there are in all. The name of unknown senders is empty."""
    names, places = requests.numbered("client")
    largest = (-np.bincount(places, requests["requests"])).argsort(kind="stable")[:most]
    return {names[place]: Totals.of(requests.where(places == place)) for place in largest.tolist()}, len(
        names
    )


def sample_remark(requests: Requests) -> str:
    if (kept := len(requests.single())) == len(requests):
        return ""
    return (
        f"Of {requests.total():,} requests, {kept:,} are kept one by one: the slowest, the failed, and a "
        "fair sample. Counts are exact, and percentiles are of the sample."
    )


def slowest(requests: Requests, most: int) -> list[Request]:
    ended = requests.where(~np.isnan(requests["e2e_s"]))
    return ended.where((-ended["e2e_s"]).argsort(kind="stable")[:most]).rows()


def unserved(requests: Requests) -> Requests:
    """The failed and the unfinished, newest first."""
    is_bad = (requests["outcome"] == "failed") | (requests["outcome"] == "unfinished")
    return requests.where(np.flatnonzero(is_bad & (requests["id"] != ""))[::-1])


def with_id(requests: Requests, text: str) -> Requests:
    """Those with this id, or else those whose id contains it."""
    text = text.strip()
    found = requests.where(np.array([bool(text) and text in each for each in requests["id"]], bool))
    return found.where(found["id"] == text) or found


class RankThen(NamedTuple):
    """The most that a rank held while a request was there. Without a rank, the most of any rank."""

    running: float
    waiting: float
    usage: float
    slots: float


class Explanation(NamedTuple):
    """Where one request's time went, beside the median of the others around it."""

    request: Request
    phases_s: dict[str, float]  # Only those that are known.
    usual_s: dict[str, float]  # Without the phases that only a retracted request has.
    rank: RankThen | None
    findings: list[Finding]

    @property
    def sentences(self) -> list[str]:
        request, rank = self.request, self.rank
        said = [self._outcome]
        if self.phases_s:
            phase, seconds = max(self.phases_s.items(), key=lambda item: item[1])
            share = words.percent(seconds / (sum(self.phases_s.values()) or nan))
            said.append(f"It spent {words.duration(seconds)}, or {share} of its time, in {_PLACES[phase]}.")
        if request.prompt_tokens > 0:
            prompt = words.counted(request.prompt_tokens, "token")
            said.append(
                f"Its prompt had {prompt}, {words.whole(request.cached_tokens)} of them cached, and its "
                f"answer {words.whole(request.output_tokens)}."
            )
        if request.retractions > 0:
            times = words.counted(request.retractions, "time")
            said.append(f"It was put back in the queue {times}, for want of memory.")
        if rank:
            whose = "the busiest rank" if isnan(request.dp_rank) else f"rank {request.dp_rank:.0f}"
            slots = f" in {words.counted(rank.slots, 'slot')}" if rank.slots > 0 else ""
            queue = f"up to {words.whole(rank.waiting)}" if rank.waiting else "none"
            usage = "" if isnan(rank.usage) else f", at a KV usage of up to {words.percent(rank.usage)}"
            said.append(
                f"Meanwhile {whose} ran up to {words.counted(rank.running, 'request')}{slots}, with "
                f"{queue} waiting{usage}."
            )
        return list(filter(None, said))

    @property
    def _outcome(self) -> str:
        return {
            "failed": "SGLang aborted it.",
            "unfinished": "It has no record of its end: its client went away, SGLang refused it, "
            "or the log ends first.",
            "running": "It has not ended yet.",
        }.get(self.request.outcome, "")


def explain(history: History, request: Request) -> Explanation:
    end = request.time + (0 if isnan(request.e2e_s) else request.e2e_s)
    around = history.requests(request.time - _AROUND_S, request.time + _AROUND_S).of_targets([request.target])
    spent = {name: float(values[0]) for name, values in _phases(Requests.of([request])).items()}
    phases = {name: value for name, value in spent.items() if not isnan(value)}
    if "queue" in phases:
        del phases["first token"]
    served = around.where(around["outcome"] == "ok")
    served = served.replace(**_phases(served))
    findings = [
        found
        for found in findings_between(history, request.time, end)
        if found.target == request.target and found.severity != "info"
    ]
    usual = {name: served.percentile(name, 50) for name in phases.keys() - _AFTER_RETRACTION}
    return Explanation(request, phases, usual, _rank_then(history, request, end), findings)


def _phases(requests: Requests) -> dict[str, Any]:
    queue_s, ttft_s, e2e_s = (requests[name] for name in ("queue_s", "ttft_s", "e2e_s"))
    is_retracted, later_s = requests["retractions"] > 0, (e2e_s - ttft_s).clip(0)
    again_s = np.where(is_retracted, np.minimum(requests["requeued_s"], later_s), nan)
    return {
        "queue": queue_s,
        "prefill": ttft_s - queue_s,
        "first token": ttft_s,
        "decode": later_s - np.where(is_retracted, again_s, 0),
        "queue again": again_s,
        "decode or queue": np.where(is_retracted & np.isnan(again_s), later_s, nan),
    }


def _rank_then(history: History, request: Request, end: float) -> RankThen | None:
    step_s = history.origin.interval_s
    loads = history.series(request.target, _RANK_METRICS, request.time, end + step_s)
    columns = [
        place for place, key in enumerate(loads.keys) if isnan(request.dp_rank) or key == request.dp_rank
    ]
    peaks = np.fmax.reduce(loads.values[:, :, columns], axis=(1, 2), initial=nan)
    return None if isnan(peaks[0]) else RankThen(*peaks.tolist())
