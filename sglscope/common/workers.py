"""Runs the background threads, and reports those that fail."""

import logging
import time
from collections.abc import Callable
from threading import Event, Thread

log = logging.getLogger(__name__)

_RESTART_AFTER_S = 1.0
_STOP_TIMEOUT_S = 1.5


class Workers:
    """Runs functions in threads of their own, and starts one again if it raises."""

    def __init__(self, set_problem: Callable[[str, str], bool]) -> None:
        self.stopping = Event()
        self._set_problem = set_problem
        self._threads: list[Thread] = []

    def run(self, name: str, work: Callable[[], None]) -> None:
        """`work` runs until `stopping` is set."""
        thread = Thread(target=self._supervise, args=(name, work), name=f"sglscope {name}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def repeat(self, name: str, seconds: float, action: Callable[[], object]) -> None:
        def loop() -> None:
            due = time.monotonic()
            while not self.stopping.wait(max(0.0, due - time.monotonic())):
                due = time.monotonic() + seconds
                action()

        self.run(name, loop)

    def report_crash(self, name: str, error: Exception) -> None:
        # The error's message is left out, because it could quote a reply that holds a key.
        problem = f"sglscope's {name} failed with {type(error).__name__} and was restarted. See its log."
        if self._set_problem(name, problem):
            log.error("%s failed", name, exc_info=error)

    def stop(self) -> None:
        self.stopping.set()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _supervise(self, name: str, work: Callable[[], None]) -> None:
        while not self.stopping.is_set():
            try:
                work()
            except Exception as error:
                self.report_crash(name, error)
                self.stopping.wait(_RESTART_AFTER_S)
