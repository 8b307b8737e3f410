"""Each command's options. Their names and defaults are those of the function that the command calls."""

import argparse
import inspect
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

from bimpala.errors import InputError, first_line
from bimpala.lazy import imported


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
        if (number := Decimal(text)).adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 19 digits")


def instance(name: str) -> Any:
    try:
        return imported(name)()
    except (InputError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"cannot make {name}(): {first_line(error)}") from error


def _option(help: str, kind: Callable[[str], Any] | None = None, **more: Any) -> dict[str, Any]:
    return {"help": help, **({"type": kind} if kind else {}), **more}


def _flag(help: str, **more: Any) -> dict[str, Any]:
    return {"help": help, "action": "store_const", "const": True, **more}


_CLASS = "package.Class"
#: Any command whose function has an argument of this name takes the option.
_SHARED = {
    "agent": _option("a bundled name (maze, maze_relu), a run folder, a checkpoint, an agent file or a state dict"),
    "--levels": _option("how many levels", integer),
    "--start_level": _option("the first level", integer),
    "--max_steps": _option("steps allowed a level; without one, the game's own timeout", integer),
    "--seed": _option("seed for every random choice", integer),
    "--at": _option("for a run folder, its last agent at or before this environment step", integer),
    "--action": _option("left, right, up, down, stay, another ProcGen name, a row's number, or value"),
    "--value": _flag("the value", dest="action", const="value"),
    "--channel": _option("one output of the site", integer),
    "--direction": _option("text, CSV, .npy or .pt, with a number for each output", metavar="FILE"),
    "--centred": _flag("for an action, subtract the mean row of the policy head"),
    "--concept": _option(
        "cheese_at (the default), mouse_at, next_move or distance; in heist, keys_held, next_target or gem_quadrant"
    ),
    "--cell": _option(
        "with y upward (default: 8 14, or 8 10 in mazes up to 7×7)", integer, nargs=2, metavar=("X", "Y")
    ),
    "--pairs": _option("levels for the probe, with two frames from each (default: 2000)", integer),
    "--behaviour": _option("corner; or your own, as package.Class or package.function"),
    "--game": _option("the ProcGen game, if the agent names none or another"),
    "--env": _option("an Environment of your own, made without arguments", instance, metavar=_CLASS),
    "--into": _option("a network of your own, made without arguments", instance, metavar=_CLASS),
    "--module": _option("the subclass of PPO that trained the run, made without arguments", instance, metavar=_CLASS),
    "--device": _option("cpu, cuda or cuda:N (default: cpu, and for a replay the kind that trained the run)"),
    "--out": _option("folder for figures and data, in place of one under analyses/"),
}
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "evaluate": {
        "--greedy": _flag("take the likeliest action instead of sampling"),
        "--mode": _option("easy or hard (default: the agent's own)"),
        "--out": _option("folder for the result (default: nothing is saved)"),
    },
    "attribute": {
        "run": _option("a run folder"),
        "--site": _option(
            "a layer with weights, or network for all of them (default: logits; for a behaviour, network)"
        ),
        "--level": _option("levels to play (default: the first held-out one)", integer, nargs="+"),
        "--step": _option("episode steps to play each for (default: 0)", integer, nargs="+"),
        "--image": _option("saved frames, instead of levels", nargs="+"),
        "--versus": _option("subtract this action's logit from that of --action (by default, the likeliest)"),
        "--eigenvalue": _option("of that action, channel or direction; 0 is the top", integer, nargs="+", metavar="I"),
        "--replay": _flag("train again from the tape: any layer, every step"),
        "--no_replay": _flag("read the records, even if they lack the early steps", dest="replay", const=False),
        "--steps": _option("replay only these environment steps", integer, nargs=2, metavar=("FROM", "TO")),
        "--verify": _option("train again without the top samples", float, nargs="?", const=0.005, metavar="SHARE"),
        "--top": _option("samples to list at each end", integer),
        "--by": _option("the rows of --table: level, episode or sample"),
        "--table": _option("write all the scores to this .csv or .parquet file", metavar="FILE"),
    },
    "decompose": {
        "--site": _option("a gate, such as stage1.block0.gate or fc"),
        "--top": _option("how many eigenfilters to draw", integer),
        "--levels": _option("levels to take a frame from", integer),
        "--level": _option("the level to draw on (default: the first)", integer),
        "--step": _option("episode steps to play it for before drawing", integer),
    },
    "ablate": {
        "--basis": _option("channels or actions (default: channels, if the agent has convolutions)"),
        "--max_steps": _option("steps allowed a level (default: 200 in ProcGen, and else its own timeout)", integer),
        "--keep": _option("default: 0 1 2 for channels, 1 2 4 8 32 for actions", integer, nargs="+", metavar="K"),
        "--sites": _option("gates by name, last (conv layer) or all (conv layers, the default)", nargs="+"),
        "--rank_by": _option("size, or signed: the most positive first"),
        "--no_control": _flag("do not also play with k random terms", dest="control", const=False),
    },
    "probe": {
        "--examples": _option("instead of a concept, a .npz file of frames, labels and levels"),
        "--sites": _option("the sites to probe (default: all)", nargs="+"),
    },
    "explain": {
        "--site": _option("a block, a gate, a stage or fc (default: stage0.block1)"),
        "--probe": _option("a saved probe, in place of --concept, --cell, --pairs and --site"),
        "--label": _option("for a concept with classes, the one to explain"),
        "--remove": _option("eigenfilters to remove", integer, metavar="K"),
        "--rank_by": _option("which ones: contribution or importance"),
        "--patch": _option("sites to patch whole (default: the probe's gate)", nargs="+", metavar="SITE"),
        "--strength": _option("a factor on the steering vectors", float),
        "--levels": _option("levels to test on", integer),
    },
    "compare": {
        "runs": _option("run folders", nargs="+", metavar="RUN"),
        "--score": _option("held_out (the default, if the runs logged it) or training"),
        "--steps": _option("compare at this environment step, without shorter runs", integer),
        "--top": _option("eigenvectors to match; 0 for none", integer),
        "--levels": _option("levels to match them on", integer),
        "--out": _option("folder for figures and data"),
    },
    "report": {
        "--out": _option("the page"),
        "--level": _option("levels to play", integer, nargs="+", dest="levels"),
        "--replay": _flag("find training frames by training again from the tape"),
        "--analyses": _option("the folder of saved analyses (default: where commands save them)"),
        "--retrained": _option("runs trained without some levels, to compare on --behaviour", nargs="+", metavar="RUN"),
        "--complete": _flag("first run the analyses that are missing"),
    },
}


def parser_for(command: str, function: Callable[..., Any]) -> Parser:
    parameters, own = inspect.signature(function).parameters, _OWN[command]
    summary = (function.__doc__ or "").splitlines()[0]
    parser = Parser(prog=f"bimpala {command}", description=summary, argument_default=argparse.SUPPRESS)
    options = {
        name: option for name, option in _SHARED.items() if name[2:] not in [o.get("dest") for o in own.values()]
    }
    for name, parameter in parameters.items():
        flags = {
            flag: option for flag, option in (options | own).items() if option.get("dest", flag.lstrip("-")) == name
        }
        rivals = parser.add_mutually_exclusive_group() if len(flags) > 1 else parser
        for flag, option in flags.items():
            shown = parameter.default not in (None, (), parameter.empty) and "const" not in option
            rivals.add_argument(flag, **option | {"help": option["help"] + f" (default: {parameter.default})" * shown})
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object, and no tables")
    return parser
