"""Finds a server whose tokenizer or detokenizer process is out of CPU."""

from contextlib import suppress
from typing import Any

from sglscope.common.errors import InputError
from sglscope.common.words import counted, sentence
from sglscope.diagnosis.observation import Observation
from sglscope.diagnosis.rule import Firing, Rule, Seconds, Share, Verdict, advise
from sglscope.diagnosis.scrapes import FEWEST
from sglscope.model.records import Finding, Severity
from sglscope.sglang.metrics import PROCESS_CPU


class FrontEndBusy(Rule, frozen=True):
    """The tokenizer or detokenizer processes have each used `busy_cpu_share` of a core for `busy_cpu_s`
    seconds. Each is one Python process, so it cannot use much more. The rule fires only if users wait, or if
    many more requests are open than the schedulers hold. Needs `--enable-metrics`.

    Raise `--tokenizer-worker-num` or `--detokenizer-worker-num`, and give the server that many more cores.
    """

    id = "front-end-busy"
    category = "harm"
    shows_in_logs, follows_load = False, True
    explains = ("stuck", "late-start", "late-end", "slow-tokens", "gave-up")
    busy_cpu_share: Share = 0.85
    busy_cpu_s: Seconds = 15

    def detect(self, server: Observation) -> Verdict:
        unheld = server.scraped["in_flight_reqs"].item() - server.held if server.scraped else 0
        if (
            not (server.worst_harm(self.explains) or unheld >= max(FEWEST, server.held))
            or server.longest_queue
        ):
            return None
        for process in ("tokenizer", "detokenizer"):
            name = f"{process}_worker_num"
            workers = count if isinstance(count := server.info.settings.get(name), int) else 1
            with suppress(InputError):  # The server does not export this process's CPU time.
                cores = server.values(PROCESS_CPU, self.busy_cpu_s, where={"component": process}).sum(axis=1)
                if len(cores) > 1 and (share := cores.mean() / workers) >= self.busy_cpu_share:
                    facts = {"process": process, "cpu_share": min(share, 1), "unheld": max(0, unheld)}
                    severity: Severity = "warning" if server.worst_harm(self.explains) else "info"
                    return Firing(
                        severity, (), server.now - self.busy_cpu_s, flags=server.flags(name), **facts
                    )
        return None

    def describe(self, found: Finding, facts: dict[str, Any]) -> tuple[str, str]:
        process = facts["process"]
        behind = (
            f", with {counted(facts['unheld'], 'open request')} that no scheduler holds"
            if facts["unheld"]
            else ""
        )
        more = advise(found, "raise", f"{process}_worker_num")
        return (
            f"{found.target} is limited by its {process}, "
            f"which uses {facts['cpu_share']:.0%} of the CPU that it can{behind}.",
            sentence(
                f"{more}, and give the server that many cores"
                if more
                else "add replicas, each with its own front end"
            ),
        )
