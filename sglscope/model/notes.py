"""Tells notes apart. Files are only appended to, so a note is removed by a second event that names it."""

from collections.abc import Iterable
from hashlib import sha256

from sglscope.model.records import Event

NOTE, NOTE_REMOVED = "note", "note-removed"


def note_id(note: Event) -> str:
    return sha256(f"{note.time:.6f} {note.target} {note.message}".encode()).hexdigest()[:16]


def removal_of(note: Event) -> Event:
    """It has the note's time and target, so that whoever reads the one also reads the other."""
    return Event(note.time, note.target, NOTE_REMOVED, note_id(note))


def without_removed(events: Iterable[Event], removals: Iterable[Event]) -> list[Event]:
    removed = {each.message for each in removals if each.kind == NOTE_REMOVED}
    return [
        each
        for each in events
        if each.kind != NOTE_REMOVED and not (each.kind == NOTE and note_id(each) in removed)
    ]
