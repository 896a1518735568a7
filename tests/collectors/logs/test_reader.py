import re
from datetime import UTC, datetime
from typing import NamedTuple

import pytest

from sglscope.deprecations.table import ROUTES
from sglscope.sglang.logs.extractors import Call, RouteWarning, extractors
from sglscope.sglang.logs.reader import Extractor, LogReader
from tests.collectors.logs.log_forms import FORMS, access
from tests.support.recordings import Recording

LOG = Recording("1.0.1").bytes("server.log").decode()
MOMENT = datetime(2026, 12, 25, 4, 12, 24, tzinfo=UTC).timestamp()


class Batch(NamedTuple):
    time: float | None
    rank: int | None
    running: int


def extract_batch(line):
    found = line.search(re.compile(r"Decode batch.*#running-req: (\d+)"))
    return Batch(line.time, line.rank, int(found[1])) if found else None


BATCHES = Extractor(rb"Decode batch", extract_batch)


def batch(stamp="04:12:24", running=5):
    return f"[2026-12-25 {stamp}] Decode batch, #running-req: {running}, #token: 3664\n"


def read(data, *listed):
    reader = LogReader(listed, UTC)
    return [record for records in reader.feed(data) for record in records] + reader.finish()


@pytest.mark.parametrize("form", [form for form in FORMS if "nginx" not in form and form != "no times"])
def test_an_extractor_gets_the_rank_of_each_recorded_line_in_every_form(form):
    expected = re.findall(r" DP(\d)[^\]]*\] Decode batch.*#running-req: (\d+)", LOG)
    found = read(FORMS[form](LOG), BATCHES)
    assert {record.rank for record in found} == {0, 1}
    assert [(str(record.rank), str(record.running)) for record in found] == expected
    assert all(record.time for record in found)


@pytest.mark.parametrize(("ranks", "rank"), [("", None), (" TP0", None), (" DP12 TP3", 12), (" DP0 PID7", 0)])
def test_a_line_has_its_time_and_its_dp_rank(ranks, rank):
    assert read(batch(f"04:12:24{ranks}").encode(), BATCHES) == [Batch(MOMENT, rank, 5)]


@pytest.mark.parametrize("form", ["plain", "CR"])
def test_records_come_in_the_order_of_their_lines(form):
    warning = "[2026-12-25 04:12:24] Endpoint '/get_load' is deprecated\n"
    found = read(FORMS[form](batch() + warning + access() + batch()), *extractors(ROUTES), BATCHES)
    kinds = [type(record) for record in found if isinstance(record, Batch | Call | RouteWarning)]
    assert kinds == [Batch, RouteWarning, Call, Batch]


def test_a_line_that_a_logged_prompt_quotes_gives_no_record():
    assert read(f"[2026-12-25 04:12:24 DP0] Receive: text={batch()!r}\n".encode(), BATCHES) == []


def test_an_extractor_can_ask_for_the_ends_only():
    log = "".join(batch(running=running) for running in ("?", 1, 2, 3, "?"))
    assert [record.running for record in read(log.encode(), BATCHES._replace(ends_only=True))] == [1, 3]
