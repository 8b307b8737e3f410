"""The options that commands share, with their help. Names and defaults are those of each command's function."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from bimpala.errors import InputError, first_line, imported


@dataclass(frozen=True)
class Option:
    """One option of the command line. The fields are those of argparse's `add_argument`.

    Attributes:
        const: Without `nargs`, this makes a flag, which takes no value and gives this one.
        dest: The function's argument, if it has another name than the option.
    """

    help: str
    type: Callable[[str], object] | None = None
    nargs: int | str | None = None
    metavar: str | tuple[str, ...] | None = None
    const: object = None
    dest: str | None = None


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
    raise ArgumentTypeError(f"{text!r} is not a whole number of at most 19 digits")


def instance(name: str) -> object:
    try:
        return imported(name)()
    except (InputError, TypeError) as error:
        raise ArgumentTypeError(f"cannot make {name}(): {first_line(error)}") from error


def environment(name: str) -> object:
    """A Gymnasium id stays as it is. Anything else names a class or a function that makes an environment."""
    return instance(name) if re.fullmatch(r"[\w.]+[.:]\w+", name) else name


_CLASS = "package.Class"
#: Any command whose function has an argument of this name takes the option.
SHARED = {
    "agent": Option("a bundled name (maze, maze_relu), a run folder, a checkpoint, an agent file or a state dict"),
    "run": Option("a run folder"),
    "--levels": Option("how many levels", whole),
    "--start_level": Option("the first level", whole),
    "--level": Option("the level to look at", whole),
    "--step": Option("episode steps to play that level for first", whole),
    "--max_steps": Option("steps allowed a level; without one, the game's own timeout, or else 10,000", whole),
    "--seed": Option("seed for every random choice", whole),
    "--at": Option("for a run folder, its last agent at or before this environment step", whole),
    "--action": Option("left, right, up, down, stay, another ProcGen name, a row's number, or value"),
    "--value": Option("the value", dest="action", const="value"),
    "--versus": Option("subtract this action's logit from that of --action (by default, the likeliest)"),
    "--channel": Option("one output of the site", whole),
    "--direction": Option("text, CSV, .npy or .pt, with a number for each output", metavar="FILE"),
    "--centred": Option("for an action, subtract the mean row of the policy head", const=True),
    "--concept": Option(
        "cheese_at (the default), mouse_at, next_move or distance; in heist, keys_held, next_target or gem_quadrant"
    ),
    "--cell": Option("with y upward (default: 8 14, or 8 10 in mazes up to 7×7)", whole, nargs=2, metavar=("X", "Y")),
    "--pairs": Option("levels for the probe, with two frames from each (default: 2000)", whole),
    "--behaviour": Option(
        "return; in the maze, shortest_path or corner; or your own package.Class or package.function"
    ),
    "--visited": Option("take your measure over the frames that the agent visits, not first frames", const=True),
    "--kind": Option('test on held-out levels of a kind, such as "cheese_in_corner == False and size >= 5"'),
    "--replay": Option("train again from the tape, to reach any layer and every step", const=True),
    "--game": Option("the ProcGen game, if the agent names none or another"),
    "--mode": Option("ProcGen's easy or hard (default: the agent's own, or easy)"),
    "--env": Option(
        "a Gymnasium id; or a class or function that makes an environment without arguments",
        environment,
        metavar=f"ID|{_CLASS}",
    ),
    "--into": Option("a network of your own, made without arguments", instance, metavar=_CLASS),
    "--module": Option("the subclass of PPO that trained the run, made without arguments", instance, metavar=_CLASS),
    "--device": Option("cpu, cuda or cuda:N (default: cpu, and for a replay the kind that trained the run)"),
    "--out": Option("folder for figures and data, in place of one under analyses/"),
}
