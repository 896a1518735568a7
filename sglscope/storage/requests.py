"""Keeps requests in bounded memory: the slow, the failed, a fair sample, and sums of the rest."""

import threading
import zlib
from collections import deque
from collections.abc import Callable
from math import inf

import numpy as np

from sglscope.common import limits
from sglscope.model.requests import AMOUNTS, Request, Requests

OTHER_CLIENTS = "(others)"

_SLOW_SHARE, _FAILED_SHARE, _SAMPLE_SHARE = 0.1, 0.2, 0.6  # The first counts twice: for TTFT and end to end.
_THINNED_SHARE = 0.8  # Of the limit, so that the next few requests do not cause another thinning.
_MOST_PARTS = 256


class RequestLog:
    """The requests of a fleet. Any thread may add to it or read it."""

    def __init__(self, most: int = limits.REQUESTS) -> None:
        self._most, self._lock = most, threading.Lock()
        self._kept = Requests.of()
        self._new: list[Requests] = []
        self._open: dict[str, Requests] = {}
        self._unrecorded: deque[Requests] | None = None

    def add(self, requests: Requests, oldest: float = -inf) -> None:
        """Those from before `oldest` are dropped, now and then."""
        with self._lock:
            self._new.append(requests)
            if self._unrecorded is not None:
                self._unrecorded.append(requests)
                if len(self._unrecorded) > _MOST_PARTS or sum(map(len, self._unrecorded)) > 2 * self._most:
                    self._unrecorded = deque([thinned(Requests.joined(self._unrecorded), self._most)])
            if len(self._new) >= _MOST_PARTS or sum(map(len, self._new)) >= self._most:
                self._kept = self._merged().between(oldest, inf)

    def put_open(self, target: str, requests: Requests) -> None:
        """Replace a target's requests whose end may still be logged."""
        with self._lock:
            self._open[target] = requests

    def read(self, start: float = -inf, end: float = inf) -> Requests:
        with self._lock:
            ended = self._merged().between(start, end)
            still_open = [part for each in self._open.values() if len(part := each.between(start, end))]
        return Requests.joined([ended, *still_open]) if still_open else ended

    def record(self, write: Callable[[Requests], None]) -> None:
        """Pass on the requests that were added since `write` last returned; at first, all that are kept."""
        with self._lock:
            parts = [self._merged()] if self._unrecorded is None else list(self._unrecorded)
            self._unrecorded = deque()
        try:
            if any(parts):
                write(Requests.joined(parts))
        except BaseException:
            with self._lock:
                self._unrecorded.extend(parts)
            raise

    def _merged(self) -> Requests:
        if self._new:
            self._kept, self._new = Requests.joined([self._kept, *self._new]), []
            if np.count_nonzero(self._kept["id"] != "") > self._most:
                self._kept = thinned(self._kept, round(self._most * _THINNED_SHARE))
        return self._kept


def thinned(requests: Requests, most: int) -> Requests:
    """Keep at most `most` single requests, and rows of sums in place of the rest."""
    is_single = requests["id"] != ""
    if np.count_nonzero(is_single) <= most:
        return requests
    # The same request always gets the same number, so a sample of a sample is still fair.
    draws = np.array([zlib.crc32(each.encode(errors="replace")) for each in requests["id"]]) / 2**32
    in_sample = np.sort(draws[requests["weight"] > 0])
    share = in_sample[room] if (room := int(most * _SAMPLE_SHARE)) < len(in_sample) else 1
    is_kept = (requests["weight"] > 0) & (draws < share)
    weights = np.where(is_kept, np.maximum(requests["weight"], 1 / max(share, 2**-32)), 0)
    for field in ("ttft_s", "e2e_s"):
        is_kept[(-requests[field]).argsort()[: int(most * _SLOW_SHARE)]] = True
    bad = [
        np.flatnonzero(is_single & (requests["outcome"] == each))[::-1] for each in ("failed", "unfinished")
    ]
    is_kept[np.concatenate(bad)[: int(most * _FAILED_SHARE)]] = True
    is_kept &= is_single
    sums = _summed(requests.where(~is_kept), most // 2)
    return Requests.joined([requests.replace(weight=weights).where(is_kept), sums])


def _summed(requests: Requests, most: int) -> Requests:
    """A row for each target, client, outcome and step of time. Steps are as short as `most` rows allow."""
    names, places = requests.numbered("client")
    smallest = np.bincount(places, requests["requests"]).argsort()[: -limits.CLIENTS]
    requests = requests.renamed("client", {names[place]: OTHER_CLIENTS for place in smallest.tolist()})
    kinds = np.zeros(len(requests), np.intp)
    for field in ("target", "client", "outcome"):
        names, places = requests.numbered(field)
        kinds = kinds * len(names) + places
    kinds = np.unique(kinds, return_inverse=True)[1]
    step_s, span_s = 1, np.ptp(requests["time"])
    while True:
        steps = (requests["time"] // step_s).astype(np.intp)
        keys = (steps - steps.min()) * (kinds.max() + 1) + kinds
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        if len(firsts) <= most or step_s > span_s:
            break
        step_s *= 4
    unknown = {name: np.full(len(firsts), np.nan) for name in Request._field_defaults}
    sums = {name: np.bincount(groups, np.nan_to_num(requests[name])) for name in AMOUNTS}
    no_sample = {"id": np.full(len(firsts), "", object), "weight": np.zeros(len(firsts))}
    return requests.where(firsts).replace(**unknown | sums | no_sample)
