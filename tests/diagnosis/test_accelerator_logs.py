"""Logs in the shapes that production servers give them, each with what its clients would have measured."""

import json
from datetime import UTC, datetime

import pytest

from tests.watching.logs import START, answer, line, read, summary


def launch(slots=64, pool=400_000, tags=("",), **settings):
    settings = {
        "model_path": "org/llama",
        "tp_size": 1,
        "dp_size": 1,
        "chunked_prefill_size": 8192,
    } | settings
    limits = f"max_total_num_tokens={pool}, chunked_prefill_size=8192, max_running_requests={slots}"
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return [line(0, f"server_args=ServerArgs({arguments})"), *(line(2, limits, each) for each in tags)]


def prefill(t, running, queue=0, new=1, tokens=2000, usage=0.2, tags="", cached=0, more=""):
    batch = f"#new-seq: {new}, #new-token: {tokens}, #cached-token: {cached}, token usage: {usage:.2f}"
    return line(t, f"Prefill batch, {batch}, #running-req: {running}, #queue-req: {queue}, {more}", tags)


def decoding(start, end, running, step_s=0.025, queue=0, usage=0.2, tags="", accept=1, more="", steps=40):
    more += f"accept len: {accept:.2f}, " * (accept != 1)
    batch = f"#running-req: {running}, #token: {round(usage * 400_000)}, token usage: {usage:.2f}, {more}"
    rest = f"cuda graph: True, gen throughput (token/s): {running * accept / step_s:.2f}, #queue-req: {queue}"
    times = (start + steps * step_s * n for n in range(1, round((end - start) / steps / step_s) + 1))
    return [line(t, f"Decode batch, {batch}{rest}", tags) for t in times]


def wave(start, requests, per_step, step_s, until):
    """All arrive at once as streams, are prefilled in turn, and then decode together."""
    firsts = range(0, requests, per_step)
    lines = [
        prefill(start + n * step_s, first, requests - first - per_step, per_step, tokens=500 * per_step)
        for n, first in enumerate(firsts)
    ]
    return [*[answer(start)] * requests, *lines, *decoding(start + len(firsts) * step_s, until, requests)]


def ranks(count):
    return [f"DP{rank} TP{rank}" for rank in range(count)]


def lockstep(count, **settings):
    return {"tp_size": count, "dp_size": count, "enable_dp_attention": True} | settings


@pytest.fixture
def opened(tmp_path):
    return lambda lines: read(tmp_path, "".join(sorted(lines, key=lambda text: text[:20])))


@pytest.fixture
def report(opened):
    return lambda lines: summary(opened(lines))


def serious(report):
    return [found for found in report["findings"] if found["severity"] != "info"]


def the_finding(report, rule):
    (found,) = serious(report)
    assert found["rule"] == rule
    return found


def test_a_wave_gives_the_figures_of_its_clients(report):
    service = report(launch() + wave(2, 60, per_step=3, step_s=1, until=62))["service"]
    expected = {
        "requests_per_s": 1,
        "output_tokens_per_s": 60 * 40 * 40 / 60,
        "ttft_mean_s": 11,
        "ttft_p99_s": 21,
        "tpot_mean_s": (40 + 10) / (40 * 40),
    }
    assert {name: service[name] for name in expected} == pytest.approx(expected, rel=0.1)
    assert service["basis"] == "queues"


def test_a_stream_counts_when_it_is_admitted_and_not_when_it_arrives(opened):
    fleet = opened(launch(slots=200) + wave(10, 120, per_step=1, step_s=0.5, until=90))
    early = fleet.report(
        start=datetime.fromtimestamp(START + 10, UTC), end=datetime.fromtimestamp(START + 40, UTC)
    )
    assert early.as_dict()["service"]["requests_per_s"] == pytest.approx(2, rel=0.2)
    assert summary(fleet)["totals"]["requests"] == 120


def test_a_prompt_that_nearly_fills_its_chunk_is_not_taken_to_go_on(opened):
    lines = [prefill(t, 0, tokens=8150, more="#pending-token: 0") for t in range(5, 65, 5)]
    assert opened(launch() + lines).frame().est_admitted_reqs.max() == 12


def test_waves_that_each_drain_are_one_finding_on_prefill(report):
    waves = [each for start in range(10, 300, 70) for each in wave(start, 60, 4, 1, start + 65)]
    found = the_finding(report(launch() + waves), "backlog")
    assert "About every 70 s" in found["impact"]
    assert "saturated, limited by compute for prefill" in found["message"]


def test_slots_that_fill_only_as_the_queue_ends_are_not_the_limit(report):
    found = the_finding(
        report(launch(slots=90, max_running_requests=90) + wave(10, 90, 1, 0.7, 110)), "backlog"
    )
    assert "prefill" in found["message"]
    assert "max-running-requests" not in found["remedy"]


def test_a_wait_is_no_longer_than_the_queue_has_stood(report):
    lines = launch(tags=ranks(4), **lockstep(4)) + [answer(20)] * 120
    for tags in ranks(4):
        lines += [prefill(20 + n, n, 29 - n, tags=tags) for n in range(30)] + decoding(50, 70, 30, tags=tags)
    assert 25 <= the_finding(report(lines), "backlog")["evidence"]["latency_s"] <= 30


def test_cached_prompts_do_not_lengthen_the_wait(report):
    lines = launch() + decoding(2, 62, 20, queue=4)
    more = "#pending-token: 80000"
    lines += [prefill(2 + n / 10, 19, 4, tokens=1000, cached=19_000, more=more) for n in range(600)]
    assert serious(report(lines)) == []


@pytest.mark.parametrize(
    ("neighbours_prefill", "rule"), [(True, "prefill-starves-decode"), (False, "slow-steps")]
)
def test_shared_steps_are_blamed_on_hardware_only_if_no_rank_prefills(report, neighbours_prefill, rule):
    lines = launch(tags=ranks(2), **lockstep(2))
    for tags in ranks(2):
        lines += decoding(2, 122, 24, 0.05, tags=tags) + decoding(122, 170, 24, 0.2, tags=tags)
    lines += [prefill(t, 23, tokens=4000, tags="DP1 TP1") for t in range(123, 170, 2) if neighbours_prefill]
    found = the_finding(report(lines), rule)
    assert ("temperature" in found["remedy"]) == (not neighbours_prefill)
    assert ("--chunked-prefill-size (now 16384)" in found["remedy"]) == neighbours_prefill


def test_slow_steps_at_the_end_of_a_burst_are_not_blamed_on_hardware(report):
    tail = [each for n in range(6) for each in decoding(122 + 10 * n, 132 + 10 * n, 24 - 4 * n, 0.25)]
    assert serious(report(launch() + decoding(2, 122, 30, 0.05) + tail)) == []


def test_a_prefill_server_that_keeps_prefilling_is_fine(report):
    more = "#prealloc-req: 0, #inflight-req: 1, "
    lines = [each for t in range(3, 120) for each in (prefill(t, 0, more=more), answer(t))]
    found = report(launch(disaggregation_mode="prefill") + lines)
    assert (found["verdict"]["state"], serious(found)) == ("ok", [])


def test_a_decode_server_whose_requests_wait_for_their_kv_points_to_prefill(report):
    more = "#prealloc-req: 0, #transfer-req: 30, #retracted-req: 0, "
    lines = decoding(3, 150, 10, more=more) + [answer(t) for t in range(3, 150)]
    found = the_finding(report(launch(disaggregation_mode="decode") + lines), "pd-waiting")
    assert found["evidence"]["latency_s"] == pytest.approx(30, rel=0.1)
    assert found["remedy"].startswith("Look at the prefill servers")


def test_the_last_request_of_a_load_test_says_nothing_about_speculation(report):
    lines = decoding(3, 100, 20, accept=3) + decoding(100, 140, 1, accept=1.01)
    assert serious(report(launch(speculative_algorithm="EAGLE") + lines)) == []


def test_one_node_of_two_is_scaled_to_the_server_and_says_so(report):
    lines = launch(tags=ranks(2), **lockstep(4, nnodes=2))
    for tags in ranks(2):
        lines += [prefill(t, 9, tags=tags) for t in range(3, 53)] + decoding(3, 53, 10, tags=tags)
    found = report(lines)
    assert found["totals"]["prompt_tokens"] == 4 * 50 * 2000
    assert found["service"]["output_tokens_per_s"] == pytest.approx(4 * 400, rel=0.1)
    assert "2 nodes" in found["targets"][0]["detail"]


def test_context_parallel_ranks_log_the_same_batches(report):
    lines = [prefill(t, 3, tags=f"ATTN_CP{rank} TP{rank}") for t in range(3, 9) for rank in range(4)]
    assert report(launch(tp_size=4) + lines)["totals"]["prompt_tokens"] == 6 * 2000


def test_a_log_without_its_start_tells_how_many_steps_a_line_stands_for(opened):
    frame = opened(decoding(0, 60, 100, step_s=0.05, steps=1)).frame()
    assert frame.decode_steps.max() == pytest.approx(1200, rel=0.1)


def test_a_short_burst_in_a_long_quiet_log_is_fine(report):
    probes = [line(t, 'INFO:     10.0.0.9:4100 - "GET /health HTTP/1.1" 200 OK') for t in range(30, 4000, 30)]
    lines = [prefill(170, 0, new=50), *decoding(170, 171, 50), *[answer(172)] * 50]
    assert report(launch() + probes + lines)["verdict"]["state"] == "ok"


def test_a_queue_beside_free_slots_and_memory_is_cautious_admission(report):
    lines = decoding(3, 120, 4, queue=6, usage=0.45)
    lines += [
        each for t in range(5, 120, 4) for each in (prefill(t, 3, 6, tokens=400, usage=0.45), answer(t))
    ]
    found = the_finding(report(launch(schedule_conservativeness=1.0) + lines), "backlog")
    assert "max_tokens" in found["remedy"]
    assert "--schedule-conservativeness (now 1.0)" in found["remedy"]


def test_one_long_prompt_holds_the_queue(report):
    chunks = [prefill(62 + 2 * n, 5, 2 * n, tokens=8192, usage=0.2 + 0.02 * n) for n in range(20)]
    lines = [*decoding(2, 60, 5), *chunks, prefill(103, 6, 0, new=38), *decoding(103, 130, 6)]
    found = the_finding(report(launch() + lines), "backlog")
    assert "One long prompt" in found["message"]
    assert found["message"].count("wait about") == 0


@pytest.mark.parametrize(("always", "rules"), [(False, ["runaway-answers"]), (True, [])])
def test_answers_that_suddenly_all_run_to_their_limit(report, always, rules):
    lines = launch() + decoding(2, 300, 4)
    for t in range(3, 300):
        reason = "length" if always or t > 200 else "stop"
        meta = {
            "id": f"r{t}",
            "finish_reason": {"type": reason},
            "prompt_tokens": 90,
            "completion_tokens": 99,
            "e2e_latency": 2,
        }
        stamp = datetime.fromtimestamp(START + t, UTC).replace(tzinfo=None).isoformat()
        record = {"timestamp": stamp, "event": "request.finished", "rid": f"r{t}", "obj": {"rid": f"r{t}"}}
        lines.append(line(t, json.dumps(record | {"out": {"meta_info": meta}})))
    assert [found["rule"] for found in serious(report(lines))] == rules


def test_capacity_is_the_rate_over_the_busy_time_and_not_that_of_a_burst(tmp_path, cli):
    waves = [each for start in range(10, 410, 100) for each in wave(start, 200, 25, 1, start + 100)]
    (path := tmp_path / "a.log").write_text("".join(launch(slots=200) + waves))
    (server,) = cli("capacity", path, "--tz", "UTC", "--json").json["targets"]
    assert [server["requests_per_s"], server["seen_requests_per_s"]] == pytest.approx([2, 2], rel=0.1)


def test_an_objective_is_held_against_the_estimates(tmp_path, cli):
    (path := tmp_path / "a.log").write_text("".join(launch() + decoding(2, 90, 8, step_s=0.06)))
    found = cli("report", path, "--tz", "UTC", "--json", "--slo", "itl_p90=40ms").json
    assert "against an objective of 40 ms" in serious(found)[0]["impact"]
