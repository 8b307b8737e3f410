"""What `fit` says when it ends: how well the agent plays, and what to type next."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from lightning import Trainer

from bimpala.callbacks.held_out import HeldOut
from bimpala.dual import Recorder
from bimpala.envs.base import HELD_OUT
from bimpala.envs.origins import can_make
from bimpala.nn.file import kind_of
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.run.writer import callbacks_of

_LEVEL = HELD_OUT + 9  # among the quickstart's mazes, one of the largest


def ending(trainer: Trainer, run: Run) -> str:
    module = trainer.lightning_module
    if not isinstance(module, PPO):
        return f"Finished. The run is in {run}"
    recent = "" if module.recent_return is None else f", with a recent return of {module.recent_return:.2f}"
    how = f"Finished at step {module.env_steps:,}"
    if module.env_steps < module.total_steps:
        how = f"Stopped at step {module.env_steps:,} of {module.total_steps:,}"
    lines = [f"{how}{recent}. The run is in {run}"]
    lines += [line for callback in callbacks_of(trainer, HeldOut) for line in _held_out(callback)]
    if kind_of(module.network) and can_make(module.rollouts.env.as_task()):
        if any("logits" in recorder.layers for recorder in callbacks_of(trainer, Recorder)):
            lines += ["Next, trace a decision to the training behind it:"]
            lines += [f"  {command('attribute', run, '--level', _LEVEL)}"]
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


def _held_out(callback: HeldOut) -> list[str]:
    if callback.result is None or callback.random is None:
        return []
    limit = "" if callback.limit is None else f", with {callback.limit:,} steps for each"
    rows = {"the agent": callback.result, "random actions": callback.random}
    return [
        f"On {callback.unseen}{limit} (95% intervals in brackets):",
        *(f"  {name:15} solved {row.solved:.1%}, return {row.mean_return:.2f}" for name, row in rows.items()),
    ]
