"""The command `evaluate`."""

from typing import Any

from torch import nn

from bimpala import envs
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.results import Analysis, save, scores
from bimpala.analyses.subject import Device, Source, Subject
from bimpala.envs.base import HELD_OUT
from bimpala.errors import InputError
from bimpala.paths import PathLike, as_path

MEASURES = ("mean_return", "solved", "mean_steps")


def evaluate(
    agent: Source,
    *,
    levels: int = 200,
    start_level: int = HELD_OUT,
    max_steps: int | None = None,
    seed: int = 0,
    greedy: bool = False,
    behaviour: Any = None,
    game: str | None = None,
    mode: str | None = None,
    at: int | None = None,
    env: envs.Environment | None = None,
    into: nn.Module | None = None,
    device: Device = None,
    out: PathLike | None = None,
) -> Analysis:
    """Play each seeded level once, and give the return, the share solved and the steps, beside random actions'.

    Nothing is saved without `out`. The `result` is the agent's `Evaluation`.
    """
    if env is not None and mode is not None:
        raise InputError("give either `env` or `mode`")
    subject = Subject.open(agent, device, into, game, env, at)
    env = subject.env if mode is None else envs.ProcGen.of(subject.agent, mode=mode)
    settings: dict = {"levels": levels, "start_level": start_level, "max_steps": max_steps, "seed": seed}
    tendency = behaviour and find_behaviour(behaviour, env, start_level=start_level)
    played = envs.evaluate(subject.agent, env=env, greedy=greedy, **settings)
    random = envs.evaluate(envs.random_policy(env), env=env, **settings)

    task = {name: getattr(env, name, None) for name in ("game", "mode", "four_moves", "max_size", "random_start")}
    settings |= task | {"task": env.title}
    data = {**scores(played, *MEASURES), **settings, "trained_steps": subject.agent.origin.steps, "greedy": greedy}
    data["random"] = {**scores(random, *MEASURES), **settings, "trained_steps": 0, "greedy": False}
    for own, policy in ((data, subject.agent), (data["random"], envs.random_policy(env))) if tendency else ():
        found = tendency[1].of(policy)
        own |= {"behaviour": found.mean, "behaviour_name": tendency[0]}
        own["intervals"]["behaviour"] = [found.low, found.high]
    if out is not None:
        data["episodes"] = [
            {"level": e.level, "return": e.rewards.sum(), "solved": e.solved, "steps": len(e.actions)}
            for e in played.episodes
        ]
    return save("evaluate", None if out is None else as_path(out), data, played)
