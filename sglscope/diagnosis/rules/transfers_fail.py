"""Finds KV transfers between prefill and decode that fail."""

from typing import Any

from msgspec import to_builtins

from sglscope.common.words import counted, duration
from sglscope.diagnosis.failures import LogRule
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Verdict, flag
from sglscope.diagnosis.scrapes import FEWEST
from sglscope.model.records import Finding


class TransfersFail(LogRule, frozen=True):
    """Enough requests to [count as harm](#what-counts-as-harm) fail because their KV does not get from the
    prefill side to the decode side. A stream has sent 200 by then, so neither the server's statuses nor the
    router's show it. Needs `--enable-metrics`, or the log.

    Check that both sides run, and then the link between them: `--disaggregation-ib-device`, the network, and
    `--disaggregation-transfer-backend`.
    """

    id = "transfers-fail"
    category = "harm"
    needs, explains = "a reply", ("errors", "refused")

    def detect(self, server: Observation) -> Verdict:
        if not (harm := server.worst_harm(self.explains)):
            return None
        failed = server.total_since("new_failed_transfers", harm.since)
        if failed < max(FEWEST, harm.facts["failed"] / 2):
            return None
        logged = (
            each.log for each in (server.run.errors if server.run else ()) if each.code == "transfer-failed"
        )
        flags = server.flags("disaggregation_transfer_backend")
        facts = {"transfers": failed, "log": to_builtins(next(logged, None))}
        return Firing("warning", (), harm.since, flags=flags, **facts)

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        backend = flag(found, "disaggregation_transfer_backend") or "--disaggregation-transfer-backend"
        return (
            f"{found.target} had {counted(facts['transfers'], 'failed KV transfer')} in "
            f"{duration(facts['span_s'])}. A stream that fails there has already sent HTTP 200.",
            "Check that the other side runs, and then the network and --disaggregation-ib-device between the "
            f"two. If the link is sound, try another {backend}.",
        )
