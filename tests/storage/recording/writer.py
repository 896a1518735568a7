"""A process that records, for tests that harm it: `python -m tests.storage.recording.writer FOLDER MODE`."""

import json
import os
import resource
import shutil
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

from tests.storage.stores import Harness, recorder_of


def hold_at_first_deletion(event, arguments):
    if event == "os.remove" and "samples" in str(arguments[0]) and str(arguments[0]).endswith(".parquet"):
        print("merging", flush=True)
        sys.stdin.read()


def fill_the_disk(store, recorder):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in (soft, 1000, 1000, soft):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        store.tick(100)
        recorder.flush()
        print(json.dumps(store.origin.problems))


def thin_and_be_killed(folder):
    """For each rename and deletion, a child thins a copy of the folder that far and is killed."""
    for step in count():
        copy = shutil.copytree(folder, f"{folder}-{step}")
        if not (child := os.fork()):
            recorder, steps = recorder_of(Harness("ab", at=36_000), Path(copy), detail_s=3600), count()
            sys.addaudithook(partial(kill_at, step, steps))
            recorder.close()
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            break
        print(copy, flush=True)
    print("done", flush=True)


def kill_at(step, steps, event, arguments):
    if event in ("os.rename", "os.remove") and ".parquet" in str(arguments) and next(steps) == step:
        os.kill(os.getpid(), signal.SIGKILL)


def main(folder, mode):
    if mode == "thin":
        return thin_and_be_killed(folder)
    store = Harness()
    recorder = recorder_of(store, Path(folder))
    if mode == "full":
        return fill_the_disk(store, recorder)
    if mode == "merge":
        sys.addaudithook(hold_at_first_deletion)
    for second in range(1, 2000):
        store.tick()
        recorder.flush()
        print(second, flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
