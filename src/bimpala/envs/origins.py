"""Making an environment again from its description. No user's module is ever imported on a file's word."""

from bimpala.envs.base import Environment
from bimpala.envs.gymnasium_env import Gymnasium, MissionHidden
from bimpala.envs.gymnasium_making import is_harmless
from bimpala.envs.procgen import ProcGen
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task, task_of
from bimpala.errors import InputError


def can_make(task: Task | None) -> bool:
    if task is None or task.subclass:
        return False
    if task.class_path == GYMNASIUM:
        return is_harmless(task.init_args)
    return task.game is not None and not _lacks_mode(task)


def make_again(task: Task | None) -> Environment | None:
    """The environment as it was in training. None if only its user can make it."""
    if task is None or not can_make(task):
        return None
    if task.class_path == PROCGEN:
        return ProcGen(**task.init_args)
    options = task.init_args | {"input_names": task.input_names, "action_names": task.action_names}
    try:
        return Gymnasium(**options)
    except MissionHidden:  # earlier releases trained on such a task, and showed the agent the grid alone
        wrappers = [*(task.init_args.get("wrappers") or ()), "minigrid.wrappers.ImgObsWrapper"]
        return Gymnasium(**options | {"wrappers": wrappers})


def environment_of(agent: object) -> Environment:
    """Where an agent plays, unless it is told otherwise."""
    task = task_of(agent)
    if task is not None and task.game and _lacks_mode(task):
        raise InputError(
            "agents of this layout are trained in either of ProcGen's modes (procgen-tools' own in hard), and the "
            "file does not say which: add --mode hard or --mode easy, or give `wrap` a `mode`"
        )
    if task is None or task.class_path == PROCGEN:
        return ProcGen.of(agent)
    if (env := make_again(task)) is None:
        name = task.subclass or task.init_args.get("id") or task.class_path
        raise InputError(
            f"this agent's environment, {name}, needs imports of your code, which a file may not ask for: "
            "give it again with --env, or as `env`"
        )
    return env


def _lacks_mode(task: Task) -> bool:
    return task.init_args.get("mode", "easy") is None
