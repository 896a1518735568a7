"""Makes requests of the records in a log, by joining each request's arrival to its end."""

import hashlib
import re
from datetime import tzinfo
from math import inf, nan

from sglscope.common import limits
from sglscope.model.requests import Outcome, Request, Requests
from sglscope.sglang.logs.reader import unix_time
from sglscope.sglang.request_records import (
    EXPORT_START,
    MetaInfo,
    RequestRecord,
    decode_export,
    decode_json,
)

USUAL_HEADERS = ("x-client-id", "x-sgl-routing-key", "x-smg-routing-key")

_PLAIN_JSON = re.compile(
    rb'\[[\d: -]{19}\] (?=\{"timestamp": "[^"]*", "event": "request\.(?:received|finished)")'
)
_EXPORT_START = EXPORT_START.encode()
_CREDENTIAL = re.compile(r"auth|token|secret|cookie|password|(?<!routing-)key")
_HEALTH_CHECK = "HEALTH_CHECK"
_ZONE_STEP_S = 900  # Zones differ by whole quarters of an hour.
_SAME_MOMENT_S = 1.5  # A line's time has only whole seconds.
_LEAST_PATIENCE_S, _LONGEST_OPEN_S = 30, 3600
_REMEMBERED_ENDS, _REMEMBERED_BATCHES = 100_000, 1000


class RequestReader:
    """Turns the records of one log into requests. Their target is the writer of their lines."""

    def __init__(self, client_header: str | None, zone: tzinfo | None, is_past: bool) -> None:
        """Records give true times, and a log's lines may be read in the wrong zone.

        In a past log the requests follow its lines, so that both agree. Otherwise they follow the true time.
        """
        self.garbled = 0
        self._headers = (client_header.strip().lower(),) if client_header else USUAL_HEADERS
        self._takes_routing_key = client_header is None
        self._is_secret = bool(_CREDENTIAL.search(self._headers[0]))
        self._zone, self._is_past = zone, is_past
        self._open: dict[str, Request] = {}  # By id, in order of arrival.
        self._batches: dict[str, tuple[Request, list[str]]] = {}  # With their ids, by the first id.
        self._ended: list[Request] = []
        self._known_ends: tuple[set[int], set[int]] = (set(), set())
        self._ahead_s = 0.0  # How far the lines' times are ahead of the true time.
        self._longest_s = 0.0

    def without_records(self, block: bytes) -> bytes:
        """Read the records that have no wrapper the quick way, and return the other lines."""
        if b'"request' not in block:
            return block
        rest = []
        for line in block.split(b"\n"):
            rest.append(b"")  # The other lines keep their numbers.
            if found := _PLAIN_JSON.match(line):
                self.add(
                    unix_time(line[1:20].decode(), self._zone) or nan, "", decode_json(line[found.end() :])
                )
            elif line.startswith(_EXPORT_START):
                self.add(nan, "", decode_export(line))
            else:
                rest[-1] = line
        return b"\n".join(rest)

    def add(self, time: float, writer: str, record: RequestRecord | None) -> None:
        """`time` is that of the line, or NaN. A record of None was garbled."""
        if record is None:
            self.garbled += 1
        elif record.out:
            self._end(time, writer, record, record.out.meta_info)
        elif record.event == "request.received" and time == time:
            fraction = record.timestamp[19:26]
            time += float(fraction) if fraction[1:].isdecimal() and fraction[0] == "." else 0
            ids, client = [record.rid] if isinstance(record.rid, str) else record.rid, self._client(record)
            for each in ids:
                if not each.startswith(_HEALTH_CHECK):
                    self._give_up(each)  # A client may use an id again.
                    self._open[each] = Request(
                        time, writer, each[: limits.TEXT_CHARS] or "?", client, "unfinished"
                    )
            if len(ids) > 1 and ids[0] in self._open:
                self._batches[ids[0]] = self._open[ids[0]], ids
                if len(self._batches) > _REMEMBERED_BATCHES:
                    del self._batches[next(iter(self._batches))]
            while len(self._open) > limits.OPEN_REQUESTS:
                self._give_up(next(iter(self._open)))

    def give_up_before(self, time: float = inf) -> None:
        """The requests that arrived before this time of the log will get no record of their end."""
        for each in [each for each, request in self._open.items() if request.time < time]:
            self._give_up(each)

    def take(self, at_least: int = 0) -> Requests | None:
        """The requests that have ended since the last call."""
        if len(self._ended) < max(1, at_least):
            return None
        ended, self._ended = self._ended, []
        return Requests.of(ended)

    def still_open(self, now: float) -> Requests:
        self.give_up_before(now + self._ahead_s - max(_LONGEST_OPEN_S, 2 * self._longest_s))
        overdue = now - max(_LEAST_PATIENCE_S, 2 * self._longest_s)
        requests = [each._replace(time=each.time - self._ahead_s) for each in self._open.values()]
        return Requests.joined(
            [
                Requests.of(
                    [each if each.time < overdue else each._replace(outcome="running") for each in requests]
                )
            ]
        )

    def _end(self, time: float, writer: str, record: RequestRecord, figures: MetaInfo) -> None:
        queue_s, ttft_s, e2e_s = figures.times_s()
        arrival, received = self._open.pop(figures.id, None), figures.request_received_ts
        if received is None:
            received = time - e2e_s if e2e_s == e2e_s else arrival.time if arrival else time
        elif (ahead_s := time - received - e2e_s) == ahead_s:
            self._ahead_s = round(ahead_s / _ZONE_STEP_S) * _ZONE_STEP_S
        if received != received:
            self.garbled += 1
            return
        client = arrival.client if arrival else self._client(record)
        if arrival:
            self._batches.pop(figures.id, None)
        elif self._batches and (batch := self._batch_at(received + self._ahead_s)):
            # With n > 1, SGLang drops the ids that arrived, caches the prompt, and runs each sample anew.
            client = batch.client
            if not figures.completion_tokens and not figures.has_failed:
                return
        if figures.id.startswith(_HEALTH_CHECK) or not self._is_new(figures.id, received):
            return
        if e2e_s > self._longest_s:
            self._longest_s = e2e_s
        outcome: Outcome = "failed" if figures.has_failed else "ok"
        amounts = (
            figures.prompt_tokens,
            figures.cached_tokens,
            figures.completion_tokens,
            figures.retractions,
            figures.hit_limit,
            figures.requeued_s(queue_s),
        )
        self._ended.append(
            Request(
                received + self._ahead_s if self._is_past else received,
                writer,
                figures.id[: limits.TEXT_CHARS] or "?",
                client,
                outcome,
                nan if figures.dp_rank is None else figures.dp_rank,
                queue_s,
                ttft_s,
                e2e_s,
                *[nan if each is None else each for each in amounts],
            )
        )

    def _batch_at(self, time: float) -> Request | None:
        """A batch that arrived at this time. Its own ids will never end, so they are forgotten."""
        for arrival, ids in reversed(self._batches.values()):
            if abs(arrival.time - time) < _SAME_MOMENT_S:
                for each in ids:
                    self._open.pop(each, None)
                return arrival
        return None

    def _give_up(self, rid: str) -> None:
        if (request := self._open.pop(rid, None)) and self._is_new(rid, request.time):
            self._ended.append(
                request if self._is_past else request._replace(time=request.time - self._ahead_s)
            )

    def _is_new(self, rid: str, time: float) -> bool:
        """A rotated copy repeats records, and so does an export folder that is read beside its log."""
        key, (recent, older) = hash((rid, time)), self._known_ends
        if key in recent or key in older:
            return False
        recent.add(key)
        if len(recent) >= _REMEMBERED_ENDS:
            self._known_ends = (set(), recent)
        return True

    def _client(self, record: RequestRecord) -> str:
        for header in self._headers:
            if value := record.headers.get(header):
                return _fingerprint(value) if self._is_secret else value[: limits.TEXT_CHARS]
        return ((self._takes_routing_key and record.routing_key) or "")[: limits.TEXT_CHARS]


def _fingerprint(secret: str) -> str:
    return f"sha256:{hashlib.sha256(secret.encode()).hexdigest()[:8]}"
