"""See what every data-parallel rank of an SGLang fleet is doing, and what is wrong.

>>> fleet = sglscope.watch("gpu-a:30000")  # or sglscope.read("incident.html"), or sglscope.demo()
>>> fleet.frame(last="5m")
>>> fleet.plot("num_waiting_reqs")
"""

from typing import TYPE_CHECKING, Any

from sglscope.common.errors import InputError, SglscopeError

if TYPE_CHECKING:
    from sglscope.api import Firing, Fleet, Rule, attach, chart, compare, demo, read, threshold, watch

__version__ = "0.2.0"
__all__ = [
    "Firing",
    "Fleet",
    "InputError",
    "Rule",
    "SglscopeError",
    "__version__",
    "attach",
    "chart",
    "compare",
    "demo",
    "read",
    "threshold",
    "watch",
]


def __getattr__(name: str) -> Any:
    """Importing on first use keeps `import sglscope` and the command line quick."""
    if name not in __all__:
        raise AttributeError(f"module 'sglscope' has no attribute {name!r}")
    from sglscope import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
