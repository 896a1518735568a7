"""Puts a failure into words: what happened, what the log says of it, and what to do."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from sglscope.common.words import duration, listed, some_of
from sglscope.model.records import Setting
from sglscope.model.runs import NO_PLACE, Failure, LogPlace, RankStack, Stage
from sglscope.sglang import facts
from sglscope.sglang.logs.failures import BY_CODE, KNOWN
from sglscope.sglang.releases import NEWEST
from sglscope.sglang.server_info import ALLOWED_SETTINGS

DOING = {
    "arguments": "reading its arguments",
    "process-group": "setting up its process group",
    "weights": "loading the weights",
    "kv-pool": "allocating the KV pool",
    "graphs": "capturing graphs and compiling kernels",
    "listening": "getting ready to listen",
    "warm-up": "running its warm-up request",
}
_FLAG = re.compile(r"--[a-z][a-z0-9-]*")
_FLAG_OR_FIELD = re.compile(r"--[a-z][a-z0-9_-]*|\b[a-z]+(?:_[a-z0-9]+)+\b")
_OLDER_FLAGS = {"--cuda-graph-max-bs-decode": "--cuda-graph-max-bs"}
_OLDER_FLAGS |= {"--disable-decode-cuda-graph": "--disable-cuda-graph"}
_STANDING = {
    "collective": "waiting for other ranks",
    "device": "waiting for the GPU",
    "compiler": "compiling",
    "idle": "waiting for requests",
    "other": "running",
}
_GET_STACKS = (
    "To get each rank's stack next time, install py-spy on the server's PATH, give its container the "
    "SYS_PTRACE capability, and launch with --soft-watchdog-timeout 60. While it hangs, run “py-spy dump "
    "--nonblocking --pid PID” for each sglang::scheduler process."
)
_MOST_STANDINGS = 4


def _setting_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


_NAMED = {_setting_of(flag) for known in KNOWN for flag in _FLAG.findall(str(known.remedy))}
REMEDY_SETTINGS = tuple(name for name in ALLOWED_SETTINGS if name in _NAMED or name == "cuda_graph_max_bs")


def headline(failure: Failure) -> str:
    """What happened and why, in words that follow the server's name."""
    if failure.stage not in DOING:
        return f"crashed{' while serving' * (failure.stage == 'serving')}. {cause(failure)}"
    verb = "never became ready: it was" if failure.code.startswith("start-") else "failed to start while"
    return f"{verb} {DOING[failure.stage]}. {cause(failure)}"


def cause(failure: Failure) -> str:
    """For a failure that is not in the table, that is the error itself."""
    known = _chosen(BY_CODE[failure.code].cause, failure)
    return known or _error(failure)


def details(failure: Failure) -> str:
    """What the log shows of it, and where."""
    # The watchdog's line says no more than its cause does, and the rank that logs it need not be at fault.
    has_words = failure.code not in ("unknown", "watchdog") and (failure.quote or failure.phrase)
    parts = [
        _error(failure) if has_words else None,
        "It was compiling kernels." if failure.was_compiling else None,
        *_stacks(failure),
        f"The requests are saved in {failure.dump}, which holds prompts." if failure.dump else None,
        pointer(failure.log) if failure.log.line else None,
    ]
    return " ".join(filter(None, parts))


def pointer(place: LogPlace) -> str:
    return f"See line {place.line} of {place.file}."


def remedy(failure: Failure, flags: Mapping[str, Setting]) -> str:
    """`flags` has the server's values of REMEDY_SETTINGS, as far as it has those flags."""
    known = BY_CODE[failure.code]
    text = _chosen(known.remedy, failure)
    if failure.code == "unknown" and (named := _flags_in(failure.quote)):
        text = f"Change {listed(named, 'or')} as the message says."
    elif failure.code == "file-missing" and failure.feature:
        text = f"{_chosen(BY_CODE['unknown'].remedy, failure)} {text}"
    elif failure.code == "unknown-flag":
        text = " ".join([*_guesses(failure.quote), text])
    elif known.is_hang and not failure.was_compiling:
        text = " ".join(filter(None, [_suspects(failure) or text, None if failure.stacks else _GET_STACKS]))
    return _with_values(text, flags)


def advice_for(stage: Stage) -> str:
    """What to look at if a start stays in this stage."""
    return _chosen(BY_CODE["start-unfinished"].remedy, Failure("start-unfinished", 0, NO_PLACE, stage))


def _with_values(text: str, flags: Mapping[str, Setting]) -> str:
    """Spell each flag as the server's release does, and add its value where it is first named."""
    values = dict(flags)
    is_older = values.get("cuda_graph_max_bs", "") != "" and "cuda_graph_max_bs_decode" not in values

    def spelled(found: re.Match[str]) -> str:
        flag = _OLDER_FLAGS.get(found[0], found[0]) if is_older else found[0]
        has_value = re.match(r" (?:above |to )?(?:\d|triton|bfloat16)", text[found.end() :])
        value = values.pop(_setting_of(flag), None)
        return (
            flag if value in (None, "") or isinstance(value, bool) or has_value else f"{flag} (now {value})"
        )

    return _FLAG.sub(spelled, text)


def _chosen(versions: str | dict[str, str], failure: Failure) -> str:
    if isinstance(versions, dict):
        keys = (
            *["compiling"] * failure.was_compiling,
            *failure.numbers,
            failure.feature or None,
            failure.stage,
            "",
        )
        versions = next(versions[key] for key in keys if key in versions)
    after = duration(round(failure.time - failure.since))
    return versions.format_map(defaultdict(lambda: "?", failure.numbers, after=after))


def _error(failure: Failure) -> str:
    process = failure.process
    who = f"Rank {process}" if re.search(r"\d", process) else f"The {process}" if process else "SGLang"
    where = f" in {failure.where}" if failure.where else ""
    said = failure.quote or (failure.phrase if failure.phrase != failure.raised else "")
    what = f"raised {failure.raised}" if failure.raised else "logged an error"
    return f"{who} {what}{where}" + (f": “{said.rstrip('.')}”." if said else ".")


def _flags_in(quote: str) -> list[str]:
    """The flags that a message names, also by the names of their settings."""
    named = ("--" + word.removeprefix("--").replace("_", "-") for word in _FLAG_OR_FIELD.findall(quote))
    return list(dict.fromkeys(flag for flag in named if flag in facts.timelines("flags")))[:4]


def _guesses(quote: str) -> Iterator[str]:
    current = [flag for flag, found in facts.present("flags", NEWEST).items() if found.works]
    for typed in re.findall(r"--[\w-]+", quote.partition(" could match")[0])[:3]:
        if typed not in facts.timelines("flags") and (close := get_close_matches(typed, current, 1, 0.8)):
            yield f"For {typed}, did you mean {close[0]}?"


def _groups(failure: Failure) -> list[list[RankStack]]:
    """The ranks that stand in the same place, the largest group first."""
    groups = defaultdict(list)
    for stack in failure.stacks:
        groups[stack.where].append(stack)
    return sorted(groups.values(), key=len, reverse=True)


def _stacks(failure: Failure) -> Iterator[str]:
    for group in _groups(failure)[:_MOST_STANDINGS]:
        names = [stack.process for stack in group if stack.process]
        who = f"Rank {names[0]} is" if len(names) == 1 else f"Ranks {some_of(names, 8)} are"
        yield f"{who if names else 'A scheduler is'} {_STANDING[group[0].kind]} in {group[0].where}."
    if failure.missing:
        yield f"No stack came from {some_of(failure.missing, 8)}."


def _suspects(failure: Failure) -> str | None:
    """Ranks that wait in a collective are waiting for one that is elsewhere, or that no longer runs."""
    groups = _groups(failure)
    waiting = [group for group in groups if group[0].kind == "collective"]
    others = [group for group in groups if group[0].kind != "collective"] if waiting else groups[1:]
    if odd := [stack.process for group in others or waiting[1:] for stack in group if stack.process]:
        return f"Look at {some_of(odd)} first, which the other ranks are probably waiting for."
    if waiting and failure.missing:
        return (
            f"Look at {some_of(failure.missing)} first. A rank that logs no stack is stopped, dead, or on "
            "another node: check its process and its GPU, and read that node's log."
        )
    return None
