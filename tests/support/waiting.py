"""Wait for a condition instead of for a time."""

import time


def wait_for(condition, timeout=20):
    """Return the first true value of `condition()`; fail with its place in the test if none comes."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout} s: {condition}")
        time.sleep(0.02)
    return value
