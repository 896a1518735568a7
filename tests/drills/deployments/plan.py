"""The drills on whole deployments: real SGLang behind a real router, and what is done to them."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from tests.drills.client import Load, steady

USUAL = steady(3, output=(10, 24), patience_s=30)
# SGLang answers this with a 500, which smg retries and holds against the worker's circuit breaker.
_POISON = steady(12, stream=False, extra=lambda _: {"session_params": {"unknown": 1}})


@dataclass(frozen=True)
class Drill:
    name: str
    act: Callable | None = None  # It is given the Stage, and runs while the load goes on.
    causes: tuple[str, ...] = ()  # The rules that name its cause. A drill that hurts no one has none.
    at_fault: str | None = None  # The server that the cause has to be about.
    load: Load = USUAL
    seconds: float = 30  # The load lasts at least so long.
    mend: Callable | None = None
    may_warn: bool = False  # Whether a warning is right although no one is hurt.
    is_counted: bool = True  # Nothing can count the requests that find no router.


@dataclass(frozen=True)
class Session:
    name: str
    servers: tuple[str, ...]
    drills: tuple[Drill, ...]
    router_flags: tuple[str, ...] | None = ()  # None means that there is no router.


async def _restart_in_place(stage):
    await stage.stop("b")
    await stage.start("b")


async def _roll(stage):
    for name in ("a", "b"):
        await stage.leave(name)
        await stage.stop(name)
        await stage.start(name, "--chunked-prefill-size", "256")
        await stage.join(name)


async def _hold_decode(stage):
    await stage.signal_scheduler("decode", signal.SIGSTOP)
    await stage.wait(46)
    await stage.signal_scheduler("decode", signal.SIGCONT)


SESSIONS = (
    Session(
        "replicas",
        ("a", "b"),
        (
            Drill("healthy-replicas", seconds=15),
            Drill("router-overloaded", None, ("router-overloaded",), load=steady(30), seconds=25),
            Drill(
                "breakers-open",
                lambda stage: stage.offer(_POISON, 2),
                ("breakers-open",),
                mend=lambda stage: stage.until_served(),
            ),
            Drill(
                "one-restarted", _restart_in_place, may_warn=True, mend=lambda stage: stage.until_used("b")
            ),
            Drill("rolling-restart", _roll),
            Drill(
                "router-killed",
                lambda stage: stage.kill("router"),
                ("router-down",),
                seconds=20,
                is_counted=False,
            ),
        ),
        (
            *("--policy", "round_robin", "--max-concurrent-requests", "10", "--queue-size", "2"),
            # These two only shorten the waits between drills. By default they are 60 and 60 seconds.
            *("--cb-timeout-duration-secs", "30", "--health-check-interval-secs", "20"),
        ),
    ),
    Session(
        "prefill-decode",
        ("prefill", "decode"),
        (
            Drill("healthy-pair", seconds=20),
            Drill(
                "decode-left",
                lambda stage: stage.leave("decode"),
                ("no-replica",),
                seconds=25,
                mend=lambda stage: stage.join("decode"),
            ),
            Drill(
                "decode-held",
                _hold_decode,
                ("rank-silent",),
                "decode",
                load=steady(1, output=(10, 24), patience_s=30),
                seconds=60,
                mend=lambda stage: stage.until_served(),
            ),
            Drill("prefill-killed", lambda stage: stage.kill("prefill"), ("unreachable",), "prefill"),
        ),
    ),
    Session("two-nodes", ("node-0", "node-1"), (Drill("healthy-nodes", seconds=25),), router_flags=None),
)
