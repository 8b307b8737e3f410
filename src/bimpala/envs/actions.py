"""What an agent's actions are called, and what they do in the maze."""

from typing import Any

from bimpala.envs.task import GYMNASIUM, PROCGEN, Task
from bimpala.errors import choice

#: The actions that move the maze's mouse each way. In other games 0, 2, 6 and 8 are diagonals.
MOVES = {"left": (0, 1, 2), "down": (3,), "up": (5,), "right": (6, 7, 8)}
STAY = "stay"  # every action that does nothing in the maze
ACTION_NAMES = (
    *("left-down", "left", "left-up", "down", "none", "up", "right-down", "right", "right-up"),
    *("D", "A", "W", "S", "Q", "E"),
)
#: ProcGen's number for each action of a game that has only the four moves.
FOUR_MOVES = tuple(ACTION_NAMES.index(move) for move in MOVES)


def action_names(count: int, task: Any) -> list[str]:
    """What each of `count` actions does in a task, given as a `Task`, an `Origin` or an `Environment`.

    >>> from bimpala.envs import ProcGen
    >>> action_names(15, ProcGen("maze"))[:5], action_names(15, ProcGen("heist"))[:2], action_names(2, None)
    (['left', 'left', 'left', 'down', 'stay'], ['left-down', 'left'], ['0', '1'])
    """
    task = task.as_task() if hasattr(task, "as_task") else getattr(task, "task", task)
    if task and len(task.action_names) == count:
        return list(task.action_names)
    if count == len(MOVES) and task and task.init_args.get("four_moves"):
        return list(MOVES)
    if count != len(ACTION_NAMES) or (task and task.class_path == GYMNASIUM):
        return [str(action) for action in range(count)]
    if task is None or task.game != "maze":
        return list(ACTION_NAMES)
    return [next((move for move in MOVES if action in MOVES[move]), STAY) for action in range(count)]


def action_groups(count: int, task: Any) -> dict[str, list[int]]:
    """The actions that share each name. Their probabilities add up, and their logit is the mean of theirs."""
    names = action_names(count, task)
    order = sorted(dict.fromkeys(names), key=lambda name: name == STAY)
    return {name: [action for action in range(count) if names[action] == name] for name in order}


def find_actions(name: str | int, count: int, task: Any) -> list[int]:
    """The actions that a user means: a group, or a single one by its number or by ProcGen's name for it."""
    single = {each: [action] for known in (ACTION_NAMES, map(str, range(count))) for action, each in enumerate(known)}
    known = {each: rows for each, rows in single.items() if each.isdigit() or count == len(ACTION_NAMES)}
    known |= action_groups(count, task)
    return known[choice("action", str(name), known)]


def maze_moves(count: int) -> dict[str, list[int]]:
    """The actions that move the mouse each way, for a policy with this many logits; empty if it fits no maze."""
    groups = action_groups(count, Task(PROCGEN, {"game": "maze", "four_moves": True}))
    return {move: groups[move] for move in MOVES if move in groups}
