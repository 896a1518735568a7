"""A server's log as a source."""

import bz2
import gzip
import lzma
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sglscope
from tests.collectors.logs.log_forms import FORMS, STAMP
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import SERVERS, Recording
from tests.watching import logs
from tests.watching.logs import busy, decode, launch, line, prefill, read, summary

pytestmark = pytest.mark.slow

LOG = Recording("1.0.1").bytes("server.log").decode()
OVERLOAD = launch(0) + busy(2, 60) + busy(60, 120, running=8, queue=30)


def serious(fleet):
    return [found["rule"] for found in summary(fleet)["findings"] if found["severity"] != "info"]


def events(fleet):
    return [
        (event["kind"], event["message"]) for event in summary(fleet)["events"] if event["kind"] != "ready"
    ]


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recorded_log_gives_the_schedulers_counts_and_the_cause_that_polling_found(recording, tmp_path):
    fleet = read(tmp_path, recording.bytes("server.log"))
    assert logs.counted_from_log(fleet) == logs.counted_by_scheduler(
        recording.bytes("metrics-end.txt").decode()
    )
    watched = [
        event.finding for event in played(recorded_exchanges(recording)).store.events() if event.finding
    ]
    queueing = [found.rule for found in watched if found.rule in ("kv-exhausted", "slots-full", "imbalance")]
    assert set(queueing[:1]) <= set(serious(fleet))
    assert fleet.frame().num_waiting_reqs.max() > 5


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return summary(read(tmp_path_factory.mktemp("plain"), LOG))


@pytest.mark.parametrize("form", [name for name in FORMS if not re.search("nginx|no times|trailer", name)])
def test_a_log_reads_the_same_however_it_is_wrapped(form, plain, tmp_path):
    wrapped = summary(read(tmp_path, FORMS[form](LOG)))
    if wrapped["from"] == plain["from"]:
        assert wrapped == plain
    else:  # The wrapper's own time counts, and these fixtures give all lines the same one.
        assert wrapped["from"][:16] == STAMP[:16]
        timeless = {"peak_waiting": 0, "output_tokens": 0}
        assert wrapped["totals"] | timeless == plain["totals"] | timeless


def test_a_log_that_was_pasted_from_a_web_page_reads_the_same(tmp_path):
    pasted = f"It hangs:\n```\n{OVERLOAD}```\n".replace(" ", "\N{NO-BREAK SPACE}")
    assert summary(read(tmp_path, pasted)) == summary(read(tmp_path, OVERLOAD))


def test_a_wrappers_time_has_a_zone_and_so_none_is_assumed(tmp_path):
    stamped = re.sub(r"(?m)^\[(\S+) ([\d:]+)", r"\1T\2.123456789+01:00 stderr F [\1 \2", OVERLOAD)
    report = summary(read(tmp_path, stamped, tz="Asia/Tokyo"))
    assert report["findings"][0]["since"] == "2026-01-05T09:01:01Z"
    assert "Tokyo" not in report["targets"][0]["detail"]


def test_the_zone_that_was_assumed_is_named(tmp_path):
    report = summary(read(tmp_path, OVERLOAD, tz="Europe/Berlin"))
    assert report["findings"][0]["since"] == "2026-01-05T09:01:01Z"
    assert "taken to be in Europe/Berlin" in report["targets"][0]["detail"]


@pytest.mark.parametrize("suffixes", [("", ".1.gz"), (".1.gz", "")])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_copy_of_a_log_or_of_its_beginning_counts_once(tmp_path, suffixes, share):
    lines = OVERLOAD.encode().splitlines(keepends=True)
    (folder := tmp_path / "copied").mkdir()
    for suffix, kept in zip(suffixes, (lines, lines[: int(share * len(lines))]), strict=True):
        (folder / f"a.log{suffix}").write_bytes((gzip.compress if suffix else bytes)(b"".join(kept)))
    copied, single = summary(sglscope.read(folder / "a.log*", tz="UTC")), summary(read(tmp_path, OVERLOAD))
    assert copied["totals"] == single["totals"]


def test_rotated_and_compressed_files_are_one_server(tmp_path):
    lines = LOG.encode().splitlines(keepends=True)
    packers = {".4.xz": lzma.compress, ".3.bz2": bz2.compress, ".2.gz": gzip.compress, "": bytes}
    packers = {".5.zst": lambda data: pa.compress(data, "zstd", asbytes=True), **packers}
    size = len(lines) // len(packers) + 1
    (folder := tmp_path / "rotated").mkdir()
    for place, (suffix, pack) in enumerate(packers.items()):
        (folder / f"a.log{suffix}").write_bytes(pack(b"".join(lines[place * size : (place + 1) * size])))
    rotated, whole = summary(sglscope.read(folder / "a.log*", tz="UTC")), summary(read(tmp_path, LOG))
    assert rotated["totals"] == whole["totals"]
    assert [(f["rule"], f["since"]) for f in rotated["findings"]] == [
        (f["rule"], f["since"]) for f in whole["findings"]
    ]


@pytest.mark.parametrize(("name", "pack"), [("a.log.xz", lzma.compress), ("a.log.gz", gzip.compress)])
def test_a_compressed_log_that_is_cut_short_is_read_as_far_as_it_goes(name, pack, tmp_path):
    packed = pack(LOG.encode())
    report = summary(read(tmp_path, packed[: len(packed) * 3 // 4], name))
    assert report["totals"]["prompt_tokens"] > 0
    assert "damaged" in report["targets"][0]["detail"]


def test_several_logs_make_a_fleet(tmp_path):
    (tmp_path / "gpu-a.log").write_text(OVERLOAD)
    (tmp_path / "other.txt").write_text(launch(0) + busy(2, 120))
    report = summary(sglscope.read([tmp_path / "gpu-a.log", f"gpu-b={tmp_path / 'other.txt'}"], tz="UTC"))
    assert [target["name"] for target in report["targets"]] == ["gpu-a", "gpu-b"]
    assert {found["target"] for found in report["findings"]} == {"gpu-a"}


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("sglang-{}  | ", ["sglang-1", "sglang-2"]),
        ("(Engine pid=7{}, ip=10.0.0.5) ", ["a-71@10.0.0.5", "a-72@10.0.0.5"]),
        ("[pod/llama-{}/server] ", ["llama-1", "llama-2"]),
    ],
)
def test_one_log_of_several_servers_is_taken_apart(prefix, names, tmp_path):
    first, second = (
        re.sub(r"(?m)^\[", prefix.format(n) + "[", log) for n, log in ((1, OVERLOAD), (2, busy(2, 120)))
    )
    report = summary(read(tmp_path, first + second))
    assert [target["name"] for target in report["targets"]] == names
    assert {found["target"] for found in report["findings"]} == {names[0]}


def test_a_part_without_the_start_gives_figures_and_says_what_it_lacks(tmp_path):
    fleet = read(tmp_path, busy(60, 120, running=8, queue=30)[40:])
    assert serious(fleet) == ["backlog"]
    assert fleet.frame().max_total_num_tokens.isna().all()
    assert "slots-full" in {row["rule"] for row in summary(fleet)["cannot_tell"]}


def test_silence_is_a_gap_and_a_hang_only_if_work_was_queued(tmp_path):
    idle = read(tmp_path, launch(0) + busy(2, 30) + busy(200, 210))
    assert serious(idle) == []
    assert (
        idle.frame()
        .set_index("time")
        .num_running_reqs["2026-01-05 10:00:45":"2026-01-05 10:03:15"]
        .isna()
        .all()
    )
    assert serious(read(tmp_path, launch(0) + busy(2, 30) + decode(30, queue=2) + busy(200, 210))) == [
        "rank-silent"
    ]


def test_a_queue_beside_a_rank_that_logs_nothing_is_an_imbalance(tmp_path):
    log = (
        launch(0, dp_size=2) + busy(2, 20, tags="DP1") + busy(2, 20, tags="DP0") + busy(20, 90, 8, 30, "DP0")
    )
    assert serious(read(tmp_path, log)) == ["imbalance"]


def test_copies_on_other_tensor_and_pipeline_ranks_count_once(tmp_path):
    retraction = "KV cache pool is full. Retract requests. #retracted_reqs: 2, #new_tokens_gained: 160"
    log = "".join(prefill(1, tags=f"PP{stage} TP0") for stage in (1, 0))
    log += "".join(line(2, retraction, f"PP{stage} TP{rank}") for stage in (0, 1) for rank in (1, 0))
    assert logs.counted_from_log(read(tmp_path, log)) == [120, 20, 2]


def test_pd_queues_and_speculation_are_read(tmp_path):
    more = "accept len: 2.50, accept rate: 0.60, pre-allocated usage: 0.01, "
    more += "#prealloc-req: 5, #transfer-req: 3, #retracted-req: 1, "
    fleet = read(tmp_path, decode(1, queue=2, more=more))
    row = fleet.frame().iloc[0]
    assert (row.disagg_decode_prealloc_queue_reqs, row.disagg_decode_transfer_queue_reqs) == (5, 3)
    assert (row.num_waiting_reqs, row.spec_accept_length, row.spec_accept_rate) == (11, 2.5, 0.6)
    for key in ("#bootstrap-req", "#prealloc-req"):
        row = read(tmp_path, prefill(1, more=f", {key}: 4, #inflight-req: 2")).frame().iloc[0]
        assert (row.disagg_prefill_bootstrap_queue_reqs, row.disagg_prefill_inflight_queue_reqs) == (4, 2)


def test_failed_requests_are_a_finding(tmp_path):
    fleet = read(tmp_path, launch(0) + busy(2, 60) + "".join(logs.answer(t, 500) for t in range(30, 60)))
    assert serious(fleet) == ["requests-fail"]
    assert (summary(fleet)["totals"]["requests"], summary(fleet)["totals"]["failed"]) == (88, 30)


def test_a_restart_shows_what_was_changed(tmp_path):
    fleet = read(tmp_path, launch(0) + busy(2, 30) + launch(40, slots=2) + busy(42, 50, running=2))
    assert events(fleet)[:2] == [
        ("start", "Started"),
        (
            "restart",
            "Restarted with max_running_requests 8 → 2 (its log had broken off 11 s earlier, with "
            "no shutdown)",
        ),
    ]
    assert summary(fleet)["targets"][0]["settings"]["tp_size"] == 1


def test_a_queue_that_drains_before_the_log_falls_quiet_has_cleared(tmp_path):
    log = OVERLOAD + decode(120) + launch(200).replace("10:03:21", "10:03:40") + busy(221, 230)
    endings = [(found["rule"], found["ending"]) for found in summary(read(tmp_path, log))["findings"]]
    assert endings == [("slots-full", "cleared"), ("starting", "cleared")]


OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"


def test_a_crash_lasts_until_the_server_is_launched_again(tmp_path):
    log = launch(0) + busy(2, 30) + logs.exception(30, OUT_OF_MEMORY) + launch(300) + busy(302, 320)
    (found,) = (found for found in summary(read(tmp_path, log))["findings"] if found["severity"] != "info")
    assert (found["since"], found["until"]) == ("2026-01-05T10:00:30Z", "2026-01-05T10:05:01Z")
    assert (found["rule"], found["ending"]) == ("unreachable", "restarted")


def test_a_prompt_that_quotes_log_lines_is_not_taken_for_them(tmp_path):
    quoted = (prefill(5, queue=99) + logs.exception(5, OUT_OF_MEMORY) + launch(5, slots=1)).replace(
        "\n", "\\n"
    )
    log = launch(0) + busy(2, 10)
    assert summary(read(tmp_path, log + line(5, f"Receive: obj=Req(text='{quoted}', rid='r')"))) == summary(
        read(tmp_path, log)
    )


def test_cut_and_garbled_lines_are_counted_and_the_rest_is_read(tmp_path):
    bad = [prefill(3)[:70] + "\n", prefill(3).replace("-01-", "-13-"), prefill(3).replace(": 100", ": ")]
    report = summary(read(tmp_path, "".join(bad) + busy(2, 12)))
    assert report["totals"]["prompt_tokens"] == 1200
    assert "left out: 3." in report["targets"][0]["detail"]


@pytest.mark.parametrize("text", ["", "Some notes.\nNothing of a server.\n", "\0" * 999])
def test_a_file_with_no_line_of_sglang_is_refused(text, tmp_path):
    with pytest.raises(sglscope.InputError, match=r"has no line of SGLang\. Looked for: 'Prefill batch'"):
        read(tmp_path, text)


def test_a_long_log_has_longer_steps_with_the_same_totals_and_finds_a_short_incident(tmp_path):
    fleet = read(tmp_path, launch(0) + busy(2, 4000) + busy(4000, 4045, 8, 30) + busy(4045, 8000))
    report = summary(fleet)
    assert "one point in 5 s" in report["targets"][0]["detail"]
    assert (report["totals"]["prompt_tokens"], report["totals"]["peak_waiting"]) == (7998 * 120, 30)
    assert serious(fleet) == ["slots-full"]


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 30), st.binary(max_size=12)), max_size=12))
def test_no_damage_stops_the_reading(tmp_path_factory, edits):
    log = bytearray((launch(0) + busy(2, 6) + logs.exception(6, OUT_OF_MEMORY) + busy(20, 30)).encode())
    for place, length, data in edits:
        log[10 + place : 10 + place + length] = data
    assert summary(read(tmp_path_factory.mktemp("log"), bytes(log)))["totals"]["prompt_tokens"] >= 120


POLLS = "".join(
    line(t, 'INFO:     10.0.0.9:4100 - "GET /metrics HTTP/1.1" 200 OK') for t in range(40, 200, 10)
)
UNHEALTHY = "Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."


@pytest.mark.parametrize("ending", [decode(30, queue=30), line(50, UNHEALTHY) + line(70, UNHEALTHY)])
def test_a_log_that_ends_in_a_hang_says_so(ending, tmp_path):
    report = summary(read(tmp_path, launch(0) + busy(2, 30) + ending + POLLS))
    assert [(found["rule"], found["until"]) for found in report["findings"]] == [("rank-silent", None)]
    assert (report["verdict"]["state"], report["to"]) == ("failing", "2026-01-05T10:03:11Z")


def test_a_range_has_its_own_totals_and_nothing_from_after_it(tmp_path):
    report = summary(read(tmp_path, OVERLOAD, start="10:00:43", end="10:01:05"))
    assert (report["totals"]["requests"], report["totals"]["prompt_tokens"]) == (22, 22 * 120)
    assert report["findings"] == []
