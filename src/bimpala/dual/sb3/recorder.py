"""The callback. It wraps some methods of the model, since Stable-Baselines3 tells callbacks nothing of its updates."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from bimpala.dual.recording.columns import Batch
from bimpala.dual.recording.loop import LoopHistory, record
from bimpala.dual.recording.shards import Index
from bimpala.dual.recording.writing import BUDGET, Storage
from bimpala.dual.sb3.agent import agent_of, copy_statistics
from bimpala.dual.sb3.played import Played
from bimpala.storage.paths import PathLike


class Recorder(BaseCallback):
    """A callback for `model.learn`, which leaves training as it is. A second `learn` goes on with the same history.

    It saves as `learn` ends, by an exception too, and whenever the model is saved. Each sample has the columns
    `episode` (the id of its first sample), `episode_step` (−1 in an episode that began before the recording), `action`,
    `advantage` and the raw `reward`; `ended` and `timed_out`; and the task's `info`, from before the step as `<key>`
    and from after it as `next_<key>`. Its id is its environment step.

    Args:
        run_dir: Gets `history/`, and the agent, which `bimpala.load(run_dir)` gives.
        layers: Names in `agent_of(model).sites`, such as `logits` and `value` for the heads. By default all.
        info: Keys of the `info` after each step that become columns under their own names, such as `level`.
        observations: Whether to keep them too, to be shown. By default, those of up to 32 numbers are kept.
        dtype: How inputs are stored: float32, or bfloat16 at half the size.
        budget: Bytes on disk. Once they are used up, `learn` stops with an error, and every step is kept.
        drop_oldest: Past the budget, delete the oldest steps instead.
        resume: Go on with the history in `run_dir`, from the saved step at which the model had these weights.
    """

    def __init__(
        self,
        run_dir: PathLike,
        *,
        layers: str | Sequence[str] | None = None,
        info: str | Sequence[str] = (),
        observations: bool | None = None,
        dtype: str = "float32",
        budget: float = BUDGET,
        drop_oldest: bool = False,
        resume: bool = False,
    ) -> None:
        super().__init__()
        Storage.of(dtype, budget, drop_oldest)  # which refuses now what `record` would refuse later
        self._played = Played([info] if isinstance(info, str) else list(info), observations)
        self._run_dir = run_dir
        self._options: dict[str, Any] = {"layers": layers, "dtype": dtype, "budget": budget, "drop_oldest": drop_oldest}
        self._resume = resume
        self._undo = ExitStack()

    def close(self) -> None:
        """Save and stop recording. The end of `learn` does this."""
        self._undo.close()

    def _on_training_start(self) -> None:
        self.close()
        model: Any = self.model
        self._agent = agent_of(model)
        steps = _optimiser_steps(model, self.locals["total_timesteps"] - model.num_timesteps)
        history = record(
            self._agent, model.policy.optimizer, self._run_dir, steps=steps, resume=self._resume, **self._options
        )
        self._history: LoopHistory = self._undo.enter_context(history)
        self._resume = True
        self._played.next_id = max(self._played.next_id, _next_id(history.recording.index))
        self._update_agent()
        self._played.begin(model)
        self._undo.callback(self._describe_unfinished_rollout)
        self._undo.enter_context(_wrapped(model.rollout_buffer, {"_get_samples": self._get_samples}))
        wrappers = dict.fromkeys(("collect_rollouts", "dump_logs", "train"), self._closing_on_error)
        self._undo.enter_context(_wrapped(model, wrappers | {"save": self._save, "_setup_learn": self._closing_first}))

    def _closing_on_error(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Stable-Baselines3 tells a callback of no exception."""
        try:
            return method(*arguments, **options)
        except BaseException:
            self.close()
            raise

    def _closing_first(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Another `learn` begins, so ours was interrupted between two methods."""
        self.close()
        return method(*arguments, **options)

    def _save(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A history can go on only from a step at which it was saved."""
        self._update_agent()
        self._history.save()
        return method(*arguments, **options)

    def _get_samples(self, method: Callable[..., Any], rows: np.ndarray, *arguments: Any, **options: Any) -> Any:
        """The buffer's rows are a minibatch's only ids, and this method alone sees them."""
        self._history.start_batch(self._rollout.take(rows))
        return method(rows, *arguments, **options)

    def _on_step(self) -> bool:
        self._played.add(self.locals)
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        self._rollout = self._describe(model.rollout_buffer.advantages)

    def _describe_unfinished_rollout(self) -> None:
        """Its steps train nothing, but their rewards belong to the returns of episodes that did."""
        model: Any = self.model
        self._played.pause()
        if self._played:
            self._describe(np.full((len(self._played), model.n_envs), np.nan, np.float32))
        self._update_agent()

    def _describe(self, advantages: Float[np.ndarray, "step environment"]) -> Batch:
        """Store every step that was played, as a minibatch may never reach some. Returns them in the buffer's order."""
        batch = self._played.take(advantages)
        self._history.recording.describe(batch)
        self._update_agent()
        return batch

    def _update_agent(self) -> None:
        self._agent.origin = replace(self._agent.origin, steps=self._played.next_id)
        copy_statistics(self.model, self._agent)

    def _on_training_end(self) -> None:
        self.close()


@contextmanager
def _wrapped(owner: Any, wrappers: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Have methods called through wrappers, which get the method first. Copies and zips of the owner have none."""
    methods: dict[str, Any] = {name: partial(wrapper, getattr(owner, name)) for name, wrapper in wrappers.items()}
    methods["__getstate__"] = lambda: {name: x for name, x in vars(owner).items() if name not in methods}
    if excluded := getattr(owner, "_excluded_save_params", None):
        methods["_excluded_save_params"] = lambda: [*excluded(), *methods]
    replaced = {name: x for name, x in vars(owner).items() if name in methods}  # someone else's wrappers
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)
        vars(owner).update(replaced)


def _next_id(index: Index) -> int:
    """The first id that a history has not used."""
    if not index.entries:
        return 0
    described = [entry for entry in index.entries[-1:] if index.column_words(entry)]
    largest = [entry.largest_id for entry in index.entries]
    return 1 + max(largest + [int(index.columns(entry, {}).ids.max()) for entry in described])


def _optimiser_steps(model: Any, env_steps: int) -> int:
    rollout = model.n_steps * model.n_envs
    each = model.n_epochs * math.ceil(rollout / model.batch_size) if isinstance(model, PPO) else 1
    return max(1, math.ceil(env_steps / rollout)) * each
