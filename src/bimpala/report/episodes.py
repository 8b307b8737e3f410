"""Which episodes the viewer shows, by default: ones in which something happens, and failures if there are any."""

from itertools import islice
from statistics import median

from bimpala.envs import Environment, Episode, ProcGen
from bimpala.envs.visits import steps_of
from bimpala.report.examination import Examination, Test

SHOWN = 4
_FAILED_CANDIDATES = 16
_TELLING_STEPS = 12  # enough to see the agent at work, and few enough to step through


def telling_episodes(examination: Examination) -> list[Episode]:
    """The first is the one to open on: a failure of the kind that was asked about, or else a typical episode."""
    usual = examination.usual
    env = examination.env
    solved = _successes(usual)
    if usual.agent.solved is None:
        ranked = _by_return(usual)
    elif asked := examination.asked:
        ranked = [*_failures(asked, env)[:2], *_successes(asked)[:1], *solved, *_failures(usual, env)]
    else:
        failed = _failures(usual, env)
        common, rare = (solved, failed) if usual.agent.solved.mean >= 0.5 else (failed, solved)
        ranked = [*common[:1], *rare[:1], *solved, *failed]
    return list({episode.level: episode for episode in ranked}.values())[:SHOWN]


def _by_return(test: Test) -> list[Episode]:
    """For a task that has no such thing as solving it: the median episode, the worst, the best, and a poor one."""
    ranked = sorted(test.agent.episodes, key=lambda episode: episode.rewards.sum())
    return [ranked[place] for place in (len(ranked) // 2, 0, -1, len(ranked) // 4)]


def _successes(test: Test) -> list[Episode]:
    """Those of a typical length come first, unless that is very short."""
    solved = [episode for episode in test.agent.episodes if episode.solved]
    wanted = max(_TELLING_STEPS, median([len(episode.actions) for episode in solved] or [0]))
    return sorted(solved, key=lambda episode: abs(len(episode.actions) - wanted))


def _failures(test: Test, env: Environment) -> list[Episode]:
    """Those in which most happens come first."""
    failed = sorted((each for each in test.agent.episodes if not each.solved), key=lambda each: len(each.actions))
    candidates = failed[:_FAILED_CANDIDATES]
    return sorted(candidates, key=lambda episode: (passing_by(env, episode), _variety(env, episode)), reverse=True)


def passing_by(env: Environment, episode: Episode) -> int:
    """In the maze, by how many cells the mouse first comes nearer to the cheese and then draws away."""
    if not isinstance(env, ProcGen) or env.game != "maze" or env.subclass or episode.solved:
        return 0
    maze = env.maze(episode.level)
    trail = maze.walk(episode.actions.tolist(), four_moves=env.four_moves)
    away = {cell: maze.with_mouse(cell).distance() or 0 for cell in set(trail)}
    return min(away[trail[0]], away[trail[-1]]) - min(away.values())


def _variety(env: Environment, episode: Episode) -> int:
    """How many distinct frames it begins with."""
    games = islice(steps_of(env, episode), 4 * _TELLING_STEPS)
    return min(len({game.frame_key() for game in games}), _TELLING_STEPS)
