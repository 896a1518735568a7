"""Follows a Prometheus step by step, whether it holds SGLang's series or those of sglscope's collectors."""

from collections.abc import Callable
from math import floor

from sglscope.common import clock
from sglscope.common.workers import Workers
from sglscope.storage.prometheus.api import Api, PrometheusError

USUAL_SCRAPE_S = 15

SetProblem = Callable[[str, str | None], bool]


class Follower:
    """Knows the newest time that a Prometheus can answer for, and has each new step read in a thread."""

    def __init__(self, api: Api, settle_s: float = 0) -> None:
        """It stays `settle_s` further behind than Prometheus requires."""
        self._api, self._settle_s = api, settle_s
        self._held_back_s = api.held_back_s(clock.now())
        self._workers: Workers | None = None

    def now(self) -> float:
        return clock.now() - self._held_back_s - self._settle_s

    @property
    def note(self) -> str:
        """A sentence to append to the note on the page, with its leading space; or nothing."""
        delay_s = self._held_back_s
        return f" It holds back its newest data, so this runs {delay_s:g} s behind." if delay_s else ""

    def start(
        self, after: float, step_s: float, read: Callable[[float], None], set_problem: SetProblem
    ) -> None:
        """Call `read` with the time of each later step. After a failure, it has to catch up by itself."""

        def read_new_step() -> None:
            nonlocal after
            set_problem("clock", clock.problem())
            if (step := floor(self.now() / step_s) * step_s) <= after:
                return
            after, self._api.warning = step, None
            try:
                read(step)
                set_problem("Prometheus", self._api.warning)
            except PrometheusError as error:
                set_problem("Prometheus", str(error))

        self._workers = Workers(set_problem)
        self._workers.repeat("Prometheus reader", min(1.0, step_s / 4), read_new_step)

    def close(self) -> None:
        if self._workers:
            self._workers.stop()
        self._api.close()
