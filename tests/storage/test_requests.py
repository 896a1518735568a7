import numpy as np
import pytest

from sglscope.insights.requests import by_client, slowest
from sglscope.model.requests import Request, Requests
from sglscope.storage.requests import RequestLog

RNG = np.random.default_rng(1)
ROWS = [
    Request(
        1e9 + n / 10,
        "a",
        f"r{n}",
        "late" if n > 36_000 else f"c{n}",
        "failed" if n % 1000 == 0 else "ok",
        ttft_s=latency / 4,
        e2e_s=latency,
        prompt_tokens=n % 97,
    )
    for n, latency in enumerate(RNG.lognormal(size=40_000).tolist())
]


@pytest.fixture(scope="module")
def kept():
    log = RequestLog(most=5000)
    for first in range(0, len(ROWS), 700):
        log.add(Requests.of(ROWS[first : first + 700]))
    return log.read()


def test_past_the_limit_totals_are_exact_and_memory_is_bounded(kept):
    assert (kept.total(), kept.total("prompt_tokens")) == (len(ROWS), sum(row.prompt_tokens for row in ROWS))
    assert len(kept) <= 7500


def test_the_slow_and_the_failed_are_kept(kept):
    assert [row.id for row in slowest(kept, 100)] == [
        row.id for row in sorted(ROWS, key=lambda r: -r.e2e_s)[:100]
    ]
    assert np.count_nonzero(kept.single()["outcome"] == "failed") == 40


@pytest.mark.parametrize("percentile", [10, 50, 90])
def test_the_sample_is_fair_although_the_slow_are_kept(kept, percentile):
    true = np.percentile([row.e2e_s for row in ROWS], percentile)
    assert kept.percentile("e2e_s", percentile) == pytest.approx(true, rel=0.08)


def test_a_large_client_that_comes_after_many_small_ones_keeps_its_name(kept):
    assert by_client(kept, 2)[0]["late"].requests == 3999


def test_requests_that_could_not_be_recorded_are_offered_again():
    log, written = RequestLog(), []
    log.add(Requests.of(ROWS[:2]))
    with pytest.raises(ZeroDivisionError):
        log.record(lambda _: 1 / 0)
    log.add(Requests.of(ROWS[2:3]))
    log.record(written.append)
    log.record(written.append)
    assert [each["id"].tolist() for each in written] == [["r0", "r1", "r2"]]
