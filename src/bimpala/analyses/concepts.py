"""What `probe` and `explain` ask about, in words."""

from collections.abc import Sequence
from typing import NamedTuple

_CELL = "in the cell {cell}: its column from the left and its row from the bottom of the whole world, counted from 0"
_QUESTIONS = {
    "cheese_at": f"whether the cheese is {_CELL}",
    "mouse_at": f"whether the mouse is {_CELL}",
    "next_move": "which move begins the shortest way to the cheese",
    "distance": "how many steps away the cheese is",
    "keys_held": "how many keys the player holds",
    "next_target": "which key, lock or gem the player must reach next",
    "gem_quadrant": "which quarter of the level the gem is in",
}


class Asked(NamedTuple):
    """A concept, or the file of a user's examples."""

    name: str | None
    cell: Sequence[int] | None = None
    label: str | None = None

    def __str__(self) -> str:
        cell = f" {tuple(self.cell)}" if self.cell else ""
        label = f" = {self.label}" if self.label else ""
        return f"{self.name or 'your labels'}{cell}{label}"

    def in_words(self) -> str:
        question = _QUESTIONS.get(self.name or "", "for labels that were given with the frames")
        return f"The probe “{self}” asks {question.format(cell=tuple(self.cell or ()))}."
