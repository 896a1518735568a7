"""Finds the tests that need a browser or a server in another process, from the names that their code uses."""

import inspect
from functools import cache
from types import CodeType

# What starts Chromium, nginx or Prometheus, sglscope as a server, JupyterLab, and a Jupyter kernel.
_LAUNCHERS = {"chromium", "program", "serving", "jupyterlab", "KernelManager"}


def needs_outside(item):
    """Whether the test or one of its fixtures reaches a launcher, directly or through helpers in tests/."""
    fixtures = [
        each.func for definitions in item._fixtureinfo.name2fixturedefs.values() for each in definitions
    ]
    return any(map(_reaches_launcher, [item.function, *fixtures]))


@cache
def _reaches_launcher(function):
    pending, seen = [function], set()
    while pending:
        found = inspect.unwrap(pending.pop())
        if found in seen or not found.__module__.startswith("tests."):
            continue
        seen.add(found)
        if inspect.isclass(found):
            pending += filter(inspect.isfunction, vars(found).values())
            continue
        names = _names_in(found.__code__)
        if names & _LAUNCHERS:
            return True
        used = (found.__globals__.get(name) for name in names)
        pending += [each for each in used if inspect.isfunction(each) or inspect.isclass(each)]
    return False


def _names_in(code):
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)
