"""Puts one rank's batches in order, through late joins, gaps, replays and restarts."""

from sglscope.collectors.kv.cache import RankCache
from sglscope.model.messages import Message, message
from sglscope.sglang.kv_events import Batch, Cleared

_MOST_RETRIES = 20


class RankStream:
    """Applies one rank's batches to its cache in order, and asks for a replay of those that are missing.

    While `replaying`, its owner sends each `replay_request` to the server, reports how the replay ends,
    and leaves the live batches waiting.
    """

    def __init__(self, cache: RankCache) -> None:
        self.cache = cache
        self.can_replay, self.replay_on_join = False, True
        self.clears = self.lost_batches = self.decode_errors = self.restarts = 0
        self.last_error: str | None = None
        self.replaying = False
        self.catching_up = False  # the batches that arrive are old ones, and say nothing about rates
        self.catch_ups = 0
        self.cleared_live = False  # set here, and reset by whoever reports it
        self.replay_request: int | None = None  # where to start
        self._held: Batch | None = None  # the live batch that showed a gap
        self._retries = 0
        self._first_of_replay = self._unconfirmed = False
        self._forget()

    def _forget(self) -> None:
        self.cache.clear()
        self._why_partial: Message | None = message("kv-joined-late")
        self._last = -1  # the sequence number
        self._last_time: float | None = None
        self._last_live = -1
        self._joined = False  # whether we know where the sequence stands

    @property
    def why_partial(self) -> Message | None:
        """Why events may be missing; None if none is."""
        if self.catching_up:
            return message("kv-replaying")
        return self._why_partial or (message("kv-interrupted") if self._unconfirmed else None)

    def connected(self) -> None:
        self._retries, self._unconfirmed = 0, self._last >= 0
        if not self.can_replay:
            return
        if self._unconfirmed:
            # Ask again for the last batch that we have. If it differs, the server has restarted.
            self._replay_from(self._last)
        elif self.replay_on_join or self.replaying:
            self._catch_up()

    def live(self, batch: Batch) -> None:
        if batch.time is None and batch.sequence != self._last + 1:
            self._count_errors(batch)  # It is unreadable, so its sequence number cannot be trusted either.
            return
        restarted = self._is_from_new_process(batch)
        if restarted:
            self._restart()
        if batch.sequence > self._last + 1 and self.can_replay and (self._joined or restarted):
            self._held, self._retries = batch, 0
            if restarted:
                self._catch_up()
            else:
                self._replay_from(self._last + 1)
        else:
            self._accept_live(batch)

    def replayed(self, batch: Batch) -> None:
        first, self._first_of_replay = self._first_of_replay, False
        if self._unconfirmed and batch.sequence == self._last:
            self._unconfirmed = False
            if batch.time != self._last_time:
                self._restart()
                self._catch_up()
        elif batch.time is None and batch.sequence > self._last + 1:
            self._count_errors(batch)
        # Before 1.0.1 the server drops what a slow reader has not taken, so ask again from there.
        elif first or batch.sequence <= self._last + 1 or not self._retry():
            self._apply(batch)

    def replay_ended(self, complete: bool) -> None:
        """End a replay. `complete` is false if the server fell silent or we gave up before the end marker."""
        empty = self._first_of_replay
        if complete and empty and self._unconfirmed:  # Its sequence is behind ours, so it has restarted.
            self._restart()
            self._catch_up()
            return
        if not complete and not empty and self._retry():
            return
        if complete and empty and self.catching_up and not self._joined:  # it has published nothing yet
            self._joined, self._why_partial = True, None
        elif not complete and self._held is None:
            self._unconfirmed = self._last >= 0
        self.replaying = self.catching_up = False
        held, self._held, self.replay_request = self._held, None, None
        if held is not None:  # what the replay has not filled is lost
            self._accept_live(held)

    def unreadable(self, error: str) -> None:
        self.decode_errors += 1
        self.last_error = error

    def _accept_live(self, batch: Batch) -> None:
        self._last_live = batch.sequence
        self._apply(batch)

    def _apply(self, batch: Batch) -> None:
        if batch.sequence <= self._last:
            return  # a replay and the live stream overlap
        if not self._joined:
            self._joined, self._why_partial = True, message("kv-joined-late") if batch.sequence else None
        elif batch.sequence > self._last + 1:
            self.lost_batches += batch.sequence - self._last - 1
            self._why_partial = message("kv-lost")
        self._last, self._last_time, self._unconfirmed = batch.sequence, batch.time, False
        for event in batch.events:
            if isinstance(event, Cleared):
                self.cache.clear()
                self.clears += 1
                self._why_partial = None
                self.cleared_live |= batch.sequence > 0 and not self.catching_up
            elif not self.cache.apply(event, batch.time or 0.0):
                self.unreadable("an event in one tier too many")
                self._why_partial = message("kv-unreadable")
        if batch.errors:
            self._count_errors(batch)
            self._why_partial = message("kv-unreadable")

    def _count_errors(self, batch: Batch) -> None:
        self.decode_errors += batch.errors
        self.last_error = batch.error

    def _is_from_new_process(self, batch: Batch) -> bool:
        if batch.sequence > self._last or batch.time is None:
            return False
        is_newer = self._last_time is not None and batch.time > self._last_time
        return is_newer or batch.sequence <= self._last_live

    def _restart(self) -> None:
        self.restarts += 1
        self._held, self._retries, self._unconfirmed = None, 0, False
        self._forget()

    def _retry(self) -> bool:
        if not self.can_replay or self._retries == _MOST_RETRIES:
            return False
        self._retries += 1
        self._replay_from(self._last + 1)
        return True

    def _catch_up(self) -> None:
        self.catching_up = True
        self.catch_ups += 1
        self._replay_from(0)

    def _replay_from(self, sequence: int) -> None:
        self.replay_request, self.replaying, self._first_of_replay = sequence, True, True
