"""Reads the errors in a log: tracebacks, the last words of native code, and single lines.

An error's text can hold a prompt, and a prompt can hold anything, even a traceback. So the text leaves this
module only as a known phrase, or as a quote that the reader of the whole run may still refuse.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from itertools import pairwise
from typing import Literal

from msgspec.structs import replace

from sglscope.model.runs import Failure, LogPlace
from sglscope.sglang.logs.failures import Weight, feature_in, recognise
from sglscope.sglang.logs.lifecycle import LoggedError, LoggedStack, Record
from sglscope.sglang.logs.reader import MAX_PREFIX_CHARS, STAMP, Line, writer_of
from sglscope.sglang.logs.stacks import Frame, StackReader, stage_of

# A line is looked at only if it has one of these, or follows such a line.
WORDS: tuple[bytes, ...] = (
    b"rror",
    b"ERROR",
    b"ailed",
    b"xception",
    b"recent call ",
    b"Pyspy dump",
    b"atchdog ",
    b"what():",
)
WORDS += (b"terminate", b"Killed", b"core dumped", b"Received sigquit", b"crashed with", b"access fault")
WORDS += (b"No module named", b"not found")

# What Ray, kubectl, Compose, a container runtime, journald and PyTorch put before a line, in that order.
_WRAPPERS = re.compile(
    r"(?:\(\w+ pid=[^)]*\) |\[pod/\S+ |[\w.-]+ +\| )?"
    r"(?:\d{4}-\d\d-\d\d[T ][\d:.,]{8,}(?:Z|[+-][\d:]+)? (?:std(?:out|err) F ?)?|\w{3} [ \d]\d [\d:]{8} )?"
    r"(?:\S+ \S+\[\d+\]: ?)?(?:\[rank\d+\]: ?)?[ |]*"
)
_PROCESS = re.compile(r" ((?:DP|PP|TP)\d{1,4})\b")
_NATIVE_RANK = re.compile(r"\[(?:rank|(?:PG [^\]]*)?Rank )(\d{1,4})\]")
_NATIVE_TIME = re.compile(r"\[[EF]\d{3,4} ([01]\d|2[0-3]):([0-5]\d):([0-5]\d)\.")
_TRACEBACK = "Traceback (most recent call last):"
_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_NATIVE_FRAMES = ("Exception raised from", "frame #")
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,6})(?:, in ([\w<>]{1,80}))?$')
_RAISED = re.compile(
    r"(?:^(?:\w+\.)*([A-Z]\w*[a-z]\w*|\w*error)|\s(?:\w+\.)*([A-Z]\w*(?:Error|Exception)))(?::(?: +(.*))?$|$)"
)
_PROCESS_RAISED = re.compile(
    r"\b([A-Z][A-Za-z]{1,40}) hit an exception|^Initialization failed\. warmup error"
)
_ARGUMENTS = re.compile(r"(?:sglang(?: serve)?|[\w -]*launch_server(?:\.py)?|__main__\.py): error: (.*)")
_NOT_INSTALLED = re.compile(
    r"\S*python[\d.]*: .*No module named '?sglang.*|\S+: .*sglang: (?:command )?not found"
)
_CANNOT_LISTEN = re.compile(r"ERROR: +(?:\[Errno -?\d+\] (?:error while att|Name or)|could not bind on any)")
_LAST_WORDS = re.compile(
    r"what\(\): +(?P<what>.*)|terminate called (?:after|without)|Fatal Python error: "
    r"|\bKilled(?= *$| +\S*(?:python|sglang))|(?:Aborted|fault|error|instruction) +\(core dumped\)"
    r"|Subprocess \S+ \(pid=\d+\) crashed with|DataParallelController \d+ terminated with"
    r"|Received sigquit from a child|SIGQUIT received"
    rf"|^{_CANNOT_LISTEN.pattern}"
    r"|[Ww]atchdog timeout \(self\.watchdog_timeout=[\d.]+(?:, self\.soft=False)?\)"
)
_SOUNDS_WRONG = re.compile(r"(?i)\b(?:\w*error|exception|failed)\b")
# Healthy servers log these, and other rules count the requests that fail or are given up.
_HARMLESS = re.compile(
    r"^(?:WARNING|INFO|DEBUG|Warning)\b|Ignore import error|Failed to import|Custom allreduce failed"
    r"|can be ignored|Health check failed|[Pp]yspy |disconnected from the client"
    r"|\[http_server\] Error(?!: (?:Input length|The input \(|Requested token count))"
    r"|server_args=|obj=|\{\"timestamp|Abort(?:ed)? request|nanobind|CancelledError"
)
_LOGGER_PLACE = re.compile(r"(?:ERROR|CRITICAL)\W+(\w{1,60}\.py:\d{1,6})")
_PACKAGE = re.compile(r".*/(?:(?:site|dist)-packages|python[\d.]*|sglang)/")
_MAIN_FILE = re.compile(r"sglang/(?:launch_server|cli/serve|cli/main)\.py$")
_SGLANG_FILE = re.compile(r"\bsglang/(?:srt|cli|\w*kernels?|launch_server)\b")
_SERVER_FUNCTIONS = {"launch_server", "run_until_complete", "run_forever"}
_START_FUNCTIONS = {"_launch_subprocesses", "init_model_worker", "_setup_and_run_http_server"}

_SECRET_NAME = r"[\w-]*(?:key|token|secret|passw[a-z]*|credentials?|signature|authorization)|--a[\w-]*"
_SECRETS = re.compile(
    rf"(?i)(?P<kept>(?<![\w-])(?:{_SECRET_NAME})['\"]?\s*[=:]\s*['\"]?(?:Bearer |Basic )?"
    r"|--[\w-]*(?:key|token|secret|password) +|Bearer )[^\s'\",)]+"
    r"|(?P<url>://[^\s?'\"]*\?)[^\s'\"]+"
    r"|\b(?:hf_|sk-|AKIA)[\w-]{8,}|(?<![\w/.-])(?=[a-z]*\d)[a-z\d]{32,}"
)
_MOST_LINES, _MESSAGE_LINES, _TEXT_CHARS, _QUOTE_CHARS = 600, 12, 2000, 400


def masked(text: str) -> str:
    """The text without keys, passwords and the secrets of URLs."""
    heading, unknown, arguments = text.partition("unrecognized arguments: ")
    # Any value may be a key whose flag was misspelt.
    arguments = re.sub(r"(?<![^\s=])(?!--?[A-Za-z])\S+", "…", arguments)
    text = re.sub(r"(?<=://)[^\s/]*(?=@)", "…", heading + unknown + arguments)
    text = _SECRETS.sub(lambda found: f"{found['kept'] or found['url'] or ''}…", text)
    return text if len(text) <= _QUOTE_CHARS else text[:_QUOTE_CHARS].rpartition(" ")[0] + " …"


# What has come since the last line with a time. An error's message can go on for many lines, so all that
# follows it may be part of a prompt. That holds even if it looks like another error.
_Follows = Literal["nothing", "an error line", "a request's traceback"]


@dataclass
class _Error:
    """An error whose lines are still being read."""

    time: float
    place: LogPlace
    rank: int | None
    process: str
    heading: str
    is_fatal: bool
    follows: _Follows
    state: Literal["line", "frames", "message", "after"] = "line"
    is_traceback: bool = False
    is_of_arguments: bool = False
    is_reported: bool = False
    frames: list[Frame] = field(default_factory=list)
    source: str = ""  # The line of code under the last frame.
    raised: str = ""
    message: list[str] = field(default_factory=list)
    earlier: str = ""  # The exceptions that this one was raised from.
    lines: int = 0

    def takes(self, text: str, is_stamped: bool, place: LogPlace) -> bool:
        """Whether the line belongs to this error."""
        self.lines += 1
        if self.lines > _MOST_LINES:
            return False
        if self.state == "frames":
            return self._takes_frame(text, is_stamped, place)
        if is_stamped:
            return False
        if text.startswith(_CHAIN) or (self.state == "line" and text.endswith(_TRACEBACK)):
            self.earlier = f"{self.raised}: {' '.join(self.message)}\n{self.earlier}"[:_TEXT_CHARS]
            if self.state == "line" and self.follows == "nothing":
                self.follows = "an error line"
            self.state, self.is_traceback, self.is_reported = "frames", True, False
        elif self.state == "line" or text.endswith(_TRACEBACK) or _begins_last_words(text):
            return False
        elif text.startswith(_NATIVE_FRAMES):
            self.state = "after"
        elif self.state == "message" and len(self.message) < _MESSAGE_LINES and (text or not self.message):
            self.message += filter(None, [text[:_TEXT_CHARS]])
        else:
            self.state = "after"
        return True

    def _takes_frame(self, text: str, is_stamped: bool, place: LogPlace) -> bool:
        if found := _FRAME.search(text):
            self.frames.append(Frame(found[1], found[2], found[3] or "<module>"))
            self.source = ""
        elif _begins_last_words(text) or (is_stamped and text.endswith(_TRACEBACK)):
            return False
        elif is_stamped or not self.frames:
            pass  # Another process wrote in between.
        elif (found := _RAISED.search(text[:_TEXT_CHARS])) and not re.search(
            r"\b(?:raise|except|as)$|[=(,]", text[: found.start()]
        ):
            self.raised, self.message = (found[1] or found[2])[:80], [found[3]] if found[3] else []
            self.state, self.place = "message", place
        else:
            self.source = self.source or text[:200]
        return True

    @property
    def is_of_start(self) -> bool:
        """Whether its frames show that it was raised outside the handling of any request."""
        if stage := stage_of(self.frames):
            return stage != "serving"
        functions = [frame.function for frame in self.frames]
        is_constructor = any(
            name.startswith("run_") and name.endswith("_process") and inner == "__init__"
            for name, inner in pairwise(functions)
        )
        is_launcher = self.is_of_arguments or self._ends_main or not _START_FUNCTIONS.isdisjoint(functions)
        return is_launcher or is_constructor or _CANNOT_LISTEN.match(self.heading) is not None

    @property
    def leaves(self) -> _Follows:
        """What the lines after it follow."""
        if self.follows == "a request's traceback" or (self.raised and not self.is_of_start):
            return "a request's traceback"
        return self.follows if self.is_fatal or self.is_traceback else "an error line"

    @property
    def _ends_main(self) -> bool:
        return any(_MAIN_FILE.search(frame.path) for frame in self.frames)

    def record(self, writer: str) -> LoggedError | None:
        functions = {frame.function for frame in self.frames}
        is_fatal = self.is_fatal or self._ends_main or "run_scheduler_process" in functions
        said = " ".join(self.message)[: 2 * _TEXT_CHARS] or self.source
        if not is_fatal and _HARMLESS.search(f"{self.raised} {said[:300]}".lstrip()):
            return None
        context = "in load_weights" if "load_weights" in functions else ""  # Some signs ask for it.
        text = f"{self.raised}: {said}\n{self.earlier}\n{self.heading}\n{context}"
        known, phrase, numbers = recognise(text, is_alone=not (is_fatal or self.is_traceback))
        stage = "arguments" if self.is_of_arguments else stage_of(self.frames)
        if stage is None and self._ends_main and functions.isdisjoint(_SERVER_FUNCTIONS):
            stage = "arguments"  # It failed in an import.
        in_sglang = [frame for frame in self.frames if _SGLANG_FILE.search(frame.path)]
        where = str((in_sglang or self.frames)[-1]) if in_sglang or (self.frames and is_fatal) else ""
        if not where and (found := _LOGGER_PLACE.match(self.heading)):
            where = found[1]
        # Only the part of a path below its package counts, since a folder above it can have any name.
        places = (f"{_PACKAGE.sub('/', frame.path)} {frame.function}" for frame in self.frames)
        feature = feature_in(places) or ""
        failure = Failure(known.code, self.time, self.place, phrase=phrase, numbers=numbers, feature=feature)
        if self.follows == "a request's traceback":
            where, is_fatal = "", _unquoted(_LAST_WORDS, self.heading) is not None
        else:
            quote = "" if stage == "serving" else masked(said)
            failure = replace(failure, stage=stage, process=self.process, raised=self.raised, quote=quote)
        return LoggedError(
            self.time,
            writer,
            self.rank,
            replace(failure, where=where),
            weight=known.weight if is_fatal or known.stands_alone else min(known.weight, Weight.SURVIVED),
            # Lines that name no place are told apart by their first words, of which only a hash is kept.
            source=where or hash(tuple(re.findall(r"[A-Za-z]{2,}", re.sub(r"\S*\d\S*", "", said[:200]))[:3])),
            is_fatal=is_fatal,
            is_traceback=self.is_traceback,
            is_of_start=self.is_of_start,
            follows_error=self.follows != "nothing",
        )


def _begins_last_words(text: str) -> bool:
    return bool(_unquoted(_LAST_WORDS, text) or _ARGUMENTS.match(text) or _NOT_INSTALLED.match(text))


def _unquoted(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    found = pattern.search(text, 0, MAX_PREFIX_CHARS)
    return None if found is None or re.search("['\"]", text[: found.start()]) else found


class ErrorReader:
    """Reads the errors and stacks of one file. Once `is_open`, it has to be given every line."""

    words = WORDS

    def __init__(self, zone: tzinfo | None, file_time: Callable[[], float]) -> None:
        """`file_time` dates the errors of a log in which no line has a time."""
        self._zone, self._file_time = zone, file_time
        self._errors: dict[str, _Error] = {}  # By writer, as are the stacks.
        self._stacks: dict[str, tuple[StackReader, float, LogPlace]] = {}
        self._follows: dict[str, tuple[_Follows, int]] = {}  # With the number of lines since.
        self._native: tuple[float, float, str] = (0, 0, "")  # The stamp before it, its time and its rank.

    @property
    def is_open(self) -> bool:
        return bool(self._errors or self._stacks or self._follows)

    def read(self, line: Line, time_before: Callable[[], float | None]) -> Iterator[Record]:
        writer, stamp = writer_of(line.text[:300]), STAMP.search(line.text, 0, MAX_PREFIX_CHARS)
        wrappers = _WRAPPERS.match(line.text)
        assert wrappers
        if stamp and re.search("['\"]", line.text[: stamp.start()]):
            stamp = None
        text = line.text[(stamp or wrappers).end() :]
        if writer in self._stacks:
            if self._stacks[writer][0].takes(text, bool(stamp)):
                return
            yield from self._end_stack(writer)
        follows, lines = self._follows.pop(writer, ("nothing", 0))
        if stamp or lines > _MOST_LINES:
            follows = "nothing"
        if error := self._errors.get(writer):
            if error.takes(text, bool(stamp), line.place):
                return
            follows = "nothing" if stamp or error.lines > _MOST_LINES else error.leaves
            yield from self._report(writer, self._errors.pop(writer))
        if len(self._errors) + len(self._stacks) + len(self._follows) > 64:  # Their writers have gone.
            yield from self.finish()
        self._begin(line, writer, text, stamp, time_before, follows)
        if follows != "nothing" and writer not in self._errors:
            self._follows[writer] = follows, lines + 1

    def pause(self) -> Iterator[Record]:
        """Report what is complete so far, since a server that has died writes no further line."""
        for writer, error in self._errors.items():
            if error.state != "frames":
                yield from self._report(writer, error)

    def finish(self) -> Iterator[Record]:
        for writer in list(self._errors):
            yield from self._report(writer, self._errors.pop(writer))
        for writer in list(self._stacks):
            yield from self._end_stack(writer)
        self._follows.clear()

    def _report(self, writer: str, error: _Error) -> Iterator[Record]:
        if not error.is_reported and (record := error.record(writer)):
            yield record
        error.is_reported = True

    def _end_stack(self, writer: str) -> Iterator[Record]:
        reader, time, place = self._stacks.pop(writer)
        if stack := reader.stack():
            yield LoggedStack(time, writer, None, stack, place)

    def _begin(
        self,
        line: Line,
        writer: str,
        text: str,
        stamp: re.Match[str] | None,
        time_before: Callable[[], float | None],
        follows: _Follows,
    ) -> None:
        process = " ".join(_PROCESS.findall(stamp[0])) if stamp else ""
        if stack := StackReader.beginning_at(text, process):
            if follows != "a request's traceback":
                time, rank = self._time_and_rank(line, time_before)
                stack.process = process or rank * (not stamp)
                self._stacks[writer] = stack, time, line.place
            return
        raised, last_words = _unquoted(_PROCESS_RAISED, text), _unquoted(_LAST_WORDS, text)
        launch = None if stamp else _ARGUMENTS.match(text) or _NOT_INSTALLED.match(text)
        is_traceback = text.endswith(_TRACEBACK)
        lone = None if stamp else re.match(r"(?:\w+\.)*([A-Z]\w{0,60}(?:Error|Exception)): (.*)", text)
        is_fatal = bool(raised or last_words or launch)
        if not (is_fatal or is_traceback or lone or self._is_error_line(text, bool(stamp or line.time))):
            return
        time, rank = self._time_and_rank(line, time_before)
        process = process or (raised[1] or "" if raised else rank * (not stamp))
        error = _Error(time, line.place, line.rank, process, text[:_TEXT_CHARS], is_fatal, follows)
        if is_traceback:
            error.state, error.is_traceback = "frames", True
        elif launch:
            error.message, error.is_of_arguments = [launch[launch.lastindex or 0][:_TEXT_CHARS]], True
        elif last_words and last_words["what"] is not None:
            error.message, error.state = [last_words["what"][:_TEXT_CHARS]], "message"
        else:
            error.message = [text[:_TEXT_CHARS]]
        self._errors[writer] = error

    @staticmethod
    def _is_error_line(text: str, is_logged: bool) -> bool:
        if " HTTP/" in text or _HARMLESS.search(text, 0, 300):
            return False
        if (is_logged or _NATIVE_TIME.match(text)) and _unquoted(_SOUNDS_WRONG, text[:200]):
            return True
        phrase = recognise(text[:_TEXT_CHARS], is_alone=True).phrase
        return bool(phrase) and not re.search("['\"]", text.partition(phrase)[0])

    def _time_and_rank(self, line: Line, time_before: Callable[[], float | None]) -> tuple[float, str]:
        """PyTorch's native lines have a rank and a time of day, which also hold for the lines after them."""
        before = line.time or time_before() or self._file_time()
        time, rank = self._native[1:] if self._native[0] == before else (before, "")
        if found := _NATIVE_RANK.search(line.text, 0, 300):
            rank = found[1]
        if not line.time and (found := _NATIVE_TIME.search(line.text, 0, 300)):
            hour, minute, second = map(int, found.groups())
            moment = datetime.fromtimestamp(before, self._zone).replace(
                hour=hour, minute=minute, second=second
            )
            ahead_s = (moment.timestamp() - before) % 86_400
            time = before + ahead_s if ahead_s < 43_200 else before
        self._native = before, time, rank
        return time, rank
