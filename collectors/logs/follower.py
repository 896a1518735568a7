"""Follows logs as they are written."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import tzinfo
from pathlib import Path

from sglscope.collectors.logs import tails
from sglscope.collectors.logs.evidence import LogEvidence
from sglscope.collectors.logs.files import STDIN, expand
from sglscope.collectors.logs.tails import PipeTail, Tail, explain, wait_for_input
from sglscope.model.messages import Message, message
from sglscope.sglang.logs.extractors import Call
from sglscope.sglang.logs.lifecycle import OnRecord

POLL_INTERVAL_S = 0.5
MAX_FOLLOWED_FILES = 256
LINGER_S = 300.0
"""A file that was renamed away or deleted is followed until it has been silent for this long."""
MAX_PIPE_BACKLOG_S = 10.0
_RESTART_AFTER_S = 1.0


_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogStatus:
    """What a follower has seen so far."""

    pattern: str
    saw_access_line: bool
    caught_up: bool
    """Whether all that was there at the start has been delivered."""
    problem: Message | None
    """Why some of the log cannot be read. A log that merely has no access line has no problem."""


class LogFollower:
    """Follows a path, a glob or `-` in a thread of its own, which calls `on_calls(calls, backlog)`."""

    def __init__(
        self,
        pattern: str,
        routes: Iterable[str],
        on_calls: Callable[[list[Call], bool], None],
        zone: tzinfo | None = None,
        on_record: OnRecord | None = None,
    ) -> None:
        self._pattern = pattern
        self._on_calls = on_calls
        self.evidence = LogEvidence(is_followed=True)
        self._known_logs = tails.KnownLogs(routes, zone, self.evidence, on_record)
        self._tails: dict[tuple[int, int], Tail] = {}  # By device and inode, which survive a rename.
        self._problems: list[Message] = []
        self._crash: Message | None = None
        self._caught_up = False
        self._status = LogStatus(pattern, False, False, None)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"sglscope log {pattern}", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def status(self) -> LogStatus:
        return self._status

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                if not self._caught_up:
                    self._read_backlog()
                self._follow()
            except Exception as error:
                if self._crash is None:
                    _logger.exception("Following %s failed", self._pattern)
                self._crash = message("log-crashed", path=self._pattern, error=type(error).__name__)
                self._publish()
                self._closing.wait(_RESTART_AFTER_S)
        for tail in self._tails.values():
            tail.file.close()

    def _read_backlog(self) -> None:
        self._discover()
        for tail in self._tails.values():
            if isinstance(tail, PipeTail):
                self._read_history(tail)
            else:
                self._deliver(tail.read())
        self._caught_up = self.evidence.is_caught_up = True
        self._publish()

    def _read_history(self, pipe: PipeTail) -> None:
        """Read the old lines that `kubectl logs -f` sends first, until it pauses or reaches the present."""
        began, deadline = time.time(), time.monotonic() + MAX_PIPE_BACKLOG_S
        timeout = 0.0
        while time.monotonic() < deadline and wait_for_input([pipe], timeout) and not self._closing.is_set():
            self._deliver(pipe.read())
            if (pipe.decoder.last_time or 0) >= began:
                return
            timeout = POLL_INTERVAL_S

    def _follow(self) -> None:
        next_look = time.monotonic() + POLL_INTERVAL_S
        pipes = [tail for tail in self._tails.values() if isinstance(tail, PipeTail)]
        if not pipes and self._closing.wait(POLL_INTERVAL_S):
            return
        while (left := next_look - time.monotonic()) > 0 and not self._closing.is_set():
            for pipe in wait_for_input(pipes, left):
                self._deliver(pipe.read())
        self._discover()
        for tail in self._tails.values():
            tail.look()
            self._deliver(tail.read())
        self._publish()

    def _discover(self) -> None:
        self._problems = []
        present = self._matching_files()
        for identity, tail in list(self._tails.items()):
            crowded = len(self._tails) > 2 * MAX_FOLLOWED_FILES
            if identity not in present and (crowded or time.monotonic() - tail.last_input > LINGER_S):
                self._deliver([tail.finish()])
                self._tails.pop(identity).file.close()
        opened = [
            (identity, new)
            for identity, path in present.items()
            if identity not in self._tails and (new := self._open(path, identity))
        ]
        self._tails.update(sorted(opened, key=lambda item: item[1].began()))

    def _matching_files(self) -> dict[tuple[int, int], str]:
        found = []
        for path in expand(self._pattern):
            try:
                found.append((os.fstat(sys.stdin.fileno()) if path == STDIN else Path(path).stat(), path))
            except OSError as error:
                self._problems.append(explain(path, error))
        if len(found) > MAX_FOLLOWED_FILES:
            self._problems.append(
                message("log-too-many", path=self._pattern, files=len(found), most=MAX_FOLLOWED_FILES)
            )
        found.sort(key=lambda item: item[0].st_mtime)
        return {(stat.st_dev, stat.st_ino): path for stat, path in found[-MAX_FOLLOWED_FILES:]}

    def _open(self, path: str, identity: tuple[int, int]) -> Tail | None:
        try:
            tail = tails.open_tail(path, self._known_logs)
        except OSError as error:
            self._problems.append(explain(path, error))
            return None
        opened = os.fstat(tail.file.fileno())
        if (opened.st_dev, opened.st_ino) == identity:
            return tail
        tail.file.close()  # The file was rotated since it was listed. The next poll finds it.
        return None

    def _deliver(self, batches: Iterable[list[Call]]) -> None:
        for calls in batches:
            if self._closing.is_set():
                return
            self._publish()
            if calls:
                self._on_calls(calls, not self._caught_up)

    def _publish(self) -> None:
        problems = self._problems + [tail.problem for tail in self._tails.values() if tail.problem]
        self._status = LogStatus(
            self._pattern,
            self._known_logs.saw_access_line,
            self._caught_up,
            problems[0] if problems else self._crash,
        )
