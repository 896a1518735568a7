"""Compares what sglscope estimates from a drill's server log with what the drill's clients measured."""

from datetime import UTC
from tempfile import NamedTemporaryFile

import numpy as np

from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.measurement.measurement import Measurement
from sglscope.watching.past_logs import open_logs

TOLERANCE = 0.25
_FEWEST = 10


def estimates(recording):
    """By drill and figure, the estimate and the clients' value. An unknown figure is left out."""
    with NamedTemporaryFile("w", suffix=".log") as file:
        file.write(recording.log)
        file.flush()
        history = open_logs([file.name], Settings(log_zone=UTC))
    found = {}
    for span in recording.spans:
        sent = [each for each in recording.requests if span.start <= each.sent < span.end]
        if sum(each.outcome == "ok" for each in sent) >= _FEWEST:
            ours = Measurement(history, Span(span.start, span.end), [history.targets()[0].name]).service
            pairs = {name: (getattr(ours, name), value) for name, value in _measured(sent, span).items()}
            found[span.name] = {name: pair for name, pair in pairs.items() if pair[0] is not None}
    return found


def _measured(sent, span):
    answered, seconds = [each for each in sent if each.outcome == "ok"], span.end - span.start
    first_s = [each.first_token - each.sent for each in sent if each.first_token]
    later_s = sum(each.last_token - each.first_token for each in answered)
    return {
        "requests_per_s": len(answered) / seconds,
        "output_tokens_per_s": sum(each.tokens for each in sent) / seconds,
        "ttft_mean_s": np.mean(first_s),
        "ttft_p99_s": np.percentile(first_s, 99),
        "tpot_mean_s": later_s / sum(each.tokens - 1 for each in answered),
    }
