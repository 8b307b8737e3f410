"""Which episodes the viewer shows, by default: ones in which something happens, and failures if there are any."""

from collections.abc import Sequence

from bimpala.envs import Environment, Episode, ProcGen, play
from bimpala.envs.play import Policy
from bimpala.report.examination import Examination, Test

SHOWN = 4
_FAILED_CANDIDATES = 16
_TELLING_STEPS = 12  # enough to see the agent at work, and few enough to step through


def telling_levels(agent: Policy, examination: Examination, max_steps: int) -> list[int]:
    """The first is the one to open on: a failure of the kind that was asked about, or else a typical episode."""
    usual = examination.usual
    if usual.agent.solved is None:
        return _by_return(usual)
    solved = _successes(usual, max_steps)
    failed = _failures(agent, usual, examination, max_steps)
    if asked := examination.asked:
        first = [*_failures(agent, asked, examination, max_steps)[:2], *_successes(asked, max_steps)[:1], *solved[:1]]
    else:
        first = [*solved[:1], *failed[:1]] if usual.agent.solved.mean >= 0.5 else [*failed[:1], *solved[:1]]
    return list(dict.fromkeys([*first, *solved, *failed, *usual.levels]))[:SHOWN]


def _by_return(test: Test) -> list[int]:
    """For a task that has no such thing as solving it: the median episode, the worst, the best, and a poor one."""
    ranked = sorted(test.agent.episodes, key=lambda episode: episode.rewards.sum())
    places = [len(ranked) // 2, 0, -1, len(ranked) // 4]
    return list(dict.fromkeys(ranked[place].level for place in places))


def _successes(test: Test, max_steps: int) -> list[int]:
    solved = [episode for episode in test.agent.episodes if episode.solved]
    solved.sort(key=lambda episode: abs(len(episode.actions) - min(_TELLING_STEPS, max_steps)))
    return [episode.level for episode in solved]


def _failures(agent: Policy, test: Test, examination: Examination, max_steps: int) -> list[int]:
    """Those in which most happens within the viewer's steps come first."""
    failed = sorted((each for each in test.agent.episodes if not each.solved), key=lambda each: len(each.actions))
    env = examination.env
    levels = [episode.level for episode in failed[:_FAILED_CANDIDATES]]
    again = play(agent, levels, max_steps=max_steps, seed=examination.seed, env=env)
    again.sort(key=lambda episode: (passing_by(env, episode), _variety(episode)), reverse=True)
    return [episode.level for episode in again if not episode.solved]


def passing_by(env: Environment, episode: Episode) -> int:
    """In the maze, by how many cells the mouse first comes nearer to the cheese and then draws away."""
    if not isinstance(env, ProcGen) or env.game != "maze" or env.subclass or episode.solved:
        return 0
    maze = env.maze(episode.level)
    trail = maze.walk(episode.actions.tolist(), four_moves=env.four_moves)
    away = {cell: maze.with_mouse(cell).distance() or 0 for cell in set(trail)}
    return min(away[trail[0]], away[trail[-1]]) - min(away.values())


def _variety(episode: Episode) -> int:
    frames: Sequence = [] if episode.frames is None else list(episode.frames)
    return min(len({frame.tobytes() for frame in frames}), _TELLING_STEPS)
