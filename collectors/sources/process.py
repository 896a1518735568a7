"""Tells a restart from a mere gap. Mistaking one for the other would count every counter twice."""

from sglscope.collectors.protocol.loads import LOADS_ROUTE, Loads

_WARM_UP_STEPS = 100  # more than a new process can have taken by its first reply


class Process:
    """What the replies so far say about the process that sent them."""

    def __init__(self) -> None:
        self.refused = False  # since the last reply
        self._first: Loads | None = None  # from /v1/loads, if that has answered: /get_load tells nothing
        self._steps: dict[int, float] = {}

    def replied(self, loads: Loads) -> None:
        self.refused = False
        if self._first is None or (self._first.route != loads.route == LOADS_ROUTE):
            self._first = loads
        self._steps = _steps_by_rank(loads)

    def was_replaced(self, loads: Loads, known_version: str | None) -> bool:
        first = self._first
        if first is None:
            return False
        version = first.version or known_version
        if version and loads.version and loads.version != version:
            return True
        steps = [(self._steps[r], now) for r, now in _steps_by_rank(loads).items() if r in self._steps]
        if any(now < before for before, now in steps):
            return True
        if (started := loads.process_start_time) and first.sent_at:
            # Each tokenizer worker has a start time of its own, so only one after our first contact counts.
            return started != first.process_start_time and started > first.sent_at
        # A tunnel that was down refuses connections too, but then the steps carry on from where they were.
        return self.refused and not any(now >= before > _WARM_UP_STEPS for before, now in steps)


def _steps_by_rank(loads: Loads) -> dict[int, float]:
    return dict(zip(loads.ranks, loads["decode_steps"].tolist(), strict=True))
