"""Lets a notebook search and complete the names of series."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from sglscope.common.errors import InputError
from sglscope.storage.history import History
from sglscope.storage.names import kind_of, known_series, search

if TYPE_CHECKING:
    import pandas as pd


class SeriesNames:
    """The names of all series. They complete with Tab after a dot or a bracket, and a call searches them."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __call__(self, text: str = "") -> pd.DataFrame:
        from sglscope.api import frames

        return frames.family_frame([kind.family for kind in search(self._history, text).values()])

    def __getitem__(self, name: str) -> str:
        return kind_of(self._history, name).family.name

    def __getattr__(self, name: str) -> str:
        try:
            return self[name] if not name.startswith("_") else object.__getattribute__(self, name)
        except InputError as error:
            raise AttributeError(str(error)) from None

    def __dir__(self) -> list[str]:
        return [re.sub(r"\W", "_", name) for name in known_series(self._history)]

    def __repr__(self) -> str:
        return f"<{len(dir(self)):,} series. Search them as in fleet.metrics('queue').>"

    def _ipython_key_completions_(self) -> list[str]:
        return list(known_series(self._history))
