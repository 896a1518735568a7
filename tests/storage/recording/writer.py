"""A process that records, for tests that harm it: `python -m tests.storage.recording.writer FOLDER MODE`."""

import json
import resource
import sys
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


def main(folder, mode):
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
