"""Finds speculative decoding whose drafts are no longer accepted."""

from typing import Any

from sglscope.common.words import subject
from sglscope.diagnosis.observation import Observation, Sustained
from sglscope.diagnosis.rule import Amount, Firing, Rule, Seconds, Verdict, flag
from sglscope.diagnosis.signals import STEP_TIMES
from sglscope.model.records import Finding

_SEVERAL = 8


class SpeculationWasted(Rule, frozen=True):
    """**Warning.** For `speculation_s` seconds, speculative decoding has made fewer than
    `least_accept_length` tokens per request and step, for more than a few requests. Needs 0.5.17.

    Check that the draft model fits the weights and the traffic, or launch without `--speculative-algorithm`.
    """

    id = "speculation-wasted"
    category = "harm"
    rests_on = STEP_TIMES
    explains = ("slow-tokens", "late-end")
    speculation_s: Seconds = 15
    least_accept_length: Amount = 1.2

    def detect(self, server: Observation) -> Verdict:
        speculates = not server.is_polled and server.reports(server.sample["spec_accept_length"])
        if not (speculates or server.info.settings.get("speculative_algorithm")):
            return None
        if not any(pace.accept_length < self.least_accept_length for pace in server.paces.values()):
            return None
        if not isinstance(
            ranks := server.lasting(lambda then: then.running > 0, self.speculation_s, 0.5, False), Sustained
        ):
            return ranks
        window = ranks.window
        requests, tokens = (
            counter[-1] - counter[window.first] for counter in (window.batch_sum, window.generated)
        )
        # The last requests of a load test are those that accept the fewest drafts, and prove nothing.
        steps, prefills = (each[-1] - each[window.first] for each in (window.steps, window.prefill_steps))
        has_several = (requests >= _SEVERAL * steps) | (prefills >= _SEVERAL / 2)
        if not (
            wasted := ranks.only(
                has_several & (requests >= 100) & (tokens < self.least_accept_length * requests)
            )
        ):
            return None
        facts = {
            "accept_length": wasted.total(tokens) / wasted.total(requests),
            "usual_accept_length": server.usual["accept_length"],
        }
        since = float(window.times[window.first])
        return Firing("warning", wasted.ranks, since, flags=server.flags("speculative_algorithm"), **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        usual = facts["usual_accept_length"] or 0
        fell = f", down from {usual:.1f}" if usual > facts["accept_length"] + 0.1 else ""
        return (
            f"{subject(found.target, found.dp_ranks, 'gets', 'get')} {facts['accept_length']:.1f} "
            f"tokens from a "
            f"speculative step{fell}, so speculation costs time and gains nothing.",
            f"Check that the draft model fits the weights and the traffic, or drop "
            f"{flag(found, 'speculative_algorithm') or '--speculative-algorithm'}.",
        )
