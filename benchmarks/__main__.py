"""`python -m benchmarks [NAME...] [--full]` prints one table, in Markdown."""

import importlib
import sys

QUICK = (
    "freshness",
    "tick",
    "crowd",
    "retention",
    "startup",
    "scaling",
    "snapshot",
    "kv_events",
    "logs",
    "past_logs",
    "requests",
    "families",
    "exporter",
    "scan",
    "collect",
    "weeks",
)
LONG = ("collect_memory", "review", "month", "soak", "watched")


def main(arguments: list[str]) -> None:
    names = [name for name in arguments if name != "--full"] or QUICK + LONG * ("--full" in arguments)
    if unknown := set(names) - {*QUICK, *LONG}:
        sys.exit(f"No benchmark is named {', '.join(unknown)}. There are {', '.join(QUICK + LONG)}.")
    print("| Benchmark | What | Measured | Must reach | Holds |\n|---|---|---|---|---|", flush=True)
    for name in names:
        for line in importlib.import_module(f"benchmarks.{name}").lines():
            holds = {True: "yes", False: "**no**", None: ""}[line.holds]
            print(f"| {name} | {line.what} | {line.measured} | {line.goal} | {holds} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
