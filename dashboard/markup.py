"""The templates and static files. Templates escape everything, so text from servers and logs stays text."""

import re
from functools import cache
from importlib.resources import files
from math import isfinite
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from sglscope.common import words
from sglscope.dashboard.short_names import LONG_NAME_CHARS, short_names

_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
_templates = Environment(
    loader=PackageLoader("sglscope.dashboard"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
_templates.tests["known"] = lambda value: value is not None and value == value

_templates.tests["long"] = lambda name: len(name) > LONG_NAME_CHARS


@cache
def static(name: str) -> str:
    return (files("sglscope.dashboard") / "static" / name).read_text(encoding="utf-8")


def _width(share: float | None) -> str:
    """A share as a CSS length."""
    return f"{min(max(share, 0), 1):.1%}" if share is not None and isfinite(share) else "0%"


def _whole_flags(text: str) -> Markup:
    """Mark command-line flags, so that a browser does not break a line at their hyphens."""
    return Markup(_FLAG.sub(r'<span class="flag">\g<0></span>', str(escape(text))))


ICON = "data:image/svg+xml," + quote(static("icon.svg"))

_templates.filters |= {
    "number": words.number,
    "whole": words.whole,
    "percent": words.percent,
    "duration": words.duration,
    "quantity": words.quantity,
    "counted": words.counted,
    "clock": words.clock,
    "zone_at": words.zone_at,
    "some_of": words.some_of,
    "short_names": short_names,
    "width": _width,
    "whole_flags": _whole_flags,
}
_templates.globals["icon"] = ICON


def render(template: str, **context: Any) -> str:
    return _templates.get_template(template).render(context)


def render_macro(template: str, macro: str, *arguments: Any) -> str:
    """Render one macro of a template, or nothing if the template lacks it."""
    found = getattr(_templates.get_template(template).module, macro, None)
    return str(found(*arguments)).strip() if found else ""
