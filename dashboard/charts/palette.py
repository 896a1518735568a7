"""Gives each rank one colour and line style, for every chart and table."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sglscope.dashboard.selection import Rank

# After Okabe and Ito's and Paul Tol's colour-blind-safe sets, in tones that show on white and on near black.
COLOURS = ("#3d85e0", "#e69f00", "#14a37f", "#d6709f", "#5cc2ee", "#dd5f1b", "#8c6fe0", "#a3a832")
NEUTRAL = "#8791a3"
SEVERITY_COLOURS = {"critical": "#e5484d", "warning": "#e8a013"}

MOST_LINES = 16
WORST_FEW = 4


class Look(NamedTuple):
    """The colour and line style of one rank."""

    colour: str
    dotted: bool = False

    @classmethod
    def of_slot(cls, slot: int) -> "Look":
        return cls(COLOURS[slot % len(COLOURS)], slot >= len(COLOURS))


class Palette:
    """The ranks that have a line of their own, by slot. A rank keeps its slot for as long as it can."""

    def __init__(self) -> None:
        self.slots: dict[int, Rank] = {}
        self.crowded = False
        self._remembered: dict[Rank, int] = {}

    def look(self, rank: Rank) -> Look | None:
        return next((Look.of_slot(slot) for slot, holder in self.slots.items() if holder == rank), None)

    def places(self, ranks: Sequence[Rank]) -> dict[int, int]:
        """Where each slot's rank stands among `ranks`."""
        return {slot: ranks.index(rank) for slot, rank in self.slots.items()}

    def assign(self, ranks: Sequence[Rank], worst: Sequence[Rank], fleet: Sequence[Rank]) -> None:
        self.crowded = len(ranks) > MOST_LINES
        drawn = worst[:WORST_FEW] if self.crowded else ranks
        # Slots go to the whole fleet if it fits. If not, those that are drawn now have the first claim.
        owners = (
            fleet
            if len(fleet) <= MOST_LINES
            else sorted(drawn, key=lambda rank: rank not in self.slots.values())
        )
        holders: dict[int, Rank] = {}
        for rank in owners:
            if rank in self._remembered:
                holders.setdefault(self._remembered[rank], rank)
        free = (slot for slot in range(MOST_LINES) if slot not in holders)
        holders |= {next(free): rank for rank in owners if rank not in holders.values()}
        slot_of, present = {rank: slot for slot, rank in holders.items()}, set(fleet)
        self._remembered = {
            rank: slot for rank, slot in self._remembered.items() if rank in present
        } | slot_of
        self.slots = {
            slot_of[rank]: rank
            for rank in (sorted(drawn, key=slot_of.__getitem__) if self.crowded else drawn)
        }

    def swap_one(self, worst: Sequence[Rank], troubled: Collection[Rank]) -> int | None:
        """With too many ranks to draw, give the healthiest slot to a rank that is now among the worst."""
        newcomer = next((rank for rank in worst[:WORST_FEW] if rank not in self.slots.values()), None)
        if not self.crowded or newcomer is None:
            return None
        slot = max(self.slots, key=lambda slot: worst.index(self.slots[slot]))
        # Healthy ranks trade places all the time, and lines that followed them would only flicker.
        if newcomer not in troubled and worst.index(self.slots[slot]) < len(worst) // 2:
            return None
        self.slots[slot], self._remembered[newcomer] = newcomer, slot
        return slot
