"""The drills: incidents and healthy look-alikes, and the servers on which they are staged.

Every step of the model is made to take 20 ms longer, with SGLang's own /slow_down. A step then costs about
the same at any batch size, as on a GPU, and a busy test machine changes little. Two ranks of eight slots
finish about 15 of the usual requests a second.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.drills.client import Load, steady

STEP_S = 0.02
USUAL = steady(5)


@dataclass(frozen=True)
class Drill:
    name: str
    load: Load | Callable  # A function is given the recording and the store so far.
    causes: tuple[str, ...] = ()  # The rules that name its cause. A healthy drill has none.
    seconds: float = 35
    begin: Callable | None = None  # This and the next are given the Stage.
    end: Callable | None = None


@dataclass(frozen=True)
class Session:
    """One launch of SGLang, with the drills that run on it one after the other."""

    name: str
    drills: tuple[Drill, ...]
    flags: tuple[str, ...] = ()
    env: dict = field(default_factory=dict)
    usual: Load = USUAL  # It comes before each incident.
    listeners: int = 1


def command(route, **body):
    return lambda stage: stage.command(route, **body)


def tell_scheduler(number):
    return lambda stage: stage.signal(1, number)


def _fake_transfer(rng):
    # SGLang takes this host as a mark that there is no prefill server, and connects to nothing.
    return {"bootstrap_host": "2.2.2.2", "bootstrap_room": rng.randrange(1 << 60)}


def _mode(name, *flags, load=USUAL, begin=None, **options):
    drills = (Drill(name, load, seconds=15, begin=begin), Drill(f"{name}-idle", steady(0), seconds=15))
    return Session(name, drills, flags, **options)


SESSIONS = (
    Session(
        "main",
        (
            Drill("idle", steady(0), seconds=15),
            Drill("light", USUAL, seconds=25),
            Drill("near-capacity", steady(12)),
            Drill("bursts", Load(lambda t: 45 if t % 11 < 1 else 2)),
            Drill("long-prompts", steady(0.8, prompt=(1200, 1800)), seconds=25),
            Drill(
                "pause",
                steady(1),
                seconds=25,
                begin=command("/pause_generation", mode="in_place"),
                end=command("/continue_generation"),
            ),
            Drill(
                "released-memory",
                steady(0),
                seconds=15,
                begin=command("/release_memory_occupation"),
                end=command("/resume_memory_occupation"),
            ),
            Drill("failing-requests", steady(5, prompt=(4200, 4300)), ("requests-fail",)),
            Drill("pinned-rank", steady(11, extra=lambda _: {"routed_dp_rank": 0}), ("imbalance",)),
            Drill("clients-give-up", steady(2, output=(300, 400), patience_s=4), ("clients-give-up",)),
            Drill(
                "slowed-steps",
                steady(3),
                ("slow-steps",),
                begin=command("/slow_down", forward_sleep_time=6 * STEP_S),
                end=command("/slow_down", forward_sleep_time=STEP_S),
            ),
            Drill(
                "held-scheduler",
                USUAL,
                ("rank-silent",),
                begin=tell_scheduler(signal.SIGSTOP),
                end=tell_scheduler(signal.SIGCONT),
            ),
            Drill("ramp", Load(lambda t: 10 + t / 5), ("slots-full",), seconds=65),
            Drill(
                "killed-scheduler",
                USUAL,
                ("rank-silent", "unreachable"),
                begin=tell_scheduler(signal.SIGKILL),
            ),
        ),
    ),
    Session(
        "slots",
        (Drill("full-slots", steady(32, output=(3, 8)), ("slots-full",)),),
        ("--max-running-requests", "2"),
        usual=steady(5, output=(3, 8)),
    ),
    Session(
        "pool",
        (Drill("full-pool", steady(3, prompt=(200, 300), output=(100, 160)), ("kv-exhausted",)),),
        ("--max-total-tokens", "1536", "--max-running-requests", "16"),
    ),
    Session("queue", (Drill("full-queue", steady(24), ("slots-full",)),), ("--max-queued-requests", "6")),
    _mode("rust", env={"SGLANG_RUST_SERVER": "1"}, listeners=2),
    _mode("tensor-parallel", "--dp-size", "1", "--tp-size", "2", load=steady(3)),
    _mode(
        "pipeline-parallel",
        *("--dp-size", "1", "--pp-size", "2", "--enable-streaming-session"),
        *("--json-model-override-args", '{"num_hidden_layers":2}'),
        load=steady(1.5),
        begin=lambda stage: stage.fill_session(),
    ),
    _mode(
        "pd-decode",
        *("--dp-size", "1", "--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"),
        *("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # The default needs CUDA.
        load=steady(2, extra=_fake_transfer),
    ),
    _mode(
        "zmq-snapshots", "--load-balance-method", "total_tokens", env={"SGLANG_LOAD_SNAPSHOT_USE_ZMQ": "1"}
    ),
)
