"""Logs that are not what one server writes by default. Each is read correctly, or says what it lacks."""

import json
import re
import time

import pytest

import sglscope
from tests.watching.logs import (
    START,
    answer,
    busy,
    decode,
    launch,
    line,
    prefill,
    read,
    start,
    summary,
    traceback,
)

PLAIN = launch(0) + busy(2, 60) + busy(60, 120, running=8, queue=30)


def remarks(report):
    return report["targets"][0]["detail"]


def as_json(time_key, text_key):
    def record(found):
        return json.dumps({time_key: f"{found[1]},123", "levelname": "INFO", text_key: found[2]})

    return re.sub(r"(?m)^\[(.{19})\] (.*)", record, PLAIN)


@pytest.mark.parametrize(
    "log",
    [
        PLAIN.replace("] server_args", "] INFO engine.py:100: server_args"),
        PLAIN.replace("] Prefill", "] INFO sglang.srt.managers.scheduler: Prefill"),
        as_json("asctime", "message"),
        as_json("timestamp", "msg"),
    ],
    ids=["place", "logger", "python-json-logger", "other keys"],
)
def test_a_logging_config_changes_nothing(log, tmp_path):
    report, plain = summary(read(tmp_path, log)), summary(read(tmp_path, PLAIN))
    assert report["targets"] == plain["targets"]
    assert report["totals"] == plain["totals"]
    assert [found["rule"] for found in report["findings"]] == ["slots-full"]


def test_the_schedulers_that_ray_runs_as_actors_are_one_server(tmp_path):
    retraction = "KV cache pool is full. Retract requests. #retracted_reqs: 2, #new_tokens_gained: 160"
    log = launch(0) + answer(2) + f"(SchedulerActor pid=70) {prefill(2, tags='TP0')}"
    log += "".join(f"(SchedulerActor pid=7{rank}) {line(3, retraction, f'TP{rank}')}" for rank in (0, 1))
    report = summary(read(tmp_path, log))
    assert ([each["name"] for each in report["targets"]], report["totals"]["retractions"]) == (["a"], 2)


def test_answers_that_ray_folded_are_counted_and_folded_batches_are_told(tmp_path):
    def folded(text, times):
        return f"(Engine pid=7) {text.rstrip()}\x1b[32m [repeated {times}x across cluster]\x1b[0m\n"

    report = summary(read(tmp_path, busy(2, 12) + folded(answer(12), 25) + folded(decode(12), 4)))
    assert report["totals"]["requests"] == 35
    assert "Ray folded 3 batch lines" in remarks(report)


def test_parts_in_the_wrong_order_are_put_right_and_the_report_says_so(tmp_path):
    report = summary(read(tmp_path, busy(100, 200) + launch(0) + busy(2, 100)))
    assert report["totals"] == summary(ordered := read(tmp_path, launch(0) + busy(2, 200)))["totals"]
    assert "runs backwards after 2026-01-05 10:03:19 UTC" in remarks(report)
    assert "backwards" not in remarks(summary(ordered))


def test_the_logs_of_two_nodes_one_after_the_other_do_not_run_backwards(tmp_path):
    log = busy(2, 100, tags="DP0") + busy(2, 100, tags="DP1")
    assert "backwards" not in remarks(summary(read(tmp_path, log)))


def test_a_log_from_the_future_gets_a_sentence(tmp_path):
    tomorrow = round(time.time() - START) + 86_400
    assert "ends in the future" in remarks(summary(read(tmp_path, busy(tomorrow, tomorrow + 9))))
    far = tomorrow + 800 * 86_400
    assert "more than a year ahead" in remarks(summary(read(tmp_path, busy(2, 9) + busy(far, far + 9))))
    for log in (launch(far), launch(far) + busy(far + 2, far + 9), busy(far, far + 9)):
        with pytest.raises(sglscope.InputError, match=r"is dated 20.*more than a year in the future"):
            read(tmp_path, log)


@pytest.mark.parametrize("later", [0, 300], ids=["launched together", "launched while the first serves"])
def test_two_servers_in_one_log_are_no_restart_and_the_report_says_so(later, tmp_path):
    lines = start(0) + start(later, port=30001) + busy(20, later + 40)
    report = summary(read(tmp_path, "".join(sorted(lines.splitlines(keepends=True)))))
    assert "restart" not in {event["kind"] for event in report["events"]}
    assert report["verdict"]["state"] == "ok"
    assert "holds 2 servers on different ports" in remarks(report)


def test_a_launch_on_another_port_after_the_first_has_gone_is_a_restart(tmp_path):
    report = summary(read(tmp_path, start(0) + busy(20, 30) + start(300, port=30001) + busy(320, 330)))
    assert "restart" in {event["kind"] for event in report["events"]}
    assert "servers" not in remarks(report)


def test_another_programs_errors_in_a_joined_log_are_not_the_servers(tmp_path):
    other = re.sub("(?m)^(?=.)", "proxy-1  | ", traceback("KeyError: 7", "handle"))
    report = summary(read(tmp_path, re.sub("(?m)^(?=.)", "sglang-1 | ", PLAIN) + other))
    assert ([each["name"] for each in report["targets"]], report["errors"]) == (["a"], [])
