"""Opens a Prometheus that holds either the series of `sglscope collect` or SGLang's own."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sglscope.common.errors import InputError
from sglscope.common.times import Range, Span
from sglscope.config.settings import Settings
from sglscope.diagnosis.rules import describe
from sglscope.sglang.series import SERVER_MARKERS
from sglscope.sources.source import Opened, Options, Source
from sglscope.storage.history import History
from sglscope.storage.prometheus.api import TENANT_VARIABLE, Api, PrometheusError
from sglscope.storage.prometheus.history import NoCollectorError, PrometheusHistory
from sglscope.watching.scraped import NoServersError, ScrapedFleet

PROMETHEUS_TOKEN_VARIABLE = "SGLSCOPE_PROMETHEUS_TOKEN"

_LONGEST_PAST_S = 3650 * 86_400
_LEAD_IN_S = 300  # This much is read before a range, so that the rules learn what is usual.


@dataclass(frozen=True)
class Prometheus(Source):
    """Prometheus, or a server that answers its queries."""

    url: str
    noun, reads_only_the_range = "a Prometheus", True

    @contextmanager
    def follow(self, options: Options) -> Iterator[Opened]:
        """Times such as `02:10` are the latest up to now."""
        now, asked = time.time(), options.asked
        first, last = asked.around(Span(now - _LONGEST_PAST_S, now))
        start, end = None if asked.start is None else first, None if asked.end is None else last
        with open_prometheus(
            self.url,
            token=os.environ.get(PROMETHEUS_TOKEN_VARIABLE),
            ca_file=options.ca_file,
            labels=options.labels,
            tenant=options.tenant,
            start=start and start - _LEAD_IN_S,
            end=end,
            settings=options.settings(None),
        ) as history:
            yield Opened(history, Range(start, end, asked.zone).within(history))


def open_prometheus(
    url: str,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    labels: Mapping[str, str] | None = None,
    tenant: str | None = None,
    start: float | None = None,
    end: float | None = None,
    settings: Settings | None = None,
) -> AbstractContextManager[History]:
    """`labels` narrows it to series that have them, where one Prometheus holds several fleets.

    `tenant` is Mimir's, and defaults to SGLSCOPE_PROMETHEUS_TENANT.

    A Prometheus without sglscope's series is read for SGLang's own. Those are judged here, by `settings`,
    from `start` (by default an hour back) to `end` (by default for as long as it stays open).
    """
    api = Api(url, token, ca_file, labels or {}, tenant or os.environ.get(TENANT_VARIABLE))
    try:
        with suppress(NoCollectorError):
            return PrometheusHistory(api, describe, settings.objectives if settings else ())
        return ScrapedFleet(api, start, end, settings or Settings())
    except NoServersError as when:
        api.close()
        chosen = ", ".join(f"{name}={value}" for name, value in (labels or {}).items())
        raise InputError(
            f"Prometheus at {api.url} has no series of sglscope's, "
            f"and no {' or '.join(SERVER_MARKERS)} {when}"
            f"{chosen and f' with {chosen}'}. Have it scrape SGLang, started with --enable-metrics, "
            "or `sglscope collect`."
        ) from None
    except PrometheusError as error:
        api.close()
        raise InputError(str(error)) from None
