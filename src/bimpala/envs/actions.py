"""What an agent's actions are called, and what they do in the maze."""

from typing import Any

#: The actions that move the maze's mouse each way. In other games 0, 2, 6 and 8 are diagonals.
MOVES = {"left": (0, 1, 2), "down": (3,), "up": (5,), "right": (6, 7, 8)}
ACTION_NAMES = (
    *("left-down", "left", "left-up", "down", "none", "up", "right-down", "right", "right-up"),
    *("D", "A", "W", "S", "Q", "E"),
)
#: ProcGen's number for each action of a game that has only the four moves.
FOUR_MOVES = tuple(ACTION_NAMES.index(move) for move in MOVES)


def action_names(count: int, origin: Any) -> tuple[str, ...]:
    """Each action's own name, given their count and an `Origin` or `ProcGen`. Outside ProcGen, its number."""
    if count == len(MOVES) and getattr(origin, "four_moves", False):
        return tuple(MOVES)
    return ACTION_NAMES if count == len(ACTION_NAMES) else tuple(map(str, range(count)))


def maze_moves(count: int) -> dict[str, tuple[int, ...]]:
    """The actions that move the mouse each way, in a maze with this many actions. With 15, the rest do nothing."""
    if count == len(MOVES):
        return {move: (action,) for action, move in enumerate(MOVES)}
    return MOVES if count == len(ACTION_NAMES) else {}


def effects(count: int, origin: Any) -> list[str]:
    """Each action's name, but with one name for all that make the same move in the maze.

    >>> from bimpala.nn import Origin
    >>> effects(15, Origin("maze"))[:5], effects(15, Origin("heist"))[:2]
    (['left', 'left', 'left', 'down', 'none'], ['left-down', 'left'])
    """
    moves = MOVES if _is_plain_maze(count, origin) else {}
    named = {action: move for move, actions in moves.items() for action in actions}
    return [named.get(action, name) for action, name in enumerate(action_names(count, origin))]


def action_labels(count: int, origin: Any) -> list[str]:
    """`effects`, with the one name `none` for all the actions that do nothing in the maze."""
    maze = _is_plain_maze(count, origin)
    return [name if name in MOVES or not maze else "none" for name in effects(count, origin)]


def _is_plain_maze(count: int, origin: Any) -> bool:
    return getattr(origin, "game", None) == "maze" and count == len(ACTION_NAMES)
