"""The `bimpala` command: it parses its arguments, calls one function, and prints."""

from bimpala.cli.main import main

__all__ = ["main"]
