"""Adds and removes users' notes. A note is an event, so it goes wherever events go."""

from math import floor

from msgspec.structs import replace

from sglscope.common import limits, words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.model.notes import NOTE, note_id, removal_of
from sglscope.model.records import WHOLE_FLEET, Event
from sglscope.storage.history import History


def add_note(history: History, text: str, time: float, target: str | None = None) -> Event:
    """The text becomes one line. Without a target, the note is about the whole fleet."""
    if (store := history.store) is None:
        raise InputError("Prometheus is only read, so it cannot take a note.")
    if not isinstance(text, str) or not text.strip():
        raise InputError("A note needs some text.")
    text = words.printable(" ".join(text.split()))
    if len(text) > limits.TIMELINE_NOTE_CHARS:
        raise InputError(
            f"The note has {len(text):,} characters, which is over the limit of {limits.TIMELINE_NOTE_CHARS}."
        )
    if target is not None and target not in (names := [info.name for info in history.subjects()]):
        raise InputError(f"No target is named {target!r}.{did_you_mean(str(target), names)}")
    # Files round to a microsecond, which could otherwise put a note after the end of the data.
    note = Event(floor(time * 1e6) / 1e6, target or WHOLE_FLEET, NOTE, text)
    while removal_of(note) in history.note_removals(note.time, note.time + 1e-5):
        note = replace(note, time=round(note.time - 1e-6, 6))  # Or its earlier removal would hide it.
    notes = [event for event in history.events() if event.kind == NOTE]
    if note not in notes:  # A notebook's cell is often run twice.
        if len(notes) >= limits.NOTES:
            raise InputError(f"There are {limits.NOTES:,} notes already, which is the limit.")
        store.add_event(note)
    return note


def remove_note(history: History, wanted_id: str) -> Event:
    if (store := history.store) is None:
        raise InputError("Prometheus is only read, so a note cannot be removed from it.")
    notes = (event for event in history.events() if event.kind == NOTE)
    if (note := next((each for each in notes if note_id(each) == wanted_id), None)) is None:
        raise InputError("That note has been removed already.")
    store.add_event(removal_of(note))
    return note
