"""The command line. Commands import what they need when they run, so that --help is quick."""

import logging
import signal
import sys
from typing import Annotated

import typer

import sglscope
from sglscope.cli import audit, serve, snapshot, status
from sglscope.cli.flags import grouped

app = typer.Typer(
    help="See what every data-parallel rank of an SGLang fleet is doing, and what is wrong.",
    epilog="Exit status: 0 fine, 1 something critical or breaking was found, 2 bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold keys
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    serve.serve,
    serve.demo,
    status.status,
    snapshot.snapshot,
    audit.callers,
    audit.scan,
    serve.collect,
):
    app.command()(grouped(command))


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
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", level=logging.WARNING)
    logging.getLogger("sglscope").setLevel(logging.INFO)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it unwinds as Ctrl-C does
    try:
        app(prog_name="sglscope")
    except sglscope.SglscopeError as error:
        print(f"sglscope: {error}", file=sys.stderr)
        sys.exit(2)
