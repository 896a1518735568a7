"""Applies the flag that a finding names to the same load, and sees whether harm falls."""

import re
from dataclasses import replace

from tests.drills.score import hurt_at

_FLAG_AND_VALUE = re.compile(r"^Use (--[a-z-]+) (\w+)|(--[a-z-]+).* Try (\d+)\.")


def named_in(finding):
    """The first flag of the remedy with its value, read as an operator would. None if there is none."""
    match = _FLAG_AND_VALUE.search(finding.remedy)
    return match and tuple(filter(None, match.groups()))


def retrial(session, name, flag):
    """The session that runs one drill again with the flag, and with nothing staged."""
    drill = next(drill for drill in session.drills if drill.name == name)
    healthy = replace(drill, name=f"{name} with {' '.join(flag)}", causes=())
    return replace(session, name=f"{name}-remedy", drills=(healthy,), flags=(*session.flags, *flag))


def hurt_share(recording, usual):
    return sum(hurt_at(each, usual) < float("inf") for each in recording.requests) / len(recording.requests)
