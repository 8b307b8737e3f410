"""Finding the subcommand, and turning its failures into one line and an exit status."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Sequence

import bimpala
from bimpala.analyses import catalogue
from bimpala.cli.allocator import lasting_imports
from bimpala.cli.arguments import Parser, parser_for
from bimpala.cli.fit import run_fit
from bimpala.cli.printing import show
from bimpala.errors import InputError, RunError, first_line


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Status 0 is success, 1 a failed run, 2 bad input, and 128 + n an end by signal n."""
    usual = warnings.formatwarning, threading.excepthook
    warnings.formatwarning = lambda message, *_: f"bimpala: warning: {message}\n"
    # A logger's thread that meets a full disk hands its error to the main thread, which reports it.
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else usual[1](failure)
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
        if isinstance(error, RuntimeError) and not any(
            word in str(error) for word in ("allocate memory", "out of memory")
        ):
            raise
        return _fail(f"out of memory: try smaller sizes ({first_line(error)})", 1)
    except OSError as error:
        wrong_path = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
        place = f": {error.filename}" if error.filename else ""
        return _fail(f"{error.strerror or error}{place}", 2 if isinstance(error, wrong_path) else 1)
    except KeyboardInterrupt as error:
        return _fail(str(error) or "interrupted", 130)
    finally:
        warnings.formatwarning, threading.excepthook = usual
    return 0


def _dispatch(argv: list[str]) -> None:
    parser = Parser(prog="bimpala", description="Train bilinear RL agents, and find out how they work.")
    parser.add_argument("--version", action="version", version=bimpala.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("fit", help="Train an agent, or any other Lightning module, from a config.")
    for name in catalogue.names():
        commands.add_parser(name, help=catalogue.summary(name))
    commands.add_parser("report", help="Write one HTML page that explains an agent.")
    name = parser.parse_args(argv[:1]).command
    if name == "fit":
        return run_fit(argv[1:])
    with lasting_imports():
        function = bimpala.report.report if name == "report" else catalogue.function(name)
    options = vars(parser_for(name, function).parse_args(argv[1:]))
    as_json = options.pop("json")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout carries the result alone, whatever a library prints
            result = function(**options)
    except RunError as error:
        if error.result is not None:
            show(error.result, as_json)
        raise
    show(result, as_json)


def _fail(message: str, status: int) -> int:
    print(f"bimpala: {' '.join(message.split())}", file=sys.stderr)
    return status
