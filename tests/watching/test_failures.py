"""Failed starts, crashes and hangs, as a log tells of them."""

import json
import lzma
import os
import re

import pytest

import sglscope
from sglscope.config.settings import Settings
from sglscope.diagnosis.assessment import assess
from sglscope.notify.formatting import NotificationFormatter
from sglscope.sglang import facts
from sglscope.sglang.logs.errors import masked
from sglscope.sglang.logs.failures import KNOWN
from sglscope.sglang.releases import NEWEST
from sglscope.watching import past_logs
from tests.collectors.logs.log_forms import FORMS
from tests.support.recordings import DATA
from tests.watching import logs
from tests.watching.logs import KEY, answer, busy, decode, line, read, start, summary, traceback

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
SIGQUIT = "Received sigquit from a child process. It usually means the child failed."
SERVING = start(0) + busy(20, 30)
COLLECTIVE = (
    "[Rank 5] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE, "
    "Timeout(ms)=600000) ran for 600031 milliseconds before timing out."
)
UNHEALTHY = "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."


def crash(t, last_line, tags="TP0", functions=("event_loop_normal", "forward")):
    return line(t, f"Scheduler hit an exception: {traceback(last_line, *functions)}", tags)


def serious(report):
    return [found for found in report["findings"] if found["severity"] != "info"]


def finding(folder, log, **options):
    """The one finding of a log, and the line that it points to."""
    report = summary(read(folder, log, **options))
    (found,) = serious(report)
    assert report["verdict"]["state"] in ("failing", "degraded")
    lines = (log if isinstance(log, str) else log.decode(errors="replace")).split("\n")
    return found | {"line": found["log"] and lines[found["log"]["line"] - 1], "report": report}


def recorded(name):
    return lzma.decompress((DATA / "failures" / f"{name}.log.xz").read_bytes()).decode()


@pytest.mark.parametrize(
    ("name", "stage", "cause", "remedy", "pointed_at"),
    [
        ("bad-flag", "arguments", "does not know", "did you mean --max-running-requests?", "unrecognized"),
        ("wrong-model", "arguments", "'/srv/no-such-model'", "Correct --model-path", "OSError: Repo id"),
        ("mem-fraction", "kv-pool", "No memory was left", "--mem-fraction-static above 0.004", "ValueError"),
        ("port-in-use", "listening", "Port 39000 is already in use", "another --port", "[Errno 98] error"),
    ],
)
def test_a_recorded_start_that_failed(name, stage, cause, remedy, pointed_at, tmp_path):
    found = finding(tmp_path, recorded(name))
    (launch,) = found["report"]["starts"]
    assert (found["rule"], launch["ready"], launch["stages"][-1]["name"]) == ("start-failed", False, stage)
    assert (cause in found["message"], remedy in found["remedy"], pointed_at in found["line"]) == (True,) * 3


def test_a_recorded_crash_names_its_dump_and_does_not_quote_its_message(tmp_path):
    found = finding(tmp_path, recorded("scheduler-exception"))
    assert "RuntimeError in _trigger_crash_for_tests (output_streamer.py:257)" in found["message"]
    assert "/srv/crash/vm/crash_dump_2026-12-31_09-49-51.pkl" in found["message"]
    assert found["line"].startswith("RuntimeError: Test crash")
    assert "Test crash" not in json.dumps(found["report"])


def test_a_recorded_hang_names_the_rank_that_is_missing_and_keeps_no_batch(tmp_path):
    fleet = read(tmp_path, recorded("hang-node-0"))
    stall, end = serious(report := summary(fleet))
    assert (stall["rule"], end["rule"], stall["incident"]) == ("rank-silent", "unreachable", end["incident"])
    for found in (stall, end):
        assert "TP0 is waiting for other ranks in all_reduce (parallel_state.py:823)" in found["message"]
        assert found["remedy"].startswith("Look at TP1 first.")
    assert not re.search("input_ids|136, 40", json.dumps(report) + fleet.table("runs").to_csv())


@pytest.mark.parametrize("name", ["hang-node-1", "slow-start-soft-watchdog"])
def test_the_soft_watchdog_during_a_recorded_slow_start_is_no_hang(name, tmp_path):
    report = summary(read(tmp_path, recorded(name)))
    assert (serious(report), [each["ready"] for each in report["starts"]]) == ([], [True])
    assert "stall" not in {event["kind"] for event in report["events"]}


def test_a_start_has_the_seconds_of_each_stage(tmp_path):
    fleet = read(tmp_path, SERVING)
    (launch,) = summary(fleet)["starts"]
    assert (launch["target"], launch["time"], launch["ready"]) == ("a", "2026-01-05T10:00:00Z", True)
    assert {stage["name"]: stage["seconds"] for stage in launch["stages"]} == {
        "arguments": 2,
        "process-group": 1,
        "weights": 5,
        "kv-pool": 1,
        "graphs": 6,
        "listening": 1,
        "warm-up": 2,
    }
    assert "| a, 10:00:00 | 2 s | 1 s | 5 s | 1 s | 6 s | 1 s | 2 s | after 18 s |" in str(fleet.report())


def test_a_range_that_ends_within_a_start_does_not_call_it_failed(tmp_path):
    report = summary(read(tmp_path, SERVING, end="10:00:06"))
    assert (serious(report), [each["stages"][-1]["name"] for each in report["starts"]]) == ([], ["weights"])


@pytest.mark.parametrize(
    ("before", "functions", "remedy"),
    [
        (start(0, until=3), ("load_model", "create_weights"), "Raise --tp-size (now 1)"),
        (start(0, until=8), ("load_model", "create_weights"), "Raise --tp-size (now 1)"),
        (start(0, until=9), ("capture",), "Lower --cuda-graph-max-bs-decode or --mem-fraction-static (now"),
        (start(0, until=9, cuda_graph_max_bs=64), ("load_model",), "Lower --cuda-graph-max-bs (now 64) or"),
        (SERVING, ("forward",), "Lower --mem-fraction-static (now 0.9), or --chunked-prefill-size (now"),
    ],
    ids=["weights", "weights of a slower rank", "graphs", "a draft model, in an older release", "serving"],
)
def test_the_remedy_for_running_out_of_memory_depends_on_the_stage(before, functions, remedy, tmp_path):
    found = finding(tmp_path, before + crash(30, OUT_OF_MEMORY, functions=functions))
    assert "out of memory" in found["message"]
    assert found["remedy"].startswith(remedy)


NATIVE = "terminate called after throwing an instance of 'c10::Error'\n  what():  {}\n"
NATIVE += "Fatal Python error: Aborted\n"
ENDED = line(45, f"DataParallelController hit an exception: {traceback('EOFError', '_recv')}")
CAUSES = {
    "native": (
        start(0, until=9) + NATIVE.format("NPU out of memory. Tried to allocate 2.00 GiB") + ENDED,
        *("leaves too little for the graphs", "what():"),
    ),
    "sigquit first": (
        SERVING + line(30, SIGQUIT) + crash(30, OUT_OF_MEMORY, "TP1"),
        *("Rank TP1 raised OutOfMemoryError in forward (llama.py:77)", "OutOfMemoryError"),
    ),
    "a peer first": (
        SERVING + crash(30, "RuntimeError: Connection closed by peer") + crash(31, "KeyError: 7", "DP1 TP3"),
        *("Rank DP1 TP3 raised KeyError", "KeyError"),
    ),
    "killed, and a peer first": (
        SERVING
        + crash(30, "RuntimeError: Connection reset by peer")
        + line(31, "Subprocess scheduler_1 (pid=77) crashed with exit code -9. Triggering SIGQUIT"),
        *("Subprocess scheduler_1 (pid=77) crashed with exit code -9", "exit code -9"),
    ),
    "killed by the shell's word": (
        SERVING + "run.sh: line 3: 812 Killed    python -m sglang.launch_server\n",
        *("killed by SIGKILL", "812 Killed"),
    ),
    "killed by itself": (
        start(0, until=16)
        + line(20, f"Initialization failed. warmup error: {traceback('AssertionError: status 500', 'f')}")
        + "Killed\n",
        *("own warm-up request failed", "AssertionError"),
    ),
    "a collective": (
        start(0, until=8)
        + f"[rank5]:[E105 10:10:08.4 NCCL.cpp:6] {COLLECTIVE}\n"
        + NATIVE.format(COLLECTIVE),
        *("NCCL collective timed out after 10 min", "[E105"),
    ),
    "ROCm": (
        SERVING + ":0:rocdevice.cpp :3586: Queue 0x7f aborting with error : HSA_STATUS_ERROR_EXCEPTION: x\n"
        "Fatal Python error: Aborted\n",
        *("on an AMD GPU", "rocdevice"),
    ),
    "Ascend": (
        SERVING + crash(30, "RuntimeError: f:47 NPU function error: acl::Sync(s), error code is 507001"),
        *("with error code 507001", "NPU function"),
    ),
    "a chain": (
        start(0, until=9)
        + crash(10, OUT_OF_MEMORY, functions=("capture",))
        + "During handling of the above exception, another exception occurred:\n\n"
        + traceback("Exception: Capture cuda graph failed", "init_graphs"),
        *("leaves too little for the graphs", "Capture cuda graph failed"),
    ),
    "a segfault": (
        SERVING + "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n"
        '  File "/opt/sglang/srt/layers/norm.py", line 5 in rms\n\n',
        *("in rms (norm.py:5)", "Segmentation fault"),
    ),
    "words of a start, while serving": (
        SERVING + crash(30, "json.decoder.JSONDecodeError: Expecting value"),
        *("serving. Rank TP0 raised JSONDecodeError", "JSONDecodeError"),
    ),
    "cut off": (SERVING + crash(30, "")[:100], *("Rank TP0 logged an error", "hit an exception")),
    "no reason": (SERVING + line(30, SIGQUIT), *("logged no reason", "sigquit")),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_cause_is_told_once_with_its_line(name, tmp_path):
    log, cause, pointed_at = CAUSES[name]
    found = finding(tmp_path, log)
    assert (cause in found["message"], pointed_at in found["line"]) == (True, True)
    assert [event["kind"] for event in found["report"]["events"]].count("crash") == 1
    assert found["report"]["errors"] == []


@pytest.mark.parametrize("form", ["CRLF", "UTF-16 LE with BOM", "Docker", "CRI in pieces", "journald", "Ray"])
@pytest.mark.parametrize("name", ["native", "a chain"])
def test_a_wrapped_log_has_the_same_cause(name, form, tmp_path):
    log, cause, _ = CAUSES[name]
    (found,) = serious(summary(read(tmp_path, FORMS[form](log))))
    assert cause in found["message"]


def test_a_timeout_is_dated_back_to_when_the_wait_began(tmp_path):
    log = SERVING + f"[rank5]:[E105 10:10:29.4 NCCL.cpp:6] {COLLECTIVE}\n" + NATIVE.format(COLLECTIVE)
    found = finding(tmp_path, log + line(631, "Subprocess scheduler_5 (pid=9) crashed with exit code -6."))
    assert (found["since"], "Rank 5 logged" in found["message"]) == ("2026-01-05T10:00:29Z", True)


def test_lines_keep_their_numbers_across_blocks_overlong_lines_and_request_records(tmp_path):
    record = line(31, '{"timestamp": "2026-01-05T10:00:31", "event": "request.received", "rid": "r"}')
    filler = (answer(30) + "a progress bar\r" + decode(30)) * 7000 + "x" * 300_000 + "\n" + record
    assert "KeyError: 7" in finding(tmp_path, SERVING + filler + crash(32, "KeyError: 7"))["line"]


def test_a_crash_and_a_launch_within_one_long_step_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(past_logs, "INTERVALS_S", (300,))
    log = start(0) + "".join(map(decode, range(20, 610, 10))) + crash(611, "KeyError: 7") + start(612)
    log += "".join(map(decode, range(640, 1500, 10)))
    assert "KeyError: 7" in finding(tmp_path, log)["line"]


def test_a_bare_traceback_is_a_servers_log_and_is_dated_by_its_file(tmp_path):
    (path := tmp_path / "a.log").write_text(traceback("ValueError: no such dtype", "load_model"))
    os.utime(path, (logs.START, logs.START))
    (found,) = serious(report := summary(sglscope.read(path)))
    assert (found["rule"], found["since"]) == ("start-failed", "2026-01-05T10:00:00Z")
    assert "while loading the weights" in found["message"]
    assert "no such dtype" in found["message"]
    assert report["starts"][0]["ready"] is False
    assert "the log is dated by its file" in str(sglscope.read(path).report())


def test_an_error_of_the_launcher_is_a_failed_start_even_before_it_logs_its_arguments(tmp_path):
    log = line(0, "A warning") + traceback("Exception: no good", "launch_server", "_launch_subprocesses")
    found = finding(tmp_path, log)
    assert (found["rule"], "no good" in found["message"]) == ("start-failed", True)


def test_an_unknown_error_of_a_start_is_quoted_and_its_flags_are_the_remedy(tmp_path):
    error = "AssertionError: chunked_prefill_size does not go with --enable-mixed-chunk"
    found = finding(tmp_path, start(0, until=0) + traceback(error, "_launch_subprocesses"))
    assert "does not go with" in found["message"]
    assert found["remedy"].startswith("Change --chunked-prefill-size (now 8192) or --enable-mixed-chunk")


def test_a_launch_that_fails_before_its_arguments_is_not_part_of_the_crash_before_it(tmp_path):
    log = SERVING + crash(30, "KeyError: 7") + line(45, SIGQUIT)
    report = summary(read(tmp_path, log + "sglang serve: error: argument --tp: invalid int value: 'x'\n"))
    assert [found["rule"] for found in serious(report)] == ["unreachable", "start-failed"]
    assert [launch["ready"] for launch in report["starts"]] == [True, False]


@pytest.mark.parametrize(
    ("ending", "severity", "words"),
    [
        ("", "warning", "Its log ends there"),
        (start(2402, nnodes=3) + busy(2422, 2430), "critical", "launched again 40 min later"),
        (line(302, "SIGTERM received. signum=None"), "critical", "told to stop 5 min later"),
    ],
    ids=["the log ends", "launched again", "stopped"],
)
def test_a_start_that_never_became_ready_is_a_finding(ending, severity, words, tmp_path):
    found = finding(tmp_path, start(0, until=2, nnodes=3) + ending)
    assert (found["severity"], words in found["message"]) == (severity, True)
    assert "setting up its process group" in found["message"]
    assert "--nnodes (now 3)" in found["remedy"]


def test_errors_that_a_start_survives_are_no_failure(tmp_path):
    noise = line(2, "Ignore import error when loading a.b: No module named 'c'")
    noise += traceback("ImportError: no", "load_plugins")
    report = summary(read(tmp_path, SERVING.replace(line(3, "Load")[:-1], noise + line(3, "Load")[:-1])))
    assert (serious(report), report["errors"], report["verdict"]["state"]) == ([], [], "ok")


def test_a_prefill_server_is_ready_without_the_line_that_says_so_once_it_keeps_working(tmp_path):
    warming_up = start(0, until=16)
    assert finding(tmp_path, warming_up + logs.prefill(17))["rule"] == "start-failed"
    report = summary(read(tmp_path, warming_up + "".join(map(logs.prefill, range(17, 40)))))
    assert (serious(report), report["starts"][0]["ready"]) == ([], True)


def test_what_follows_a_stop_is_no_crash(tmp_path):
    log = SERVING + line(30, "SIGTERM received.") + crash(31, "RuntimeError: Connection closed by peer")
    assert serious(summary(read(tmp_path, log + "Killed\n"))) == []


def test_a_server_that_compiles_kernels_is_not_hung(tmp_path):
    compiling = "".join(
        line(t, "Try DeepGEMM JIT Compiling for <GEMM> N=1024") + line(t + 34, UNHEALTHY)
        for t in range(30, 200, 35)
    )
    found = finding(tmp_path, SERVING + compiling + busy(210, 230))
    assert (found["rule"], found["ending"]) == ("compiling", "cleared")
    assert "sglang.compile_deep_gemm" in found["remedy"]
    watchdog = line(330, "Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)", "TP0")
    end = serious(summary(read(tmp_path, SERVING + compiling + watchdog)))[-1]
    assert end["remedy"].startswith("Raise --watchdog-timeout. Compile")


def runs(times, ending="Its last line", **settings):
    return "".join(
        start(t, **{name: values[t // 100] for name, values in settings.items()})
        + busy(t + 20, t + 25)
        + line(t + 25, ending)
        for t in range(0, 100 * times, 100)
    )


def test_restarts_with_no_shutdown_are_a_restart_loop(tmp_path):
    found = finding(tmp_path, runs(4))
    assert "launched again 3 times, about every 100 s" in found["message"]
    assert ("memory limit" in found["remedy"], "server_args" in found["line"]) == (True, True)


@pytest.mark.parametrize(
    "log",
    [runs(2), runs(4, "SIGTERM received."), runs(4, page_size=[1, 2, 4, 8])],
    ids=["once", "shut down", "tuned"],
)
def test_other_restarts_are_no_loop(log, tmp_path):
    assert serious(summary(read(tmp_path, log))) == []


def test_requests_with_no_batch_after_them_are_a_hang(tmp_path):
    arrivals = "".join(answer(t) for t in range(40, 120, 8))
    found = finding(tmp_path, SERVING + arrivals)
    assert "10 requests arrived, and no batch followed them" in found["message"]
    assert "py-spy dump --nonblocking" in found["remedy"]
    refused = "".join(answer(t) + line(t, "[http_server] Error: too long") for t in range(40, 120, 8))
    waiting_for_kv = start(0, disaggregation_mode="decode") + busy(20, 30) + arrivals * 20
    for log in (SERVING + answer(31) * 50 + line(200, "GET"), arrivals, SERVING + refused, waiting_for_kv):
        assert "rank-silent" not in [each["rule"] for each in summary(read(tmp_path, log))["findings"]]


def dump(rank, *frames):
    heading = line(60, f"Pyspy dump for PID 7{rank} (py-spy dump --pid 7{rank}):", f"TP{rank}")
    heading += f'Process 7{rank}: sglang::scheduler_TP{rank}\nPython v3.12\n\nThread 7 (idle): "MainThread"\n'
    return heading + "".join(f"    {frame}\n" for frame in frames) + "\n"


def test_the_rank_that_stands_elsewhere_is_the_suspect(tmp_path):
    waiting = "wait (libtorch.so)", "all_reduce (torch/distributed/c10d.py:9)", "all_reduce (parallel.py:8)"
    stacks = dump(0, *waiting) + dump(1, "fill_mask (xgrammar_backend.py:90)") + dump(2, *waiting)
    watchdog = line(60, "Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=False)", "TP0")
    found = finding(tmp_path, start(0, tp_size=3) + busy(20, 30) + stacks + watchdog)
    assert "Ranks TP0, TP2 are waiting for other ranks in all_reduce (parallel.py:8)." in found["message"]
    assert "Rank TP1 is running in fill_mask (xgrammar_backend.py:90)." in found["message"]
    assert found["remedy"].startswith("Look at TP1 first")


def with_errors(seconds, error):
    return start(0) + "".join(busy(t, t + 1) + error(t) * (t in seconds) for t in range(20, 60))


def test_unknown_errors_are_counted_by_their_place_and_a_flood_is_a_finding(tmp_path):
    def error(t):
        return line(t, "ERROR:    Exception in ASGI application") + traceback("KeyError: 7", "run_asgi", "f")

    few = summary(read(tmp_path, with_errors(range(20, 25), error)))
    assert (serious(few), [(each["count"], each["where"]) for each in few["errors"]]) == (
        [],
        [(5, "f (llama.py:77)")],
    )
    found = finding(tmp_path, with_errors(range(20, 60), error))
    assert (found["rule"], found["line"]) == ("error-flood", "KeyError: 7")
    assert "40 times within 5 min: KeyError in f (llama.py:77)" in found["message"]


TOO_LONG = [
    "Input length (900 tokens) exceeds the maximum allowed length (250 tokens). Use a shorter input.",
    "The input (900 tokens) is longer than the model's context length (250 tokens).",
    "Requested token count exceeds the model's maximum context length of 250 tokens. You requested 900.",
]


def refusal(t, text=TOO_LONG[0]):
    return line(t, f"[http_server] Error: {text}") + answer(t, 400)


@pytest.mark.parametrize("text", TOO_LONG)
def test_requests_that_are_refused_for_their_length_name_the_limit(text, tmp_path):
    found = finding(tmp_path, start(0) + "".join(2 * refusal(t, text) for t in range(20, 80)))
    assert (found["rule"], found["report"]["totals"]["failed"]) == ("requests-fail", 120)
    assert ("at most 250 tokens" in found["message"], text in found["line"]) == (True, True)
    assert "--context-length" in found["remedy"]


def test_a_few_long_prompts_among_many_are_neither_a_flood_nor_the_cause_of_a_crash(tmp_path):
    log = start(0) + "".join(busy(t, t + 1) + refusal(t) * (t % 10 == 0) for t in range(21, 280))
    assert serious(summary(read(tmp_path, log))) == []
    assert "logged no reason" in finding(tmp_path, log + line(280, SIGQUIT))["message"]


def test_a_range_in_which_most_of_a_few_requests_failed_is_not_called_fine(tmp_path):
    report = summary(
        read(tmp_path, start(0) + busy(20, 21) + "".join(map(refusal, (21, 21, 400, 800, 1200))))
    )
    assert (report["verdict"]["state"], report["errors"][0]["count"]) == ("unknown", 5)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (f"AssertionError: {TOO_LONG[0]}", "Raise --context-length"),
        ("OSError: AF_UNIX path too long", "Set TMPDIR"),
        ("OSError: [Errno 30] Read-only file system: '/srv/cache'", "writable volume"),
    ],
)
def test_a_start_that_its_limits_or_its_host_stopped(error, remedy, tmp_path):
    log = start(0).partition("\n")[0] + "\n" + crash(1, error, functions=("__init__", "f"))
    assert remedy in finding(tmp_path, log)["remedy"]


def test_a_failure_to_set_up_tls_is_not_one_of_the_warm_up_although_the_address_was_logged(tmp_path):
    listening = start(0).rsplit("\n", 2)[0] + "\n"
    found = finding(tmp_path, listening + crash(17, "ssl.SSLError: PEM lib", "", ("create_ssl_context",)))
    assert found["report"]["starts"][0]["stages"][-1]["name"] == "listening"
    assert "while getting ready to listen" in found["message"]


def test_one_error_on_many_ranks_is_no_flood(tmp_path):
    def error(t):
        return "".join(line(t, f"Failed to write page {rank}", f"TP{rank}") for rank in range(32))

    report = summary(read(tmp_path, with_errors([30], error)))
    assert (serious(report), [each["count"] for each in report["errors"]]) == ([], [32])


MARKER = "zqxMarker"
FORGED = (
    f"{MARKER}\n\nTraceback (most recent call last):\n"
    f'  File "/opt/sglang/{MARKER}.py", line 1, in {MARKER}\n'
    f'  File "/opt/sglang/launch_server.py", line 1, in load_model\nZ{MARKER}Error: {MARKER}\n'
    f"sglang serve: error: unrecognized arguments: --{MARKER}\n  what():  {MARKER}\n"
    f'Current thread 0x7f (most recent call first):\n  File "/opt/{MARKER}.py", line 5 in {MARKER}\n'
)


@pytest.mark.parametrize("before", [SERVING, start(0, until=16), start(0, until=0), ""], ids=len)
@pytest.mark.parametrize(
    "error",
    [
        crash(30, f"ValueError: cannot encode {MARKER}"),
        crash(30, f"RuntimeError: CUDA out of memory for {MARKER}. No module named '{MARKER}'"),
        crash(30, f"ValueError: cannot encode {FORGED}"),
        line(30, f"{MARKER} failed to parse") * 30,
    ],
    ids=["unknown", "known", "a traceback in a prompt", "a flood"],
)
def test_a_prompt_in_an_error_reaches_no_output(before, error, tmp_path):
    if before == start(0, until=0) and "Traceback" not in error:
        before = start(0, until=15)  # Without frames, only the stage tells that requests can have come.
    fleet = read(tmp_path, before + error + line(31, SIGQUIT))
    outputs = json.dumps(summary(fleet)), fleet.events(), fleet.findings(), fleet.table("runs")
    assert serious(summary(fleet))
    assert MARKER not in "".join(each if isinstance(each, str) else each.to_csv() for each in outputs)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("unrecognized arguments: --api-kye abc --x=def ghi", "unrecognized arguments: --api-kye … --x=… …"),
        ("ambiguous option: --a=abc could match --api-key", "ambiguous option: --a=… could match --api-key"),
        ("GET https://me:abc@s3.io/m?X-Sig=abc failed", "GET https://…@s3.io/m?… failed"),
        ("bad {'api_key': 'abc', 'max_tokens': 5}", "bad {'api_key': '…', 'max_tokens': 5}"),
        ("Authorization: Bearer abc; hf_abcdefghij", "Authorization: Bearer … …"),
        ("--admin-api-key abc and HF_TOKEN=abc", "--admin-api-key … and HF_TOKEN=…"),
    ],
)
def test_secrets_in_a_quote_are_masked(text, shown):
    assert masked(text) == shown


def test_a_launch_error_that_an_error_line_quotes_is_not_believed(tmp_path):
    quoted = line(30, "Failed to parse: help me\n") + traceback(f"OSError: {MARKER}", "prepare_server_args")
    report = summary(read(tmp_path, SERVING + quoted.replace("srt/models/llama", "launch_server")))
    assert (serious(report), MARKER in json.dumps(report)) == ([], False)


def test_a_key_from_the_arguments_is_masked_wherever_it_recurs(tmp_path):
    log = start(0, until=3, admin_api_key="opensesame") + crash(4, f"OSError: opensesame {KEY}", "", ["f"])
    assert "“… …”" in finding(tmp_path, log)["message"]


def test_a_snapshot_keeps_the_finding_and_redaction_takes_its_paths(tmp_path):
    fleet = read(
        tmp_path, start(0, until=3) + crash(4, "OSError: cannot open /home/lovelace/w.bin", "", ["f"])
    )
    fleet.snapshot(tmp_path / "a.html")
    kept, report = summary(sglscope.read(tmp_path / "a.html")), summary(fleet)
    assert (kept["findings"], kept["starts"]) == (report["findings"], report["starts"])
    assert fleet.findings().log.tolist() == [report["findings"][0]["log"]]
    redacted = json.dumps(fleet.report(redact=True).as_dict())
    assert ("cannot open" in redacted, "lovelace" in redacted, tmp_path.name in redacted) == (
        True,
        False,
        False,
    )


def test_a_message_has_the_cause_its_line_and_the_remedy(tmp_path):
    (path := tmp_path / "a.log").write_text(SERVING + crash(30, OUT_OF_MEMORY))
    store = past_logs.open_logs([str(path)], Settings())
    (incident,) = assess(store).incidents
    lines = NotificationFormatter(store)._causes(incident)
    assert [each.partition(" ")[0] for each in lines] == ["Users", "Cause:", "Remedy:"]
    assert ("out of memory" in lines[1], f"line 44 of {path}" in lines[1]) == (True, True)


def test_a_sign_matches_only_fixed_words_and_numbers():
    for known in (each for each in KNOWN if each.sign):
        shown = known.sign
        while (shorter := re.sub(r"\(\?[=!](?:\\.|\[[^\]]*\]|[^()\\\[])*\)", "", shown)) != shown or (
            shorter := re.sub(r"(?<!\\)\((?!\?[=!])(?:\?P<\w+>|\?s?:)?((?:\\.|[^()\\])*)\)", r"\1", shown)
        ) != shown:
            shown = shorter
        assert not re.search(r"(?<!\\)\.|\\[wSD]|\[\^|[a-z]-[a-z]\]", shown.replace(r"[\d.]", "")), known.code


def test_every_flag_in_a_remedy_is_one_of_sglangs():
    named = {flag for known in KNOWN for flag in re.findall(r"--[a-z][a-z0-9-]*", str(known.remedy))}
    working = {flag for flag, found in facts.present("flags", NEWEST).items() if found.works}
    assert named - working == {"--help", "--ipc", "--shm-size", "--ulimit"} - working


def failed_check(t, heartbeat="10:00:30"):
    return line(t, f"{UNHEALTHY} tic start time: 10:00:31. last_heartbeat time: {heartbeat}")


def test_checks_that_fail_while_the_scheduler_works_point_to_the_detokenizer(tmp_path):
    log = SERVING + failed_check(51) + logs.prefill(51, 0) + failed_check(71)
    found = finding(tmp_path, log)
    assert (found["rule"], "detokenizer" in found["remedy"]) == ("no-output", True)
    assert found["line"].startswith("[2026-01-05 10:00:51] Health check failed")
    (ended,) = serious(summary(read(tmp_path, log + busy(80, 200))))
    assert ended["until"]


def test_a_log_that_ends_with_a_failed_check_is_not_fine(tmp_path):
    assert finding(tmp_path, SERVING + failed_check(51))["rule"] == "rank-silent"


@pytest.mark.parametrize(
    ("file", "last_line", "remedy"),
    [
        ("lora/lora_manager.py", "TypeError: odd", "--lora-paths"),
        ("speculative/eagle_worker.py", "TypeError: odd", "--speculative-algorithm"),
        ("disaggregation/kv_events.py", "ZMQError: Address already in use", "Give --kv-events-config"),
        ("distributed/state.py", "RuntimeError: Unable to find address for: ib9", "unset GLOO_SOCKET_IFNAME"),
        ("layers/embedding.py", "IndexError: index out of range in self", "--tokenizer-path"),
        (
            "utils/common.py",
            "Exception: x with minimum required version 2 is missing",
            "choose another",
        ),
    ],
)
def test_the_remedy_follows_the_feature_and_the_error(file, last_line, remedy, tmp_path):
    frames = f'  File "/home/lora/jinja/sglang/srt/{file}", line 9, in __init__\n    x()\n'
    error = line(5, "Scheduler hit an exception: Traceback (most recent call last):") + frames + last_line
    assert remedy in finding(tmp_path, logs.launch(0).splitlines(True)[0] + error + "\n")["remedy"]
