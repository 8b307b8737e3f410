"""Making an environment again from its description. No user's module is ever imported on a file's word."""

from typing import Any

from bimpala.envs.base import Environment
from bimpala.envs.gymnasium_env import Gymnasium, MissionHidden, as_environment
from bimpala.envs.gymnasium_env.making import needs_import, own_wrappers
from bimpala.envs.procgen import ProcGen
from bimpala.envs.task import GYMNASIUM, PROCGEN, Task, task_of
from bimpala.errors import InputError


def can_make(task: Task | None) -> bool:
    if task is None or task.subclass:
        return False
    if task.class_path == GYMNASIUM:
        return not (needs_import(task.init_args.get("id")) or own_wrappers(task.init_args))
    return task.game is not None and not _lacks_mode(task)


def make_again(task: Task | None) -> Environment | None:
    """The environment as it was in training. None if only its user can make it."""
    if task is None or not can_make(task):
        return None
    if task.class_path == PROCGEN:
        return ProcGen(**task.init_args)
    return _gymnasium(task)


def _gymnasium(task: Task) -> Gymnasium:
    options: dict[str, Any] = task.init_args | {"input_names": task.input_names, "action_names": task.action_names}
    try:
        return Gymnasium(**options)
    except MissionHidden:  # earlier releases trained on such a task, and showed the agent the grid alone
        wrappers = [*(task.init_args.get("wrappers") or ()), "minigrid.wrappers.ImgObsWrapper"]
        options["wrappers"] = wrappers
        return Gymnasium(**options)


def environment_of(agent: object, given: Any = None) -> Environment:
    """Where an agent plays: in the environment that is given, or else in its own.

    To give the agent's own id, where that imports a module, is to allow the import. Its other settings still hold.
    """
    task = task_of(agent)
    if isinstance(given, str) and task is not None and _lacks_only_its_module(task, given):
        return _gymnasium(task)
    if given is not None:
        return as_environment(given)
    if task is not None and task.game and _lacks_mode(task):
        raise InputError(
            "agents of this layout are trained in either of ProcGen's modes (procgen-tools' own in hard), and the "
            "file does not say which: add --mode hard or --mode easy, or give `wrap` a `mode`"
        )
    if task is None or task.class_path == PROCGEN:
        return ProcGen.of(agent)
    if (env := make_again(task)) is None:
        raise InputError(_how_to_give(task))
    return env


def _lacks_only_its_module(task: Task, id: str) -> bool:
    is_own = task.class_path == GYMNASIUM and task.subclass is None and task.init_args.get("id") == id
    return is_own and needs_import(id) and not own_wrappers(task.init_args)


def _how_to_give(task: Task) -> str:
    id = task.init_args.get("id")
    if id and _lacks_only_its_module(task, id):
        return f"this agent's environment, {id}, needs imports of your code. To allow them, add --env {id}"
    name = task.subclass or id or task.class_path
    wrappers = "".join(f" with the wrapper {path}" for path in own_wrappers(task.init_args)[:1])
    return (
        f"this agent's environment, {name}{wrappers}, needs imports that a stored file may not ask for: pass it as "
        "`env`, or name a function that makes it with --env package.function"
    )


def _lacks_mode(task: Task) -> bool:
    return task.init_args.get("mode", "easy") is None
