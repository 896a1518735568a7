"""Puts one rank's batches in order, through late joins, gaps, replays and restarts. No sockets here."""

from collections import deque

from sglscope.collectors.protocol.kv_events import Batch, Cleared
from sglscope.collectors.sources.kv.cache import RankCache

MOST_HELD_BATCHES = 10_000
_MOST_RETRIES = 20

_JOINED_LATE = "Joined late, and the oldest batches are gone. This is normal; the count fills in over time."
_LOST = "Batches were lost, so the count may be off until the cache is next cleared."
_UNREADABLE = "Some events could not be read, so the count may be off until the cache is next cleared."


class RankStream:
    """Its owner asks for a replay whenever `take_replay_request` gives a start, and reports how it ends."""

    def __init__(self, can_replay: bool, replay_on_join: bool = True) -> None:
        self.can_replay, self.replay_on_join = can_replay, replay_on_join
        self.cache = RankCache()
        self.clears = self.lost_batches = self.decode_errors = self.restarts = 0
        self.last_error: str | None = None
        self.replaying = False
        self.catching_up = False  # the batches that arrive are old ones, and say nothing about rates
        self.cleared_live = False  # set here, and reset by whoever reports it
        self._request: int | None = None
        self._held: deque[Batch] = deque(maxlen=MOST_HELD_BATCHES)
        self._last_live: int | None = None
        self._retries = 0
        self._first_of_replay = self._checking_identity = False
        self._forget()

    def _forget(self) -> None:
        self.cache.clear()
        self.doubt: str | None = _JOINED_LATE  # why the count is partial; None while it is exact
        self._last: Batch | None = None

    def take_replay_request(self) -> int | None:
        request, self._request = self._request, None
        return request

    def connected(self) -> None:
        if not self.can_replay:
            return
        self._retries = 0
        if self._last is not None:
            # Ask again for the last batch that we have. If it is not the same, neither is the process.
            self._checking_identity = True
            self._replay_from(self._last.sequence)
        elif self.replay_on_join:
            self.catching_up = True
            self._replay_from(0)

    def live(self, batch: Batch) -> None:
        if self.replaying:
            self._held.append(batch)
            return
        if self._is_from_new_process(batch):
            self._restart()
            if batch.sequence > 0 and self.can_replay:
                self._held.append(batch)
                self._replay_from(0)
                return
        if self._last and batch.sequence > self._last.sequence + 1 and self.can_replay:
            self._held.append(batch)
            self._retries = 0
            self._replay_from(self._last.sequence + 1)
            return
        self._accept_live(batch)

    def replayed(self, batch: Batch) -> None:
        last, first, self._first_of_replay = self._last, self._first_of_replay, False
        if self._checking_identity and last is not None:
            self._checking_identity = False
            if batch.sequence == last.sequence and batch.time != last.time:
                self._restart()
                self._replay_from(0)
                return
        if last and not first and batch.sequence > last.sequence + 1 and self._retry():
            return  # before 1.0.1 the server drops what a slow reader has not taken
        self._apply(batch)

    def replay_ended(self, complete: bool) -> None:
        """`complete`: the end marker came. Otherwise the server fell silent."""
        if self._checking_identity:
            self._checking_identity = False
            if complete:  # it has not got as far as we had
                self._restart()
                self._replay_from(0)
                return
        if not complete and not self._first_of_replay and self._retry():
            return
        self.replaying = self.catching_up = False
        held, self._held = self._held, deque(maxlen=MOST_HELD_BATCHES)
        if held:  # the replay was for the gap before this one; what it has not filled is lost
            first = held.popleft()
            if self._is_from_new_process(first):
                self._restart()
            self._accept_live(first)
        for batch in held:
            self.live(batch)

    def unreadable(self, error: str) -> None:
        self.decode_errors += 1
        self.last_error = error

    def _accept_live(self, batch: Batch) -> None:
        self._last_live = batch.sequence
        self._apply(batch)

    def _apply(self, batch: Batch) -> None:
        if self._last is None:
            self.doubt = None if batch.sequence == 0 else _JOINED_LATE
        elif batch.sequence <= self._last.sequence:
            return  # a replay and the live stream overlap
        elif batch.sequence > self._last.sequence + 1:
            self.lost_batches += batch.sequence - self._last.sequence - 1
            self.doubt = _LOST
        self._last = Batch(batch.sequence, batch.time, [])
        for event in batch.events:
            if isinstance(event, Cleared):
                self.cache.clear()
                self.clears += 1
                self.doubt = None
                self.cleared_live |= batch.sequence > 0 and not self.catching_up
            elif not self.cache.apply(event):
                self.unreadable("an event in one tier too many")
                self.doubt = _UNREADABLE
        if batch.errors:
            self.decode_errors += batch.errors
            self.last_error, self.doubt = batch.error, _UNREADABLE

    def _is_from_new_process(self, batch: Batch) -> bool:
        last = self._last
        if last is None or batch.sequence > last.sequence or batch.time is None:
            return False
        went_back = self._last_live is not None and batch.sequence <= self._last_live
        return went_back or (last.time is not None and batch.time > last.time)

    def _restart(self) -> None:
        self.restarts += 1
        self._last_live, self._retries = None, 0
        self._forget()

    def _retry(self) -> bool:
        if self._last is None or self._retries == _MOST_RETRIES:
            return False
        self._retries += 1
        self._replay_from(self._last.sequence + 1)
        return True

    def _replay_from(self, sequence: int) -> None:
        self._request, self.replaying, self._first_of_replay = sequence, True, True
