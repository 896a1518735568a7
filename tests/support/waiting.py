"""Wait for a condition instead of for a time."""

import time

# Beside three other workers on two cores, what takes a browser or a kernel 10 s can take it 50.
PATIENCE_S = 120


def wait_for(condition, timeout=20):
    """Return the first true value of `condition()`; fail with its place in the test if none comes.

    The default ends before the timeouts that tests give a hung server, so sitting one out is a failure.
    """
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"still {value!r} after {timeout} s: {condition}")
        time.sleep(min(0.02 + waited / 10, 0.3))  # a look can be costly, and would slow what it waits for
    return value


def wait_patiently(condition):
    """For what a browser or another process has to do."""
    return wait_for(condition, PATIENCE_S)
