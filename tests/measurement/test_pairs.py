"""A request passes through a prefill server and a decode server, and counts once."""

import pytest

import sglscope
from sglscope.common.times import Span
from sglscope.measurement.measurement import Measurement
from tests.support.playing import simulated
from tests.watching.logs import answer, decode, prefill, summary


def test_a_polled_pair_has_the_requests_of_decode_and_the_prompts_of_prefill():
    store = simulated(120, scenario="pd", servers=2, ranks=1, kv_events=False).store
    span, names = Span(store.start(), store.now()), {info.role: info.name for info in store.targets()}
    both, of_prefill, of_decode = (
        Measurement(store, span, chosen).totals
        for chosen in (list(names.values()), [names["prefill"]], [names["decode"]])
    )
    assert min(of_prefill.requests, of_decode.requests) > 50
    assert (both.requests, both.output_tokens) == (of_decode.requests, of_decode.output_tokens)
    assert both.prompt_tokens == of_prefill.prompt_tokens


def test_the_logs_of_a_pair_count_each_request_once(tmp_path):
    sides = {
        "p.log": [prefill(t, 0, more=", #inflight-req: 1") + answer(t) for t in range(60)],
        "d.log": [decode(t, more="#prealloc-req: 0, #transfer-req: 0, ") + answer(t) for t in range(60)],
    }
    for name, lines in sides.items():
        (tmp_path / name).write_text("".join(lines))
    report = summary(sglscope.read(tmp_path / "*.log", tz="UTC"))
    assert (report["totals"]["requests"], report["totals"]["prompt_tokens"]) == (60, 60 * 120)
    assert report["service"]["requests_per_s"] == pytest.approx(1, rel=0.05)
