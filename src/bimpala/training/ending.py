"""What `fit` says when it ends: how well the agent plays, and what to type next."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from lightning import Trainer

from bimpala.callbacks.held_out import HeldOut
from bimpala.envs.origins import can_make
from bimpala.nn.file import kind_of
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.run.writer import callbacks_of


def ending(trainer: Trainer, run: Run) -> str:
    module = trainer.lightning_module
    if not isinstance(module, PPO):
        return f"Finished. The run is in {run}"
    recent_return = module.statistics.recent_return
    recent = "" if recent_return is None else f", with a recent return of {recent_return:.2f}"
    how = f"Finished at step {module.env_steps:,}"
    if module.env_steps < module.total_steps:
        how = f"Stopped at step {module.env_steps:,} of {module.total_steps:,}"
    lines = [f"{how}{recent}. The run is in {run}"]
    lines += [line for callback in callbacks_of(trainer, HeldOut) for line in _held_out(callback, module.env_steps)]
    if kind_of(module.network) and can_make(module.rollouts.env.as_task()):
        if run.history.is_dir():
            lines += ["Next, find out where it fails, and why:", f"  {command('diagnose', run)}"]
        else:
            lines += ["Next, write a page that explains the agent:", f"  {command('report', run)}"]
    return "\n".join(lines)


def command(*words: object) -> str:
    """A bimpala command that works when pasted into this shell, even if the environment is not activated."""
    script = Path(sys.executable).with_name("bimpala")
    if shutil.which("bimpala") == str(script):
        program = ["bimpala"]
    elif script.exists():
        program = [os.path.relpath(script) if Path.cwd() in script.parent.parents else str(script)]
    else:
        program = ["bimpala"] if shutil.which("bimpala") else [sys.executable, "-m", "bimpala"]
    return shlex.join([*program, *map(str, words)])


def _held_out(callback: HeldOut, step: int) -> list[str]:
    if callback.step != step or callback.result is None or callback.random is None:
        return ["These weights have no held-out score yet: `bimpala evaluate` gives one."]
    lines = [f"On {callback.result.title}, with {callback.limit:,} steps for each (95% intervals in brackets):"]
    for name, played in (("the agent", callback.result), ("random actions", callback.random)):
        solved = "" if played.solved is None else f"solved {played.solved:.1%}, "
        lines.append(f"  {name:15} {solved}return {played.mean_return:.2f}")
    return lines
