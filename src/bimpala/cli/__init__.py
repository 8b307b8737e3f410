"""The `bimpala` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(args)`."""

from bimpala.cli.main import main

__all__ = ["main"]
