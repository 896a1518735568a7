"""The routes that give a file of what a viewer has on screen. They take the same query as the page."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sglscope.collectors import words
from sglscope.collectors.errors import InputError
from sglscope.collectors.legacy.listing import callers_csv
from sglscope.collectors.series.history import History
from sglscope.collectors.series.records import Caller
from sglscope.collectors.serving.routes import HistoryHandler, Route
from sglscope.dashboard.scope import Scope, opening_choice
from sglscope.dashboard.snapshot import file_name, snapshot_html

_builder = ThreadPoolExecutor(1, "sglscope snapshot")  # one at a time, so that a crowd cannot starve polling


class _Download(HistoryHandler):
    def scope(self) -> Scope:
        choice = opening_choice(self.history).changed(self.request.query, self.history.now())
        if last := self.get_query_argument("last", ""):
            choice = choice.changed(f"window={words.parse_duration(last)}", self.history.now())
        return Scope(self.history, choice)

    def send_file(self, name: str, media_type: str, text: str) -> None:
        self.set_header("Content-Type", f"{media_type}; charset=utf-8")
        self.set_header("Content-Disposition", f'attachment; filename="{name}"')
        self.finish(text.encode(errors="replace"))


class _Snapshot(_Download):
    async def get(self) -> None:
        scope = self.scope()
        if not scope.targets:
            raise InputError("No server matches, so there is nothing to take a snapshot of.")
        note = self.get_query_argument("note", "") or None
        redact = self.get_query_argument("redact", "").lower() not in ("", "0", "false", "no")
        build = partial(
            snapshot_html, self.history, scope.start, scope.end, scope.names, note, redact, scope.choice
        )
        html = await asyncio.get_running_loop().run_in_executor(_builder, build)
        self.send_file(file_name(scope.end), "text/html", html)


class _Callers(_Download):
    def get(self) -> None:
        self.send_file("sglscope-callers.csv", "text/csv", callers_csv(self.scope().table(Caller)))


def download_routes(history: History) -> list[Route]:
    reading = {"history": history}
    return [("/api/snapshot", _Snapshot, reading), (r"/api/callers\.csv", _Callers, reading)]
