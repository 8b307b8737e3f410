"""Argument types and options that several commands share."""

import argparse
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from bimpala.errors import InputError

if TYPE_CHECKING:
    import torch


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


def add_agent(parser: argparse.ArgumentParser, device: str | None = "cpu") -> None:
    parser.add_argument("agent", help="a bundled name (maze, maze_relu), a run folder, a checkpoint or an agent file")
    add_device(parser, device)


def add_device(parser: argparse.ArgumentParser, default: str | None = "cpu") -> None:
    usual = default or "cpu, and for a replay the kind that trained the run"
    parser.add_argument("--device", type=_device, default=default, help=f"cpu, cuda or cuda:N (default: {usual})")


def _device(text: str) -> "torch.device":
    import torch

    from bimpala.devices import find_device

    try:
        device = find_device(text)
    except InputError as error:  # argparse would hide a ValueError's words
        raise argparse.ArgumentTypeError(str(error)) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # it would round convolutions to three digits
    return device


def add_out(parser: argparse.ArgumentParser, default: str = "under analyses/") -> None:
    parser.add_argument("--out", type=Path, help=f"folder for figures and data (default: {default})")
