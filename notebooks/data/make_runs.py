"""Builds the tuning notebook's snapshots from real recordings: `python -m notebooks.data.make_runs`."""

from pathlib import Path

from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.embedding import embed
from tests.drills.tuning import span_of, watched

if __name__ == "__main__":
    for name in ("2-slots", "8-slots"):
        # They hold the data without the page, which would add 1.5 MB of scripts to each.
        data = embed(pack(watched(name, "gpu-a"), *span_of(name, "open")))
        Path(__file__).with_name(f"{name}.html").write_text(f"<!DOCTYPE html>\n{data}\n")
