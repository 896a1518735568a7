import random
import tracemalloc
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone

import pytest

from sglscope.deprecations.table import ROUTES
from sglscope.sglang.logs.extractors import Call, LogDecoder
from sglscope.sglang.logs.reader import MAX_LINE_BYTES
from tests.collectors.logs.log_forms import BAR, FORMS, STAMP, access, docker, nginx
from tests.support.recordings import ROUTER, SERVERS, Recording

MOMENT = datetime(2026, 12, 25, 4, 12, 24, tzinfo=UTC).timestamp()
TOKYO = timezone(timedelta(hours=9))
RECORDING = Recording("0.5.20")
LOG = RECORDING.bytes("server.log").decode()


def decode(*chunks, zone=UTC):
    decoder = LogDecoder(ROUTES, zone)
    chunks = [chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks]
    return [call for chunk in chunks for call in decoder.feed(chunk)] + decoder.finish(), decoder


def calls_in(log, zone=UTC):
    return decode(log, zone=zone)[0]


def count(calls):
    return Counter((call.caller, call.route) for call in calls)


def calls_made(recording):
    made = recording.facts["legacy_calls"]
    return Counter({(caller, route): n for caller in made for route, n in made[caller].items()})


def outcome(chunks):
    calls, decoder = decode(*chunks)
    return calls, decoder.first_time, decoder.last_time, decoder.warnings, decoder.buffer.overlong_lines


def cut_up(data, rng, sizes):
    start = 0
    while start < len(data):
        size = rng.choice(sizes)
        yield data[start : start + size]
        start += size


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recorded_log_gives_the_calls_that_were_made(recording):
    expected, poller = calls_made(recording), recording.facts["poller"]
    if poller["path"] in ROUTES:
        expected[poller["source"], poller["path"]] = poller["answered"]
    assert count(calls_in(recording.bytes("server.log"))) == expected


def test_a_worker_behind_a_router_shows_forwarded_callers_too():
    assert count(calls_in(ROUTER.bytes("worker-0.5.12.log"))) == {
        ("127.0.0.1", "/get_load"): 4,
        ("192.0.2.7", "/get_load"): 1,
        ("127.0.0.2", "/get_load"): 1,
    }


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_counts(form):
    calls, decoder = decode(FORMS[form](LOG))
    assert count(calls) == calls_made(RECORDING)
    if "nginx" not in form:
        assert decoder.warnings == Counter(call.route for call in calls)


@pytest.mark.parametrize("form", FORMS)
def test_a_call_on_the_only_line_counts_when_fed_byte_by_byte(form):
    data = FORMS[form](access())
    calls, _ = decode(*(data[index : index + 1] for index in range(len(data))))
    assert count(calls) == {("10.0.0.9", "/get_load"): 1}


@pytest.mark.parametrize("form", FORMS)
def test_chunk_boundaries_change_nothing(form):
    data = FORMS[form](LOG)
    assert outcome(cut_up(data, random.Random(form), [1, 2, 3, 17, 100, 4096])) == outcome([data])


@pytest.mark.parametrize("seed", range(10))
def test_chunk_boundaries_change_nothing_in_a_mangled_log(seed):
    rng = random.Random(seed)
    parts = [form(access(clock=f"04:12:{rng.randrange(60):02}")) for form in FORMS.values()]
    parts += [b"x" * (MAX_LINE_BYTES - rng.randrange(200)), rng.randbytes(2000), BAR.encode() * 4000]
    data = b"start\n" + b"".join(
        part[: rng.choice([None, None, 70])] for part in rng.sample(parts, len(parts))
    )
    whole = outcome([data])
    assert whole[0]
    assert outcome(cut_up(data, rng, [1, 50, 5000, 100_000])) == whole


def test_a_call_has_its_time_caller_route_and_status():
    assert calls_in(access(status="404 Not Found")) == [
        Call(MOMENT, "10.0.0.9", "/get_load", 404, None, False)
    ]


@pytest.mark.parametrize(("agent", "expected"), [("curl/8.5.0", "curl/8.5.0"), ("-", None), ("é", "é")])
def test_nginx_adds_the_user_agent(agent, expected):
    assert calls_in(nginx(agent=agent), TOKYO) == [
        Call(MOMENT, "10.0.0.9", "/get_load", 200, expected, False)
    ]


@pytest.mark.parametrize("form", [access, nginx])
@pytest.mark.parametrize(
    ("logged", "caller"),
    [
        ("2001:db8::1", "2001:db8::1"),
        ("[::1]", "::1"),
        ("::ffff:10.0.0.9", "10.0.0.9"),
        ("lb.local", "lb.local"),
    ],
)
def test_addresses(form, logged, caller):
    assert [call.caller for call in calls_in(form(caller=logged))] == [caller]


def test_a_caller_on_a_unix_socket_has_no_address():
    assert count(calls_in('INFO:      - "GET /get_load HTTP/1.1" 200 OK')) == {("unknown", "/get_load"): 1}


@pytest.mark.parametrize(
    ("query", "own"),
    [("?source=sglscope", True), ("?a=1&source=sglscope", True), ("?resource=sglscope", False), ("", False)],
)
def test_our_own_calls_are_marked(query, own):
    assert [call.own for call in calls_in(docker(access(f"/get_load{query}")))] == [own]


def test_a_time_without_a_zone_is_in_the_given_one():
    assert calls_in(access(), TOKYO)[0].time == MOMENT - 9 * 3600


def test_the_default_zone_is_the_local_one():
    assert calls_in(access(), None)[0].time == datetime(2026, 12, 25, 4, 12, 24).timestamp()


@pytest.mark.parametrize(
    "form", ["Docker", "Docker with a terminal", "CRI", "CRI in pieces", "kubectl", "journald with ISO times"]
)
def test_a_wrapper_that_knows_its_zone_wins(form):
    assert int(calls_in(FORMS[form](access(clock="23:00:00")), TOKYO)[0].time) == MOMENT


@pytest.mark.parametrize("line", [access()[22:], access(clock="25:61:00")])
def test_a_call_without_a_valid_time_still_counts(line):
    assert [call.time for call in calls_in(line)] == [None]


def test_the_span_covers_access_lines_of_every_route():
    times = [("/generate", "04:12:24"), ("/get_load", "04:12:30"), ("/generate", "04:12:44")]
    _, decoder = decode(*(access(path, clock=clock) for path, clock in times), "[2026-12-25 09:00:00] Bye\n")
    assert (decoder.first_time, decoder.last_time) == (MOMENT, MOMENT + 20)


def test_warnings_alone_are_no_calls_and_no_access_lines():
    calls, decoder = decode("".join(line for line in LOG.splitlines(True) if " HTTP/" not in line))
    assert (calls, decoder.saw_access_line, decoder.first_time) == ([], False, None)
    assert decoder.warnings["/get_load"] == 15


@pytest.mark.parametrize(
    "line",
    [
        access("/get_loads"),
        access("/get_load_x"),
        access("/get_load.php"),
        access("/get_load/x"),
        access("/v1/loads?was=/get_load"),
        access("/api/get_load", status="404 Not Found"),
        nginx("/forget_load"),
        nginx("/", referer="http://gpu-a/get_load"),
        nginx("/", agent=nginx().strip().replace('"', "\\x22")),
        nginx("/", agent=access().strip()),
    ],
)
def test_other_requests_are_access_lines_but_no_calls(line):
    calls, decoder = decode(line)
    assert (calls, decoder.saw_access_line) == ([], True)


@pytest.mark.parametrize("form", ["plain", "Docker in pieces", "CRI in pieces", "compose"])
@pytest.mark.parametrize("lookalike", [access(), nginx(), "Endpoint '/get_load' is deprecated"])
@pytest.mark.parametrize(
    "message",
    [
        "[2026-12-25 04:12:24] Receive: obj=GenerateReqInput(text={!r})\n",
        "[2026-12-25 04:12:24 DP0] The prompt was {}\n",
    ],
)
def test_a_lookalike_in_a_logged_prompt_is_nothing(form, lookalike, message):
    calls, decoder = decode(FORMS[form](message.format(lookalike)))
    assert (calls, decoder.saw_access_line, decoder.warnings) == ([], False, {})


def test_a_redirect_and_its_follow_up_are_one_call():
    calls = calls_in(access("/get_load/", status="307 Temporary Redirect") + access())
    assert [call.status for call in calls] == [200]


def test_a_trailing_slash_that_is_no_longer_redirected_is_a_call():
    assert [call.status for call in calls_in(access("/get_load/", status="404 Not Found"))] == [404]


def test_a_server_with_a_root_path_logs_it():
    assert [call.route for call in calls_in(access("/llm/get_load"))] == ["/get_load"]


def test_routes_of_the_users_own():
    log = access("/v1/old.api") + access("/v1/oldxapi") + access()
    assert [call.route for call in LogDecoder(["/v1/old.api"]).feed(log.encode())] == ["/v1/old.api"]


def test_the_release_is_known_only_if_the_log_names_it():
    assert decode(LOG)[1].release is None
    assert decode("SGLang version 0.5.6.post2\n", LOG)[1].release == "0.5.6.post2"


def test_an_endless_progress_bar_hides_no_call():
    calls, decoder = decode(BAR * 20_000 + access())
    assert (len(calls), decoder.buffer.overlong_lines) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunk", "repeats", "end"),
    [
        (b"x" * 1_000_000, 100, b"\n"),
        (f"{STAMP} stdout P {'x' * 16_384}\n".encode(), 1000, f"{STAMP} stdout F x\n".encode()),
    ],
    ids=["line", "CRI pieces"],
)
def test_a_huge_line_is_dropped_in_little_memory(chunk, repeats, end):
    tracemalloc.start()
    try:
        calls, decoder = decode(*[chunk] * repeats, end, access())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(calls), decoder.buffer.overlong_lines) == (1, 1)
    assert peak < 10 * MAX_LINE_BYTES
