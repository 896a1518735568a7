"""Draws a series as a small line, for a row of a table."""

from math import isnan

import numpy as np

from sglscope.model.samples import Floats

_HEIGHT = 20


def spark(values: Floats) -> str:
    """An SVG path with one unit for each value. It is empty if it would only be a line at 0."""
    top = np.fmax.reduce(values)
    if top <= 0:
        return ""
    heights = _HEIGHT * (1 - values.clip(0) / top)
    path, drawing = [], False
    for x, y in enumerate(heights.tolist()):
        if not isnan(y):
            path.append(f"{'L' if drawing else 'M'}{x} {y:.0f}")
        drawing = not isnan(y)
    return "".join(path)
