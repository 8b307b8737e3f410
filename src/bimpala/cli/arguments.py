"""A command's options. jsonargparse takes their names, defaults and help from the function and its docstring."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

from jsonargparse._parameter_resolvers import get_signature_parameters

from bimpala.errors import InputError


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser_for(name: str, function: Callable[..., Any]) -> Parser:
    """Options are typed as `--greedy` and `--level 5 9`, where jsonargparse's own parser wants `true` and `[5,9]`."""
    description = (function.__doc__ or "").partition("Args:")[0]
    parser = Parser(prog=f"bimpala {name}", description=description, argument_default=argparse.SUPPRESS)
    for parameter in get_signature_parameters(function):
        types = [each for each in _alternatives(parameter.annotation) if each is not NoneType]
        text = (parameter.doc or "").replace("%", "%%")  # argparse would read it as a format
        if parameter.default is inspect.Parameter.empty:
            parser.add_argument(parameter.name, help=text, **_values(types))
        elif types == [bool]:
            _add_switch(parser, parameter.name, text, parameter.default)
        else:
            default = "" if parameter.default in (None, ()) else f" (default: {parameter.default})"
            _add_option(parser, parameter.name, text + default, types)
    parser.add_argument("--json", action="store_true", default=False, help="Print one JSON object, and no tables.")
    return parser


def _add_option(parser: Parser, name: str, text: str, types: Sequence[Any]) -> None:
    rivals = parser.add_mutually_exclusive_group()
    rivals.add_argument(f"--{name}", help=text, **_values(types))
    if name == "action":
        rivals.add_argument("--value", dest=name, action="store_const", const="value", help="As --action value.")


def _add_switch(parser: Parser, name: str, text: str, default: bool | None) -> None:
    """`--name` where the default is False, `--no_name` where it is True, and both where it is None."""
    rivals = parser.add_mutually_exclusive_group()
    if default is not True:
        rivals.add_argument(f"--{name}", action="store_true", help=text)
    if default is not False:
        opposite = f"Do not do this: {text}" if default else f"The opposite of --{name}."
        rivals.add_argument(f"--no_{name}", dest=name, action="store_false", help=opposite)


def whole(text: str) -> int:
    """A whole number as people type it.

    >>> whole("25e6"), whole("1_000")
    (25000000, 1000)
    """
    try:
        if (number := Decimal(text)).adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 19 digits")


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _values(types: Sequence[Any]) -> dict[str, Any]:
    """How many words an option takes, and how each is read."""
    for each in types:
        if get_origin(each) is tuple:
            return {"nargs": len(get_args(each)), "type": _reader(get_args(each))}
        if get_origin(each) is Sequence:
            return {"nargs": "+", "type": _reader(_alternatives(get_args(each)[0]))}
    if bool in types:
        return {"nargs": "?", "const": True, "type": _reader(types)}
    return {"type": _reader(types)}


def _reader(types: Sequence[Any]) -> Callable[[str], object]:
    """What is no number stays text, which the function reads: a name, a path, or the import path of a class."""
    if str in types:
        return str
    if float in types:
        return float
    return whole if int in types else str
