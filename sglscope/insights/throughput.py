"""Models the requests that a rank finishes in a second, from the cost of its steps and their sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglscope.measurement.limits import Limit
from sglscope.model.samples import Floats

_COMPUTE_BOUND = (
    0.8  # A rank that is this near to what an endless batch would give gains little from more room.
)
_BATCHES = 200


class Latency(NamedTuple):
    """An objective, and what users get at present: `share` of the requests take longer than `now_s`."""

    subject: str  # One of ttft, itl and e2e.
    share: float
    limit_s: float
    now_s: float


class RankModel(NamedTuple):
    """One rank with one mix of requests. A rank takes one step at a time, of either prefill or decode."""

    batch: float  # The mean decode batch that was seen.
    step_s: float  # The time of a step with that batch.
    slope_s: float  # What one more request adds to a step.
    prefill_step_s: float  # The part of a prefill step that does not depend on its tokens.
    prefill_token_s: float
    computed_tokens: float  # This and the next two are of one request.
    later_tokens: float  # Those after the first, each of which takes a decode step.
    held_tokens: float
    chunk_tokens: float
    slots: float
    pool_tokens: float

    @property
    def fullest_batch(self) -> float:
        # The last request fits only whole, which on average leaves half of one's room unused.
        return max(1, min(self.slots, self.pool_tokens / self.held_tokens - 0.5))

    @property
    def limit(self) -> Limit:
        if self.saturation >= _COMPUTE_BOUND * float(self.rate(np.array(1e9))):
            return "compute"
        return "slots" if self.fullest_batch == self.slots else "kv-memory"

    @property
    def saturation(self) -> float:
        return float(self.rate(np.array(self.fullest_batch)))

    def rate(self, batch: Floats) -> Floats:
        """The requests a second of a rank that is never idle."""
        return 1 / (self.later_tokens * self._decode_s(batch) / batch + self._prefill_s(batch))

    def rate_within(self, objectives: Sequence[Latency]) -> float:
        """The highest rate of random arrivals that meets the objectives.

        Each latency is what users get now, changed by as much as the model's changes from the present batch.
        """
        batches = np.append(self.batch, np.linspace(0, self.fullest_batch, _BATCHES + 1)[1:-1])
        rates, is_met = self.rate(batches), np.ones(len(batches), bool)
        token_s = self._decode_s(batches) + batches / max(self.later_tokens, 1) * self._prefill_s(batches)
        for subject, share, limit_s, now_s in objectives:
            wait_s = self._wait_s(rates, self._prefill_s(batches), share) + self._decode_s(batches)
            slower, later_s = token_s / token_s[0], wait_s - wait_s[0]
            latency_s = {"ttft": now_s + later_s, "itl": now_s * slower, "e2e": now_s * slower + later_s}[
                subject
            ]
            is_met &= latency_s <= limit_s
        return float(rates[1:][np.logical_and.accumulate(is_met[1:])].max(initial=0))

    def _decode_s(self, batch: Floats) -> Floats:
        return self.step_s + self.slope_s * (batch - self.batch)

    def _prefill_s(self, batch: Floats) -> Floats:
        """For one request. Those that replace requests that end in the same step share a prefill step."""
        endings = batch / max(self.later_tokens, 1)
        steps = np.maximum(-np.expm1(-endings) / endings, self.computed_tokens / self.chunk_tokens)
        return np.asarray(steps * self.prefill_step_s + self.computed_tokens * self.prefill_token_s)

    def _wait_s(self, rates: Floats, prefill_s: Floats, share: float) -> Floats:
        """The wait that this share of requests exceed: for room by Erlang's formula, and then for prefill."""
        places, saturation = round(self.fullest_batch), self.saturation
        load = (rates / saturation).clip(max=0.999)
        blocked = np.ones_like(load)
        for place in range(1, places + 1):
            blocked = load * places * blocked / (place + load * places * blocked)
        waiting = blocked / (1 - load * (1 - blocked))
        prefilling = (rates * prefill_s).clip(max=0.999)
        for_room = np.log(np.maximum(waiting / share, 1)) / (saturation * (1 - load))
        return np.asarray(
            for_room + np.log(np.maximum(prefilling / share, 1)) * prefill_s / (1 - prefilling) / 2
        )
