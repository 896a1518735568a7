from contextlib import ExitStack
from pathlib import Path

import sglscope

ROOT = Path(__file__).parents[2]


def fleet_of(collector):
    return sglscope.Fleet(collector.store, ExitStack())
