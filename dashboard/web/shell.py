"""The Panel component that holds a page's HTML and its plots. Its other half is static/shell.js."""

from collections.abc import Callable
from typing import Any, ClassVar

import param
from panel.custom import JSComponent
from panel.viewable import Children

from sglscope.dashboard.markup import static


class Content(param.Parameterized):
    """Kept apart, since Panel walks through every plot when a parameter of the Shell itself changes."""

    bar = param.String()
    pulse = param.String()
    lead = param.String()
    cards = param.String()
    tables = param.String()
    details = param.String()
    query = param.String()
    beat = param.Integer()


class Shell(JSComponent):
    content = param.ClassSelector(class_=Content)
    plots = Children()
    live = param.Boolean()

    owner: object = None  # whatever has to live for as long as the page does

    _esm = ";\n".join(map(static, ("charts.js", "morph.js", "shell.js")))
    _stylesheets: ClassVar[list[Any]] = [static("page.css")]

    def __init__(self, on_message: Callable[[dict[str, Any]], None], **params: Any) -> None:
        super().__init__(content=Content(), sizing_mode="stretch_width", margin=0, **params)  # type: ignore[no-untyped-call]
        self._on_message = on_message

    def _handle_msg(self, data: Any) -> None:
        if isinstance(data, dict):
            self._on_message(data)
