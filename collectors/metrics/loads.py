"""Writes the load figures of a server that has `/metrics` and no load route."""

from sglscope.collectors.loads.writer import LoadsWriter
from sglscope.model.messages import message
from sglscope.model.sink import Sink
from sglscope.sglang.metrics import Scrape
from sglscope.sglang.scraped_loads import ScrapedLoads


class ScrapedLoadsWriter:
    """Writes one target's scrapes as if they were replies of a load route."""

    def __init__(self, store: Sink, target: str, writer: LoadsWriter) -> None:
        self._store, self._target, self._writer = store, target, writer
        self._loads = ScrapedLoads()

    def scrape(self, now: float, scrape: Scrape) -> None:
        self._writer.reply(now, self._loads.of(now, scrape))
        self._store.update_target(
            self._target,
            model=scrape.model,
            settings={"pp_size": scrape.pipeline_stages} if scrape.pipeline_stages > 1 else {},
            info_detail=message("settings-unseen"),
        )
