"""Reads the stacks that py-spy and Python's fault handler write to a log. Only names of code are kept."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sglscope.model.runs import RankStack, Stage

_DUMP = re.compile(r"Pyspy dump for PID \d+ \(py-spy dump[^)]*\):$")
_SCHEDULER = re.compile(r"Process \d+: sglang::scheduler((?:_(?:[A-Z]+_)?[A-Z]+\d{1,4})*)$")
_DUMP_THREAD = re.compile(r"Thread \w+ \([\w+]+\)")
_DUMP_FRAME = re.compile(r"([\w<>]{1,80}) \(([\w./-]{1,200}\.py):(\d{1,6})\)$")
_FAULT_THREAD = re.compile(
    r"(Current thread|Thread) 0x[0-9a-f]+ (?:\[[^\]]*\] )?\(most recent call first\):$"
)
_FAULT_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,6}) in ([\w<>]{1,80})$')
_MOST_LINES = 300

# The functions that a traceback or a stack goes through tell its stage. The first that is found counts.
_STAGE_FUNCTIONS: dict[Stage, str] = {
    "serving": r"\w*event_loop\w*|run_batch|generate_request|handle_loop|handle_request|run_asgi",
    "warm-up": r"_execute_server_warmup",
    "graphs": r"init_\w*graphs?|capture\w*|kernel_warmup",
    "kv-pool": r"(?:init|alloc)_memory_pools?",
    "weights": r"load_model|load_weights",
    "process-group": r"init_torch_distributed|init_parallel_runtime|init_process_group",
    "listening": r"lifespan|create_ssl_context",
    "arguments": r"prepare_server_args|from_cli_args|resolve_once|check_server_args|_set_envs_and_config",
}
_STAGES = {stage: re.compile(f"^(?:{names})$", re.MULTILINE) for stage, names in _STAGE_FUNCTIONS.items()}
_KINDS: dict[Literal["collective", "device", "compiler", "idle"], re.Pattern[str]] = {
    "compiler": re.compile(r"deep_gemm|jit|compil|ninja|cpp_extension"),
    "collective": re.compile(r"all_?reduce|all_?gather|reduce_scatter|all_to_all|broadcast|barrier|c10d"),
    "device": re.compile(r"synchronize|resolve_last_batch|process_batch_result"),
    "idle": re.compile(r"maybe_sleep|recv_requests|zmq"),
}
_PLUMBING = re.compile(r"(?:^|/)(?:torch|zmq)/|(?:^|/)(?:threading|selectors|subprocess|contextlib)\.py$")


class Frame(NamedTuple):
    path: str
    line: str
    function: str

    def __str__(self) -> str:
        return f"{self.function} ({self.path.rpartition('/')[2][:80]}:{self.line})"


def stage_of(frames: list[Frame]) -> Stage | None:
    functions = "\n".join(frame.function for frame in frames)
    return next((stage for stage, names in _STAGES.items() if names.search(functions)), None)


class Stack(NamedTuple):
    """The stack of a scheduler's main thread, or of the thread in which a process crashed."""

    standing: RankStack
    stage: Stage | None
    is_scheduler: bool
    has_crashed: bool


@dataclass
class StackReader:
    """Reads one thread's stack, from the line that begins it."""

    process: str
    is_dump: bool  # A dump of py-spy has a heading, and then the main thread.
    has_crashed: bool = False
    _is_scheduler: bool = False
    _frames: list[Frame] = field(default_factory=list)  # The innermost comes first.
    _threads: int = 0
    _lines: int = 0

    @classmethod
    def beginning_at(cls, text: str, process: str) -> "StackReader | None":
        if _DUMP.search(text):
            return cls(process, is_dump=True)
        found = _FAULT_THREAD.search(text)
        return found and cls(process, is_dump=False, has_crashed=found[1] != "Thread")

    def takes(self, text: str, is_stamped: bool) -> bool:
        """Whether the line belongs to this stack."""
        self._lines += 1
        if is_stamped or self._lines > _MOST_LINES:
            return False
        if not self.is_dump:
            if found := _FAULT_FRAME.search(text):
                self._frames.append(Frame(*found.groups()))
            return found is not None
        if found := _SCHEDULER.search(text):
            self._is_scheduler = True
            self.process = " ".join(re.findall(r"(?<=_)[DPT]P\d+", found[1]))
        elif _DUMP_THREAD.search(text):
            self._threads += 1
        elif found := _DUMP_FRAME.search(text):
            self._frames.append(Frame(found[2], found[3], found[1]))
        return self._threads < 2 and bool(text or not self._threads)

    def stack(self) -> Stack | None:
        frames = self._frames
        is_scheduler = self._is_scheduler or any(each.function == "run_scheduler_process" for each in frames)
        if not frames or not (is_scheduler or self.has_crashed):
            return None
        depth = next((n for n, frame in enumerate(frames) if not _PLUMBING.search(frame.path)), 0)
        innermost = " ".join(f"{each.path} {each.function}" for each in frames[: depth + 2])
        kind = next((kind for kind, words in _KINDS.items() if words.search(innermost)), None)
        standing = RankStack(self.process, str(frames[depth]), kind or "other")
        return Stack(standing, stage_of(frames), is_scheduler, self.has_crashed)
