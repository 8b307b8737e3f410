"""What `fit` says when it ends: how well the agent plays, and what to type next."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from lightning import Trainer

from bimpala.dual import Recorder
from bimpala.nn import Agent
from bimpala.ppo import PPO
from bimpala.viz.playing import HeldOut

_LEVEL = 1_000_009  # among the quickstart's mazes, one of the largest


def ending(trainer: Trainer, folder: Path) -> str:
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    if not isinstance(module, PPO):
        return f"Finished. The run is in {folder}"
    recent = "" if module.recent_return is None else f", with a recent return of {module.recent_return:.2f}"
    how = f"Finished at step {module.env_steps:,}"
    if module.env_steps < module.total_steps:
        how = f"Stopped at step {module.env_steps:,} of {module.total_steps:,}"
    lines = [f"{how}{recent}. The run is in {folder}"]
    lines += [line for callback in callbacks if isinstance(callback, HeldOut) for line in _held_out(callback)]
    if type(module.network) is Agent and module.network.origin.game is not None:  # commands load no other
        if any(isinstance(callback, Recorder) and "logits" in callback.layers for callback in callbacks):
            lines += ["Next, trace a decision to the training behind it:"]
            lines += [f"  {command('attribute', folder, '--level', _LEVEL)}"]
        else:
            lines += ["Next, write a page that explains the agent:", f"  {command('report', folder)}"]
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
    limit = "" if callback.max_steps is None else f", with {callback.max_steps:,} steps for each"
    rows = {"the agent": callback.result, "random actions": callback.random}
    return [
        f"On {len(callback.levels):,} held-out levels{limit} (95% intervals in brackets):",
        *(f"  {name:15} solved {row.solved:.1%}, return {row.mean_return:.2f}" for name, row in rows.items()),
    ]
