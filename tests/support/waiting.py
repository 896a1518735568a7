"""Wait for a condition instead of for a time."""

import time


def wait_for(condition, timeout=20):
    """Return the first true value of `condition()`; fail with its place in the test if none comes."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"still {value!r} after {timeout} s: {condition}")
        time.sleep(min(0.02 + waited / 10, 0.3))  # a look can be costly, and would slow what it waits for
    return value
