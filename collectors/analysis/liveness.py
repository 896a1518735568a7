"""Rules on whether a server and its ranks are there at all."""

from math import inf, isnan, nextafter

import numpy as np

from sglscope.collectors import limits
from sglscope.collectors.analysis.figures import onset
from sglscope.collectors.analysis.scene import Scene
from sglscope.collectors.analysis.verdicts import Firing, Needs, Verdict
from sglscope.collectors.analysis.wording import subject
from sglscope.collectors.protocol.flags import polls_wait_for_schedulers
from sglscope.collectors.series.catalog import LOADS
from sglscope.collectors.series.history import validity_s
from sglscope.collectors.series.samples import with_keys
from sglscope.collectors.words import counted, duration

_TOGETHER_S = 2.0  # a busy rank publishes only every 15 steps, so ranks that stop as one differ a little


def unreachable(scene: Scene) -> Verdict:
    info = scene.info
    if info.last_reply is None and not info.failed_polls:
        return Needs("a first reply")
    # With no reply to go by, one failure is all that a short look may ever see.
    if info.last_reply is not None and info.failed_polls < scene.thresholds.failed_polls:
        return None
    since = info.last_reply or scene.now - max(scene.watched_s, 0)
    what = {"unauthorized": "has refused our requests", "bad-reply": "has sent no usable reply"}.get(
        info.state, "has not answered"
    )
    span = f"for {duration(scene.now - since)}" if info.last_reply else "since we began to watch"
    message = f"{scene.name} {what} {span} ({counted(info.failed_polls, 'poll')})."
    remedy = info.detail or "Check the process, the address and the key."
    if info.state == "timeout" and "port is open" in remedy and polls_wait_for_schedulers(info.version):
        message += (
            " Its port is open but polls time out, which up to SGLang 0.5.12 suggests a hung scheduler."
        )
        remedy = _restart_remedy(scene)
    return Firing("critical", (), since, message, remedy)


def rank_missing(scene: Scene) -> Verdict:
    absent = [rank for rank, state in scene.states.items() if state == "missing"]
    ranks = tuple(sorted([*absent, *_never_seen(scene)]))
    if not ranks:
        return None
    wanted = scene.thresholds.missing_replies
    start = scene.now - (wanted + 1) * validity_s(scene.history, LOADS)
    # A failed poll lacks every rank too, so only the replies since the last one count.
    for event in scene.history.events(start, nextafter(scene.now, inf)):
        if event.target == scene.name and event.kind in ("recovery", "restart"):
            start = event.time
    replies = scene.history.series(
        scene.name, ("num_running_reqs", "max_total_num_tokens"), start, nextafter(scene.now, inf)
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
        f"{subject(scene.name, missing, 'is', 'are')} missing from the server's replies, which list "
        f"{len(scene.states) - len(absent)} of {counted(len({*scene.states, *ranks}), 'rank')}.",
        "Check the scheduler process of each missing rank, and the node that it runs on.",
    )


def _never_seen(scene: Scene) -> set[int]:
    """Ranks that were gone before we came. A listener of the Rust frontend rightly reports only its own."""
    size = scene.info.settings.get("dp_size")
    if not isinstance(size, int) or len(scene.states) == 1 or scene.info.state != "up":
        return set()
    return set(range(min(size, limits.RANKS_PER_TARGET))) - scene.states.keys()


def rank_silent(scene: Scene) -> Verdict:
    sample = scene.sample
    ages = sample["heartbeat_age_s"]
    columns = [column for column, state in enumerate(scene.states.values()) if state == "silent"]
    if not columns:
        pairs = zip(scene.states.values(), ages.tolist(), strict=True)
        in_doubt = any(isnan(age) for state, age in pairs if state == "ok")
        return Needs("a few seconds of rank timestamps (SGLang 0.5.16)") if in_doubt else None

    ranks = tuple(sample.keys[column] for column in columns)
    age, spread = float(ages[columns].max()), float(np.ptp(ages[columns]))
    held = (sample["num_running_reqs"] + sample["num_waiting_reqs"])[columns].sum()
    together = spread <= max(_TOGETHER_S, scene.history.origin.interval_s)
    message = (
        f"{subject(scene.name, ranks, 'has', 'have')} been silent for "
        f"{'' if together else 'up to '}{duration(age)}, holding {counted(held, 'request')}."
    )
    if len(ranks) > 1:
        first = ranks[int(ages[columns].argmax())]
        message += (
            " They froze together, so the culprit is unknown." if together else f" Rank {first} froze first."
        )
    critical = age >= scene.thresholds.silent_critical_s
    return Firing(
        "critical" if critical else "warning", ranks, sample.time - age, message, _restart_remedy(scene)
    )


def _restart_remedy(scene: Scene) -> str:
    remedy = "Drain and restart the server, unless it was paused on purpose: a pause looks like a hang."
    watchdog = scene.flag("soft_watchdog_timeout")
    return f"{remedy} With {watchdog}, SGLang logs where a scheduler is stuck." if watchdog else remedy
