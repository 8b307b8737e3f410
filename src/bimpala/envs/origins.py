"""Making an environment again from its description. No user's module is ever imported on a file's word."""

from bimpala.envs.base import Environment
from bimpala.envs.gymnasium_env import Gymnasium
from bimpala.envs.procgen import ProcGen
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task, task_of
from bimpala.errors import InputError


def can_make(task: Task | None) -> bool:
    if task is None:
        return False
    if task.class_path == GYMNASIUM:
        return task.subclass is None and Gymnasium.needs_no_import(task.init_args)
    return task.class_path == PROCGEN


def make_again(task: Task | None) -> Environment | None:
    """The environment as it was in training. None if only its user can make it."""
    if task is None or not can_make(task):
        return None
    return (ProcGen if task.class_path == PROCGEN else Gymnasium)(**task.init_args)


def environment_of(agent: object) -> Environment:
    """Where an agent plays, unless it is told otherwise."""
    task = task_of(agent)
    if task is None or task.class_path == PROCGEN:
        return ProcGen.of(agent)
    if (env := make_again(task)) is None:
        raise InputError("this agent's environment needs imports, which no file may ask for: pass `env`, or --env")
    return env
