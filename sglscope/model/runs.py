"""Defines the parts of what a log shows about one run of a server: its stages, its errors and its end."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal, get_args

from msgspec import Struct

Stage = Literal[
    "arguments", "process-group", "weights", "kv-pool", "graphs", "listening", "warm-up", "serving"
]
STAGES: tuple[Stage, ...] = get_args(Stage)
START_STAGES = STAGES[:-1]
STAGE_NAMES: dict[str, str] = dict(
    zip(
        START_STAGES,
        ("arguments", "process group", "weights", "KV pool", "graphs and kernels", "listening", "warm-up"),
        strict=True,
    )
)


class LogPlace(Struct, frozen=True, gc=False):
    """A line of a log file. The first line is 1."""

    file: str
    line: int


NO_PLACE = LogPlace("", 0)


class RankStack(Struct, frozen=True):
    """Where the main thread of one scheduler stands."""

    process: str  # Such as TP1. It is empty if the stack does not say whose it is.
    where: str
    kind: Literal["collective", "device", "compiler", "idle", "other"]


class Failure(Struct, frozen=True, omit_defaults=True):
    """Why a server failed to start, crashed or hangs. No field can hold a prompt or a key."""

    code: str  # A row of the table of known failures.
    time: float
    log: LogPlace
    stage: Stage | None = None
    process: str = ""
    raised: str = ""  # The type of the exception.
    where: str = ""  # The function, file and line of the code.
    phrase: str = ""  # The words by which the failure was recognised.
    quote: str = ""  # The whole message, if the server could not yet have taken a request.
    numbers: dict[str, str] = {}  # Those that the phrase names, as they were written.
    feature: str = ""  # The optional feature in whose code it was raised.
    was_compiling: bool = False
    dump: str = ""  # The path of a crash dump.
    stacks: tuple[RankStack, ...] = ()
    missing: tuple[str, ...] = ()  # The ranks that logged no stack although others did.

    @property
    def is_of_start(self) -> bool:
        return self.stage in START_STAGES

    @property
    def since(self) -> float:
        """A timeout is logged only at the end of the wait."""
        waited_s = float(self.numbers.get("waited_s", 0)) + float(self.numbers.get("waited_ms", 0)) / 1000
        return self.time - waited_s


class ErrorCount(Struct, frozen=True):
    """The errors that one place has logged while the server went on."""

    where: str  # Empty if the lines do not name their place. They are then told apart by their first words.
    raised: str
    code: str
    log: LogPlace  # The first of them.
    count: int
    last: float
    recent: int  # The most that one process has logged in the last few minutes.
    recent_since: float
    limit: str | None = None  # The limit that the last of them named, if they refuse requests.

    @property
    def failure(self) -> Failure:
        numbers = {"most": self.limit} if self.limit else {}
        return Failure(self.code, self.last, self.log, "serving", numbers=numbers)


def stage_seconds(began: Mapping[str, float], end: float) -> dict[str, float]:
    """How long each stage of a start took, from the times at which they began."""
    edges = [(name, time) for name, time in began.items() if name in START_STAGES]
    return {name: round(max(0, to - at), 3) for (name, at), (_, to) in pairwise([*edges, ("", end)])}
