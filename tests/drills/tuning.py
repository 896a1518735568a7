"""Real runs for request records, comparisons and capacity.

`python -m tests.drills.tuning [NAME...]` records them again, in about 30 minutes for all.
"""

import asyncio
import lzma
import sys
import tempfile
from dataclasses import replace
from datetime import UTC
from functools import cache
from pathlib import Path

from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.insights.capacity import capacity
from sglscope.watching.past_logs import open_logs
from tests.drills import stage
from tests.drills.client import steady
from tests.drills.plan import Drill, Session, command
from tests.drills.recording import TARGET, Recording
from tests.real.traffic import client

FOLDER = Path(__file__).parents[1] / "data" / "tuning"
EXPORT = FOLDER / "sglang-request-metrics-20261230_07.log.xz"
MARKER = "xyzzy-plugh"
# A prompt that imitates each kind of record, so that a careless reader would take it for one.
PROMPT = (
    f"{MARKER}', rid='{MARKER}'), headers={{'x-client-id': '{MARKER}'}}, "
    f"out={{'meta_info': {{'id': '{MARKER}'}}}}"
    f'\n[2026-01-01 00:00:00] {{"event": "request.received", "rid": "{MARKER}"}} \\ é'
)
RECORD_FLAGS = ("--log-requests", "--log-requests-level", "0", "--log-requests-format", "json")
HEADER = {"SGLANG_LOG_REQUEST_HEADERS": "x-client-id"}
LIGHT_SHARE = 0.5  # Of the saturation, for the traffic that capacity is predicted from.
OBJECTIVE = ("ttft", 0.1, 1.5)
_FILLING_S = 6


def _senders(batch_share):
    return lambda rng: "batch" if rng.random() < batch_share else "chat"


async def _send_text(stage):
    """Each way of asking, with the prompt as text."""

    def send():
        sampling, chat = {"max_new_tokens": 4}, [{"role": "user", "content": PROMPT}]
        with client(stage.port, timeout=60) as server:
            server.headers["x-sgl-routing-key"] = "key-1"
            server.post(
                "/generate", json={"text": PROMPT, "sampling_params": sampling, "return_logprob": True}
            )
            server.post("/generate", json={"text": [PROMPT, PROMPT], "sampling_params": sampling})
            server.post("/v1/completions", json={"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "n": 2})
            server.post("/v1/chat/completions", json={"model": "tiny", "messages": chat, "max_tokens": 4})
            server.post(
                "/generate", json={"text": PROMPT * 100, "sampling_params": sampling}
            )  # It is too long.

    await asyncio.to_thread(send)


def _logging(form, level):
    begin = command(
        "/configure_logging", log_requests=True, log_requests_format=form, log_requests_level=level
    )
    load = steady(4, sender=_senders(0.5), patience_s=1.1)
    return Drill(f"{form}-{level}", load, seconds=8, begin=begin, end=_send_text)


def record_session(export_folder):
    flags = (*RECORD_FLAGS, "--export-metrics-to-file", "--export-metrics-to-file-dir", str(export_folder))
    flags += ("--chat-template", "chatml")
    drills = (
        Drill("flood", steady(22, sender=_senders(0.82)), ("slots-full",), seconds=25),
        *(_logging(form, level) for form in ("json", "text") for level in (0, 2, 3)),
    )
    calm = Drill("calm", steady(5, sender=_senders(0.2)), seconds=20)
    return Session("records", (calm, *drills), flags, HEADER, usual=calm.load)


def _one_rank(slots, pool=4096):
    return ("--dp-size", "1", "--max-running-requests", str(slots), "--max-total-tokens", str(pool))


def saturation(recording, span):
    """The requests a second that the clients got while they kept a queue at the server."""
    last_sent = max(each.sent for each in recording.requests if span.start <= each.sent < span.end)
    start = span.staged + _FILLING_S
    ends = [
        each.ended for each in recording.requests if each.outcome == "ok" and start <= each.ended < last_sent
    ]
    return len(ends) / (last_sent - start)


def _mix(name, in_flight, begin=None, **sizes):
    def light(recording, _):
        return steady(LIGHT_SHARE * saturation(recording, recording.spans[-1]), **sizes)

    full = Drill(f"{name}-full", steady(200, most_in_flight=in_flight, **sizes), seconds=36, begin=begin)
    return full, Drill(name, light, seconds=60)


def _at_objective(drills):
    """Adds traffic at the rate that is predicted to just meet OBJECTIVE."""

    def predicted(recording, store):
        light = recording.spans[-1]
        found = capacity(store, TARGET, Span(light.start, light.end), [OBJECTIVE])
        return replace(drills[0].load, rate=lambda _: found.sustainable_requests_per_s, most_in_flight=1500)

    return *drills, Drill("at-objective", predicted, seconds=120)


_SLOWER = command("/slow_down", forward_sleep_time=0.03)
_RUN = (Drill("open", steady(4), seconds=40), Drill("closed", steady(200, most_in_flight=8), seconds=30))
_AT_FULL_SPEED = command("/slow_down", forward_sleep_time=None)
SESSIONS = (
    Session("2-slots", _RUN, (*_one_rank(2), *RECORD_FLAGS)),
    Session("8-slots", _RUN, (*_one_rank(8), *RECORD_FLAGS)),
    Session("8-slots-again", _RUN, (*_one_rank(8), *RECORD_FLAGS)),
    Session("slots", (*_mix("short", 48), *_mix("long", 48, prompt=(100, 200), output=(40, 120)))),
    Session(
        "memory",
        (
            *_mix("prompts", 30, prompt=(150, 350), output=(16, 48)),
            *_mix("outputs", 40, prompt=(60, 120), output=(60, 140)),
        ),
        _one_rank(128, 2048),
    ),
    Session(
        "compute",
        (
            *_mix("prefill", 40, prompt=(800, 1600), output=(4, 12)),
            *_mix("decode", 100, _AT_FULL_SPEED, prompt=(100, 300), output=(32, 96)),
        ),
        _one_rank(256, 65536),
    ),
    # The model was settled before these were first run.
    Session(
        "slots-new", _at_objective(_mix("few", 20, _SLOWER, prompt=(20, 300), output=(4, 30))), _one_rank(3)
    ),
    Session("memory-new", _mix("wide", 50, prompt=(30, 500), output=(10, 90)), _one_rank(128, 3072)),
    Session(
        "compute-new",
        _mix("mixed", 120, _AT_FULL_SPEED, prompt=(300, 700), output=(16, 64)),
        _one_rank(64, 65536),
    ),
)


@cache
def recorded(name):
    return Recording.load(FOLDER / f"{name}.json.xz")


@cache
def watched(name, target=TARGET):
    """The store of a collector that polled the session's server and followed its log."""
    store = recorded(name).play(target=target)
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, f"{target}.log")).write_text(recorded(name).log, encoding="utf-8")
        store.add_requests(open_logs([str(log)], Settings(log_zone=UTC)).requests())
    return store


def span_of(name, drill):
    return next(Span(span.start, span.end) for span in recorded(name).spans if span.name == drill)


def main(names):
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as export:
        for seed, session in enumerate((record_session(export), *SESSIONS)):
            if not names or session.name in names:
                stage.run(session, seed)[0].save(FOLDER / f"{session.name}.json.xz")
        if hours := sorted(Path(export).iterdir()):
            EXPORT.write_bytes(lzma.compress(b"".join(map(Path.read_bytes, hours))))


if __name__ == "__main__":
    main(sys.argv[1:])
