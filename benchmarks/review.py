"""The review of 30 days of 64 ranks, with four objectives and a price. The recording is that of `weeks`.

Each figure is of the whole command, with its imports.
"""

import tempfile
from collections.abc import Iterator

from benchmarks.measuring import Line, at_most, cost_of
from benchmarks.weeks import recorded_month

FLAGS = ("--by", "day", "--gpu-price", "2.50", "--slo", "ttft_p90=2s,itl_p99=200ms,e2e_p90=60s,errors=1%")


def lines() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        month = recorded_month(scratch)
        for form, flags in (("Markdown", ()), ("JSON, with the post-mortem's totals", ("--json",))):
            seconds, peak = cost_of("report", month, *FLAGS, *flags)
            yield at_most(f"A review of 30 days of 64 ranks, as {form}", seconds, 10, "s")
            yield at_most("The memory of that", peak, 600, "MB")
