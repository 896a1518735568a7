"""`serve`, `demo` and `collect`: the commands that run until they are stopped."""

import re
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option

from sglscope.cli.flags import (
    ExtraFlags,
    ListenFlags,
    LoginFlags,
    RetentionFlags,
    Sources,
    Targets,
    TimeFlags,
    WatchFlags,
    text,
)
from sglscope.cli.notify import NotifyFlags, receivers_in
from sglscope.cli.sources import PrometheusFlags, options_for
from sglscope.common.errors import InputError
from sglscope.common.times import Range
from sglscope.sources import resolve


def serve(
    watching: WatchFlags,
    times: TimeFlags,
    keeping: RetentionFlags,
    listening: ListenFlags,
    login: LoginFlags,
    extras: ExtraFlags,
    telling: NotifyFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
) -> None:
    """Show the live page."""
    from sglscope.cli import running

    access = listening.access(login)
    running.check_ports(listening, extras)
    source = scraping.source(sources, watching.ca_path)
    if source.has_past and (
        keeping.record or telling.notify or extras.snapshot_dir or extras.bridge_port is not None
    ):
        raise InputError("--record, --notify, --snapshot-dir and --bridge-port need live targets.")
    more: dict[str, Any] = asdict(keeping) | {"trusted_proxies": extras.trusted_proxy}
    options = options_for(source, watching, times, scraping, **more)
    receivers = []
    if not source.has_past:
        settings = telling.added_to(options.settings(sources or []))
        receivers, options = receivers_in(settings), replace(options, settings=lambda _: settings)
        running.prepare_process()
    with source.follow(options) as (history, span, collector):
        asked = times.range
        if source.has_past:
            running.prepare_process()  # After the reading, so that what was read is never walked for garbage.
            if asked and not (history.origin.live and times.end is None):
                asked = Range(*span, asked.zone)
        running.serve_page(history, listening.port, access, extras, asked, collector, receivers)


def demo(
    times: TimeFlags,
    listening: ListenFlags,
    login: LoginFlags,
    extras: ExtraFlags,
    telling: NotifyFlags,
    servers: Annotated[int, Option(min=1, metavar="N", help="How many servers.")] = 3,
    ranks: Annotated[int, Option(min=1, metavar="N", help="How many ranks in each.")] = 4,
    scenario: Annotated[str, Option(metavar="NAME", help="What happens; see above.")] = "default",
    release: Annotated[
        str, Option("--release", metavar="RELEASE", help="The SGLang release to speak as.")
    ] = "0.5.20",
    seed: Annotated[int, Option(metavar="N", help="Another seed gives other traffic.")] = 1,
    history: Annotated[
        str, Option(metavar="TIME", help="How much past the page opens with; 0 for none.")
    ] = "15m",
    interval: Annotated[str | None, text("TIME", "How often to poll. Default: 1s.")] = None,
) -> None:
    """Show the live page of a simulated fleet.

    \b
    Scenarios: default, healthy, pd, speculative,
      unreachable, rank-silent, rank-missing, no-progress, kv-exhausted,
      slots-full, backlog, imbalance, pd-stuck, kv-leak, cache-cold,
      cache-thrash, kv-events-unreliable, legacy-caller, paused, starting,
      long-step, cuda-graphs, slow-steps, prefill-starves-decode,
      speculation-wasted, slow-transfer, pd-waiting, front-end-busy,
      mamba-full, adapters-full, requests-fail, clients-give-up,
      unexplained, router-overloaded, breakers-open, orphaned-work.

    The last one always speaks as SGLang 1.0.1 or later.
    """
    from sglscope.cli import running
    from sglscope.config.settings import settings_from
    from sglscope.watching.running import demo_spec, simulating

    access = listening.access(login)
    running.check_ports(listening, extras)
    spec = demo_spec(servers, ranks, scenario, release, seed, history)
    settings = settings_from([], interval=interval, trusted_proxies=extras.trusted_proxy)
    # The simulated fleet must not page anyone through a variable that was set for the real one.
    receivers = receivers_in(settings := telling.added_to(settings)) if telling.notify else []
    print("Starting the simulated fleet…", file=sys.stderr)
    running.prepare_process()
    with simulating(settings, spec) as collector:
        running.serve_page(collector.store, listening.port, access, extras, times.range, collector, receivers)


def collect(
    watching: WatchFlags,
    keeping: RetentionFlags,
    listening: ListenFlags,
    telling: NotifyFlags,
    targets: Targets = None,
    shard: Annotated[str | None, text("I/N", "Take share I of N of the targets, counting from 0.")] = None,
) -> None:
    """Collect without a page, for Prometheus or a recording."""
    from sglscope.cli import running
    from sglscope.watching.running import collecting

    access = listening.access()
    running.check_ports(listening, ExtraFlags())
    if (source := resolve(targets or [], watching.ca_path)).has_past:
        raise InputError(f"`collect` polls live servers, and this is {source.noun}. Open it with `serve`.")
    settings = watching.settings(targets or [], lean=True, **asdict(keeping))
    if shard is not None:
        if not (parts := re.fullmatch(r"\s*(\d{1,5})\s*/\s*(\d{1,5})\s*", shard)):
            raise InputError(f"{shard!r} is not a shard. Write I/N, with I from 0 to N-1.")
        settings = replace(settings, shard=(int(parts[1]), int(parts[2])))
    receivers = receivers_in(settings := telling.added_to(settings))
    running.prepare_process(with_page=False)
    with collecting(settings) as collector:
        running.serve_metrics(collector, listening.port, access, receivers)
