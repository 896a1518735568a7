"""Picks SGLang's launches and modules out of commands, and checks them against a release."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sglscope.deprecations.changes import is_listed, module_change
from sglscope.deprecations.flags import check_flags, has_its_values, is_literal, split_flags
from sglscope.deprecations.manifests import IMPLIED_LAUNCH
from sglscope.deprecations.shell import MOST_WORDS, Command, Word
from sglscope.deprecations.table import Legacy
from sglscope.sglang import facts
from sglscope.sglang.releases import Release

SERVER = "sglang.launch_server"
# These take the server's flags beside their own, so a flag that no release has may be one of theirs.
_WRAPPERS = re.compile(
    r"dynamo\.sglang|(?:sglang_router|smg)\.launch_server|sglang\.compile_deep_gemm"
    r"|sglang\.bench(?:_|mark\.)(?:one_batch|one_batch_server|offline_throughput|model_batch|server_batch)"
)
_MODULE = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+")
_SERVE_ONLY = ("--model-type", "--dry-run", "--help")  # `sglang serve` takes these before the parser does.
_MORE = re.compile(r"^-|arg(?!s\.)|flag|opt", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\$?(?:[\w@*.]+|\(\w+\)|\{[\w@*\[\]]+\})")


class Hit(NamedTuple):
    """A use at a place in a file."""

    offset: int
    legacy: Legacy
    text: str | None = None  # It is shown in place of the line, where that could hold a key.
    corrected: str | None = None
    is_fallback: bool = False


@dataclass
class Found:
    """What one file uses, and what in it could not be checked."""

    hits: list[Hit] = field(default_factory=list)
    unchecked: dict[int, str] = field(default_factory=dict)  # By offset.
    launches: set[int] = field(default_factory=set)  # The offset of each.
    config_files: dict[int, str] = field(default_factory=dict)  # What each --config names, by offset.


def check_commands(commands: Iterable[Command], release: Release, found: Found) -> None:
    for command in commands:
        for place, word in enumerate(command):
            if "sglang" not in word.text and "smg" not in word.text:
                continue
            module = _module_run_at(command, place)
            if (
                module.startswith("sglang.")
                and is_listed(module)
                and (legacy := module_change(module, release, is_run=True))
            ):
                corrected = legacy.replacement and f"-m {legacy.replacement}"
                found.hits.append(Hit(word.offset, legacy, f"-m {module}", corrected))
            is_serve = word.text.lstrip("@").rpartition("/")[2] == "sglang" and [
                each.text for each in command[place + 1 : place + 2]
            ] == ["serve"]
            is_alone = module == SERVER or word.text.endswith("sglang/launch_server.py")
            if is_serve or is_alone or word.text == IMPLIED_LAUNCH or _WRAPPERS.fullmatch(module):
                if len(command) >= MOST_WORDS:
                    found.unchecked[word.offset] = f"a command past its first {MOST_WORDS:,} words"
                if is_serve:
                    _check_serve(word, command[place + 2 : MOST_WORDS], release, found)
                else:
                    _check_launch(word, command[place + 1 : MOST_WORDS], release, found, is_alone)
                break


def _module_run_at(command: Command, place: int) -> str:
    text, before = command[place].text, [word.text for word in command[max(place - 2, 0) : place]]
    is_run = text.startswith("-m") or (
        before[-1:] in (["-m"], ["-um"], ["--module"]) and before[0] not in ("commit", "pytest")
    )
    return text.removeprefix("-m") if is_run and _MODULE.fullmatch(text.removeprefix("-m")) else ""


def _check_serve(start: Word, words: Command, release: Release, found: Found) -> None:
    flags = {given.typed: given.values for given in split_flags([word.text for word in words]).values()}
    is_diffusion = any(
        each in facts.timelines("diffusion_flags") and each not in facts.timelines("flags") for each in flags
    )
    if flags.get("--model-type", ("llm",))[:1] not in (("llm",), ("auto",)) or is_diffusion:
        found.unchecked[start.offset] = "the flags of a diffusion server or another backend"
    else:
        # A first word such as "$MODEL" is the model's path, and not more flags.
        is_model = bool(words) and "model" in words[0].text.lower() and not _MORE.search(words[0].text)
        _check_launch(start, words[is_model:], release, found, is_alone=True)


def _check_launch(start: Word, words: Command, release: Release, found: Found, is_alone: bool) -> None:
    """`is_alone` is False for a wrapper, whose parser takes some of the flags before SGLang sees them."""
    texts = [word.text for word in words]
    if "..." in texts:  # It is an example in a help text.
        return
    found.launches.add(start.offset)
    flags = split_flags(texts)
    for change in check_flags(texts, release):
        place, legacy = change.place, change.legacy
        typed, values = flags[place]
        is_direct = all(word.is_direct for word in words[place : place + 1 + len(values)])
        if typed in _SERVE_ONLY or (not is_alone and typed not in facts.timelines("flags")):
            continue
        # A variable may hold a value that never reaches the flag, such as "auto" for leaving it out.
        if legacy.cause != "unknown" or is_direct or typed not in facts.timelines("flags"):
            found.hits.append(Hit(words[place].offset, legacy, change.old, change.new))
    flag, count, may_be_flags = None, 0, True
    for place, word in enumerate(words):
        if place in flags:
            flag, count = flags[place], int("=" in word.text)
            if flag.typed == "--config" and flag.values:
                found.config_files[word.offset] = flag.values[0]
        if place in flags or not word.is_alternative:
            may_be_flags = place in flags or flag is None or has_its_values(flag, count, release)
        if may_be_flags and not is_literal(word.text.partition("=")[0]):
            named = _VARIABLE.fullmatch(word.text) and not word.text.startswith("$_")
            found.unchecked[word.offset] = (
                f"the flags in {word.text}" if named else "flags that are put together at run time"
            )
        count += place not in flags and not word.is_alternative
