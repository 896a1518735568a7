"""Opens the source that a command was given, with the flags that say how."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from sglscope.cli.flags import TOKEN_VARIABLE, TimeFlags, WatchFlags, secret, text
from sglscope.common.errors import InputError
from sglscope.common.words import parse_duration
from sglscope.sources import resolve
from sglscope.sources.source import Opened, Options, Source

Duration = Annotated[str | None, text("TIME", "How long to watch servers. Default: 60s.", "--for")]
TokenFile = Annotated[Path | None, text("FILE", f"A running sglscope's token. Default: {TOKEN_VARIABLE}.")]


@dataclass
class PrometheusFlags:
    """Which Prometheus."""

    prometheus: Annotated[
        str | None, text("URL", "The fleet that this Prometheus scrapes, from SGLang or from `collect`.")
    ] = None
    prometheus_label: Annotated[
        list[str] | None, text("NAME=VALUE", "Only the servers with this label. Can be repeated.")
    ] = None
    prometheus_tenant: Annotated[
        str | None, text("ID", "Mimir's tenant, sent as X-Scope-OrgID. Default: SGLSCOPE_PROMETHEUS_TENANT.")
    ] = None

    def source(self, typed: Sequence[str] | None, ca_file: Path | None) -> Source:
        """The Prometheus of the flag, or else what was typed."""
        if self.prometheus and typed:
            raise InputError("Give either targets or --prometheus, not both.")
        if self.prometheus or self.prometheus_tenant or self.prometheus_label:
            from sglscope.sources.prometheus import Prometheus

            source = Prometheus(self.prometheus) if self.prometheus else resolve(typed or [], ca_file)
            if not isinstance(source, Prometheus):
                flag = "--prometheus-tenant" if self.prometheus_tenant else "--prometheus-label"
                raise InputError(f"{flag} needs --prometheus.")
            return source
        return resolve(typed or [], ca_file)

    @property
    def labels(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, equals, value in (each.partition("=") for each in self.prometheus_label or ()):
            if not equals:
                raise InputError(f"{name[:40]!r} is not a label. Write NAME=VALUE, as in namespace=prod.")
            if found.setdefault(name.strip(), value) != value:
                raise InputError(f"The label {name[:40]!r} is given two values, and a series has only one.")
        return found


def options_for(
    source: Source,
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    duration: str | None = None,
    token_file: Path | None = None,
    **settings: Any,
) -> Options:
    if duration and source.has_past:
        raise InputError(
            f"--for is for watching servers, and this is {source.noun}. "
            "Choose from its past with --from and --to."
        )
    return Options(
        partial(watching.settings, zone=times.zone, **settings),
        times.range,
        parse_duration(duration) if duration else None,
        watching.ca_path,
        secret(token_file, TOKEN_VARIABLE, "token"),
        scraping.labels,
        scraping.prometheus_tenant,
        progress_bar,
    )


def read(
    typed: Sequence[str] | None,
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    duration: str | None,
    token_file: Path | None,
) -> AbstractContextManager[Opened]:
    source = scraping.source(typed, watching.ca_path)
    return source.read(options_for(source, watching, times, scraping, duration, token_file))


@contextmanager
def progress_bar(unit: Literal["bytes", "seconds"], total: float | None) -> Iterator[Callable[[float], None]]:
    from rich import progress

    from sglscope.cli.printing import console

    errors = console(stderr=True)
    title = "Reading" if unit == "bytes" else "Watching; Ctrl-C ends it early"
    amounts = (progress.DownloadColumn(), progress.TransferSpeedColumn()) if unit == "bytes" else ()
    columns: tuple[Any, ...] = (title, progress.BarColumn(), *amounts, progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))
