"""Defines what `sglscope.compare` returns."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from sglscope.api.fleet import Fleet
from sglscope.common.files import write_atomically
from sglscope.common.times import When
from sglscope.dashboard.comparison import comparison_html
from sglscope.insights.comparison import Comparison, Run, named_apart


class ComparisonReport:
    """Two runs, side by side."""

    def __init__(
        self,
        sources: Sequence[Fleet],
        ranges: Sequence[tuple[When | None, When | None]],
        targets: Sequence[str | None],
    ) -> None:
        self._sources, self._zone = sources, sources[0]._zone  # They have to stay open.
        runs = (
            Run.of(source._history, source._span(None, *asked), target)
            for source, asked, target in zip(sources, ranges, targets, strict=True)
        )
        self._found = Comparison(*named_apart(runs, self._zone))

    def __repr__(self) -> str:
        rows = (f"  {each.label}: {' → '.join(each.values)} ({each.change})" for each in self._found.outcomes)
        return "\n".join([self._found.headline, *self._found.remarks, *rows])

    def _repr_html_(self) -> str:
        """The report in an iframe, so that its styles do not affect the notebook."""
        page = escape(comparison_html(self._found, self._zone))
        style = "width:100%;height:660px;border:0;resize:vertical"
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'

    @property
    def verdict(self) -> str:
        """The better run, A or B; or else alike, mixed or unknown."""
        return self._found.verdict

    def frame(self) -> pd.DataFrame:
        """A row per figure, of what users got and then of the load."""
        data = self.as_dict()
        return pd.DataFrame(data["figures"] + data["load"]).set_index("name")

    def as_dict(self) -> dict[str, Any]:
        """What `sglscope compare --json` prints."""
        return self._found.as_dict()

    def save(self, path: Path | str) -> Path:
        """Write one HTML file that opens offline."""
        write_atomically(path := Path(path).expanduser(), comparison_html(self._found, self._zone))
        return path
