"""Decides which exporters to scrape, and gives each scrape to every server that lists those exporters."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from sglscope.collectors.exporters import MachineScrape, keep_scraping
from sglscope.common import words
from sglscope.model.exporters import Exporter, exporters_of
from sglscope.storage.memory import Store
from sglscope.watching.target_writer import TargetWriter

_PROBLEM = "exporters"
_FIRST_POLL_WAIT_S = 0.1


class Machine:
    """The exporters that some servers share. They are scraped once for all of those servers."""

    def __init__(self, exporters: tuple[Exporter, ...], fleet: "Machines") -> None:
        self.exporters, self._fleet = exporters, fleet
        self.writers: list[TargetWriter] = []
        self.failures: dict[str, str] = {}

    def is_wanted(self, name: str) -> bool:
        return self._fleet.store.families.is_wanted(name)

    def on_exporters(self, scrape: MachineScrape) -> None:
        now = self._fleet.store.now()
        for writer in self.writers:
            writer.families.add_exported(now, scrape)
        if scrape.failures != self.failures:
            self.failures = scrape.failures
            self._fleet.report_failures()


class Machines:
    """Follows the list of servers. Only the polling thread uses it."""

    def __init__(self, store: Store, interval_s: float) -> None:
        self.store, self._interval_s = store, interval_s
        self._writers: Mapping[str, TargetWriter] = {}
        self._machines: dict[str, Machine] = {}

    def of(self, writers: Mapping[str, TargetWriter]) -> Mapping[str, Machine]:
        """The mapping is a new one only when the servers have changed."""
        if writers is not self._writers:
            sharing = defaultdict(list)
            for writer in writers.values():
                if writer.target.exporters:
                    sharing[exporters_of(writer.target)].append(writer)
            before = {machine.exporters: machine for machine in self._machines.values()}
            self._writers, self._machines = writers, {}
            for exporters, servers in sharing.items():
                machine = before.get(exporters) or Machine(exporters, self)
                machine.writers = servers
                self._machines[f"the exporters of {servers[0].target.name}"] = machine
            self.report_failures()
        return self._machines

    async def scrape(self, _: str, machine: Machine, phase: float) -> None:
        # Until a target has been polled it may be a router, whose exporters are meant for its workers.
        while not any(writer.polled for writer in machine.writers):
            await asyncio.sleep(_FIRST_POLL_WAIT_S)
        await asyncio.sleep(phase * min(self._interval_s, 1))
        await keep_scraping(machine.exporters, self._interval_s, machine)

    def report_failures(self) -> None:
        """One line stands for all failures, since a wrong port fails on every machine of a fleet."""
        failures = {url: why for each in self._machines.values() for url, why in each.failures.items()}
        problem = None
        if failures:
            url, others = min(failures), len(failures) - 1
            problem = f"The exporter at {url} cannot be read: {failures[url]}. "
            problem += f"{words.counted(others, 'other exporter')} cannot be read either. " if others else ""
            problem += "The verdict does not depend on exporters."
        self.store.set_problem(_PROBLEM, problem)
