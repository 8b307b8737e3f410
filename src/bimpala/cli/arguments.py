"""Argument types and options that several commands share."""

import argparse
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import NoReturn

from bimpala.errors import InputError


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def integer(text: str) -> int:
    """A whole number as people type it.

    >>> integer("25e6"), integer("1_000")
    (25000000, 1000)
    """
    try:
        number = Decimal(text)
        if abs(number) < 10**19 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 19 digits")


def add_agent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", help="a bundled name (maze, maze_relu), a run folder, a checkpoint or an agent file")


def add_out(parser: argparse.ArgumentParser, default: str = "under analyses/") -> None:
    parser.add_argument("--out", type=Path, help=f"folder for figures and data (default: {default})")
