"""Finds the clocks, temperatures and error counts of a server's machine that moved with a finding."""

from collections.abc import Iterator
from math import inf, nextafter
from typing import Any

import numpy as np

from sglscope.common import words
from sglscope.diagnosis.observation import Observation
from sglscope.model.exporters import EXPORTER_LABEL
from sglscope.model.families import VALUE, Labels
from sglscope.model.hardware import PART_LABELS, SENSORS, Sensor
from sglscope.model.rates import increase
from sglscope.model.samples import Floats

SETTLED_S = 120  # An exporter can lag by half a minute, so the evidence is renewed for this long.

_BEFORE_S = 600
_LEAD_S = 30  # A fault can show in the hardware before users feel it.
_LATEST_SCRAPES, _MOST_MOVES, _RATE_FACTOR = 3, 4, 3
_PART_WORDS = {"gpu": "GPU", "cpu": "CPU", "package": "CPU package"}


def hardware_evidence(server: Observation, since: float, is_working: bool) -> dict[str, Any]:
    """Nothing if no exporter shows the machine. Clocks are left out if they may have fallen from idling."""
    families, moves, is_seen = server.history.families, [], False
    declared = families.declared()
    for name, sensor in SENSORS.items():
        if name not in declared or (sensor.least < 0 and not is_working):
            continue
        series = families.read(name, [server.name], since - _BEFORE_S, nextafter(server.now, inf)).get(
            server.name
        )
        if series is None or not series.times[0] < since <= series.times[-1]:
            continue
        split = max(1, int(series.times.searchsorted(since - _LEAD_S)))
        is_seen, moved = True, list(_moves(sensor, series.times, series[VALUE] * sensor.scale, split, since))
        if moved:
            _, column, before, during = max(moved)
            has_several = len({dict(key).get(EXPORTER_LABEL) for key in series.keys}) > 1
            place = {"part": _part(series.keys[column], has_several), "others": len(moved) - 1}
            moves.append({"what": name, **place, "before": round(before, 1), "during": round(during, 1)})
    return {"hardware": moves[:_MOST_MOVES]} if is_seen else {}


def _moves(
    sensor: Sensor, times: Floats, values: Floats, split: int, since: float
) -> Iterator[tuple[float, int, float, float]]:
    """Each series that moved: how far, its column, and its figures before and during the finding."""
    for column, of_part in enumerate(values.T):
        is_known = ~np.isnan(of_part)
        earlier = of_part[:split][is_known[:split]]
        latest = of_part[is_known & (times >= since)][-_LATEST_SCRAPES:]
        if not len(latest) or not (len(earlier) or sensor.kind == "code"):
            continue
        if sensor.kind == "code":  # Some exporters have no series until there is an error.
            before, during = float(earlier[-1]) if len(earlier) else 0.0, float(latest[-1])
            size = float(during not in (0, before))
        elif sensor.kind == "level":
            before, during = float(np.median(earlier)), float(np.median(latest))
            size = (during - before) / sensor.least
        else:
            known = of_part[is_known]
            grown = increase(known[:-1], known[1:])
            before, during = float(grown[: len(earlier) - 1].sum()), float(grown[len(earlier) - 1 :].sum())
            usual = before * (times[-1] - times[split - 1]) / max(times[split - 1] - times[0], 1)
            size = during / max(1, _RATE_FACTOR * usual)
        if size >= 1:
            yield size, column, before, during


def _part(key: Labels, names_exporter: bool) -> str:
    labels = dict(key)
    names = ["gpu"] if "gpu" in labels else [name for name in PART_LABELS if name in labels]
    part = " ".join(f"{_PART_WORDS.get(name, name)} {labels[name]}" for name in names) or "the host"
    return f"{part} at {labels.get(EXPORTER_LABEL)}" if names_exporter else part


def hardware_sentence(facts: dict[str, Any]) -> str:
    """What a finding's evidence says of the machine, with a space in front; or nothing."""
    if not isinstance(moves := facts.get("hardware"), list):
        return ""
    if not (said := [_in_words(move) for move in moves if move["what"] in SENSORS]):
        return " No clock, temperature or error count of its machine moved with it."
    return f" On its machine, {words.listed(said, 'and')}."


def _in_words(move: dict[str, Any]) -> str:
    sensor, before, during = SENSORS[move["what"]], move["before"], move["during"]
    part = move["part"] + (f" (and {move['others']} more)" if move["others"] else "")
    if sensor.kind == "code":
        return f"{part} reported {sensor.what} {during:.0f}"
    if sensor.kind == "count":
        return f"{part} had {sensor.what}" + ("" if sensor.unit else f" ({during:,.0f} more)")
    went = "fell" if during < before else "rose"
    return (
        f"the {sensor.what} of {part} {went} from {before:,.0f} to {f'{during:,.0f} {sensor.unit}'.strip()}"
    )
