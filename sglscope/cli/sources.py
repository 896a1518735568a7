"""Tells what kind of source the user has named, and opens those that are not live servers."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from sglscope.cli.flags import TimeFlags, WatchFlags, parse_labels, text
from sglscope.common.errors import InputError
from sglscope.common.times import Span

if TYPE_CHECKING:
    from sglscope.collectors.logs.files import Progress
    from sglscope.storage.history import History

_FILE_SUFFIXES = (".html", ".log", ".txt", ".gz", ".xz", ".bz2", ".zst")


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

    def url(
        self, sources: Sequence[str] | None, is_prometheus: Callable[[str], bool] | None = None
    ) -> str | None:
        """That of the flag, or a lone source that `is_prometheus` recognises."""
        if self.prometheus and sources:
            raise InputError("Give either targets or --prometheus, not both.")
        if (
            is_prometheus
            and sources
            and len(sources) == 1
            and not _is_path(sources[0])
            and is_prometheus(sources[0])
        ):
            return sources[0]
        if (self.prometheus_tenant or self.prometheus_label) and not self.prometheus:
            raise InputError(
                f"--prometheus-{'tenant' if self.prometheus_tenant else 'label'} needs --prometheus."
            )
        return self.prometheus

    def open(
        self, url: str, watching: WatchFlags, times: TimeFlags, **keeping: Any
    ) -> AbstractContextManager[tuple["History", Span]]:
        from sglscope.opening import open_prometheus_range

        return open_prometheus_range(
            url,
            watching.settings(None, **keeping),
            times.range,
            ca_file=watching.ca_path,
            tenant=self.prometheus_tenant,
            labels=parse_labels(self.prometheus_label or ()),
        )


def are_files(sources: Sequence[str]) -> bool:
    files = [source for source in sources if _is_path(source)]
    if files and len(files) < len(sources):
        raise InputError(
            f"{files[0]} is a file or a folder, and has to be given alone or with other logs. "
            "To follow a server's log, use --log."
        )
    return bool(files)


def open_range(sources: Sequence[str], watching: WatchFlags, times: TimeFlags) -> tuple["History", Span]:
    """One snapshot, one recording, or any number of logs; and the part of it that was asked for."""
    from sglscope import opening

    settings = times.applied_to(watching.judging())
    gc.disable()  # Reading makes millions of objects and hardly a cycle, and collections would add a tenth.
    try:
        with reading_progress(opening.log_paths(sources)) as on_progress:
            return opening.open_range(sources, settings, times.range, on_progress)
    finally:
        gc.enable()


@contextmanager
def reading_progress(paths: Sequence[str]) -> Iterator["Progress"]:
    from rich import progress

    from sglscope.cli.printing import console

    size = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    errors = console(stderr=True)
    is_shown = errors.is_terminal and bool(paths)
    with progress.Progress(
        "Reading", progress.BarColumn(), *columns, console=errors, transient=True, disable=not is_shown
    ) as bar:
        task = bar.add_task("", total=size)

        def advance(read: int) -> None:
            if bar.finished:  # A log is read a second time where a range allows finer steps.
                bar.reset(task)
            bar.advance(task, read)

        yield advance


def _is_path(source: str) -> bool:
    if "://" in source:
        return False
    if os.path.exists(source):  # noqa: PTH110 - Path.exists raises on a very long name
        return True
    path = re.sub(r"^[^=/\\*]+=", "", source)
    looks_like_one = (
        path == "-" or path.startswith(("/", "./", "../", "~")) or path.lower().endswith(_FILE_SUFFIXES)
    )
    return looks_like_one or "*" in path or (path != source and os.path.isfile(path))  # noqa: PTH113
