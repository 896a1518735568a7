"""The command line. Commands import what they need when they run, so that --help is quick."""

import gc
import io
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import sglscope
from sglscope.cli import audit, capacity, compare, notify, report, requests, serve, snapshot, status
from sglscope.cli.command import add_command, exit_regardless
from sglscope.common.words import printable

_THREADS_END_WITHIN_S = 0.3

app = typer.Typer(
    help="See what every data-parallel rank of an SGLang fleet is doing, and what is wrong.",
    epilog="Exit status: 2 for bad usage or input. status, callers and scan also exit 1 if something is "
    "critical or breaking, and 2 if they cannot tell.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, which can hold keys
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    serve.serve,
    serve.demo,
    status.status,
    report.report,
    snapshot.snapshot,
    requests.requests,
    compare.compare,
    capacity.capacity,
    audit.callers,
    audit.scan,
    serve.collect,
    notify.notify,
    notify.silence,
):
    add_command(app, command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sglscope {sglscope.__version__}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Typer shows the flags of this function before the commands."""


class _LogFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {printable(record.message)}"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it unwinds as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe's encoding may lack our dashes
    _ensure_home()
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormat())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("sglscope").setLevel(logging.INFO)
    try:
        invoke(sys.argv[1:])
    except SystemExit as end:
        with suppress(OSError):
            sys.stdout.flush()
        exit_regardless(_THREADS_END_WITHIN_S, end.code if isinstance(end.code, int) else 1)
        gc.freeze()  # or Python would spend 0.3 s on collecting garbage as it exits
        raise


def _ensure_home() -> None:
    """A service's user may have no home folder, and Bokeh then fails on import."""
    try:
        Path.home()
    except RuntimeError:
        os.environ["HOME"] = os.sep


def invoke(arguments: list[str]) -> None:
    """Run a command line in this process. It always ends by raising SystemExit."""
    try:
        app(arguments, prog_name="sglscope")
    except sglscope.SglscopeError as error:
        print(f"sglscope: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
