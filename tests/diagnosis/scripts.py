"""Servers whose replies are scripted second by second, and go through the real decoders."""

import json
from datetime import UTC, datetime

from sglscope.model.records import CannotTell, Finding
from sglscope.simulation.exchange import Exchange
from sglscope.storage.findings import findings_between
from tests.support.playing import played

START = 1_767_225_600.0
CAPACITY = 100_000
SETTINGS = {
    "served_model_name": "llama",
    "load_balance_method": "round_robin",
    "mem_fraction_static": 0.8,
    "kv_cache_dtype": "auto",
    "max_running_requests": 32,
    "max_queued_requests": None,
    "schedule_conservativeness": 1.0,
    "enable_hierarchical_cache": False,
    "soft_watchdog_timeout": None,
}
REFUSED, TIMEOUT = "refused", "timeout"


def rank(t, running=4, waiting=0, usage=0.3, prompt=1000, worked_s=None, without=(), **fields):
    """A rank's record at second `t`. Its counters stand where they did at `worked_s`."""
    work = 100 + (t if worked_s is None else min(t, worked_s))
    used = round(usage * CAPACITY)
    record = {
        "timestamp": START + t,
        "num_running_reqs": running,
        "num_waiting_reqs": waiting,
        "num_used_tokens": used,
        "num_total_tokens": used + waiting * prompt,
        "num_waiting_uncached_tokens": waiting * prompt,
        "max_total_num_tokens": CAPACITY,
        "max_running_requests": 32,
        "token_usage": usage,
        "total_prefill_uncached_tokens": round(2000 * work),
        "total_prefill_busy_us": round(200_000 * work),
        "decode_moments": [40 * work, 160 * work, 800_000 * work, 640 * work, 3e6 * work, 160 * work],
        **fields,
    }
    return {name: value for name, value in record.items() if name not in without}


def stages(mode, **depths):
    return {"mode": mode, **{f"{mode}_{stage}_queue_reqs": depth for stage, depth in depths.items()}}


def script(ranks_at, seconds, name="a", every_s=1.0, version="1.0.1", metrics_at=None, **settings):
    """`ranks_at(t)` gives a list of records (None leaves a rank out), or REFUSED or TIMEOUT."""
    info = {**SETTINGS, "version": version, "enable_metrics": metrics_at is not None, **settings}
    exchanges = [Exchange(START, name, "server_info", json.dumps(info).encode())]
    for step in range(int(seconds / every_s) + 1):
        t = step * every_s
        records = ranks_at(t)
        if records in (REFUSED, TIMEOUT):
            exchanges.append(Exchange(START + t, name, "timeout" if records == TIMEOUT else "loads", None))
            continue
        reply = {
            "timestamp": datetime.fromtimestamp(START + t, UTC).isoformat(),
            "version": version,
            "loads": [{"dp_rank": number, **record} for number, record in enumerate(records) if record],
        }
        exchanges.append(Exchange(START + t, name, "loads", json.dumps(reply).encode()))
        if metrics_at and t % 10 == 0:
            exchanges.append(Exchange(START + t, name, "metrics", f"{metrics_at(t)}\n".encode()))
    return exchanges


def watch(*scripts, **settings):
    exchanges = sorted((exchange for script in scripts for exchange in script), key=lambda e: e.time)
    return played(exchanges, **settings).store


def active(store):
    return [(found.rule, found.dp_ranks) for found in store.table(Finding)]


def ever(store):
    return [(found.rule, found.dp_ranks) for found in findings_between(store)]


def only(store):
    (finding,) = findings_between(store)
    return finding


def needs(store, target="a"):
    return {row.rule: row.needs for row in store.table(CannotTell, target)}


def log(store, rule, start=START):
    """A rule's events: the second, the kind, the severity and the ranks."""
    return [
        (event.time - start, event.kind, event.finding.severity, event.dp_ranks)
        for event in store.events()
        if event.finding and event.finding.rule == rule
    ]
