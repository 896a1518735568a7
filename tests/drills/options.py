"""The command line that both kinds of drills share."""

import argparse
from pathlib import Path


def read_options(description, names):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sessions", nargs="*", help=", ".join(names))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/drills"), help="Where the recordings go.")
    parser.add_argument("--again", action="store_true", help="Score the recordings there, and start nothing.")
    options = parser.parse_args()
    if unknown := set(options.sessions) - set(names):
        parser.error(f"there is no session {unknown.pop()}")
    options.out.mkdir(parents=True, exist_ok=True)
    return options
