"""Finding the subcommand, and turning its failures into one line and an exit status."""

import contextlib
import sys
from collections.abc import Sequence
from importlib import import_module

from bimpala import __version__
from bimpala.cli.arguments import Parser
from bimpala.errors import InputError, RunError

COMMANDS = {
    "fit": "train an agent, or any other Lightning module, from a config",
    "evaluate": "play seeded levels: return, share solved and steps",
    "attribute": "trace a prediction to the training experience behind it",
    "decompose": "eigenfilters of a bilinear layer, for one direction",
    "ablate": "play with only the top k eigenfilters",
    "probe": "probe every site for a concept, with controls",
    "explain": "read a probe as eigenfilters, and test it by intervention",
    "compare": "learning curves and shared mechanisms of several runs",
    "report": "one HTML page that explains an agent",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Status 0 is success, 1 a failed run, 2 bad input, and 128 + n an end by signal n."""
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), 1)
    except OSError as error:
        wrong_path = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
        place = f": {error.filename}" if error.filename else ""
        return _fail(f"{error.strerror or error}{place}", 2 if isinstance(error, wrong_path) else 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _dispatch(argv: list[str]) -> None:
    parser = Parser(prog="bimpala", description="Train bilinear RL agents, and find out how they work.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command

    from bimpala.cli.allocator import keep_freed_memory

    keep_freed_memory()
    command = import_module(f"bimpala.cli.{name}")
    if name == "fit":  # LightningCLI brings its own parser
        command.run(argv[1:])
        return
    parser = Parser(prog=f"bimpala {name}", description=command.__doc__)
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
    args = parser.parse_args(argv[1:])
    with contextlib.redirect_stdout(sys.stderr):  # stdout carries the result alone, whatever a library prints
        output = command.run(args)
    output.print(args.json)


def _fail(message: str, status: int) -> int:
    print(f"bimpala: {' '.join(message.split())}", file=sys.stderr)
    return status
