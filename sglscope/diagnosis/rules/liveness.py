"""Rules on whether a server and its ranks are there at all."""

from math import inf, isnan, nextafter

import numpy as np

from sglscope.collectors.protocol.releases import polls_wait_for_schedulers
from sglscope.common import limits
from sglscope.common.words import counted, duration, subject
from sglscope.diagnosis.observation import Observation, onset
from sglscope.diagnosis.rule import Firing, Needs, Verdict
from sglscope.model.catalog import LOADS
from sglscope.model.samples import with_keys
from sglscope.storage.history import validity_s

_TOGETHER_S = 2.0  # a busy rank publishes only every 15 steps, so ranks that stop as one differ a little


def unreachable(server: Observation) -> Verdict:
    info = server.info
    if info.last_reply is None and not info.failed_polls:
        return Needs("a first reply")
    # With no reply to go by, one failure is all that a short look may ever see.
    if info.last_reply is not None and info.failed_polls < server.thresholds.failed_polls:
        return None
    since = info.last_reply or server.now - max(server.watched_s, 0)
    what = {"unauthorized": "has refused our requests", "bad-reply": "has sent no usable reply"}.get(
        info.state, "has not answered"
    )
    span = f"for {duration(server.now - since)}" if info.last_reply else "since we began to watch"
    message = f"{server.name} {what} {span} ({counted(info.failed_polls, 'poll')})."
    remedy = info.detail or "Check the process, the address and the key."
    if info.state == "timeout" and "port is open" in remedy and polls_wait_for_schedulers(info.version):
        message += (
            " Its port is open but polls time out, which up to SGLang 0.5.12 suggests a hung scheduler."
        )
        remedy = _restart_remedy(server)
    return Firing("critical", (), since, message, remedy)


def rank_missing(server: Observation) -> Verdict:
    absent = [rank for rank, state in server.states.items() if state == "missing"]
    ranks = tuple(sorted([*absent, *_never_seen(server)]))
    if not ranks:
        return None
    wanted = server.thresholds.missing_replies
    start = server.now - (wanted + 1) * validity_s(server.history, LOADS)
    # A failed poll lacks every rank too, so only the replies since the last one count.
    for event in server.history.events(start, nextafter(server.now, inf)):
        if event.target == server.name and event.kind in ("recovery", "restart"):
            start = event.time
    replies = server.history.series(
        server.name, ("num_running_reqs", "max_total_num_tokens"), start, nextafter(server.now, inf)
    )
    if len(replies) < wanted:
        return Needs(f"{wanted} replies in a row")
    running, capacity = np.isnan(with_keys(replies, ranks))
    lacking = dict(zip(ranks, (running & capacity).T, strict=True))
    if not (missing := tuple(rank for rank in ranks if lacking[rank][-wanted:].all())):
        return None
    since = min(onset(replies.times, lacking[rank]) for rank in missing)
    return Firing(
        "critical",
        missing,
        since,
        f"{subject(server.name, missing, 'is', 'are')} missing from the server's replies, which list "
        f"{len(server.states) - len(absent)} of {counted(len({*server.states, *ranks}), 'rank')}.",
        "Check the scheduler process of each missing rank, and the node that it runs on.",
    )


def _never_seen(server: Observation) -> set[int]:
    """Ranks that were gone before we came. A listener of the Rust frontend rightly reports only its own."""
    size = server.info.settings.get("dp_size")
    if not isinstance(size, int) or len(server.states) == 1 or server.info.state != "up":
        return set()
    return set(range(min(size, limits.RANKS_PER_TARGET))) - server.states.keys()


def rank_silent(server: Observation) -> Verdict:
    sample = server.sample
    ages = sample["heartbeat_age_s"]
    columns = [column for column, state in enumerate(server.states.values()) if state == "silent"]
    if not columns:
        pairs = zip(server.states.values(), ages.tolist(), strict=True)
        in_doubt = any(isnan(age) for state, age in pairs if state == "ok")
        return Needs("a few seconds of rank timestamps (SGLang 0.5.16)") if in_doubt else None

    ranks = tuple(sample.keys[column] for column in columns)
    age, spread = float(ages[columns].max()), float(np.ptp(ages[columns]))
    held = (sample["num_running_reqs"] + sample["num_waiting_reqs"])[columns].sum()
    together = spread <= max(_TOGETHER_S, server.history.origin.interval_s)
    message = (
        f"{subject(server.name, ranks, 'has', 'have')} been silent for "
        f"{'' if together else 'up to '}{duration(age)}, holding {counted(held, 'request')}."
    )
    if len(ranks) > 1:
        first = ranks[int(ages[columns].argmax())]
        message += (
            " They froze together, so the culprit is unknown." if together else f" Rank {first} froze first."
        )
    critical = age >= server.thresholds.silent_critical_s
    return Firing(
        "critical" if critical else "warning", ranks, sample.time - age, message, _restart_remedy(server)
    )


def _restart_remedy(server: Observation) -> str:
    remedy = "Drain and restart the server, unless it was paused on purpose: a pause looks like a hang."
    watchdog = server.flag("soft_watchdog_timeout")
    return f"{remedy} With {watchdog}, SGLang logs where a scheduler is stuck." if watchdog else remedy
