"""A command's parser, from its function's arguments and their defaults."""

import argparse
import inspect
from typing import Any, NoReturn

from bimpala.analyses.old_commands import Command
from bimpala.analyses.options import SHARED, Option
from bimpala.errors import InputError


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser_for(name: str, command: Command) -> Parser:
    summary = (command.function.__doc__ or "").partition("\n")[0]
    parser = Parser(prog=f"bimpala {name}", description=summary, argument_default=argparse.SUPPRESS)
    for parameter in inspect.signature(command.function).parameters.values():
        options = _options_for(parameter.name, command)
        rivals = parser.add_mutually_exclusive_group() if len(options) > 1 else parser
        for flag, option in options.items():
            rivals.add_argument(flag, **_keywords(option, parameter))
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object, and no tables")
    return parser


def _options_for(argument: str, command: Command) -> dict[str, Option]:
    """The options that set one argument. A command's own option that takes a value replaces the shared one."""

    def sets(flag: str, option: Option) -> bool:
        return (option.dest or flag.lstrip("-")) == argument

    own = {flag: option for flag, option in command.options.items() if sets(flag, option)}
    shared = {flag: option for flag, option in SHARED.items() if sets(flag, option) and flag not in command.options}
    if any(option.const is None for option in own.values()):
        shared.pop(f"--{argument}", None)
    if not shared and not own:
        raise LookupError(f"{command.function.__name__} takes `{argument}`: add an Option for it to its COMMAND")
    return shared | own


def _keywords(option: Option, parameter: inspect.Parameter) -> dict[str, Any]:
    keywords = {name: value for name, value in vars(option).items() if value is not None}
    if option.const is not None and option.nargs is None:
        keywords["action"] = "store_const"
    if option.const is None and parameter.default not in (None, (), parameter.empty):
        keywords["help"] += f" (default: {parameter.default})"
    keywords["help"] = keywords["help"].replace("%", "%%")  # argparse would read it as a format
    return keywords
