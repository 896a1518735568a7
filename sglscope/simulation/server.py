"""One simulated SGLang server with its console output, but without its sockets."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import TextIO

from sglscope.simulation.exchange import Exchange
from sglscope.simulation.frontend import Frontend
from sglscope.simulation.kv_cache import KvPool, KvStream
from sglscope.simulation.linked_ranks import DecodeRank, PrefillRank
from sglscope.simulation.rank import Rank
from sglscope.simulation.settings import Ports, Role, Settings, parse_release
from sglscope.simulation.workload import Arrivals, Demand, Workload

RANK_TYPES: dict[Role, type[Rank]] = {"null": Rank, "prefill": PrefillRank, "decode": DecodeRank}


class Log:
    """A server's console output, which is discarded until a file is opened for it."""

    def __init__(self) -> None:
        self._file: TextIO | None = None

    def open(self, path: Path) -> None:
        self._file = path.open("a", buffering=1, encoding="utf-8")

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def write(self, unix_time: float, message: str) -> None:
        if self._file:
            self._file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(unix_time))}] {message}\n")


class Server:
    """One server. Its times are seconds since `epoch`, so that a run does not depend on the date."""

    def __init__(
        self, name: str, settings: Settings, workload: Workload, demand: Demand, seed: int, epoch: float
    ) -> None:
        self.name = name
        self.settings = settings
        self.workload = workload
        self.epoch = epoch
        self.ports = Ports()
        self.log = Log()
        self.is_up = False
        self._demand = demand
        self._seed = seed

    @property
    def unix_time(self) -> float:
        return self.epoch + self.now

    @property
    def is_hung(self) -> bool:
        """Whether a question put to every scheduler would go unanswered."""
        return not self.is_paused and any(rank.frozen for rank in self.ranks)

    def boot(self, version: str, now: float) -> None:
        """Start as a new process, with empty caches and all counts at zero."""
        self.release = parse_release(version)
        self.version = version
        self.now = self.started_at = now
        self.is_paused = False
        self.frontend = Frontend()
        self.http_requests: Counter[tuple[str, str]] = Counter()
        self.http_responses: Counter[tuple[str, str, int]] = Counter()
        self.ranks = [self._new_rank(number) for number in range(self.settings.ranks)]
        self.kv_streams = [
            KvStream(rank.pool.cache, number, self.settings, self.release)
            for number, rank in enumerate(self.ranks)
            if self.settings.kv_events
        ]
        self.is_up = True

    def stop(self) -> None:
        self.is_up = False

    def pause(self) -> None:
        """As after a call of /pause_generation: the schedulers answer, but neither work nor report."""
        self.http_requests["/pause_generation", "POST"] += 1
        self.http_responses["/pause_generation", "POST", 200] += 1
        self.is_paused = True
        for rank in self.ranks:
            rank.freeze()

    def advance(self, until: float) -> None:
        self.now = max(self.now, until)
        if self.is_up:
            for rank in self.ranks:
                rank.advance(self.now)
            self.frontend.advance(self.now)

    def switch(self, workload: Workload) -> None:
        self.workload = workload
        for rank in self.ranks:
            rank.arrivals.switch(workload, self.now)

    def publish(self) -> Iterator[Exchange]:
        if self.is_up:
            for number, stream in enumerate(self.kv_streams):
                for seq, payload in stream.publish(self.unix_time):
                    yield Exchange(self.unix_time, self.name, "kv", payload, number, seq)

    def _new_rank(self, number: int) -> Rank:
        seed = f"{self._seed} {self.name} {number} {self.now}"
        arrivals = Arrivals(self.workload, self._demand, seed, self.now)
        # A random position keeps this rank's block hashes apart from those of other ranks.
        pool = KvPool(self.settings.page_size, first_position=Random(seed).randrange(1 << 40, 1 << 62))
        rank_type = RANK_TYPES[self.settings.role]
        return rank_type(arrivals, pool, self.frontend, self.settings, self.now)
