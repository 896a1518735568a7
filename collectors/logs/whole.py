"""Reads all that the log files of one server say."""

from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import tzinfo

from sglscope.collectors.logs import lifecycle
from sglscope.collectors.logs.extractors import Call, ServerRelease, call_extractors
from sglscope.collectors.logs.files import CUT_SHORT, Progress, chunks
from sglscope.collectors.logs.forms import BulkReader
from sglscope.collectors.logs.reader import LogReader
from sglscope.collectors.logs.summary import Summary
from sglscope.collectors.logs.tails import explain
from sglscope.common.errors import InputError


class ServerLog:
    """All that the files of one server say."""

    def __init__(
        self,
        routes: Collection[str],
        zone: tzinfo | None,
        summary: Summary,
        on_calls: Callable[[list[Call]], None],
    ) -> None:
        self.bulk, self.summary = BulkReader(zone, routes), summary
        self.records: defaultdict[str, list[lifecycle.Record]] = defaultdict(list)  # By writer.
        self.release: str | None = None
        self.damaged_files = 0
        self._extractors, self._zone = (*lifecycle.EXTRACTORS, *call_extractors(routes)), zone
        self._on_calls = on_calls

    def read(self, path: str, span: tuple[float, float], on_progress: Progress) -> None:
        """Only the batches and answers within `span` are kept."""
        reader, life = LogReader(self._extractors, self._zone), lifecycle.Lifecycle()

        def take(block: bytes) -> None:
            rows, rest = self.bulk.read(block)
            self.summary.add(each.within(*span) for each in rows)
            records = reader.records(rest)
            self._on_calls([each for each in records if isinstance(each, Call)])
            self.release = next((r.version for r in records if isinstance(r, ServerRelease)), self.release)
            for record in life.add(records):
                self.records[record.writer].append(record)

        try:
            for chunk in chunks(path, on_progress):
                for block in reader.buffer.feed(chunk):
                    take(block)
        except CUT_SHORT as error:
            reader.buffer.damage = str(error)
        except (OSError, InputError) as error:
            raise InputError(str(explain(path, error))) from error
        take(reader.buffer.finish())
        for crash in life.finish():
            self.records[crash.writer].append(crash)
        self.bulk.garbled_lines += reader.buffer.overlong_lines
        self.damaged_files += reader.buffer.damage is not None
