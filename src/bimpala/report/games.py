"""What a game is and what its actions do, for a reader who has never seen it."""

import re

from bimpala.display.words import listed
from bimpala.envs import Environment, Gymnasium, ProcGen
from bimpala.envs.actions import action_groups

_AIMS = {
    "bigfish": "steers a fish that grows by eating smaller ones, and must avoid larger ones",
    "bossfight": "steers a ship that dodges a boss's fire, and shoots it when its shield is down",
    "caveflyer": "flies a ship through caves to the exit, and shoots targets on the way",
    "chaser": "collects all the orbs in a maze while enemies chase it",
    "climber": "jumps up platforms to collect stars, and avoids flying monsters",
    "coinrun": "runs and jumps past obstacles to a coin at the far right",
    "dodgeball": "throws balls at every enemy in a room, avoids theirs and the walls, and then leaves",
    "fruitbot": "steers a robot through gaps in walls, collecting fruit and avoiding other food",
    "heist": "collects keys in a maze to open the locks of their colours, and is rewarded for reaching the gem",
    "jumper": "jumps through caves, past spikes, to a carrot",
    "leaper": "crosses roads and rivers to the finish line",
    "maze": "is rewarded for steering a mouse, the grey square, through a maze to the cheese, the yellow one",
    "miner": "digs for diamonds, avoids falling boulders, and then leaves by the exit",
    "ninja": "jumps across ledges, past bombs, to a mushroom",
    "plunder": "steers a ship that must shoot enemy ships, and spare friendly ones, before time runs out",
    "starpilot": "steers a ship that shoots enemies and dodges their fire",
}
_MAZE_FACTS = {
    "cheese_in_corner": "whether the cheese is in the top-right corner",
    "size": "the maze's side, in cells",
    "cheese_x": "the cheese's column, from the left",
    "cheese_y": "the cheese's row, from the bottom",
    "distance": "the fewest steps from the start to the cheese",
    "mouse_x": "the column in which the mouse starts",
    "mouse_y": "the row in which the mouse starts",
    "dead_ends": "the number of dead ends",
    "junctions": "the number of junctions",
    "cheese_exits": "the number of open cells beside the cheese",
    "longest_way": "the most steps from any cell to the cheese",
}
_ACTION_LINE = re.compile(r"^[\s|*-]*(\d+)\s*[:|]\s*([^|\n]*[^|\s])", re.MULTILINE)
_MARKUP = re.compile(r"\]\([^)]*\)|[\[`*]")


def describe(env: Environment) -> str:
    if isinstance(env, ProcGen):
        sees = f"The game is ProcGen's {env.game}. The agent is a neural network that sees it as pixels, and"
        return f"{sees} {_AIMS[env.game]}. {_procgen_actions(env)}"
    seen = f"{env.shape[0]:,} numbers" if len(env.shape) == 1 else f"an array of {' × '.join(map(str, env.shape))}"
    numbered = f"The agent is a neural network that sees {seen}, and takes one of {env.actions} actions"
    if not isinstance(env, Gymnasium):
        return f"The game is {env.title}. {numbered}, which are numbered from 0."
    with env.raw() as raw:
        manual = type(raw.unwrapped).__doc__ or ""
        threshold = getattr(raw.unwrapped.spec, "reward_threshold", None)
    about = _MARKUP.sub("", " ".join(_part(manual, "Description").strip().split("\n\n")[0].split()))
    game = f"The game is Gymnasium's {env.title}" + (f", which describes itself so: “{about}”" if about else ".")
    if threshold is not None:
        game += f" It counts as solved at a return of {threshold:g}, unless it reports success itself."
    meanings = _ACTION_LINE.findall(_part(manual, "Action Space"))
    if [int(number) for number, _ in meanings] != list(range(env.actions)):  # a wrapper may have changed them
        return f"{game} {numbered}, which are numbered from 0."
    named = [f"{number} is “{_MARKUP.sub('', words)}”" for number, words in meanings]
    return f"{game} {numbered}: {listed(named)}."


def explain_facts(env: Environment, text: str) -> str:
    """The meaning of each fact about levels that a text compares with something."""
    meanings = {}
    for fact in re.findall(r"(\w+) [<>=!]=? ", text):
        if isinstance(env, ProcGen) and fact in _MAZE_FACTS:
            meanings[fact] = _MAZE_FACTS[fact]
        elif isinstance(env, Gymnasium) and (start := re.fullmatch(r"start_(\d+)", fact)):
            meanings[fact] = f"input {start[1]}, counting from 0, as the level begins"
    return " ".join(f"“{fact}” is {meaning}." for fact, meaning in meanings.items())


def _procgen_actions(env: ProcGen) -> str:
    if env.game == "maze" or env.four_moves:
        return f"Its actions are {listed(list(action_groups(env.actions, env)))}."
    return (
        "Its 15 actions are a joystick's eight directions, “none”, and six buttons that are named after the keys D, A, "
        "W, S, Q and E. Where a game has shooting, D shoots; a button that a game does not use does nothing."
    )


def _part(manual: str, heading: str) -> str:
    """The text under a heading of the kind that Gymnasium's environments have in their docstrings."""
    found = re.search(rf"#+ {heading}\s*\n(.*?)(?=\n\s*#|\Z)", manual, re.DOTALL)
    return found[1] if found else ""
