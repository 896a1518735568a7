"""Finds the client whose traffic is behind a finding."""

from math import sqrt
from typing import Any

import numpy as np

from sglscope.common import words
from sglscope.model.requests import Requests
from sglscope.model.samples import Floats
from sglscope.storage.history import History
from sglscope.storage.requests import OTHER_CLIENTS

_BEFORE_S, DURING_S = 300, 60
_LEAD_S = 5  # Traffic changes a little before a queue shows it.
_SHORTEST_BEFORE_S = 10
_FEWEST_REQUESTS = 10
_RISE_FACTOR, _RISE_SHARE, _NOISE_SIGMAS = 2, 0.5, 3
_MOST_SHARE = 2 / 3


def client_evidence(history: History, target: str, since: float, now: float) -> dict[str, Any]:
    """The client that grew far more than the others; or, with nothing to compare with, that sends most."""
    split, end = since - _LEAD_S, min(now, since + DURING_S)
    requests = history.requests(split - _BEFORE_S, end).of_targets([target])
    names, places = requests.numbered("client")
    is_during = requests["time"] >= split
    if len(names) < 2 or not is_during.any():
        return {}
    before_s = split - requests["time"][0]
    during_s = end - (split if before_s > 0 else requests["time"][0])

    def sums(amounts: Floats) -> list[Floats]:
        return [np.bincount(places, amounts * side).astype(float) for side in (~is_during, is_during)]

    counts = sums(requests["weight"])[1]
    for measure, amounts in (("requests", requests["weight"]), ("tokens", _tokens(requests))):
        before, during = sums(amounts)
        if before_s < _SHORTEST_BEFORE_S:
            top, usual = int(during.argmax()), None
            stands_out = during[top] >= _MOST_SHARE * during.sum() > 0
        else:
            expected = before * during_s / before_s
            top = int((during - expected).argmax())
            usual = before[top] / before_s
            noise = during[top] / sqrt(max(counts[top], 1))
            stands_out = (
                _rose_alone(top, expected, during) and during[top] - expected[top] > _NOISE_SIGMAS * noise
            )
        if stands_out and counts[top] >= _FEWEST_REQUESTS and names[top] not in ("", OTHER_CLIENTS):
            return {
                "client": names[top],
                "measure": measure,
                "client_share": round(float(during[top] / during.sum()), 2),
                "client_per_s": round(float(during[top] / max(during_s, 1)), 1),
                "client_usual_per_s": usual if usual is None else round(float(usual), 1),
            }
    return {}


def _rose_alone(client: int, expected: Floats, during: Floats) -> bool:
    others_growth = (during.sum() - during[client]) / max(expected.sum() - expected[client], 1)
    return bool(
        during[client] >= _RISE_FACTOR * expected[client] * max(1, others_growth)
        and during[client] - expected[client]
        >= _RISE_SHARE * max(during.sum() - expected.sum(), expected.sum())
    )


def _tokens(requests: Requests) -> Floats:
    return np.asarray(
        np.nan_to_num(requests["prompt_tokens"] + requests["output_tokens"]) * requests["weight"]
    )


def client_sentence(facts: dict[str, Any]) -> str:
    """What a finding's evidence says of a client, with a space in front; or nothing."""
    if "client_share" not in facts:
        return ""
    rate, usual = words.number(facts["client_per_s"]), facts["client_usual_per_s"]
    change = (
        "" if usual is None else f", up from {words.number(usual)}" if usual else ", and sent none before"
    )
    share = f"{words.percent(facts['client_share'])} of the {facts['measure']}"
    return f" The client {facts['client']} sends {share}: {rate} a second{change}."
