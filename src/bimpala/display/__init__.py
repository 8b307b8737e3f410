"""Text for people: tables, numbers, words and progress bars."""

from bimpala.display.parts import WIDE, Parts, Shown, Table, estimate, number, print_parts

__all__ = ["WIDE", "Parts", "Shown", "Table", "estimate", "number", "print_parts"]
