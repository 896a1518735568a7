"""Builds week.html, a simulated week of two replicas: `python -m notebooks.data.make_week`.

The replies are computed from a formula, one in five minutes, and go through the ordinary decoders and rules.
"""

import json
import random
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from math import cos, inf, log, pi
from pathlib import Path
from statistics import NormalDist

from sglscope.config.settings import Settings
from sglscope.diagnosis.harm import Objective
from sglscope.model.targets import Target
from sglscope.simulation.exchange import Exchange
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.embedding import embed
from sglscope.watching.collector import Collector
from sglscope.watching.running import play

MONDAY = datetime(2026, 1, 5, tzinfo=UTC).timestamp()
STEP_S, HOUR_S, DAY_S = 300, 3600, 86_400
NAMES = ("gpu-a", "gpu-b")
SLO = {"errors": "0.5%", "ttft_p95": "1s"}
SLOTS, POOL, PROMPT, CACHED, OUTPUT = 64, 400_000, 1500, 600, 200
BOUNDS = (0.02, 0.04, 0.06, 0.1, 0.2, 0.4, 0.6, 1, 2, 4, 10, 20, 60, inf)
# These are hours from the start of the week.
DEPLOY, ROLLBACK, SURGE, OUTAGE, UNWATCHED = (
    24 + 14,
    48 + 10,
    (72 + 15, 72 + 16),
    (96 + 11, 96 + 11.5),
    (120, 129),
)


def rate_at(hour: float) -> float:
    """The requests a second of the whole deployment. There are none from 01:00 to 05:00."""
    usual = max(0, 0.866 - cos(2 * pi * (hour - 3) / 24)) * (3 if hour >= 120 else 6)
    return usual * (3 if SURGE[0] <= hour < SURGE[1] else 1)


class Replica:
    """One server's counters. They begin again when it restarts."""

    def __init__(self, name: str, luck: random.Random) -> None:
        self.name, self._luck = name, luck
        self._delay = NAMES.index(name) / 6 - 1e-9  # A rollout reaches one replica at a time.
        self._counts, self._is_new = Counter[str](), True

    def is_down(self, hour: float) -> bool:
        restarts = (0 <= hour - at - self._delay < 0.08 for at in (DEPLOY, ROLLBACK))
        return any(restarts) or OUTAGE[0] <= hour < OUTAGE[1]

    def replies(self, time: float, hour: float, rate: float) -> Iterator[Exchange]:
        if self.is_down(hour):
            self._counts, self._is_new = Counter(), True
            yield Exchange(time, self.name, "loads", None)
            return
        is_deployed = DEPLOY <= hour - self._delay < ROLLBACK
        running, waiting = self._serve(rate * self._luck.uniform(0.9, 1.1), 1.4 if is_deployed else 1)
        counts, used = self._counts, round(running * (PROMPT + OUTPUT / 2))
        moments = [
            counts[name] for name in ("steps", "batches", "decode_us", "squares", "products", "batches")
        ]
        loads = {"dp_rank": 0, "timestamp": time, "num_running_reqs": running, "num_waiting_reqs": waiting}
        loads |= {
            "num_used_tokens": used,
            "num_total_tokens": used + waiting * PROMPT,
            "token_usage": used / POOL,
        }
        loads |= {"max_total_num_tokens": POOL, "max_running_requests": SLOTS, "decode_moments": moments}
        loads |= {name: round(counts[name]) for name in counts if name.startswith("total_")}
        yield Exchange(time, self.name, "loads", json.dumps({"version": "1.0.1", "loads": [loads]}).encode())
        if self._is_new:
            info = {
                "version": "1.0.1",
                "served_model_name": "llama-70b",
                "tp_size": 4,
                "enable_metrics": True,
            }
            info |= {"max_running_requests": SLOTS, "attention_backend": "triton" if is_deployed else "fa3"}
            yield Exchange(time, self.name, "server_info", json.dumps(info).encode())
        lines = (f"{name} {value}\n" for name, value in counts.items() if name.startswith("sglang:"))
        yield Exchange(time, self.name, "metrics", "".join(lines).encode())
        self._is_new = False

    def _serve(self, rate: float, slowdown: float) -> tuple[int, int]:
        """Count one step of time. Returns the requests that run and that wait."""
        base_s, slope_s = 0.016 * slowdown * self._luck.uniform(0.98, 1.02), 0.0002 * slowdown
        served = min(rate, SLOTS / OUTPUT / (base_s + slope_s * SLOTS))
        step_s = base_s / (1 - served * OUTPUT * slope_s)
        batch, wait_s = served * OUTPUT * step_s, 8 * (rate > served)
        requests, errors = round(served * STEP_S), round(rate * STEP_S * self._luck.uniform(0, 0.001))
        steps, size = requests * OUTPUT / max(1, batch), max(1, batch)
        added = {"steps": steps, "batches": steps * size, "decode_us": steps * step_s * 1e6}
        added |= {"squares": steps * size**2, "products": steps * size * step_s * 1e6}
        added |= {"total_prefill_steps": requests, "total_prefill_busy_us": requests * 20_000}
        added["total_prefill_uncached_tokens"] = requests * (PROMPT - CACHED)
        for name, each in (("num_requests", 1), ("prompt_tokens", PROMPT), ("cached_tokens", CACHED)):
            added[f"sglang:{name}_total"] = requests * each
        for status, count in ((200, requests), (500, errors)):
            added[f'sglang:http_responses_total{{endpoint="/generate",status_code="{status}"}}'] = count
        for name, count, median_s, spread in (
            ("time_to_first_token", requests, 0.12 + 0.003 * batch + wait_s, 0.6),
            ("inter_token_latency", requests * (OUTPUT - 1), step_s, 0.2),
        ):
            name, shares = f"sglang:{name}_seconds", NormalDist(log(median_s), spread)
            added |= {f"{name}_count": count, f"{name}_sum": count * median_s}
            added |= {
                f'{name}_bucket{{le="{bound}"}}': round(count * shares.cdf(log(bound))) for bound in BOUNDS
            }
        self._counts.update(added)
        return round(batch), round(wait_s * served)


def exchanges() -> Iterator[Exchange]:
    luck = random.Random(1)
    replicas = [Replica(name, luck) for name in NAMES]
    for second in range(0, 7 * DAY_S + 1, STEP_S):
        if not UNWATCHED[0] <= (hour := second / HOUR_S) < UNWATCHED[1]:
            serving = sum(not each.is_down(hour) for each in replicas)
            for replica in replicas:
                yield from replica.replies(MONDAY + second, hour, rate_at(hour) / max(1, serving))


def write_week(path: Path) -> None:
    targets = tuple(Target(name, f"http://{name}:30000", labels={"deployment": "chat"}) for name in NAMES)
    objectives = tuple(Objective.parse(*each) for each in SLO.items())
    kept = {"retention_s": 8 * DAY_S, "minute_retention_s": 8 * DAY_S}
    collector = Collector(Settings(targets, interval_s=STEP_S, simulated=True, **kept), MONDAY)
    play(collector, exchanges())
    store = collector.store
    store.update_origin(objectives=objectives)  # They are for the review. The rules go by what is usual.
    store.clock = lambda: MONDAY + 7 * DAY_S
    # It holds the data without the page, which would add 1.5 MB of scripts.
    path.write_text(f"<!DOCTYPE html>\n{embed(pack(store, store.start(), store.now()))}\n")


if __name__ == "__main__":
    write_week(Path(__file__).with_name("week.html"))
