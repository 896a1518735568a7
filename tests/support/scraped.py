"""What a real Prometheus stored of real SGLang through an overload; see tests/data/README.md."""

import json
import lzma
from collections import defaultdict
from dataclasses import dataclass, replace

from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.sglang.metrics import decode_metrics
from sglscope.watching.collector import Collector
from tests.support.recordings import DATA


@dataclass(frozen=True)
class Scraped:
    series: list  # Each has its labels, with `__name__`, and its pairs of a time and a value.
    staged: float  # When the overload began.

    @classmethod
    def load(cls):
        return cls(**json.loads(lzma.decompress((DATA / "scraped" / "full-pool.json.xz").read_bytes())))

    @property
    def times(self):
        return sorted({time for _, points in self.series for time, _ in points})

    def ending_at(self, end):
        by = round(end - self.times[-1])
        series = [(labels, [(time + by, value) for time, value in points]) for labels, points in self.series]
        return Scraped(series, self.staged + by)

    def relabelled(self, change):
        """`change` gives the new labels of a series, or None to drop it."""
        return replace(self, series=[(new, points) for old, points in self.series if (new := change(old))])

    def without(self, *parts):
        return self.relabelled(lambda old: None if any(part in old["__name__"] for part in parts) else old)

    def last(self, name, **wanted):
        """The sum of the last values of these series."""
        chosen = (wanted | {"__name__": f"sglang:{name}"}).items()
        return sum(points[-1][1] for labels, points in self.series if chosen <= labels.items())

    def bodies(self):
        """Each scrape's time, with the reply that the server gave."""
        lines = defaultdict(list)
        for labels, points in self.series:
            for time, value in points if labels["__name__"] != "up" else ():
                lines[time].append(f"{_series(labels)} {value}\n")
        return [(time, "".join(lines[time]).encode()) for time in sorted(lines)]


def open_metrics(*series):
    lines = (f"{_series(labels)} {value} {time:.3f}\n" for labels, points in series for time, value in points)
    return "".join(lines) + "# EOF\n"


def watched(bodies):
    """The store of a collector that got these replies from /metrics, and a 404 from every other route."""
    collector = Collector(Settings((Target("a", "http://a.invalid"),)), since=bodies[0][0])
    for time, body in bodies:
        collector.store.clock = lambda time=time: time
        collector.writers["a"].on_lone_scrape(time, decode_metrics(body, (), with_loads=True))
        collector.evaluate(time)
    return collector.store


def warnings(history, target=None):
    """The rules that gave a warning or worse."""
    events = (each for each in history.events() if each.finding and target in (None, each.target))
    return {event.finding.rule for event in events if event.finding.severity != "info"}


def _series(labels):
    pairs = (f"{name}={json.dumps(value)}" for name, value in labels.items() if name != "__name__")
    return f"{labels['__name__']}{{{','.join(pairs)}}}"
